"""Durations and sizes, as users write and read them."""

import re

DURATION_PATTERN = r"^([0-9]{1,6}(\.[0-9]{1,6})?(ms|s|m|h)){1,3}$"
_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600}


def seconds(duration: str) -> float:
    """The length of a duration that matches `DURATION_PATTERN`, such as `90s` or `1h30m`."""
    return sum(float(number) * _SECONDS[unit] for number, unit in re.findall(r"([\d.]+)(ms|s|m|h)", duration))


def quantity_bytes(quantity: object) -> int | None:
    """A Kubernetes memory quantity, such as `64Gi` or `500M`. None for anything else."""
    if not (match := re.fullmatch(r"(\d+(?:\.\d*)?(?:e\+?\d\d?)?)(?:([kKMGTP])(i?))?", str(quantity))):
        return None
    power = "KMGTP".index(match[2].upper()) + 1 if match[2] else 0
    return int(float(match[1]) * (1024 if match[3] else 1000) ** power)


def show_seconds(value: float) -> str:
    if value < 1:
        return f"{value * 1000:.0f} ms"
    if value < 120:
        return f"{value:.1f} s"
    return f"{value / 60:.1f} min" if value < 7200 else f"{value / 3600:.1f} h"


def show_duration(value: float) -> str:
    """As one word, for a column: `45s`, `12m` or `2h05m`."""
    if value < 120:
        return f"{value:.0f}s"
    hours, minutes = divmod(round(value / 60), 60)
    return f"{hours}h{minutes:02}m" if hours else f"{minutes}m"


def show_memory(value: float) -> str:
    """In the units of nvidia-smi and of a pod's limits."""
    return f"{value / 2**30:.1f} GiB" if value >= 2**30 else f"{value / 2**20:.0f} MiB"


def show_bytes(value: float) -> str:
    for unit, size in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6)):
        if value >= size:
            return f"{value / size:.1f} {unit}"
    return f"{value / 1e3:.1f} kB"
