"""The kernels that a step of Llama 8B launches, and the bytes that they read and write, eager and compiled.

It counts on the fake GPU, and measures no time. An eager operator is one kernel. A compiled graph has the
kernels that inductor schedules for an H100, and none is generated.
"""

import argparse
import copy
import math
import tempfile
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from functools import partial
from unittest.mock import patch

import torch
from torch._inductor import codecache, compile_fx, config, scheduler
from torch._inductor.debug import DebugContext
from torch._inductor.fx_passes import joint_graph
from torch._inductor.graph import GraphLowering
from torch._inductor.runtime.hints import DeviceProperties
from torch._inductor.virtualized import V
from torch._subclasses import FakeTensorMode
from torch.distributed.tensor import DTensor
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from benchmarks.harness import figures
from benchmarks.harness.work import LLAMAS, llama_config
from steadytune_trainer.model.compiler import Compiler
from steadytune_trainer.model.kernels import attention
from tests import forked
from tests.fake_gpu.device import META, undisguised
from tests.fake_gpu.memory import first_rank
from tests.runs import merged

EXAMPLES, LENGTH, PASS_TOKENS = 32, 512, 4096
JOBS = {
    "LoRA": {"lora": {}},
    "QLoRA": {"lora": {}, "model": {"quantization": {}}},
    "Full, one of 8 GPUs": {"processesPerNode": 8},
}
CUDA = torch.device("cuda", 0)
H100 = DeviceProperties("cuda", 0, 132, 90, 9, 65536, 2048, 1024, 32)
aten = torch.ops.aten


