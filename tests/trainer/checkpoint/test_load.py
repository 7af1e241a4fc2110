"""Loading slices from shards of any layout."""

import itertools
import random

import pytest
import torch

from steadytune.store.manifest import Shard
from steadytune_trainer.checkpoint.header import Entry, shard_header
from steadytune_trainer.checkpoint.restoring import load
from steadytune_trainer.checkpoint.restoring.sources import ShardFile
from steadytune_trainer.runtime.grid import Grid


def cut(whole, rng):
    """Into a random grid of slices, some of them empty, each with its offsets."""
    edges = [[0, *sorted(rng.choices(range(size + 1), k=rng.randrange(3))), size] for size in whole.shape]
    cells = itertools.product(*map(itertools.pairwise, edges))
    return [(whole[tuple(slice(*side) for side in cell)], [start for start, _ in cell]) for cell in cells]


def write(path, part, offsets):
    header = shard_header([Entry("w", torch.float32, list(part.shape))], {"w": offsets})
    path.write_bytes(header + part.contiguous().numpy().tobytes())
    return ShardFile(path)


@pytest.mark.parametrize("seed", range(30))
def test_any_slice_is_put_together_from_any_shards(seed, tmp_path):
    rng = random.Random(seed)
    whole = torch.randn([rng.randint(1, 7) for _ in range(rng.randrange(4))])
    paths = [write(tmp_path / str(n), *each) for n, each in enumerate(cut(whole, rng)) if each[0].numel()]

    reader = load.SliceReader(rng.sample(paths, len(paths)))

    for expected, offsets in cut(whole, rng):
        found = torch.full(expected.shape, torch.nan)
        reader.fill({"w": (found, offsets)})
        assert found.equal(expected)


def test_it_stops_once_it_has_all_and_never_leaves_a_hole(tmp_path):
    first = write(tmp_path / "first", torch.ones(2), [0])

    load.SliceReader([first, ShardFile(tmp_path / "absent")]).fill({"w": (torch.empty(2), [0])})
    with pytest.raises(AssertionError, match="do not cover w"):
        load.SliceReader([first]).fill({"w": (torch.empty(3), [0])})


@pytest.mark.parametrize(
    ("grid", "rank", "needed"),
    [
        (Grid(shards=512), 300, {0, 300}),
        (Grid(shards=256), 150, {0, 300, 301}),
        (Grid(replicas=4, shards=128), 300, {0, 44, 172, 300, 428}),
    ],
)
def test_the_shards_that_a_rank_needs_come_first(grid, rank, needed):
    shards = [Shard(name=str(number), bytes=0, xxh3="") for number in range(512)]

    order = [int(each.name) for each in load.likeliest_first(shards, rank, grid)]

    assert set(order[: len(needed)]) == needed
    assert sorted(order) == list(range(512))
