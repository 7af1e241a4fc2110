"""Each line of a log is stored twice: in its attempt's folder and at the top. What one has lost, the other
may have. Lines that only the top has go back to the attempts, so they outlive its next rebuilding.
"""

import heapq
from operator import itemgetter
from pathlib import Path

from steadytune.store import attempts, logs
from steadytune.store.attempts import Claim
from steadytune.store.logs import Line, Warn
from steadytune.text import counted

CARRIED_EVENTS = "carried-events.jsonl"
_OF_A_STEP = {"step", "time", "loss", "learningRate", "tokens", "gradNorm"}
_OF_THE_START = {"step", "time", "evalLoss"}


def events_before(claim: Claim, warn: Warn) -> list[Line]:
    """Of all earlier attempts. `warn` hears what was wrong."""
    folder = claim.folder
    top = logs.read_log(folder.events, logs.is_event)  # First, as a straggler writes its own log first.
    earlier = [folder.attempt(number) for number in attempts.numbers(folder) if number < claim.number]
    own, carried = (
        [line for each in earlier for line in logs.read_log(each / name, logs.is_event).lines]
        for name in (folder.events.name, CARRIED_EVENTS)
    )
    known = {line["time"] for line in own}
    carried = [line for line in carried if line["time"] not in known]
    known |= {line["time"] for line in carried}
    if lost := [line for line in top.lines if line["time"] not in known]:
        logs.append_durably(claim.path / CARRIED_EVENTS, logs.encode(lost).decode())
    _tell_repair(folder.events, len(lost), top.is_damaged and bool(own), warn)
    by_time = itemgetter("time")
    return list(heapq.merge(own, sorted(carried + lost, key=by_time), key=by_time))


def metrics_until(claim: Claim, attempt: int, step: int, warn: Warn) -> list[Line]:
    """As `logs.metrics_until`, before the top-level log is rebuilt."""
    folder = claim.folder
    own = {line["step"]: line for line in logs.metrics_until(claim, attempt, step)}
    top = logs.read_log(folder.metrics, logs.is_metrics)
    whole = {line["step"]: line for line in top.lines if line["step"] <= step and _is_whole(line)}
    if lost := {number: line for number, line in whole.items() if not _is_whole(own.get(number, {}))}:
        logs.append_durably(folder.attempt(attempt) / logs.REPAIRED, logs.encode(lost.values()).decode())
    damaged = (top.is_damaged or not all(map(_is_whole, top.lines))) and bool(own)
    _tell_repair(folder.metrics, len(lost), damaged, warn)
    return [line for _, line in sorted((own | lost).items())]


def _is_whole(line: Line) -> bool:
    if "skipped" in line:
        return "time" in line
    return line.keys() >= (_OF_THE_START if "loss" not in line and "tokens" not in line else _OF_A_STEP)


def _tell_repair(top: Path, lost: int, damaged: bool, warn: Warn) -> None:
    if lost:
        warn(
            f"The logs under attempts/ are missing or damaged. {counted(lost, 'line')} of theirs "
            f"{'was' if lost == 1 else 'were'} taken from {top.name}."
        )
    elif damaged:
        warn(f"{top.name} is missing or damaged, and is rebuilt from the logs under attempts/.")
