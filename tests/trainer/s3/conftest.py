"""A real S3 server on loopback: SeaweedFS, with one user."""

import itertools
import json
import os
import socket
import subprocess
import uuid
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

import pytest
from huggingface_hub import constants

from tests.manual import REPOSITORY
from tests.runs import wait_for

WEED = REPOSITORY / "build/seaweedfs/bin/weed"
KEY, SECRET = "AKIDOFTHETEST", "secret-of-the-test"


class Bucket:
    def __init__(self, url, home):
        import boto3

        self.name, self._home = f"b{uuid.uuid4().hex}", home
        self.variables = {"AWS_ENDPOINT_URL": url, "AWS_ACCESS_KEY_ID": KEY, "AWS_SECRET_ACCESS_KEY": SECRET}
        self.variables |= {
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_MAX_ATTEMPTS": "2",
            "NO_PROXY": "127.0.0.1",
        }
        self.client = boto3.client(
            "s3", endpoint_url=url, aws_access_key_id=KEY, aws_secret_access_key=SECRET
        )

    def __truediv__(self, key):
        return f"s3://{self.name}/{key}"

    def put(self, key, path):
        for each in Path(path).iterdir() if Path(path).is_dir() else [Path(path)]:
            name = f"{key}/{each.name}" if Path(path).is_dir() else key
            self.client.put_object(Bucket=self.name, Key=name, Body=each.read_bytes())
        return self / key

    def content(self, prefix):
        listed = self.client.list_objects_v2(Bucket=self.name, Prefix=f"{prefix}/").get("Contents", [])
        read = partial(self.client.get_object, Bucket=self.name)
        return {n["Key"].removeprefix(f"{prefix}/"): read(Key=n["Key"])["Body"].read() for n in listed}

    def reach(self, then=None, **changes):
        """For a forked rank."""
        return partial(_use, self.variables | changes, self._home, then)


def _use(variables, home, then):
    os.environ.update(variables)
    constants.HF_HOME = str(home)
    if then:
        then()


def _free_ports(count):
    with ExitStack() as stack:
        return [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)
        ]


@pytest.fixture(scope="session")
def s3_url(tmp_path_factory):
    if not WEED.exists():
        pytest.skip("needs SeaweedFS in build/seaweedfs")
    home, credentials = tmp_path_factory.mktemp("s3"), [{"accessKey": KEY, "secretKey": SECRET}]
    user = {"name": "test", "credentials": credentials, "actions": ["Admin", "Read", "Write", "List"]}
    (home / "users.json").write_text(json.dumps({"identities": [user]}))
    names = itertools.product(("s3", "master", "volume", "filer"), ("port", "port.grpc"))
    ports = dict(zip(map(".".join, names), _free_ports(8), strict=True))
    command = [
        WEED,
        "server",
        "-ip=127.0.0.1",
        "-ip.bind=127.0.0.1",
        f"-dir={home}",
        "-master.telemetry=false",
    ]
    command += ["-s3", f"-s3.config={home}/users.json", "-s3.port.iceberg=0", "-volume.max=500"]
    command += ["-master.volumeSizeLimitMB=64", *(f"-{name}={port}" for name, port in ports.items())]
    with (home / "log").open("w") as log:
        server = subprocess.Popen(command, cwd=home, stdout=log, stderr=log)

    def listens():
        assert server.poll() is None, (home / "log").read_text()
        with suppress(ConnectionError), socket.create_connection(("127.0.0.1", ports["s3.port"])):
            return True

    try:
        wait_for(listens, "the S3 server")
        yield f"http://127.0.0.1:{ports['s3.port']}"
    finally:
        server.kill()
        server.wait()


@pytest.fixture
def bucket(s3_url, tmp_path, monkeypatch):
    """This process reaches it too."""
    bucket = Bucket(s3_url, tmp_path / "cache")
    bucket.client.create_bucket(Bucket=bucket.name)
    for name, value in bucket.variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(constants, "HF_HOME", str(tmp_path / "cache"))
    return bucket
