"""What the operator and the trainer share: the spec, the run folder and the recovery policy.

It also has the Python interface: `run`, `open_run` and `protect`.
"""

from steadytune.api import Run, open_run, run
from steadytune.errors import BadInput, RunFailed
from steadytune.protection import Protected, protect

__all__ = ["BadInput", "Protected", "Run", "RunFailed", "open_run", "protect", "run"]
__version__ = "0.1.0"
