"""The commit protocol at 512 ranks of Llama 70B, trained in full.

The agents' code and routes, the names, the shapes and the shards' headers are real. The agents, of eight
ranks each, are threads of one process, and the shards are sparse files.
"""

import math
import os
import time
from datetime import UTC, datetime
from functools import partial

import torch
import torch.distributed.checkpoint as dcp
from transformers import AutoModelForCausalLM

from benchmarks.harness import figures
from benchmarks.harness.work import llama_config
from steadytune.spec.jobfile import parse_spec
from steadytune.status.checkpoints import SaveTimings
from steadytune.status.snapshots import SnapshotId
from steadytune.store import checkpoints
from steadytune.store.attempts import Claim
from steadytune.store.checkpoints import Checkpoint
from steadytune.store.folder import RunFolder
from steadytune.store.manifest import Manifest, TensorInfo
from steadytune_trainer.checkpoint.header import Entry, shard_header
from steadytune_trainer.checkpoint.restoring import load
from steadytune_trainer.checkpoint.restoring.sources import ShardFile
from steadytune_trainer.checkpoint.state import MOMENTS, optimizer_key
from steadytune_trainer.runtime.grid import Grid
from steadytune_trainer.tiers import messages as m
from steadytune_trainer.tiers.shard_file import shard_name
from tests.nodes import Nodes

RANKS, BRIEF_RANKS = 512, 64
NAMES = {
    "commit": "Collecting the receipts and publishing the manifest",
    "prune": "Pruning the checkpoint before it",
    "scan": "The agent's look at the newest manifest",
    "locate": "A rank finding its slices on resume",
    "stock": "The same with torch's reader",
}


def tensors(size):
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(llama_config(size))
    shapes = {}
    for name, weight in model.named_parameters():
        shapes |= {key: list(weight.shape) for key in (name, *(optimizer_key(name, m) for m in MOMENTS))}
        shapes[optimizer_key(name, "step")] = []
    return shapes


def slices(shapes, rank, ranks):
    """Shapes and offsets as FSDP cuts them. The step counts are on every rank, and the first saves them."""
    for name, shape in shapes.items():
        size = math.ceil(shape[0] / ranks) if shape else 0
        if not shape:
            yield name, [], []
        elif (rows := min(size, shape[0] - size * rank)) > 0:
            yield name, [rows, *shape[1:]], [size * rank] + [0] * len(shape[1:])


def _shard(shapes, rank, ranks):
    mine = [each for each in slices(shapes, rank, ranks) if each[1] or rank == 0]
    header = shard_header([Entry(n, torch.float32, s) for n, s, _ in mine], {n: at for n, _, at in mine})
    return header, sum(math.prod(shape) for _, shape, _ in mine)


def _timed(work):
    began = time.monotonic()
    work()
    return time.monotonic() - began


def measure(work):
    ranks = BRIEF_RANKS if work.brief else RANKS
    shapes, folder = tensors((work.brief and work.llama) or "70b"), RunFolder(work.home / "scale")
    shards = [_shard(shapes, rank, ranks) for rank in range(ranks)]
    Claim(folder, 1).take("job")
    spec = {
        "model": {"name": "m"},
        "data": {"train": "d"},
        "checkpoint": {"keepLast": 1},
        "nodes": ranks // 8,
    }
    commits = []
    (nodes := Nodes(lambda event, _: commits.append(event))).run(1, parse_spec(spec), folder.path)
    addresses = [nodes.address(index) for index in range(spec["nodes"])]
    nodes[0].membership.peers = addresses
    infos = {name: TensorInfo(shape=shape, dtype="float32") for name, shape in shapes.items()}
    seconds = {name: [] for name in NAMES}
    for step in range(1, work.rounds + 2):
        (checkpoint := Checkpoint.of(folder, 1, step)).path.mkdir(parents=True)
        snapshot, now = SnapshotId(attempt=1, step=step), datetime.now(UTC)
        facts = {"recipe": "0" * 16, "threads": 1, "timings": SaveTimings(), "files": [], "tensors": infos}
        contents = m.Contents(manifest=Manifest(step=step, attempt=1, time=now, ranks=ranks, **facts))
        for rank, (header, items) in enumerate(shards):
            with (checkpoint.path / shard_name(rank, ranks)).open("wb") as file:
                file.write(header)
                file.truncate(size := len(header) + 4 * items)
                file.flush()
                os.fsync(file.fileno())
            shard = m.ShardId(snapshot=snapshot, rank=rank)
            note = m.Note(shard=shard, ranks=ranks, bytes=size, xxh3="0" * 16, time=now, items=items)
            write = nodes[rank // 8].writer._record("save", shard)
            write.receipt.note = note
            write.streamed = m.Sealed(note=note, contents="" if rank else contents.model_dump_json())
        began, state = time.time(), m.SaveState()
        while not state.over:
            state = nodes[0].save(m.Save(save="save", snapshot=snapshot, ranks=ranks))
        assert state.checkpoint, state.error
        if step > 1:
            seconds["commit"].append(commits[-1].time - began)
            seconds["prune"].append(time.time() - commits[-1].time)
            seconds["scan"].append(_timed(partial(checkpoints.latest, folder)))
            seconds["locate"].append(_locate(checkpoint, shapes, step * 101 % ranks, ranks))
    nodes.close()
    assert checkpoints.latest(folder).step == step
    seconds["stock"].append(_timed(dcp.HuggingFaceStorageReader(str(checkpoint.path)).read_metadata))
    return {
        "ranks": ranks,
        "seconds": seconds,
        "tensors": len(shapes),
        "bytes": sum(len(header) + 4 * items for header, items in shards),
        "headerBytes": sum(len(header) for header, _ in shards),
        "manifestBytes": (checkpoint.path / checkpoints.MANIFEST).stat().st_size,
    }


def _locate(checkpoint, shapes, rank, ranks):
    """The targets are on the meta device, so no data is read."""
    targets = {
        name: (torch.empty(shape, device="meta"), at) for name, shape, at in slices(shapes, rank, ranks)
    }
    began = time.monotonic()
    order = load.likeliest_first(checkpoint.read_manifest().files, rank, Grid(shards=ranks))
    load.SliceReader(ShardFile(checkpoint.path / shard.name) for shard in order).fill(targets)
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
