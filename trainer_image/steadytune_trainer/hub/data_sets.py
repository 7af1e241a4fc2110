"""Pins a data set to a commit, fills the cache with its files, and words what the hub refuses."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import datasets
from datasets.exceptions import DatasetNotFoundError
from huggingface_hub import dataset_info
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError, RevisionNotFoundError

from steadytune.errors import BadInput, did_you_mean
from steadytune.text import printable
from steadytune_trainer.hub import Tell
from steadytune_trainer.hub.cache import CachedCommit, Sizes
from steadytune_trainer.hub.client import connected, unavailable
from steadytune_trainer.hub.downloads import Downloads
from steadytune_trainer.hub.retries import Fault, Patience, configured_patience

_TOKEN = "HF_TOKEN (in a cluster, spec.model.tokenSecret)"
_OTHER_WAY = "copy its files to the volume and name those"


class HubDataSet:
    def __init__(self, name: str, revision: str, pinned: str | None, field: str, tell: Tell) -> None:
        """`pinned` is the commit that the run began with, and `field` is where the job names the data set."""
        self._name, self._revision, self._pinned = name, pinned or revision, pinned
        self._field, self._tell, self._seconds = field, tell, configured_patience()
        with self._asking(Patience(name, self._seconds, tell), known_hub=bool(pinned)):
            info = dataset_info(name, revision=self._revision)
        self.commit = str(info.sha)
        self.files = [file.rfilename for file in info.siblings or []]

    def splits(self, subset: str | None, subset_field: str) -> dict[str, list[str]]:
        """The files of each split, as `datasets` would load them."""
        datasets.disable_progress_bars()
        # That count goes to another host, which may be out of reach, and would be waited for like the hub.
        datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
        address = f"hf://datasets/{self._name}"  # A bare name could also be a local folder.
        with self._asking(Patience(self._name, self._seconds, self._tell)):
            try:
                builder = datasets.load_dataset_builder(address, subset, revision=self.commit)
            except ValueError:
                subsets = datasets.get_dataset_config_names(address, revision=self.commit)
                if subset in subsets or (not subset and len(subsets) == 1):
                    raise
                problem = f"has no subset {subset}" if subset else "has several subsets"
                hint = printable(did_you_mean(subset or "", subsets), 500)
                raise BadInput(f"{subset_field}: {self._name} {problem}. {hint}") from None
            return {
                str(split): [url.partition(f"@{self.commit}/")[2] for url in urls]
                for split, urls in builder.config.data_files.items()
            }

    def fill(self, names: list[str]) -> Path:
        """The folder that then holds these files."""
        cached, wanted = CachedCommit(self._name, self.commit, "dataset"), Sizes.fromkeys(names)
        if cached.missing(wanted):
            downloads = Downloads(cached, self._tell)
            with downloads.turn(lambda: wanted), self._asking(patience := downloads.patience(self._seconds)):
                downloads.fetch(wanted, self.commit, patience)
        return cached.path

    @contextmanager
    def _asking(self, patience: Patience, known_hub: bool = True) -> Iterator[None]:
        try:
            with connected(patience, self._explain, known_hub):
                yield
        except Fault as fault:
            problem = f"{self._field}: the hub did not supply {self._name}"
            if fault.passing or self._pinned:
                raise unavailable(problem, fault, _OTHER_WAY) from None
            raise BadInput(f"{problem} ({fault}). Check the name and the network, or {_OTHER_WAY}.") from None

    def _explain(self, error: Exception) -> BadInput | None:
        field, name = self._field, self._name
        # `datasets` turns the first into the second.
        if isinstance(error, GatedRepoError | DatasetNotFoundError):
            return BadInput(f"{field}: {name} is gated. Accept its terms on the hub, and set {_TOKEN}.")
        if isinstance(error, RevisionNotFoundError):
            return BadInput(
                f"{field}: {name} has no revision {self._revision}. Name a branch, tag or commit."
            )
        if isinstance(error, RepositoryNotFoundError):
            return BadInput(
                f"{field}: the hub has no data set {name}. Check the name; a private one needs {_TOKEN}."
            )
        return None
