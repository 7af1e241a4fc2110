"""Makes our trainer take turns. It changes nothing else."""

from benchmarks.harness.turns import Turns
from steadytune_trainer.train.loop import Loop


def install():
    turns, train = Turns(), Loop._train

    def in_turn(loop, step):
        turns.wait(step, loop.link.tick)
        result = train(loop, step)
        turns.done(step, flopsPerSecond=loop.progress.flops_per_second)
        turns.say("learned", step=step, loss=result[0]["loss"], gradNorm=result[0]["gradNorm"])
        return result

    Loop._train = in_turn
    turns.wait(0)
