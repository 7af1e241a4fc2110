"""The recovery policy: a pure function from what is observed to what should be done.

The operator drives it with pods and `steadytune run` with local processes, which it also calls pods.
"""

from steadytune.recovery.decide import decide
from steadytune.recovery.world import Decision, Job, Notice, Obstacle, Pod, PodState

__all__ = ["Decision", "Job", "Notice", "Obstacle", "Pod", "PodState", "decide"]
