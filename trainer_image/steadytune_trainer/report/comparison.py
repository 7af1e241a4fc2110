"""One page for several runs: their curves together, and the settings in which they differ."""

import json
import os
from collections.abc import Callable, Iterator
from xml.etree.ElementTree import Element

from steadytune.records import flatten
from steadytune.spec import JobSpec
from steadytune_trainer.report import charts, page
from steadytune_trainer.report.history import LoggedStep, RunHistory
from steadytune_trainer.report.markup import table, tag
from steadytune_trainer.report.plot import Axis, Plot, legend
from steadytune_trainer.report.timeline import Timeline

MOST_RUNS = 16
"""Eight colours, solid and dashed."""


def render(histories: list[RunHistory], now: float) -> str:
    paths = [each.folder.path.resolve() for each in histories]
    top = os.path.commonpath([path.parent for path in paths])
    runs = {os.path.relpath(path, top): each for path, each in zip(paths, histories, strict=True)}
    title = f"{len(runs)} runs"
    return page.document(
        title,
        now,
        tag("header", tag("h1", title), tag("p.note", f"In {top}")),
        page.section("Results", _results(runs)),
        page.section("Settings that differ", _differences(runs)),
        page.section("Loss", _curves(runs, "Loss", lambda step: step.loss)),
        page.section(
            "Evaluation loss", _curves(runs, "Evaluation loss", lambda step: step.eval_loss, dots=True)
        ),
        page.section("Learning rate", _curves(runs, "Learning rate", lambda step: step.learning_rate)),
        page.section("Gradient norm", _curves(runs, "Gradient norm", lambda step: step.grad_norm)),
    )


def _results(runs: dict[str, RunHistory]) -> Element:
    found = {
        name: {
            title: f"{value} ({note})" if title == "Alarms" and note else value
            for title, value, note in page.figures(each, Timeline(each.attempts))
        }
        for name, each in runs.items()
    }
    titles = list(dict.fromkeys(title for each in found.values() for title in each))
    rows = (
        [name, runs[name].state, *(each.get(title, "-") for title in titles)] for name, each in found.items()
    )
    return table(["Run", "State", *("Last loss" if each == "Loss" else each for each in titles)], rows)


def _differences(runs: dict[str, RunHistory]) -> Element:
    settings = [dict(_settings(each)) for each in runs.values()]
    fields = sorted({field for each in settings for field in each})
    rows = [[field, *(each.get(field, "-") for each in settings)] for field in fields]
    differing = [row for row in rows if len(set(row[1:])) > 1]
    return table(["Field", *runs], differing) if differing else tag("p", "All have the same settings.")


def _settings(history: RunHistory) -> Iterator[tuple[str, str]]:
    if history.record:
        plain = history.record.spec.plain()
        if isinstance(history.record.spec, JobSpec):
            plain["training"]["learningRate"] = history.record.spec.peak_learning_rate
        for field, value in flatten(plain):
            yield field, value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _curves(
    runs: dict[str, RunHistory], title: str, value: Callable[[LoggedStep], float | None], dots: bool = False
) -> Element | None:
    styles = {name: f"run{n % 8}{'.broken' if n >= 8 else ''}" for n, name in enumerate(runs)}
    lines = {name: points for name, each in runs.items() if (points := charts.series(each.steps, value))}
    if not lines:
        return None
    steps, values = zip(*(point for points in lines.values() for point in points), strict=True)
    plot = Plot(f"{title} by step", Axis(max(0, min(steps) - 1), max(steps), whole=True), Axis.around(values))
    for name, points in lines.items():
        plot.line(styles[name], points)
        if dots:
            plot.dots(styles[name].partition(".")[0], points)
    return tag("figure.tall", plot.svg, legend({styles[name]: name for name in lines}))
