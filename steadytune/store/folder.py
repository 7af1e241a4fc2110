"""Where things are in a run folder."""

from pathlib import Path

from steadytune.errors import BadInput

FORMAT_VERSION = 1


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.record = path / "run.json"
        self.holders = path / "holders"
        self.attempts = path / "attempts"
        self.tokens = path / "tokens"
        self.checkpoints = path / "checkpoints"
        self.metrics = path / "metrics.jsonl"
        self.events = path / "events.jsonl"
        self.export = path / "model"
        self.merged = path / "merged"
        self.tensorboard = path / "tensorboard"
        self.kernels = path / "kernels"
        self.reference = path / "reference.bin"
        self.earlier_metrics = path / "earlier-metrics.jsonl"
        """Those of the run that this one continues."""

    def attempt(self, number: int) -> Path:
        return self.attempts / f"{number:04}"

    def scratch(self, attempt: int) -> Path:
        return self.attempt(attempt) / "scratch"

    def check(self, field: str) -> None:
        """That a run can use it. `field` is where the user chose it."""
        # Somebody else's files that a run here would overwrite or prune.
        ours = [self.checkpoints, self.tokens, self.metrics, self.events]
        ours += [self.export, self.merged, self.tensorboard]
        names = [path.name for path in ours if path.exists()]
        if names and not self.is_run():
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
