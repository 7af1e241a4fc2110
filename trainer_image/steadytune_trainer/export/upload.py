"""Copies an export to S3 or to the hub. A reader finds it there whole, or not at all."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol

from steadytune.errors import BadInput
from steadytune_trainer.export.write import ENTRY_FILES
from steadytune_trainer.hub import Tell, buckets
from steadytune_trainer.hub.selection import ORIGIN

UNFINISHED = ".steadytune-upload.json"
"""It marks a place as this run's from before the first file until after the last."""


class Destination(Protocol):
    def check(self, recipe: str | None) -> None:
        """That it can be written to. An export of a run with that `recipe` may be replaced."""

    def upload(self, folder: Path, tell: Tell) -> None:
        """It goes on from, or does again, what a killed upload has begun."""


def is_remote(address: str) -> bool:
    return bool(re.match(r"[A-Za-z][\w+.-]*://", address))


def destination(field: str, address: str) -> Destination:
    if address.startswith(buckets.SCHEME):
        return _Bucket(buckets.Place.of(field, address))
    if match := re.fullmatch(r"hf://(\w[\w.-]*/\w[\w.-]*)/?", address):
        from steadytune_trainer.hub.uploads import Repository  # Its client is slow to import.

        return Repository(field, match[1])
    raise BadInput(f"{field}: write s3://bucket/path or hf://owner/name. No other scheme can be uploaded to.")


class _Bucket:
    """No object store moves several objects at once. So the files by which a reader knows a model go last."""

    def __init__(self, place: buckets.Place) -> None:
        self._place = place

    def _names(self) -> dict[str, int]:
        listed = self._place.listing(self._place.prefix).items()
        return {key.removeprefix(self._place.prefix): each.size for key, each in listed}

    def _origin(self, names: dict[str, int]) -> dict[str, Any]:
        for name in (each for each in (UNFINISHED, ORIGIN) if each in names):
            with suppress(ValueError, TypeError):
                return dict(json.loads(self._place.read(name)))
        return {}

    def check(self, recipe: str | None) -> None:
        names, probe = self._names(), ".steadytune-probe"
        if names.keys() - {probe} and not (recipe and self._origin(names).get("recipe") == recipe):
            raise BadInput(
                f"{self._place.field}: {self._place} holds other files than an export of this run. Remove "
                "them, or name another place."
            )
        self._place.upload(probe, b"")
        self._place.delete(probe)

    def upload(self, folder: Path, tell: Tell) -> None:
        place, origin = self._place, (folder / ORIGIN).read_bytes()
        paths = {str(path.relative_to(folder)): path for path in sorted(folder.rglob("*")) if path.is_file()}
        sizes, there = {name: path.stat().st_size for name, path in paths.items()}, self._names()
        before = self._origin(there)
        same = before == json.loads(origin)
        if not same:  # The marker changes only once nothing is left of the other export.
            place.upload(UNFINISHED, json.dumps(before or {"recipe": json.loads(origin)["recipe"]}).encode())
            old = there.keys() & {*ENTRY_FILES, *before.get("files", ()), *paths}
            for name in sorted(old, key=lambda each: each not in ENTRY_FILES):
                place.delete(name)
            place.upload(UNFINISHED, origin)
        with suppress(BadInput):  # That takes rights which the upload does not.
            place.abort_uploads()
        missing = [name for name in paths if not (same and there.get(name) == sizes[name])]
        show = buckets.byte_counter(f"Uploading to {place}", sum(sizes[name] for name in missing), tell)
        for name in sorted(missing, key=lambda each: (each in ENTRY_FILES, each == ORIGIN)):
            place.upload(name, paths[name], show)
        place.delete(UNFINISHED)
