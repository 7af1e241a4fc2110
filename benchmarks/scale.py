"""The commit protocol at 512 ranks of Llama 70B, trained in full.

The leader's code, the c10d store, the names, the shapes and the shards' headers are real. The ranks are
connections from one process, and the shards are sparse files.
"""

import math
import os
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from transformers import AutoModelForCausalLM

from benchmarks import figures
from benchmarks.work import llama_config
from steadytune.jobfile import parse_spec
from steadytune.store import checkpoints
from steadytune.store.attempts import Claim
from steadytune.store.checkpoints import Checkpoint
from steadytune.store.folder import RunFolder
from steadytune.store.manifest import LoopState, Shard, TensorInfo
from steadytune_trainer.checkpoint import load
from steadytune_trainer.checkpoint.commit import Committer, Receipt, receipt_key
from steadytune_trainer.checkpoint.header import Entry, shard_header
from steadytune_trainer.checkpoint.policy import SavePolicy
from steadytune_trainer.checkpoint.save import Save
from steadytune_trainer.checkpoint.state import MOMENTS, optimizer_key
from steadytune_trainer.runtime.grid import Grid

RANKS, BRIEF_RANKS = 512, 64
NAMES = {
    "commit": "Collecting the receipts and publishing the manifest",
    "prune": "Pruning the checkpoint before it",
    "scan": "The agent's look at the newest manifest",
    "locate": "A rank finding its slices on resume",
    "stock": "The same with torch's reader",
}


def _tensors(size):
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(llama_config(size))
    shapes = {}
    for name, weight in model.named_parameters():
        shapes |= {key: list(weight.shape) for key in (name, *(optimizer_key(name, m) for m in MOMENTS))}
        shapes[optimizer_key(name, "step")] = []
    return shapes


def _slices(shapes, rank, ranks):
    """Shapes and offsets as FSDP cuts them. The step counts are on every rank, and the first saves them."""
    for name, shape in shapes.items():
        size = math.ceil(shape[0] / ranks) if shape else 0
        if not shape:
            yield name, [], []
        elif (rows := min(size, shape[0] - size * rank)) > 0:
            yield name, [rows, *shape[1:]], [size * rank] + [0] * len(shape[1:])


def _shard(shapes, rank, ranks):
    mine = [each for each in _slices(shapes, rank, ranks) if each[1] or rank == 0]
    header = shard_header([Entry(n, torch.float32, s) for n, s, _ in mine], {n: at for n, _, at in mine})
    items = sum(math.prod(shape) for _, shape, _ in mine)
    shard = Shard(
        name=f"shard-{rank:05}-of-{ranks:05}.safetensors", bytes=len(header) + 4 * items, xxh3="0" * 16
    )
    return header, Receipt(shard=shard, items=items)


def _timed(work):
    began = time.monotonic()
    work()
    return time.monotonic() - began


def measure(work):
    ranks = BRIEF_RANKS if work.brief else RANKS
    shapes, folder = _tensors((work.brief and work.llama) or "70b"), RunFolder(work.home / "scale")
    shards = [_shard(shapes, rank, ranks) for rank in range(ranks)]
    (claim := Claim(folder, 1)).take("job")
    spec = parse_spec({"model": {"name": "m"}, "data": {"train": "d"}, "checkpoint": {"keepLast": 1}})
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    connections = [dist.TCPStore("127.0.0.1", store.port) for _ in range(ranks)]
    committed_at = []
    committer = Committer(
        SimpleNamespace(claim=claim, ranks=ranks, launch=SimpleNamespace(spec=spec)),
        SimpleNamespace(fingerprints=SimpleNamespace(recipe="0" * 16)),
        {name: TensorInfo(shape=shape, dtype="float32") for name, shape in shapes.items()},
        store,
        SavePolicy(spec, None, 0),
        lambda: None,
        SimpleNamespace(
            set_trouble=lambda *_: None, event=lambda *_, **__: committed_at.append(time.monotonic())
        ),
    )
    seconds = {name: [] for name in NAMES}
    for step in range(1, work.rounds + 2):
        (checkpoint := Checkpoint.of(folder, 1, step)).path.mkdir(parents=True)
        for header, receipt in shards:
            with (checkpoint.path / receipt.shard.name).open("wb") as file:
                file.write(header)
                file.truncate(receipt.shard.bytes)
                file.flush()
                os.fsync(file.fileno())
        with ThreadPoolExecutor(1) as leader:
            began = time.monotonic()
            conclusion = leader.submit(committer.conclude, Save(step, checkpoint, LoopState(), began))
            for rank, (_, receipt) in enumerate(shards):
                connections[rank].set(receipt_key(step, rank), receipt.model_dump_json())
            conclusion.result()
        if step > 1:
            seconds["commit"].append(committed_at[-1] - began)
            seconds["prune"].append(time.monotonic() - committed_at[-1])
            seconds["scan"].append(_timed(partial(checkpoints.latest, folder)))
            seconds["locate"].append(_locate(checkpoint, shapes, step * 101 % ranks, ranks))
    assert checkpoints.latest(folder).step == step
    seconds["stock"].append(_timed(dcp.HuggingFaceStorageReader(str(checkpoint.path)).read_metadata))
    return {
        "ranks": ranks,
        "seconds": seconds,
        "tensors": len(shapes),
        "bytes": sum(receipt.shard.bytes for _, receipt in shards),
        "headerBytes": sum(len(header) for header, _ in shards),
        "manifestBytes": (checkpoint.path / checkpoints.MANIFEST).stat().st_size,
    }


def _locate(checkpoint, shapes, rank, ranks):
    """The targets are on the meta device, so no data is read."""
    slices = {
        name: (torch.empty(shape, device="meta"), at) for name, shape, at in _slices(shapes, rank, ranks)
    }
    began = time.monotonic()
    order = load.likeliest_first(checkpoint.read_manifest().files, rank, Grid(shards=ranks))
    load.SliceReader(checkpoint.path / shard.name for shard in order).fill(slices)
    return time.monotonic() - began


def report(results, on_gpu):
    sizes = (
        f"{results['tensors']:,} tensors and {results['bytes'] / 1e9:.0f} GB, of which the headers are "
        f"{results['headerBytes'] / 1e6:.0f} MB. The manifest takes {results['manifestBytes'] / 1e3:.0f} kB."
    )
    rows = [[text, figures.show(results["seconds"][name])] for name, text in NAMES.items()]
    title = f"At {results['ranks']} ranks"
    found = [
        figures.figure(f"{title}, {text[0].lower()}{text[1:]}", f"{seconds} s") for text, seconds in rows
    ]
    return f"{sizes}\n\n{figures.table([title, 'Seconds'], rows)}", found if on_gpu else []
