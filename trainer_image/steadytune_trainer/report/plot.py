"""A chart in SVG that stretches to any width without a script. Its size does not grow with its points."""

import math
from collections.abc import Callable, Iterable, Sequence
from itertools import groupby, pairwise
from statistics import fmean
from xml.etree.ElementTree import Element

from steadytune_trainer.report.markup import tag

Point = tuple[float, float]

COLUMNS = 400
"""A line of more points is drawn as the mean of each column, within its range."""
READOUTS = 80
_TICKS = 6
_TIME_UNITS = (("d", 86400), ("h", 3600), ("min", 60), ("s", 1))


class Axis:
    def __init__(self, low: float, high: float, unit: str = "", size: float = 1, whole: bool = False) -> None:
        """Ticks are round numbers of a `unit` of that `size`."""
        if high - low <= max(abs(high) * 1e-4, 1e-30):
            high = low + (abs(low) / 10 if abs(low) > 1e-30 and not whole else 1)
        rough = max((high - low) / size / _TICKS, whole)
        power = 10.0 ** math.floor(math.log10(rough))
        self._gap = next(each * power for each in (1, 2, 5, 10, 20) if each * power >= rough) * size
        self.low, self.high, self._unit, self._size = low, high, unit, size

    @classmethod
    def around(cls, values: Sequence[float], whole: bool = False, unit: str = "") -> "Axis":
        axis = cls(min(values), max(values), unit, whole=whole)
        axis.low = math.floor(axis.low / axis._gap) * axis._gap
        axis.high += (axis.high - axis.low) * 0.04
        return axis

    @classmethod
    def of_time(cls, seconds: float) -> "Axis":
        unit, size = next((each for each in _TIME_UNITS if seconds >= 3 * each[1]), _TIME_UNITS[-1])
        return cls(0, seconds, f" {unit}", size)

    def percent(self, value: float) -> float:
        return round(100 * (value - self.low) / (self.high - self.low), 2)

    def ticks(self) -> Iterable[tuple[float, str]]:
        for number in range(math.ceil(self.low / self._gap - 1e-9), math.floor(self.high / self._gap) + 1):
            value = number * self._gap / self._size
            text = f"{value:,g}"
            if value and self._gap / self._size >= 1000:
                text = f"{value / 1000:,g}k"
            if value and max(abs(self.low), abs(self.high)) < 1e-3 * self._size:
                text = f"{value:.1e}".replace(".0e", "e").replace("e-0", "e-")
            yield self.percent(number * self._gap), text + self._unit


class Plot:
    """Shapes go in an inner picture, which is stretched. Text stays outside it, placed in percent."""

    def __init__(self, title: str, x: Axis, y: Axis) -> None:
        self._x, self._y = x, y
        self._shapes = tag("svg", viewBox="0 0 100 100", preserveAspectRatio="none")
        self.svg = tag("svg.plot", role="img", aria_label=title)
        for percent, text in y.ticks():
            height = f"{100 - percent:g}%"
            self.svg.append(tag("line.grid", x2="100%", y1=height, y2=height))
            self.svg.append(tag("text.y", text, x=-8, y=height))
        self.svg.extend(tag("text.x", text, x=f"{percent}%", y="100%", dy=20) for percent, text in x.ticks())
        self.svg.append(self._shapes)

    def line(self, style: str, points: Sequence[Point]) -> None:
        if len(points) > 2 * COLUMNS:
            columns = self._columns(points, COLUMNS)
            points = [(fmean(x for x, _ in each), fmean(y for _, y in each)) for each in columns]
            tops, bottoms = (
                [(x, edge(y for _, y in each)) for (x, _), each in zip(points, columns, strict=True)]
                for edge in (max, min)
            )
            self._shapes.append(tag(f"path.range.{style}", d=f"M{self._trace(tops + bottoms[::-1])}z"))
        self.outline(style, points)

    def outline(self, style: str, points: Sequence[Point]) -> None:
        """Through the points themselves, and at most two in a column."""
        if ends := [end for each in self._columns(points, COLUMNS) for end in (each[0], each[-1])]:
            self._shapes.append(tag(f"path.line.{style}", d=f"M{self._trace(ends)}h0"))

    def dots(self, style: str, points: Iterable[Point]) -> None:
        places = {(round(4 * self._x.percent(x)), round(self._y.percent(y))): (x, y) for x, y in points}
        shape = "".join(f"M{self._trace([point])}h0" for point in places.values())
        dense = ".dense" if len(places) > 60 else ""
        self._shapes.append(tag(f"path.dots.{style}{dense}", d=shape))

    def shade(self, style: str, stretches: Iterable[tuple[float, float]]) -> None:
        edges = dict.fromkeys((self._x.percent(since), self._x.percent(until)) for since, until in stretches)
        self._shapes.append(tag(f"path.shade.{style}", d="".join(f"M{a} 0H{b}V100H{a}z" for a, b in edges)))

    def rule(self, style: str, x: float) -> None:
        self._shapes.append(tag(f"path.rule.{style}", d=f"M{self._x.percent(x)} 0V100"))

    def flag(self, x: float, text: str, title: str, target: str) -> None:
        """Above the chart, and a link."""
        place = f"{self._x.percent(x)}%"
        mark = tag("circle", cx=place, cy=-10, r=9), tag("text", text, x=place, y=-10)
        self.svg.append(tag("a.flag", tag("title", title), *mark, href=f"#{target}"))

    def readouts(self, points: Sequence[Point], describe: Callable[[Sequence[Point]], str]) -> None:
        """What pointing at a part of the chart shows."""
        columns = self._columns(points, READOUTS)
        places = [self._x.percent((each[0][0] + each[-1][0]) / 2) for each in columns]
        edges = [0, *((a + b) / 2 for a, b in pairwise(places)), 100]
        for column, place, left, right in zip(columns, places, edges, edges[1:], strict=False):
            area = tag("rect", x=f"{left:.2f}%", width=f"{right - left:.2f}%", height="100%")
            line = tag("line", x1=f"{place}%", x2=f"{place}%", y2="100%")
            self.svg.append(tag("g.readout", area, line, tag("text", describe(column), x="99%", y=14)))

    def _columns(self, points: Sequence[Point], count: int) -> list[list[Point]]:
        low = self._x.low
        width = (self._x.high - low) / (count - 0.01)  # The last point is not alone.
        return [list(each) for _, each in groupby(points, lambda point: (point[0] - low) // width)]

    def _trace(self, points: Iterable[Point]) -> str:
        return " ".join(f"{self._x.percent(x):g},{100 - self._y.percent(y):.4g}" for x, y in points)


def legend(entries: dict[str, str]) -> Element:
    """Styles and their meanings."""
    return tag("ul.legend", *(tag("li", tag(f"i.{style}"), text) for style, text in entries.items()))
