"""Where things are in a run folder."""

from dataclasses import dataclass
from pathlib import Path

from steadytune.errors import BadInput

FORMAT_VERSION = 1


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def record(self) -> Path:
        return self.path / "run.json"

    @property
    def holders(self) -> Path:
        return self.path / "holders"

    @property
    def attempts(self) -> Path:
        return self.path / "attempts"

    @property
    def tokens(self) -> Path:
        return self.path / "tokens"

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def events(self) -> Path:
        return self.path / "events.jsonl"

    @property
    def export(self) -> Path:
        return self.path / "model"

    @property
    def merged(self) -> Path:
        return self.path / "merged"

    @property
    def tensorboard(self) -> Path:
        return self.path / "tensorboard"

    @property
    def kernels(self) -> Path:
        return self.path / "kernels"

    @property
    def reference(self) -> Path:
        return self.path / "reference.bin"

    @property
    def earlier_metrics(self) -> Path:
        """Those of the run that this one continues."""
        return self.path / "earlier-metrics.jsonl"

    def attempt(self, number: int) -> Path:
        return self.attempts / f"{number:04}"

    def scratch(self, attempt: int) -> Path:
        return self.attempt(attempt) / "scratch"

    def check(self, field: str) -> None:
        """That a run can use it. `field` is where the user chose it."""
        if names := self.in_the_way():
            raise BadInput(
                f"{field}: {self.path} is not a run folder, and a run would overwrite its "
                f"{', '.join(names)}. Choose a new or empty folder."
            )
        folders = [self.holders, self.attempts, self.tokens, self.checkpoints, self.kernels]
        folders += [path for path in self.attempts.glob("*") if path.name.isdecimal()]
        folders += self.checkpoints.glob("step-*-attempt-*[0-9]")
        for path in (*folders, self.record, self.metrics, self.events, self.reference):
            if path.exists() and path.is_dir() != (path in folders):
                kind = "folder" if path in folders else "file"
                raise BadInput(f"{field}: {path} must be a {kind}. Restore it from a copy, or remove it.")

    def is_run(self) -> bool:
        return any(path.exists() for path in (self.record, self.attempts, self.holders))

    def in_the_way(self) -> list[str]:
        """Somebody else's files that a run here would overwrite or prune."""
        ours = (
            self.checkpoints,
            self.tokens,
            self.metrics,
            self.events,
            self.export,
            self.merged,
            self.tensorboard,
        )
        found = [path.name for path in ours if path.exists()]
        return [] if self.is_run() else found
