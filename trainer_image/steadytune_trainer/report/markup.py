"""HTML and SVG as a tree. A string in it is always text, so nothing from a run can become markup."""

from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from xml.etree.ElementTree import Element

from steadytune.text import printable

Child = Element | str | None


def tag(name: str, /, *children: Child, **attributes: object) -> Element:
    """`name` may go on with classes, as in `p.note`. An attribute's `_` is written as `-`."""
    name, *classes = name.split(".")
    element = Element(name, {key.replace("_", "-"): printable(str(each)) for key, each in attributes.items()})
    if classes:
        element.set("class", " ".join(classes))
    for child in children:
        if isinstance(child, Element):
            element.append(child)
        elif child and len(element):
            element[-1].tail = (element[-1].tail or "") + printable(child, lines=True)
        elif child:
            element.text = (element.text or "") + printable(child, lines=True)
    return element


def table(heads: Sequence[str], rows: Iterable[Sequence[Child]]) -> Element:
    head = tag("thead", tag("tr", *(tag("th", each) for each in heads)))
    body = tag("tbody", *(tag("tr", *(tag("td", cell) for cell in row)) for row in rows))
    return tag("div.table", tag("table", head, body))


def moment(time: float) -> str:
    return f"{datetime.fromtimestamp(max(0, time), UTC):%Y-%m-%d %H:%M:%S}"
