"""The page's pictures. Each is None if the run has nothing to draw in it."""

from collections.abc import Callable, Sequence
from statistics import fmean, median
from xml.etree.ElementTree import Element

from steadytune.events import EventType
from steadytune.status.job import describe_part
from steadytune.units import show_seconds
from steadytune_trainer.report.history import LoggedStep, RunHistory
from steadytune_trainer.report.markup import tag
from steadytune_trainer.report.plot import COLUMNS, Axis, Plot, Point, legend
from steadytune_trainer.report.timeline import Timeline

FLAGGED_FAILURES = 50


def series(steps: list[LoggedStep], value: Callable[[LoggedStep], float | None]) -> list[Point]:
    """Without what is not finite, or is too large to scale."""
    return [(each.step, y) for each in steps if (y := value(each)) is not None and abs(y) < 1e30]


def loss(history: RunHistory) -> Element | None:
    trained, held_out = series(history.steps, lambda s: s.loss), series(history.steps, lambda s: s.eval_loss)
    if not trained:
        return None
    earlier = series(history.earlier_steps, lambda s: s.loss)
    steps = Axis((earlier or [(history.steps[0].step, 0)])[0][0] - 1, history.steps[-1].step, whole=True)
    plot = Plot("Loss by step", steps, Axis.around([y for _, y in earlier + trained + held_out]))
    keys = {"training": "loss (mean and range)" if len(trained) > 2 * COLUMNS else "loss"}
    failures = [failure for _, failure in history.failures]
    alarms = history.events(EventType.LOSS_SPIKE, EventType.ZERO_GRADIENT, EventType.SKIPPED)
    marks = [("failure", "failure", failures), ("redone", "a step that went wrong", alarms)]
    for style, key, events in marks:
        for event in events[-FLAGGED_FAILURES:]:
            if event.details.step and event.details.step <= history.steps[-1].step:
                plot.rule(style, event.details.step)
                keys[f"{style}.dashed"] = key
    if earlier:
        plot.line("earlier", earlier + trained[:1])
        keys["earlier"] = "the run that it continues"
    plot.line("training", trained)
    if held_out:
        plot.line("evaluating", held_out)
        plot.dots("evaluating", held_out)
        keys["evaluating"] = "evaluation loss"

    def describe(column: Sequence[Point]) -> str:
        evaluated = [y for x, y in held_out if column[0][0] <= x <= column[-1][0]]
        return _describe(column) + (f", evaluation {evaluated[-1]:.4g}" if evaluated else "")

    plot.readouts(trained, describe)
    return tag("figure.tall", plot.svg, legend(keys))


def curve(history: RunHistory, title: str, value: Callable[[LoggedStep], float | None]) -> Element | None:
    if not (points := series(history.steps, value)):
        return None
    steps = Axis(history.steps[0].step - 1, history.steps[-1].step, whole=True)
    plot = Plot(f"{title} by step", steps, Axis.around([0, *(y for _, y in points)]))
    plot.line("training", points)
    plot.readouts(points, _describe)
    return tag("figure", tag("figcaption", title), plot.svg)


