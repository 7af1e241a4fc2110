import subprocess
import sys

import numpy as np
import psutil
import pyarrow as pa
import pytest
import xxhash

from steadytune_trainer.data.tokens.arrow_file import BATCH_TOKENS, Block, Tokens, writing_tokens
from steadytune_trainer.data.tokens.examples import Example
from tests.trainer.data.reading import write_tokens


def example(length, first=0):
    return Example(list(range(first, first + length)), [position % 3 == 1 for position in range(length)])


def test_examples_come_back_from_every_record_batch(tmp_path):
    path = tmp_path / "tokens.arrow"
    lengths = [3, BATCH_TOKENS, 5, 2, BATCH_TOKENS - 7, 11]
    examples = [example(length, first=70_000 * index) for index, length in enumerate(lengths)]
    write_tokens(iter(examples), path)
    assert pa.ipc.open_file(path).num_record_batches == 3

    allocated = pa.total_allocated_bytes()
    tokens = Tokens(path)
    assert len(tokens) == 6
    assert list(tokens) == examples
    assert pa.total_allocated_bytes() - allocated < 4096, "the file is mapped, not copied"
    assert tokens[np.int64(3)] == examples[3]
    assert tokens[-1] == examples[-1]
    assert tokens.lengths.tolist() == lengths
    assert tokens.trained_counts.tolist() == [sum(each.trained) for each in examples]
    assert tokens.lengths.dtype == tokens.trained_counts.dtype == np.int64
    with pytest.raises(IndexError):
        tokens[6]


def test_a_file_may_hold_no_example(tmp_path):
    write_tokens([], tmp_path / "tokens.arrow")
    tokens = Tokens(tmp_path / "tokens.arrow")
    assert (len(tokens), tokens.lengths.tolist()) == (0, [])


def test_the_fingerprint_is_a_fixed_function_of_the_content(tmp_path):
    """Runs record it, so a change here would stop them from resuming."""
    content = bytes([2, 0, 0, 0, 7, 0, 0, 0, 0, 1, 0, 0, 0, 1])
    assert write_tokens([Example([7, 256], [False, True])], tmp_path / "t") == xxhash.xxh3_64_hexdigest(
        content
    )


def test_the_fingerprint_follows_tokens_masks_order_and_boundaries(tmp_path):
    a, b = Example([1, 2], [False, True]), Example([3, 4], [False, True])
    variants = [
        [a, b],
        [b, a],
        [a, Example([3, 5], b.trained)],
        [a, Example(b.tokens, [False, False])],
        [Example(a.tokens + b.tokens, a.trained + b.trained)],
    ]
    assert len({write_tokens(examples, tmp_path / "t") for examples in variants}) == len(variants)


def test_token_files_do_not_cost_the_import_of_pandas(tmp_path):
    code = (
        "import sys; from steadytune_trainer.data.tokens.arrow_file import *\n"
        "with writing_tokens(Path('t')) as writer: writer.add(Block.of([Example([1], [True])]))\n"
        "Tokens(Path('t'))[0]; print(*sys.modules)"
    )
    modules = subprocess.check_output([sys.executable, "-c", code], text=True, cwd=tmp_path).split()
    assert not {"pandas", "datasets", "torch"} & set(modules)


def test_the_pages_that_were_read_do_not_stay_with_the_process(tmp_path):
    path, block = tmp_path / "tokens.arrow", Block.of([example(BATCH_TOKENS)])
    with writing_tokens(path) as writer:
        for _ in range(4):
            writer.add(block)
    tokens = Tokens(path)
    assert len(list(tokens)) == 4
    assert [each.rss for each in psutil.Process().memory_maps() if each.path == str(path)] == [0]
