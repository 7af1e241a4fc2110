"""Puts users' text and counts into messages."""

# Control codes, halves of characters, and the marks that reorder a line.
_UNPRINTABLE = (*range(32), *range(127, 160), *range(0xD800, 0xE000), *range(0x202A, 0x202F))
_ESCAPES = {code: f"\\x{code:02x}" if code < 256 else f"\\u{code:04x}" for code in _UNPRINTABLE}
_ESCAPES_IN_LINES = {code: escape for code, escape in _ESCAPES.items() if chr(code) not in "\n\t"}


def printable(text: str, limit: int | None = None, *, lines: bool = False) -> str:
    """Users' text, made unable to steer a terminal. With `lines`, its line breaks and tabs stay."""
    text = text.translate(_ESCAPES_IN_LINES if lines else _ESCAPES)
    return text if limit is None or len(text) <= limit else text[: limit - 3] + "..."


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
