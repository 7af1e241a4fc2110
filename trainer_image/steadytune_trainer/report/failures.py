"""Each failure: its first cause, what it cost, and the traceback or stacks of the rank that is named."""

from contextlib import suppress
from xml.etree.ElementTree import Element

from steadytune.events import EventType
from steadytune.status.job import PLACE_FIELDS
from steadytune.text import counted
from steadytune.units import show_seconds
from steadytune_trainer.report.history import LoggedAttempt, LoggedEvent, RunHistory
from steadytune_trainer.report.markup import moment, tag
from steadytune_trainer.report.timeline import is_recovery

TRACED_FAILURES = 50
TRACE_CHARACTERS = 16_000


def cards(history: RunHistory) -> list[Element]:
    found = []
    for number, (attempt, failure) in enumerate(history.failures, 1):
        facts = failure.details
        place = {name: getattr(facts, name) for name in PLACE_FIELDS}
        where = "".join(f", {name} {value}" for name, value in place.items() if value is not None)
        recent = number > len(history.failures) - TRACED_FAILURES
        found.append(
            tag(
                "article",
                tag("h3", tag("span.number", str(number)), facts.kind),
                tag("p.note", f"{moment(failure.happened)} UTC, attempt {attempt.number}{where}"),
                tag("p.cause", facts.message or failure.message),
                tag("p", _cost(history, attempt, failure)),
                *(_traces(history, attempt, facts.rank) if recent else []),
                id=f"failure-{number}",
            )
        )
    return found


def _cost(history: RunHistory, attempt: LoggedAttempt, failure: LoggedEvent) -> str:
    later = (each for each in history.attempts if each.number > attempt.number)
    for following in later:
        if start := following.last(EventType.START):
            resumed = following.first_step or 0
            lost = sum(step.step > resumed for step in attempt.steps)
            when = show_seconds(max(0, start.time - failure.happened))
            how = f"Training went on {when} later" if is_recovery(attempt, following) else "It was run again"
            preposition = "on" if start.details.source == "volume" else "in"
            place = f" {preposition} {following.source}" if following.source else ""
            return f"{how}, from step {resumed:,}{place}, with {counted(lost, 'step')} to redo."
    return "Training has not gone on since."


def _traces(history: RunHistory, attempt: LoggedAttempt, rank: int | None) -> list[Element]:
    found = []
    for kind in ("traceback", "stacks"):
        path = history.folder.attempt(attempt.number) / f"rank-{rank}.{kind}.txt"
        name = path.relative_to(history.folder.path)
        with suppress(OSError):
            # The page gets passed on, so a link must not bring another file into it.
            if path.resolve() == history.folder.path.resolve() / name:
                text, half = path.read_text(errors="replace"), TRACE_CHARACTERS // 2
                text = text if len(text) <= 2 * half else f"{text[:half]}\n[...]\n{text[-half:]}"
                found.append(tag("details", tag("summary", str(name)), tag("pre", text)))
    return found
