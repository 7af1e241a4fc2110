"""Makes our trainer take turns. It changes nothing else."""

import torch

from benchmarks.turns import Turns
from steadytune_trainer.worker.loop import Loop


def device_peak():
    return torch.cuda.max_memory_allocated() if torch.cuda.is_initialized() else None


def install():
    turns, train = Turns(), Loop._train

    def in_turn(loop, step):
        turns.wait(step, loop.link.tick)
        result = train(loop, step)
        turns.say("done", step=step, loss=result[0]["loss"], devicePeak=device_peak())
        return result

    Loop._train = in_turn
