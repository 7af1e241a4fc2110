"""Ways to save one training state: ours, torch's, and raw writes. All of them fsync. Calls are collective."""

import os
import time
from concurrent.futures import Future, ThreadPoolExecutor

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.distributed.tensor import DTensor

from benchmarks.harness import disk


class Saver:
    """One that returns only when the state is durable."""

    def __init__(self, loop):
        self.loop, self.durable_at, self.pending = loop, None, None
        # The very tensors that we save. The peers are not charged for gathering them into a state dict.
        self.state = {name: each.detach() for name, each in loop.trainer._optimizer.state.items()}

    def begin(self, step, folder):
        self.pending = self.save(step, folder)
        if self.pending:
            self.pending.add_done_callback(lambda _: setattr(self, "durable_at", time.monotonic()))
        else:
            self.durable_at = time.monotonic()

    def before_optimizer(self):
        """The state is about to change."""

    def is_busy(self):
        if self.pending and self.pending.done():
            self.pending.result()
        return bool(self.pending and not self.pending.done())


class Ours(Saver):
    def begin(self, step, folder):
        self._began, self._step = time.monotonic(), step
        self.loop.checkpointer.transfers.take(self.loop.checkpointer._contents(step), save=True)

    def is_busy(self):
        if self.loop.checkpointer.ledger.writing:
            return True
        committed = self.loop.checkpointer.newest
        if not (committed and committed.step == self._step):
            raise RuntimeError(f"The save of step {self._step} failed.")
        self.durable_at = self._began + committed.read_manifest().timings.commit_seconds
        return False


class TorchSave(Saver):
    def save(self, step, folder):
        whole = {}
        for name, tensor in self.state.items():
            tensor = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
            if self.loop.group.is_leader:
                whole[name] = tensor.cpu()
        if whole:
            folder.mkdir()
            with (folder / "state.pt").open("wb") as file:
                torch.save(whole, file)
                file.flush()
                os.fsync(file.fileno())
        self.loop.group.barrier()


class Dcp(Saver):
    def __init__(self, loop):
        super().__init__(loop)
        # Its background collectives must not mix with those of training.
        self.group = dist.new_group(backend="gloo")

    def options(self, folder):
        writer = dcp.FileSystemWriter(folder, sync_files=True, overwrite=True)
        return {"storage_writer": writer, "process_group": self.group}

    def save(self, step, folder):
        dcp.save(self.state, **self.options(folder))


class DcpAsync(Dcp):
    def save(self, step, folder):
        return dcp.async_save(self.state, **self.options(folder))


class DcpStager(Dcp):
    """Its buffers and its plan are reused."""

    in_background = False

    def __init__(self, loop):
        super().__init__(loop)
        on_gpu = loop.group.device.type == "cuda"
        self._stager = DefaultStager(StagingOptions(on_gpu, False, self.in_background, on_gpu))
        # torch 2.11 calls this after each save, and so drops the buffers that it is meant to reuse.
        self._stager._state_dict_stager.close = lambda: None
        self._planner = dcp.DefaultSavePlanner(enable_plan_caching=True)
        self._planner._cached_plans_key += type(self).__name__
        self._staged = None

    def save(self, step, folder):
        response = dcp.async_save(
            self.state, planner=self._planner, async_stager=self._stager, **self.options(folder)
        )
        if isinstance(response, Future):
            return response
        self._staged = response.staging_completion
        return response.upload_completion

    def before_optimizer(self):
        if self._staged:
            self._staged.result()


class DcpBackgroundStager(DcpStager):
    in_background = True


class Raw(Saver):
    """As many bytes, from one block that is already in memory: what the disk can do during training."""

    def __init__(self, loop):
        super().__init__(loop)
        self._pool = ThreadPoolExecutor(1)
        disk.block()

    def save(self, step, folder):
        return self._pool.submit(self._write, folder)

    def _write(self, folder):
        folder.mkdir(exist_ok=True)
        disk.write(folder / str(self.loop.group.rank), self.loop.checkpointer.transfers.layout.file_bytes)


SAVERS = {
    each.__name__: each for each in (Ours, TorchSave, Dcp, DcpAsync, DcpStager, DcpBackgroundStager, Raw)
}
