"""Shows on stderr what a command is busy with."""

import time
from typing import Self

from huggingface_hub.utils import disable_progress_bars
from rich.console import Console
from rich.text import Text

from steadytune.text import printable
from steadytune_trainer.local import printing

LINE_SECONDS = 5


class Activity:
    def __init__(self) -> None:
        self._console = Console(stderr=True)
        self._status = self._console.status("")
        self._next_line = 0.0

    def __enter__(self) -> Self:
        disable_progress_bars()
        self._status.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._status.stop()

    def show(self, sentence: str) -> None:
        """In a terminal only."""
        self._status.update(Text(printable(sentence)))

    def tell(self, sentence: str) -> None:
        """Also in a log, now and then: a download or a wait for the hub can take minutes."""
        self.show(sentence)
        if not self._console.is_terminal and time.monotonic() >= self._next_line:
            self._next_line = time.monotonic() + LINE_SECONDS
            printing.note(sentence)
