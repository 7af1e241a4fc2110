"""What the hub says about one commit of a model.

Like `from_pretrained`, this needs only `/NAME/resolve/REVISION/FILE`, which is all that some mirrors serve.
The model's info saves guessing the files' names, and is done without if it fails.
"""

from collections.abc import Iterable
from contextlib import suppress

from huggingface_hub import HfFileMetadata, constants, get_hf_file_metadata, hf_hub_url, model_info
from huggingface_hub.errors import HfHubHTTPError, RepositoryNotFoundError

from steadytune import spec
from steadytune_trainer.hub.cache import Sizes, is_commit
from steadytune_trainer.hub.client import in_parallel, status_of
from steadytune_trainer.hub.retries import Fault, Patience
from steadytune_trainer.hub.selection import CONFIG


def look_up(name: str, revision: str, file: str = CONFIG) -> HfFileMetadata:
    url = hf_hub_url(name, file, revision=revision)
    return get_hf_file_metadata(url, timeout=constants.HF_HUB_ETAG_TIMEOUT)


def look_up_optional(name: str, revision: str, file: str) -> HfFileMetadata | None:
    """None if the hub lacks the file. Another one must have shown that we have access."""
    try:
        return look_up(name, revision, file)
    except HfHubHTTPError as error:
        # An object store answers 403 for what it lacks.
        if isinstance(error, RepositoryNotFoundError) or status_of(error) not in (403, 404):
            raise
        return None


def commit_of(name: str, revision: str, file: str = CONFIG) -> str:
    commit = look_up(name, revision, file).commit_hash
    if not (commit and is_commit(commit)):
        raise Fault("its answer names no commit, so HF_ENDPOINT is no hub", passing=False)
    return commit


class Remote:
    def __init__(self, model: spec.Model, commit: str) -> None:
        self._model, self._commit = model, commit
        self.revision = commit
        """What to ask for. Some mirrors know a commit only by the name of its branch."""
        try:
            look_up(model.name, commit)
        except HfHubHTTPError as error:
            if status_of(error) != 404 or look_up(model.name, model.revision).commit_hash != commit:
                raise
            self.revision = model.revision

    def listing(self) -> list[str]:
        """Empty if the hub has none."""
        name, revision = self._model.name, self._model.revision
        for asked in dict.fromkeys((self._commit, revision, None)):
            with suppress(HfHubHTTPError, ValueError, TypeError, KeyError):
                info = model_info(name, revision=asked)
                if info.sha == self._commit:
                    return [each.rfilename for each in info.siblings or []]
        return []

    def sizes(self, names: Iterable[str], patience: Patience) -> Sizes:
        """Of those files that the hub has."""
        found: Sizes = {}

        def ask(name: str) -> None:
            if not (file := look_up_optional(self._model.name, self.revision, name)):
                return
            if file.commit_hash != self._commit:
                raise Fault(f"it has {name} of another commit than {self._commit:.12}", passing=False)
            found[name] = file.size

        in_parallel(patience, ask, names)
        return found
