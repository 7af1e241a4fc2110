"""Our trainer in turns, without the gain that only some CPUs give it."""

from benchmarks.inside import stepwise
from steadytune_trainer.model.kernels import onednn


def install():
    stepwise.install()
    onednn.is_faster_on_onednn = lambda: False
