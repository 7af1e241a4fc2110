"""S3, through boto3. It finds the credentials and the endpoint, retries, and splits large files."""

import importlib.util
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

from steadytune.errors import BadInput
from steadytune.units import show_bytes
from steadytune_trainer.hub import Tell
from steadytune_trainer.hub.errors import Unavailable

SCHEME = "s3://"
_ADDRESS = re.compile(r"s3://([A-Za-z0-9][\w.-]*)(?:/(.*))?", re.S)
_CREDENTIALS = (
    "Give credentials in spec.s3.secretName, in the environment, or through the pod's service account."
)
OnBytes = Callable[[int], None]


def byte_counter(doing: str, total: int, tell: Tell) -> OnBytes:
    """Adds up what boto3 has transferred, and tells how far that is."""
    done = 0

    def count(more: int) -> None:
        nonlocal done
        done += more
        tell(f"{doing}: {show_bytes(done)} of {show_bytes(total)}.")

    return count


class Stored(NamedTuple):
    size: int
    etag: str


@dataclass(frozen=True)
class Place:
    """An object, or all that lie below a key."""

    field: str
    bucket: str
    key: str

    @classmethod
    def of(cls, field: str, address: str) -> Self:
        if not (match := _ADDRESS.fullmatch(address)) or ".." in address.split("/"):
            raise BadInput(f"{field}: write s3://bucket/path, with no credentials and no `..` in it.")
        if not importlib.util.find_spec("boto3"):
            raise BadInput(f"{field}: S3 needs boto3, which is not installed. Install steadytune[s3].")
        return cls(field, match[1], (match[2] or "").strip("/"))

    def __str__(self) -> str:
        return f"{SCHEME}{self.bucket}/{self.key}".rstrip("/")

    @property
    def prefix(self) -> str:
        return f"{self.key}/".lstrip("/")

    @cached_property
    def _client(self) -> Any:
        import boto3  # Only some jobs need it, and it takes a while.
        from botocore.config import Config

        # Other servers than Amazon's often lack its newer checksums.
        checksums = dict.fromkeys(
            ("request_checksum_calculation", "response_checksum_validation"), "when_required"
        )
        config = Config(retries={"mode": "standard"}, connect_timeout=10, read_timeout=60, **checksums)
        return boto3.Session().client("s3", config=config)

    @contextmanager
    def _asking(self, what: str) -> Iterator[Any]:
        """It quotes no error's text, which may hold a key or a signed address."""
        from boto3.exceptions import Boto3Error
        from botocore import exceptions
        from s3transfer.exceptions import RetriesExceededError

        problem = f"{self.field}: cannot {what} {self}"
        try:
            yield self._client
        except (exceptions.NoCredentialsError, exceptions.PartialCredentialsError):
            raise BadInput(f"{problem} without credentials. {_CREDENTIALS}") from None
        except (exceptions.ProfileNotFound, exceptions.ParamValidationError, ValueError) as error:
            raise BadInput(
                f"{problem} ({type(error).__name__}). Check it, and the AWS_* variables."
            ) from None
        except (exceptions.BotoCoreError, exceptions.ClientError, Boto3Error, RetriesExceededError) as error:
            answer = getattr(error, "response", None) or getattr(error.__context__, "response", None) or {}
            status = answer.get("ResponseMetadata", {}).get("HTTPStatusCode")
            code = re.sub(r"\W", "", str(answer.get("Error", {}).get("Code") or type(error).__name__))[:60]
            if status in (401, 403):
                raise BadInput(f"{problem}: access is refused ({code}). {_CREDENTIALS}") from None
            if status in (301, 404):
                raise BadInput(
                    f"{problem} ({code}). Check the name, the region and AWS_ENDPOINT_URL."
                ) from None
            raise Unavailable(f"{problem} ({code}). Check AWS_ENDPOINT_URL, or try again later.") from None

    def listing(self, prefix: str) -> dict[str, Stored]:
        """By whole keys, without those that stand for folders or would lead out of one."""
        with self._asking("list") as client:
            pages = client.get_paginator("list_objects_v2").paginate(Bucket=self.bucket, Prefix=prefix)
            found = (each for page in pages for each in page.get("Contents", []))
            return {
                each["Key"]: Stored(each["Size"], each["ETag"])
                for each in found
                if {"", ".", ".."}.isdisjoint(each["Key"].split("/"))
            }

    def download(self, key: str, path: Path, on_bytes: OnBytes) -> None:
        """The file appears whole."""
        with self._asking("read") as client:
            client.download_file(self.bucket, key, str(path), Callback=on_bytes)

    def read(self, name: str) -> bytes:
        with self._asking("read") as client:
            return bytes(client.get_object(Bucket=self.bucket, Key=self.prefix + name)["Body"].read())

    def upload(self, name: str, content: Path | bytes, on_bytes: OnBytes = lambda _: None) -> None:
        with self._asking("write to") as client:
            if isinstance(content, Path):
                client.upload_file(str(content), self.bucket, self.prefix + name, Callback=on_bytes)
            else:
                client.put_object(Bucket=self.bucket, Key=self.prefix + name, Body=content)

    def delete(self, name: str) -> None:
        with self._asking("delete from") as client:
            client.delete_object(Bucket=self.bucket, Key=self.prefix + name)

    def abort_uploads(self) -> None:
        """The parts that a killed upload has left are unseen, and cost money."""
        with self._asking("list the uploads to") as client:
            unfinished = client.list_multipart_uploads(Bucket=self.bucket, Prefix=self.prefix)
            for each in unfinished.get("Uploads", []):
                client.abort_multipart_upload(Bucket=self.bucket, Key=each["Key"], UploadId=each["UploadId"])
