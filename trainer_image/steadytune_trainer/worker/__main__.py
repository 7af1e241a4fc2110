"""A worker's life: import everything, stand by, run one attempt, and tell the agent how it ended."""

import faulthandler
import gc
import signal
import socket
import sys
import threading
import traceback

from steadytune.errors import UserError
from steadytune_trainer.worker import successor
from steadytune_trainer.worker.connection import Connection


def _connect(channel: int, stacks: int) -> Connection:
    faulthandler.enable(stacks)
    faulthandler.register(signal.SIGUSR1, stacks)
    connection = Connection(socket.socket(fileno=channel), stacks)
    link = connection.link
    signal.signal(signal.SIGTERM, lambda *_: link.stop.request())
    signal.signal(signal.SIGINT, lambda *_: link.stop.request())
    return connection


def main() -> None:
    channel, stacks, registry_descriptor = map(int, sys.argv[1:])
    connection, registry = _connect(channel, stacks), socket.socket(fileno=registry_descriptor)

    # Slow, so only now that the connection will notice a dead agent or a stop.
    gc.disable()  # Imports make no garbage, and looking for it takes a sixth of their time.
    with successor.without_starting_cuda():
        from steadytune_trainer.train.attempt import run_attempt
        from steadytune_trainer.train.setup.compiling import import_compiler
        from steadytune_trainer.worker.failures import classify
    gc.freeze()
    gc.enable()

    successor.announce(registry)
    assignment = connection.wait_for_assignment()
    if assignment.launch.spec.training.compile:  # Before the fork, so that no restart pays for them.
        with successor.without_starting_cuda():
            import_compiler()
    while successor.can_fork() and (own := successor.fork(registry)):
        connection.forsake()
        connection = _connect(*own)
        assignment = connection.wait_for_assignment()

    link = connection.link
    try:
        link.conclude(run_attempt(assignment, link))
    except BaseException as error:  # torch's CheckpointException is no Exception.
        failure = classify(error, assignment.rank, link.heartbeat)
        link.fail(failure, None if isinstance(error, UserError) else traceback.format_exc())
    # Exiting would break the peers' connections, and bury the first cause under their errors.
    threading.Event().wait()


main()
