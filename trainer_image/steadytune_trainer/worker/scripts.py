"""An attempt of a user's script. The process ends as the script does, and its agent reads the status."""

import errno
import sys
import traceback
from pathlib import Path

from steadytune.errors import UserError
from steadytune.protocol import WorkerPhase
from steadytune.status.job import Failure, FailureKind
from steadytune_trainer.runtime.wire import Assignment, Heartbeat
from steadytune_trainer.script.attempt import run_attempt
from steadytune_trainer.worker.connection import Connection
from steadytune_trainer.worker.failures import classify

_OF_THE_VOLUME = (errno.ENOSPC, errno.EDQUOT, errno.EIO, errno.ESTALE, errno.EROFS)
_USAGE_ERROR = 2
_OURS = ("/steadytune_trainer/worker/", "/steadytune_trainer/script/attempt.py", "runpy")


def run(assignment: Assignment, connection: Connection) -> None:
    link = connection.link
    try:
        run_attempt(assignment, link, connection.channel)
    except BaseException as error:
        is_success = isinstance(error, SystemExit) and error.code in (None, 0)
        if is_success or link.heartbeat.terminating or not link.is_in_worker():
            raise
        failure, trace = _failure(error, assignment.rank, link.heartbeat), _traceback(error)
        if trace and not assignment.in_pod and failure.kind is not FailureKind.NETWORK:
            print(trace, end="", file=sys.stderr)  # In a pod, the agent logs it.
        link.fail(failure, trace)
        link.stop.end = lambda: None
        link.await_halt()


def _failure(error: BaseException, rank: int, where: Heartbeat) -> Failure:
    failure = classify(error, rank, where)
    if isinstance(error, SystemExit):
        status = f"status {error.code}" if isinstance(error.code, int) else f"this message: {error.code}"
        failure = _as_crash(failure, f"The script exited with {status.removesuffix('.')}.")
    elif isinstance(error, OSError) and error.errno not in _OF_THE_VOLUME:  # Its own files and servers.
        failure = _as_crash(failure, f"{type(error).__name__}: {error}")
    if failure.kind is FailureKind.CRASH and (line := _last_own_line(error)):
        failure.message += f" ({line})"
    # An error leaves a loop as a `break` does, so the phase does not tell whether it came within a step.
    if where.phase is WorkerPhase.RUNNING and not where.step:
        is_usage = isinstance(error, SystemExit) and error.code == _USAGE_ERROR
        failure.step = 0 if is_usage or isinstance(error, SyntaxError | ImportError) else None
    return failure


def _as_crash(failure: Failure, message: str) -> Failure:
    changes = {"kind": FailureKind.CRASH, "message": message, "repeatable": True}
    return Failure.model_validate(failure.model_dump() | changes)


def _last_own_line(error: BaseException) -> str | None:
    """The innermost that is in no library."""
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if not (frame.filename.startswith(("<", sys.prefix, sys.base_prefix)) or _is_ours(frame.filename)):
            return f"{Path(frame.filename).name}:{frame.lineno}"
    return None


def _is_ours(filename: str) -> bool:
    return "/steadytune_trainer/" in filename or "/steadytune/protection.py" in filename


def _traceback(error: BaseException) -> str | None:
    """As Python would print it, from the script's first frame on."""
    if isinstance(error, UserError | SystemExit):
        return None
    first = error.__traceback__
    while first and any(part in first.tb_frame.f_code.co_filename for part in _OURS):
        first = first.tb_next
    return "".join(traceback.format_exception(type(error), error, first))
