"""A worker's life: import everything, stand by, run one attempt, and tell the agent how it ended."""

import faulthandler
import gc
import signal
import socket
import sys
import traceback
from collections.abc import Callable
from pathlib import Path

from steadytune.errors import UserError
from steadytune.spec import JobSpec, Script
from steadytune_trainer.runtime.wire import Assignment
from steadytune_trainer.worker import successor
from steadytune_trainer.worker.connection import Connection

Attempt = Callable[[Assignment, Connection], None]


def _connect(channel: int, stacks: int) -> Connection:
    faulthandler.enable(stacks)
    faulthandler.register(signal.SIGUSR1, stacks)
    connection = Connection(socket.socket(fileno=channel), stacks)
    link = connection.link
    signal.signal(signal.SIGTERM, lambda *_: link.stop.request())
    signal.signal(signal.SIGINT, lambda *_: link.stop.request())
    return connection


def _import_trainer() -> Attempt:
    from steadytune_trainer.train.attempt import run_attempt
    from steadytune_trainer.worker.failures import classify

    def run(assignment: Assignment, connection: Connection) -> None:
        link = connection.link
        try:
            link.conclude(run_attempt(assignment, link))
        except BaseException as error:  # torch's CheckpointException is no Exception.
            failure = classify(error, assignment.rank, link.heartbeat)
            link.fail(failure, None if isinstance(error, UserError) else traceback.format_exc())
        link.await_halt()

    return run


def _import_script(root: str, script: str) -> Attempt:
    from steadytune_trainer.script.preloading import preload
    from steadytune_trainer.worker.scripts import run

    preload(Script.model_validate_json(script), Path(root))
    return run


def main() -> None:
    channel, stacks, registry_descriptor = map(int, sys.argv[1:4])
    connection, registry = _connect(channel, stacks), socket.socket(fileno=registry_descriptor)

    # Slow, so only now that the connection will notice a dead agent or a stop.
    gc.disable()  # Imports make no garbage, and looking for it takes a sixth of their time.
    with successor.without_starting_cuda():
        run = _import_script(*sys.argv[4:]) if sys.argv[4:] else _import_trainer()
    gc.freeze()
    gc.enable()

    successor.announce(registry)
    assignment = connection.wait_for_assignment()
    if isinstance(spec := assignment.launch.spec, JobSpec) and spec.training.compile:
        with successor.without_starting_cuda():  # Before the fork, so that no restart pays for these imports.
            from steadytune_trainer.train.setup.compiling import import_compiler

            import_compiler()
    while successor.can_fork() and (own := successor.fork(registry)):
        connection.forsake()
        connection = _connect(*own)
        assignment = connection.wait_for_assignment()
    registry.close()
    run(assignment, connection)


main()