class Eager(TorchDispatchMode):
    def __init__(self, counts):
        super().__init__()
        self._counts = counts

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        if DTensor in types:
            return NotImplemented
        with torch._C.DisableTorchFunction():
            result = operator(*arguments, **options or {})
            name = operator.overloadpacket.__name__
            if not (operator.is_view or "empty" in name or name == "_unsafe_view"):
                self._add(name, _on_device([arguments, options]), _on_device(result))
        return result

    def _add(self, name, read, written):
        if name in ("embedding", "index", "index_select", "gather"):
            read = written  # Only the chosen rows.
        elif name in ("copy_", "zero_", "fill_") or name.endswith("_like"):
            read = read[1:]
        elif name == "_fused_adamw_":  # Weights and both moments are written, and nothing is returned.
            sized = [each for each in read if each.ndim]
            written = sized[: len(sized) // 4] * 3
        if written:
            self._counts.update(kernels=1, bytes=sum(map(_bytes_of, read + written)))


def _on_device(values):
    return [each for each in tree_leaves(values) if torch.is_tensor(each) and each.is_meta]


def _bytes_of(tensor):
    """A broadcast one is read once."""
    return min(tensor.nbytes, tensor.untyped_storage().nbytes())


def scheduled(graph, arguments):
    """The kernels and bytes of a graph of meta tensors, if they were on a GPU."""
    graph = copy.deepcopy(graph)
    for node in graph.graph.nodes:
        node.args, node.kwargs = tree_map(
            lambda each: CUDA if isinstance(each, torch.device) and each == META else each,
            (node.args, node.kwargs),
        )
    graph.recompile()
    with FakeTensorMode(shape_env=ShapeEnv(), static_shapes=True) as mode:
        tensors = {
            index: torch.empty_strided(
                each.shape, each.stride(), dtype=each.dtype, device=CUDA if each.is_meta else "cpu"
            )
            for index, each in enumerate(arguments)
            if torch.is_tensor(each)
        }

        def run(*given):
            found = graph(*(dict(enumerate(arguments)) | dict(zip(tensors, given, strict=True))).values())
            return [each for each in found if torch.is_tensor(each)]

        traced = make_fx(run)(*tensors.values())
    # The method would look for a real GPU, and the operator does not.
    by_operator = patch.object(torch.Tensor, "copy_", lambda *each: aten.copy_(*each))
    with V.set_fake_mode(mode), torch.no_grad(), by_operator:
        compile_fx._recursive_post_grad_passes(traced)
        lowering = GraphLowering(traced, list(tensors.values()), mode.shape_env)
        with V.set_graph_handler(lowering), V.set_extern_kernel_nodes([]), DebugContext():
            lowering.run(*tensors.values())
            lowering._update_scheduler()
            nodes = [each for each in lowering.scheduler.nodes if _launches(each)]
            return Counter(
                kernels=len(nodes), bytes=sum(each.get_read_write_buffers_sizes() for each in nodes)
            )


def _unpacking(graph):
    """The NF4 operator hides a kernel from the compiler, which writes the matrix for the product to read."""
    found = graph.graph.find_nodes(op="call_function", target=torch.ops.steadytune.nf4_multiply.default)
    sizes = [math.prod(node.args[2]) * node.meta["val"].itemsize for node in found]
    return Counter(kernels=len(sizes), bytes=2 * sum(sizes))


def _launches(node):
    only_a_name = node.is_extern() and type(node.node).__name__ in ("MultiOutput", "AssertScalar")
    return not (only_a_name or isinstance(node, scheduler.NopKernelSchedulerNode))


def _counting_compiler(counts):
    """In place of `torch.compile`. All passes have one size, so each graph is scheduled once."""

    def inner(graph, _, **__):
        known = Counter()

        def run(arguments):
            with undisguised():
                known.update(None if known else scheduled(graph, arguments) + _unpacking(graph))
                counts.update(known)
                return graph(*arguments)

        run._boxed_call = True
        return run

    real = partial(torch.compile, backend=partial(compile_fx.compile_fx, inner_compile=inner))

    def compiled(function, **options):
        graph = real(function, **options)

        def run(*arguments, **more):
            with undisguised():
                return graph(*arguments, **more)

        return run

    return compiled


def count(job):
    warnings.simplefilter("ignore")  # They are about the fakes.
    counts, found = Counter(), []
    with (
        first_rank(job, [LENGTH] * job["training"]["batchSize"]) as (_, trainer, _, tokens),
        patch.object(attention, "has_kernel", lambda *_: True),
        patch.object(DeviceProperties, "create", lambda _: H100),
        patch.object(scheduler, "has_triton", lambda: True),
        patch.object(codecache.CacheBase, "get_system", lambda: {"hash": "none"}),
        patch.object(torch, "compile", _counting_compiler(counts)),
        patch.object(joint_graph, "lazy_init", lambda *_: None),  # Its patterns are traced on a real GPU.
        # Folding would replace all meta tensors with empty ones.
        config.patch(force_disable_caches=True, joint_graph_constant_folding=False),
    ):
        for step in (1, 2):
            if step == 2:
                compiler = Compiler(trainer.model, nullcontext)
                compiler.end_trial({})
                trainer.fused_loss = compiler.score
            counts.clear()
            with Eager(counts):
                trainer.update(step, trainer.accumulate(tokens, step).gradient_norm)
            found.append(dict(counts))
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llama", choices=LLAMAS, default="8b")
    options, rows = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as home:
        llama_config(options.llama).save_pretrained(home)
        for name, changes in JOBS.items():
            training = {
                "batchSize": EXAMPLES * changes.get("processesPerNode", 1),
                "microBatchTokens": PASS_TOKENS,
                "activationCheckpointing": False,
                "compile": True,
            }
            job = merged(
                {"model": {"name": home}, "data": {"train": "unread"}, "training": training}, changes
            )
            with ProcessPoolExecutor(1, forked._CONTEXT) as pool:
                both = pool.submit(count, job).result()
            rows.append([name, *(f"{each['kernels']:,}" for each in both)])
            rows[-1] += [f"{each['bytes'] / 1e9:,.0f} GB" for each in both]
    print(figures.table(["Job", "Kernels, eager", "Compiled", "Bytes, eager", "Compiled"], rows))


if __name__ == "__main__":
    main()
