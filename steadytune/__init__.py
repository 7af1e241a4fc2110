"""What the operator and the trainer share: the spec, the run folder and the recovery policy."""

__version__ = "0.1.0"
