"""The useful share of wall time at a kill a minute, on a volume that takes a minute for a save."""

from benchmarks.harness import contenders, figures, slow_volume
from benchmarks.harness.contenders import ONE_THREAD
from benchmarks.harness.slow_volume import OURS, PEERS
from benchmarks.harness.work import examples_of, job, state_bytes
from benchmarks.recovery import goodput

SAVE_SECONDS = 60


def measure(work, minutes=15):
    model, rate = work.random_llama("small"), state_bytes("small") / SAVE_SECONDS
    kills = goodput.moments_of_kills(seconds := 60 * minutes)

    def spec_for(batch):
        return job(model, work.made_up_rows(model, 100 * batch, goodput.TOKENS), batch, 1, lora=False)

    def endure(contender):
        return goodput.endure(contender, kills, seconds) | {"saves": len(slow_volume.saves_of(contender))}

    trial = contenders.ours(work.home / "trial", spec_for(goodput.TRIAL_BATCH), **ONE_THREAD)
    spec = spec_for(goodput.batch_for_a_second(trial, goodput.TRIAL_BATCH))
    with slow_volume.ours(work.home / "ours", spec, rate, **ONE_THREAD) as (ours, _):
        work.publish(results := {OURS: endure(ours)})
    for number, who in enumerate(PEERS):
        with slow_volume.peer(
            who, work.home / f"peer {number}", spec, examples_of(ours), rate, **ONE_THREAD
        ) as peer:
            results[who] = endure(peer)
        work.publish(results)
    return results


def report(results, on_gpu):
    lost = {who: 100 - goodput.useful(found) for who, found in results.items()}
    return figures.table(goodput.HEADER, goodput.rows_of(results)), [
        figures.verdict("Percent useful", 100 - lost[OURS], 95),
        *(
            figures.verdict(
                f"Lost time, as a share of that of {who}", lost[OURS] / lost[who], 0.1, at_most=True
            )
            for who in PEERS
            if who in lost
        ),
    ]
