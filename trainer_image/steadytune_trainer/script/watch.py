"""Looks for a script's signs of life from a thread beside it, as the script gives none of its own."""

import os
import sys
import threading
import time
import traceback
from contextlib import suppress

import torch
import torch.distributed as dist

from steadytune.protocol import WorkerPhase
from steadytune_trainer.runtime.device import uuid_of
from steadytune_trainer.runtime.group import dump_collectives
from steadytune_trainer.runtime.link import Link
from steadytune_trainer.runtime.wire import HEARTBEAT_SECONDS, SCRIPT_PHASES

_MODULE_CALL = torch.nn.Module._call_impl.__code__


def watch(link: Link) -> None:
    link.dump_collectives = lambda: dump_collectives(_device())
    threading.Thread(target=_watch, args=[link], name="watch", daemon=True).start()


def _watch(link: Link) -> None:
    beat, collectives, place = link.heartbeat, 0, 0
    while threading.main_thread().is_alive():
        time.sleep(HEARTBEAT_SECONDS)
        beat.gpu = beat.gpu or uuid_of(_device())
        before = collectives, place
        with suppress(RuntimeError):  # The script is making or destroying a group.
            collectives = _count_collectives()
        place = _place_in_model() or place
        if beat.phase in SCRIPT_PHASES and (collectives, place) != before:
            link.tick()
        elif beat.phase is WorkerPhase.RUNNING:
            link.clock.settle()


def _device() -> torch.device:
    """The GPU that is this rank's by convention, once the script has started CUDA."""
    index = int(os.environ.get("LOCAL_RANK", 0))
    is_used = torch.cuda.is_initialized() and index < torch.cuda.device_count()
    return torch.device("cuda", index) if is_used else torch.device("cpu")


def _count_collectives() -> int:
    groups = list(dist.distributed_c10d._world.pg_map)
    backends = (group._get_backend(device) for group in groups for device in group._device_types)
    return sum(backend._get_sequence_number_for_group() for backend in backends)  # type: ignore[attr-defined]


def _place_in_model() -> int:
    """Tells one place in a forward pass from another, as in a long evaluation. 0 outside any."""
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    stack = [(each.f_code, line) for each, line in traceback.walk_stack(frame)] if frame else []
    in_model = any(code is _MODULE_CALL for code, _ in stack)
    return hash(tuple((id(code), line) for code, line in stack)) if in_model else 0
