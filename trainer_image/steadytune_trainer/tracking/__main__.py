"""The process of W&B or MLflow. It ends at its first error, and the agent starts another."""

import os
import pkgutil
import queue
import re
import socket
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn, Protocol

import psutil

from steadytune.errors import BadInput
from steadytune.store.attempts import Superseded
from steadytune.store.logs import Line
from steadytune.text import shorten
from steadytune_trainer.tracking.feed import Feed
from steadytune_trainer.tracking.protocol import Answer, RunEnding, TrackerOrder

ROUND_SECONDS = 2
BATCH_LINES = 100
_RUNS = {"wandb": f"{__package__}.wandb_run:WandbRun", "mlflow": f"{__package__}.mlflow_run:MlflowRun"}


class Tracker(Protocol):
    where: str

    def send(self, lines: list[Line]) -> None:
        """Leaves out the steps that the tracker has. Even without lines, it raises if it has given up."""

    def end(self, ending: RunEnding) -> None: ...


def follow(
    open_run: Callable[[TrackerOrder], Tracker],
    orders: queue.SimpleQueue[TrackerOrder],
    answer: Callable[[Answer], None],
) -> None:
    tracker: Tracker | None = None
    order = orders.get()
    feed = Feed(order)
    unsent: list[Line] = []
    while True:
        while not orders.empty():
            order = orders.get()
        if feed.attempt != order.attempt:
            feed, unsent = Feed(order), []
        unsent += feed.read()
        try:
            order.claim.check()
            if tracker is None:
                tracker = open_run(order)
                continue  # That took a while, so look again.
            tracker.send(unsent[:BATCH_LINES])
            del unsent[:BATCH_LINES]
            if order.ending and not unsent:
                tracker.end(order.ending)
            idle = not unsent
        except Superseded:
            idle = True  # If the successor is our own agent's, an order will say so.
        answer(Answer(where=tracker.where if tracker else "", ended=idle and order.ending is not None))
        if idle and order.ending:
            return
        with suppress(queue.Empty):
            order = orders.get(block=idle, timeout=ROUND_SECONDS)


def describe(error: BaseException) -> str:
    """A library's or a server's words may quote credentials."""
    text = str(error) if isinstance(error, BadInput) else f"{type(error).__name__}: {error}"
    for name, value in os.environ.items():
        if re.search("(TOKEN|KEY|PASSWORD|SECRET)$", name) and (secret := value.strip()):
            text = text.replace(secret, "***")
    text = re.sub(r"(://)[^/\s]*@|\b((?:Basic|Bearer) )\S+", r"\1\2***", text)
    return shorten(" ".join(text.split()), 500)


def _exit() -> NoReturn:
    """Skips the libraries' exit hooks, which would wait for the network and mark the run as ended."""
    helpers = psutil.Process().children(recursive=True)
    for helper in helpers:
        with suppress(psutil.Error):
            helper.kill()
    psutil.wait_procs(helpers, timeout=1)  # In a pod, nobody else would reap them.
    os._exit(0)


def main() -> None:
    name, channel = sys.argv[1], socket.socket(fileno=int(sys.argv[2]))
    channel.set_inheritable(False)
    orders: queue.SimpleQueue[TrackerOrder] = queue.SimpleQueue()

    def listen() -> None:
        with suppress(ConnectionError):
            for line in channel.makefile("rb"):
                orders.put(TrackerOrder.model_validate_json(line))
        _exit()

    def answer(news: Answer) -> None:
        channel.sendall(news.model_dump_json().encode() + b"\n")

    threading.Thread(target=listen, daemon=True).start()
    try:
        follow(pkgutil.resolve_name(_RUNS[name]), orders, answer)
    except BaseException as error:
        answer(Answer(problem=describe(error)))
    finally:
        _exit()


if __name__ == "__main__":
    main()