def progress(history: RunHistory, timeline: Timeline) -> Element | None:
    """Each attempt's steps against the time, so that a failure shows as a fall back to a checkpoint."""
    if not timeline.length:
        return None
    highest = max((each.step for attempt in history.attempts for each in attempt.steps), default=1)
    plot = Plot("Steps by time", Axis.of_time(timeline.length), Axis.around([0, highest], whole=True))
    keys = {"training": "an attempt's steps", "save.round": "checkpoint"}
    for part in ("starting", "recovering", "redone", "blocked", "exporting"):
        if spans := [each for each in timeline.spans if each.part == part]:
            plot.shade(part, ((each.elapsed, timeline.elapsed(each.until)) for each in spans))
            keys[f"{part}.faint"] = describe_part(part)
    for span in timeline.spans[:-1]:
        if span.part == "paused":
            plot.rule("paused", span.elapsed)
            keys["paused.dashed"] = "a pause, cut out"
    for attempt in history.attempts:
        some = attempt.steps[:: len(attempt.steps) // COLUMNS + 1] + attempt.steps[-1:]
        points = [(timeline.elapsed(each.time), each.step) for each in some]
        if points and (start := attempt.last(EventType.START)):
            points.insert(0, (timeline.elapsed(start.time), start.details.step or 0))
        plot.outline("training", points)
    saves = [
        (timeline.elapsed(each.time), each.details.step or 0) for each in history.events(EventType.COMMIT)
    ]
    plot.dots("save", (each for each in saves if each[1] <= highest))
    for number, (_, failure) in list(enumerate(history.failures, 1))[-FLAGGED_FAILURES:]:
        plot.rule("failure", x := timeline.elapsed(failure.happened))
        plot.flag(x, str(number), failure.details.kind, f"failure-{number}")
        keys["failure.round"] = "failure"
    return tag("figure.tall", plot.svg, legend(keys))


def size(history: RunHistory, timeline: Timeline) -> Element | None:
    """The nodes that trained, against the time. Only if their number has changed."""
    points: list[Point] = []
    for attempt in history.attempts:
        if (start := attempt.last(EventType.START)) and (nodes := start.details.nodes):
            since, until = timeline.elapsed(start.time), timeline.elapsed(attempt.last_sign)
            points += [(since, 0), (since, nodes), (until, nodes), (until, 0)]
    if len({nodes for _, nodes in points}) <= 2 or not timeline.length:
        return None
    plot = Plot(
        "Nodes by time", Axis.of_time(timeline.length), Axis.around([y for _, y in points], whole=True)
    )
    plot.outline("training", points)
    return tag("figure", tag("figcaption", "Nodes in training"), plot.svg)


def time_split(timeline: Timeline) -> Element | None:
    parts = {part: value for part, value in timeline.split.parts.items() if value >= 0.0005}
    paused = parts.pop("paused", 0)
    if not (total := sum(parts.values())):
        return None
    bar = tag("div.bar", *(tag(f"i.{part}", style=f"flex:{n / total:.5f}") for part, n in parts.items()))
    rows = []
    for part, n in parts.items():
        amounts = tag("b", show_seconds(n)), tag("span", f"{n / total:.1%}")
        rows.append(tag("li", tag(f"i.{part}"), describe_part(part), *amounts))
    besides = f", besides {show_seconds(paused)} paused" if paused else ""
    note = (
        f"{show_seconds(total)} in all{besides}. "
        "Worked out from the logs: it begins with the first attempt, and an evaluation counts as the time "
        "by which its step outlasted a usual one."
    )
    return tag("figure", bar, tag("ul.legend.split", *rows), tag("p.note", note))


def saves(history: RunHistory) -> Element | None:
    commits = sorted(history.events(EventType.COMMIT), key=lambda each: each.details.step or 0)
    costs = [(each.details.step or 0, each.details.timings) for each in commits]
    if not (costs := [each for each in costs if 0 < each[1].commit_seconds < 1e9]):
        return None
    committed = [(step, cost.commit_seconds) for step, cost in costs]
    blocked = [(step, min(abs(cost.blocked_seconds), 1e9)) for step, cost in costs]
    figures = _cost("Until committed", "save", committed), _cost("Training blocked", "blocked", blocked)
    return tag("div.pair", *figures)


def _cost(title: str, style: str, points: Sequence[Point]) -> Element:
    values = [y for _, y in points]
    unit, size = (" ms", 0.001) if max(values) < 1 else (" s", 1)
    x = Axis(0, points[-1][0], whole=True)
    plot = Plot(f"{title}, by step", x, Axis.around([0, max(values) / size], unit=unit))
    plot.dots(style, ((step, y / size) for step, y in points))
    plot.readouts(points, lambda column: _describe(column, show_seconds))
    facts = f" median {show_seconds(median(values))}, longest {show_seconds(max(values))}"
    return tag("figure", tag("figcaption", title, tag("span.note", facts)), plot.svg)


def _describe(column: Sequence[Point], show: Callable[[float], str] = "{:.4g}".format) -> str:
    value = show(fmean(y for _, y in column))
    first, last = column[0][0], column[-1][0]
    return f"step {first:,}: {value}" if first == last else f"steps {first:,} to {last:,}: mean {value}"
