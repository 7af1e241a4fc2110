"""Puts users' text and counts into messages."""

import re

# Control codes, halves of characters, and the marks that reorder a line.
_UNPRINTABLE = (*range(32), *range(127, 160), *range(0xD800, 0xE000), *range(0x202A, 0x202F))
_ESCAPES = {code: f"\\x{code:02x}" if code < 256 else f"\\u{code:04x}" for code in _UNPRINTABLE}
_ESCAPES_IN_LINES = {code: escape for code, escape in _ESCAPES.items() if chr(code) not in "\n\t"}
_ADDRESS = re.compile(r"\b[a-z][a-z0-9+]{0,15}://\S+")


def printable(text: str, limit: int | None = None, *, lines: bool = False) -> str:
    """Users' text, made unable to steer a terminal. With `lines`, its line breaks and tabs stay."""
    text = text.translate(_ESCAPES_IN_LINES if lines else _ESCAPES)
    return text if limit is None or len(text) <= limit else text[: limit - 3] + "..."


def shorten(message: str, limit: int) -> str:
    """At most `limit` characters. A URL is kept or dropped whole, as a part of one is a wrong address."""
    if len(message) <= limit:
        return message
    end = limit - 3
    split = (url.start() for url in _ADDRESS.finditer(message) if url.start() < end <= url.end())
    return message[: next(split, end)] + "..."


def step_range(first: int, last: int) -> str:
    return f"step {last}" if first >= last else f"steps {first} to {last}"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
