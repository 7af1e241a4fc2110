"""A GPU that computes nothing: meta tensors that say they are on a CUDA device, and keep CUDA's rules.

torch's `FakeTensorMode` will not do. Autograd refuses its CUDA tensors on a machine without a GPU, and
transformers takes them for a tracer's and skips the very waits that we look for.
"""

import threading
import traceback
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest.mock import patch

import torch
import torch.fx.experimental._config
from torch.distributed.tensor import DTensor
from torch.overrides import TorchFunctionMode, _pop_mode_temporarily
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils.checkpoint import _allowed_determinism_checks_to_fns

from tests.fake_gpu import kernels
from tests.fake_gpu.runtime import DEVICE, cuda_functions

aten = torch.ops.aten
META = torch.device("meta")
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
_READ = {torch.bool: False, torch.float32: 1.0, torch.float64: 1.0}
_TAKE_HOST_SCALARS = {aten.fill_, aten.masked_fill, aten.masked_fill_, *_INDEXING}


class WrongDevice(RuntimeError):
    pass


class Race(RuntimeError):
    pass


class Gpu:
    def __init__(self, capability, on_wait, on_kernel):
        self.capability, self.on_kernel, self._on_wait = capability, on_kernel, on_wait
        self.queued = self.finished = self.last_update = 0
        """Places in the default stream. Work is finished only once the host has waited for it."""
        self.pinned = {}
        self.thread = threading.local()

    @property
    def side_stream(self):
        return getattr(self.thread, "stream", None)

    def wait(self, operation, until=None):
        """Tells who waits: the innermost caller outside torch."""
        self.finished = max(self.finished, self.queued if until is None else until)
        frames = (frame for frame, _ in traceback.walk_stack(None))
        inner = (f"{Path(torch.__file__).parent}/", __file__, cuda_functions.__code__.co_filename)
        code = next(frame.f_code for frame in frames if not frame.f_code.co_filename.startswith(inner))
        self._on_wait(operation, code.co_qualname)

    def is_pinned(self, tensor):
        start, end = tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes
        return any(at <= start and end <= at + size for at, size in self.pinned.items())


@contextmanager
def fake_gpu(capability=(9, 0), on_wait=lambda operation, caller: None, on_kernel=lambda name: None):
    """For this thread and new ones. It leaves traces in libraries' caches, so give it a process."""
    gpu, run = Gpu(capability, on_wait, on_kernel), threading.Thread.run

    def run_beside(thread):
        with _Rules(gpu), _Disguise(gpu):
            run(thread)

    changes = [
        patch.multiple(torch.cuda, **cuda_functions(gpu)),
        patch("torch.accelerator.current_stream", lambda: torch.cuda.current_stream()),
        patch.object(threading.Thread, "run", run_beside),
        # Recomputation compares devices, one of them as seen from within torch's core.
        patch.dict(_allowed_determinism_checks_to_fns, default=lambda each: {"shape": each.shape}),
        torch.fx.experimental._config.patch(meta_nonzero_assume_all_nonzero=True),
        _Rules(gpu),
        _Disguise(gpu),
    ]
    with ExitStack() as stack:
        for change in changes:
            stack.enter_context(change)
        yield


@contextmanager
def undisguised():
    """For code that means the meta device itself."""
    with _pop_mode_temporarily(), _disable_current_modes():
        yield


def _to_meta(value):
    if isinstance(value, torch.device | str) and str(value).partition(":")[0] == "cuda":
        if torch.device(value).index not in (None, DEVICE.index):
            raise WrongDevice(f"{value} is another rank's device")
        return META
    return value


_DISGUISED = {
    torch.Tensor.device.__get__: DEVICE,
    torch.Tensor.is_cuda.__get__: True,
    torch.Tensor.is_meta.__get__: False,
}


class _Disguise(TorchFunctionMode):
    """Python sees CUDA, and torch's core sees meta."""

    def __init__(self, gpu):
        super().__init__()
        self._gpu = gpu

    def __torch_function__(self, function, types, arguments=(), options=None):
        if function in _DISGUISED and arguments[0].is_meta:
            return _DISGUISED[function]
        options = {name: _to_meta(each) for name, each in options.items()} if options else {}
        if function is torch.Tensor.to:
            arguments = tuple(map(_to_meta, arguments))
        elif function is torch.Tensor.backward:
            with self:  # Else hooks and recomputation would see through the disguise.
                return torch.autograd.graph._engine_run_backward(
                    arguments, (torch.ones_like(*arguments),), False, False, (), True, True
                )
        elif function in (torch.tensor, torch.as_tensor) and options.get("device") == META:
            if not isinstance(arguments[0], torch.Tensor):
                return function(*arguments, **options | {"device": "cpu"}).to(META)
        elif function == torch.Tensor.data.__set__ and arguments[0].device != arguments[1].device:
            return torch.utils.swap_tensors(arguments[0], arguments[1].detach())
        elif function in kernels.CHOSEN_BY_DEVICE and arguments[0].is_meta:
            return kernels.CHOSEN_BY_DEVICE[function](self._gpu, *arguments, **options)
        return function(*arguments, **options)


