"""Copies of what a job reads from S3. Each state of a source gets its own folder, which never changes."""

import json
import os
from contextlib import suppress
from pathlib import Path

from huggingface_hub import constants

from steadytune.records import digest
from steadytune.store import files
from steadytune_trainer.hub import Tell
from steadytune_trainer.hub.buckets import Place, Stored, byte_counter
from steadytune_trainer.hub.errors import Unavailable

Listing = dict[str, Stored]


def _home() -> Path:
    return Path(constants.HF_HOME).resolve() / "steadytune-s3"


def _home_of(place: Place) -> Path:
    endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
    return _home() / digest([endpoint, str(place)])


def survey(place: Place, prefix: str, tell: Tell) -> Listing:
    """While S3 is down, the last listing serves, so that a restart does not depend on it."""
    last = _home_of(place) / "listing.json"
    try:
        listing = place.listing(prefix)
    except Unavailable:
        with suppress(FileNotFoundError, ValueError):
            listing = {key: Stored(*each) for key, each in json.loads(last.read_bytes()).items()}
            tell(f"Using {place} from the cache, as S3 does not answer.")
            return listing
        raise
    last.parent.mkdir(parents=True, exist_ok=True)
    files.publish(last, json.dumps(listing).encode())
    return listing


def fill(place: Place, state: Listing, wanted: list[str], tell: Tell) -> Path:
    """Returns the folder that stands for the bucket. `state` is all of the source, and has the `wanted`."""
    folder = _home_of(place) / digest(state) / place.bucket
    missing = [key for key in wanted if not _has(folder / key, state[key])]
    show = byte_counter(f"Downloading {place}", sum(state[key].size for key in missing), tell)
    for key in missing:
        (folder / key).parent.mkdir(parents=True, exist_ok=True)
        place.download(key, folder / key, show)
        if place.listing(key).get(key) != state[key]:
            (folder / key).unlink(missing_ok=True)
            raise Unavailable(f"{place.field}: {place} changed while it was being read. Try again.")
        files.sync(folder / key)
    return folder


def identity(path: Path) -> Path:
    """The same for all copies of an object, and for all names of a file."""
    real = path.resolve()
    return Path(*real.relative_to(_home()).parts[2:]) if real.is_relative_to(_home()) else real


def _has(path: Path, stored: Stored) -> bool:
    return path.is_file() and path.stat().st_size == stored.size
