"""Puts a folder on the hub, as one commit."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase
from pathlib import Path

import psutil
from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi

from steadytune.errors import BadInput
from steadytune.units import show_bytes
from steadytune_trainer.hub import Tell
from steadytune_trainer.hub.client import connected, status_of, unavailable
from steadytune_trainer.hub.downloads import repeating
from steadytune_trainer.hub.retries import Fault, Patience, configured_patience
from steadytune_trainer.hub.selection import ADAPTER_CONFIG, CONFIG

# Left from an earlier export, these would be loaded in place of the new files or beside them.
_SUPERSEDED = ("*.safetensors", "*.safetensors.index.json", CONFIG, ADAPTER_CONFIG)
_COMMIT_MESSAGE = "Upload an export of steadytune"


class Repository:
    def __init__(self, field: str, name: str) -> None:
        self._field, self._name = field, name

    def check(self, recipe: str | None) -> None:
        """A new repository is private. One that exists keeps its history, so nothing is lost there."""
        with self._asking(lambda _: None) as hub:
            hub.create_repo(self._name, private=True, exist_ok=True)
            hub.auth_check(self._name, write=True)

    def upload(self, folder: Path, tell: Tell) -> None:
        paths = {str(path.relative_to(folder)): path for path in sorted(folder.rglob("*")) if path.is_file()}
        with self._asking(tell) as hub, repeating(self._progress(tell)):
            old = [name for name in hub.list_repo_files(self._name) if name not in paths and "/" not in name]
            superseded = [name for name in old if any(fnmatchcase(name, each) for each in _SUPERSEDED)]
            deletions = [CommitOperationDelete(name) for name in superseded]
            additions = [CommitOperationAdd(name, path) for name, path in paths.items()]
            hub.create_commit(self._name, deletions + additions, commit_message=_COMMIT_MESSAGE)

    def _progress(self, tell: Tell) -> Callable[[], None]:
        """The library tells nothing, but it reads the files as it hashes and sends them."""
        first = last = psutil.Process().io_counters().read_chars

        def show() -> None:
            nonlocal last
            if (now := psutil.Process().io_counters().read_chars) > last + 2**20:
                last = now
                tell(f"Uploading to {self._name}: {show_bytes(now - first)} read so far.")

        return show

    @contextmanager
    def _asking(self, tell: Tell) -> Iterator[HfApi]:
        try:
            with connected(Patience(self._name, configured_patience(), tell), self._explain, known_hub=False):
                yield HfApi()
        except Fault as fault:
            problem = f"{self._field}: the hub did not take {self._name}"
            raise unavailable(problem, fault, "upload the export yourself") from None

    def _explain(self, error: Exception) -> BadInput | None:
        if status_of(error) not in (401, 403, 404):
            return None
        return BadInput(
            f"{self._field}: the hub refuses to write to {self._name} (status {status_of(error)}). Give a "
            "token that may write there in spec.model.tokenSecret (in a local run: HF_TOKEN)."
        )