def _outline(value):
    if isinstance(value, torch.Tensor):
        return value.shape, value.stride(), value.dtype
    return tuple(map(_outline, value)) if isinstance(value, list | tuple) else (type(value), value)


def _tensors_in(values):
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors_in(value)


class _Rules(TorchDispatchMode):
    """Refuses what CUDA refuses, and notes what would make the host wait.

    A number that is read is 1, a flag is false, and any two tensors are equal.
    """

    def __init__(self, gpu):
        super().__init__()
        self._gpu, self._results = gpu, {}

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        if DTensor in types:
            return NotImplemented
        with torch._C.DisableTorchFunction():
            return self._run(operator, arguments, options or {})

    def _run(self, operator, arguments, options):
        kind, gpu = operator.overloadpacket, self._gpu
        tensors = [*_tensors_in(arguments), *_tensors_in(options.values())]
        if kind is aten._to_copy and options.get("device") not in (None, arguments[0].device):
            source = arguments[0]
            copy = torch.empty_like(source, device=options["device"], dtype=options.get("dtype"))
            return self._copy(copy, source, options.get("non_blocking", False))
        if kind is aten.copy_ and arguments[0].device != arguments[1].device:
            return self._copy(*arguments, **options)
        if not any(each.is_meta for each in tensors):
            return operator(*arguments, **options)

        gpu.queued += 1
        gpu.on_kernel(kind.__name__)
        if kind is aten._fused_adamw_:
            kernels.check_fused_lists(*arguments[:4])
            gpu.last_update = gpu.queued
        indices = [each for each in arguments[1] if each is not None] if kind in _INDEXING else []
        takes_scalars = torch.Tag.pointwise in operator.tags or kind in _TAKE_HOST_SCALARS
        for each in (each for each in tensors if not each.is_meta):
            written = each is tensors[0] and (operator._schema.is_mutable or kind in _INDEXING)
            if any(each is index for index in indices):
                gpu.wait("copy to the device")
            elif written or each.ndim or not takes_scalars:
                raise WrongDevice(f"{operator} got a tensor of {list(each.shape)} on the CPU")
        masked = any(each.dtype == torch.bool for each in indices)
        if masked or (torch.Tag.dynamic_output_shape in operator.tags and not indices):
            if options.get("output_size") is None:
                gpu.wait(kind.__name__)
        elif torch.Tag.data_dependent_output in operator.tags:
            gpu.wait("item" if kind is aten._local_scalar_dense else kind.__name__)
            return _READ.get(tensors[0].dtype, 1) if kind is aten._local_scalar_dense else True
        return self._compute(operator, arguments, options, tensors)

    def _compute(self, operator, arguments, options, tensors):
        """Most meta kernels are slow Python, and every block of a model asks them the same."""
        if operator.is_view or operator.namespace != "aten":
            return operator(*arguments, **options)
        key = operator, _outline(arguments), _outline([*options.items()])
        if key in self._results:
            known = self._results[key]
            return torch.empty_strided(*known[:2], dtype=known[2], device=META) if known else tensors[0]
        result = operator(*arguments, **options)
        if result is tensors[0] and _outline(arguments) == key[1]:
            self._results[key] = None
        elif isinstance(result, torch.Tensor) and not any(torch._C._is_alias_of(result, t) for t in tensors):
            self._results[key] = _outline(result)
        return result

    def _copy(self, destination, source, non_blocking=False):
        gpu, stream = self._gpu, self._gpu.side_stream
        if destination.is_meta:
            if not non_blocking:
                gpu.wait("copy to the device")
            return destination
        if stream and max(gpu.finished, stream.follows) < gpu.last_update:
            raise Race("a side stream reads the state while the optimizer may still be changing it")
        if stream and non_blocking and gpu.is_pinned(destination):
            stream.arriving.append(destination)
            return destination.fill_(0xFF)  # A snapshot copies bytes, and these make every float NaN.
        gpu.wait("copy to the host", until=0 if stream else None)
        return destination.fill_(1)
