"""The pure parts: values without a pickle, which rank saves what, and what a standby worker imports."""

import ast
import random
from collections import OrderedDict, defaultdict, deque
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from steadytune_trainer.script.preloading import leading_imports
from steadytune_trainer.script.state.sharing import Form, checksum, own_name, share
from steadytune_trainer.script.state.values import Reader, Unstorable, Writer

KEYS = st.none() | st.booleans() | st.integers() | st.text() | st.binary() | st.tuples(st.integers())
VALUES = st.recursive(
    KEYS | st.floats() | st.complex_numbers(allow_nan=False) | st.frozensets(st.integers(), max_size=1),
    lambda inner: (
        st.lists(inner)
        | st.lists(inner).map(tuple)
        | st.lists(inner).map(lambda items: deque(items, 9))
        | st.dictionaries(KEYS, inner)
        | st.dictionaries(KEYS, inner).map(OrderedDict)
        | st.dictionaries(KEYS, inner).map(lambda items: defaultdict(list, items))
    ),
    max_leaves=12,
)


def there_and_back(value):
    writer = Writer()
    reader = Reader(writer.finish(writer.encode("value", value)))
    return reader.decode(reader.encoded)


@given(VALUES)
@settings(derandomize=True, deadline=None, max_examples=60)
def test_a_value_comes_back_with_its_types(value):
    assert repr(there_and_back(value)) == repr(value)


@pytest.mark.parametrize(
    "value",
    [
        torch.arange(6.0).reshape(2, 3).T.bfloat16(),
        torch.tensor(1 + 2j).conj(),
        torch.ones(3).to(torch.float8_e4m3fn),
        torch.empty(0, 2, dtype=torch.bool),
        np.arange(6, dtype=">i2").reshape(2, 3).T,
        np.float32(0.1),
        np.array(["a", "bc"]),
        [torch.float16, torch.device("cpu"), torch.Size([2]), Path("a/b")],
    ],
    ids=lambda value: type(value).__name__,
)
def test_tensors_and_arrays_come_back_with_their_types(value):
    assert repr(there_and_back(value)) == repr(value)


@pytest.mark.parametrize(
    "value", [print, np.array([None]), torch.eye(2).to_sparse(), type("A", (dict,), {})()]
)
def test_what_needs_a_pickle_is_named(value):
    with pytest.raises(Unstorable, match="value/key/1 is a"):
        there_and_back({"key": [0, value]})


def test_a_checksum_notices_any_changed_byte():
    rng, data = random.Random(0), torch.zeros(10_001, dtype=torch.uint8)[1:]
    sums = {checksum(data)}
    for place in rng.sample(range(len(data)), 50):
        data[place] += 1
        sums.add(checksum(data))

    assert len(sums) == 51


@pytest.mark.parametrize("seed", range(20))
def test_every_ranks_slice_is_saved_and_an_equal_one_only_once(seed):
    rng = random.Random(seed)
    shards, copies = rng.randint(1, 3), rng.randint(1, 3)
    ranks = range(shards * copies)

    def form(rank):
        return Form(torch.float32, (2 * shards,), (2 * (rank % shards),), (2,))

    drifted = rng.choice(ranks)
    tables = [
        {"same": (form(rank), "a"), "drifts": (form(rank), "b" if rank == drifted else "a")} for rank in ranks
    ]
    saved = share(tables).saved_by

    assert sorted(rank % shards for rank in ranks if "same" in saved[rank]) == list(range(shards))
    name = (lambda rank: own_name(rank, "drifts")) if copies > 1 else (lambda _: "drifts")
    assert all(name(rank) in saved[rank] for rank in ranks)


@pytest.mark.parametrize(
    "obstacle", ["os.environ['A'] = '1'", "import unsloth", "import torch, yaml", "from . import models"]
)
def test_imports_are_done_ahead_only_up_to_a_line_that_could_change_them(tmp_path, obstacle):
    (tmp_path / "yaml.py").touch()
    script = ast.parse(f"'Trains.'\nimport os\nfrom torch import nn\n{obstacle}\nimport transformers")

    assert list(map(ast.unparse, leading_imports(script, tmp_path))) == ["import os", "from torch import nn"]
