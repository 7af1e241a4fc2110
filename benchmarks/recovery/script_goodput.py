"""The useful time of one TRL script at a kill a minute, as a job and under torchrun with its own saves."""

from benchmarks.harness import contenders, figures, slow_volume
from benchmarks.harness.contenders import ONE_THREAD
from benchmarks.harness.slow_volume import OURS
from benchmarks.recovery import goodput, script
from benchmarks.recovery.script import TORCHRUN


def measure(work, minutes=15):
    model, kills = work.random_llama("small"), goodput.moments_of_kills(seconds := 60 * minutes)

    def endure(contender):
        return goodput.endure(contender, kills, seconds) | {"saves": len(slow_volume.saves_of(contender))}

    settings = script.settings_of(work, model, goodput.TRIAL_BATCH, goodput.TOKENS)
    trial = contenders.peer(work.home / "trial", script.SCRIPT, settings, **ONE_THREAD)
    batch = goodput.batch_for_a_second(trial, goodput.TRIAL_BATCH)
    settings = script.settings_of(work, model, batch, goodput.TOKENS)
    with script.as_job(work.home / "ours", settings, nodes=1) as ours:
        work.publish(results := {OURS: endure(ours)})
    saving = settings | {"seconds_between_failures": goodput.SECONDS_BETWEEN_KILLS}
    with script.under(TORCHRUN, work.home / "peer", saving, ranks=1) as (peer, _):
        results[TORCHRUN] = endure(peer)
    return results


def report(results, on_gpu):
    lost = {who: 100 - goodput.useful(found) for who, found in results.items()}
    found = [figures.verdict("Percent useful", 100 - lost[OURS], 90)]
    if TORCHRUN in lost:
        share = lost[OURS] / lost[TORCHRUN]
        found.append(figures.verdict("Lost time, as a share of torchrun's", share, 0.2, at_most=True))
    return figures.table(goodput.HEADER, goodput.rows_of(results)), found
