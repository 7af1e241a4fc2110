"""Samples, summed up as a median and a range."""

import sys
from statistics import median


def show(samples, unit=""):
    def number(value):
        return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"

    low, high = min(samples), max(samples)
    return f"{number(median(samples))}{unit}" + (f" ({number(low)} to {number(high)})" if low != high else "")


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def verdict(text, value, target, at_most=False):
    met = value <= target if at_most else value >= target
    bound = "at most" if at_most else "at least"
    return f"- {text}: {show([value])}, target {bound} {target:g}: {'met' if met else 'MISSED'}"


def progress(text):
    print(text, file=sys.stderr, flush=True)


def in_rotation(names, turn):
    """So that none always follows the same other."""
    names = list(names)
    return names[turn % len(names) :] + names[: turn % len(names)]
