"""What the operator and the trainer share: the spec, the run folder and the recovery policy.

It also has the Python interface: `run` and `open_run`.
"""

from steadytune.api import Run, open_run, run
from steadytune.errors import BadInput, RunFailed

__all__ = ["BadInput", "Run", "RunFailed", "open_run", "run"]
__version__ = "0.1.0"
