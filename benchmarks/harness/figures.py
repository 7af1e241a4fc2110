"""Samples, summed up as a median and a range, and what a measure finds in them."""

import sys
from dataclasses import dataclass
from statistics import median


def show(samples, unit=""):
    def number(value):
        return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"

    low, high = min(samples), max(samples)
    return f"{number(median(samples))}{unit}" + (f" ({number(low)} to {number(high)})" if low != high else "")


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


@dataclass
class Finding:
    kind: str
    """A `figure`, a `target`, which depends on the machine's speed, or a `check`, which must always hold."""
    name: str
    value: str
    met: bool | None = None

    def __str__(self):
        words = {"target": (": MISSED", ": met"), "check": (": FAILED", ": passed")}
        return f"- {self.name}: {self.value}{'' if self.met is None else words[self.kind][self.met]}"


def figure(text, value):
    return Finding("figure", text, value)


def check(text, holds, detail):
    return Finding("check", text, detail, bool(holds))


def verdict(text, value, target, at_most=False):
    met = value <= target if at_most else value >= target
    bound = "at most" if at_most else "at least"
    return Finding("target", text, f"{show([value])}, target {bound} {target:g}", bool(met))


def progress(text):
    print(text, file=sys.stderr, flush=True)


def in_rotation(names, turn):
    """So that none always follows the same other."""
    names = list(names)
    return names[turn % len(names) :] + names[: turn % len(names)]
