"""Without `maxLength` nothing is cut. A row that cannot be trained whole stops the job before step 1."""

import json
import re

import pytest
import yaml

from steadytune.errors import BadInput
from tests import tiny
from tests.trainer.data.reading import write_rows


def with_rows(folder, *lengths):
    rows = [{"prompt": "red", "completion": " cat" * words} for words in lengths]
    return {"data": {"train": str(write_rows(folder / "rows.jsonl", rows)), "eval": None}}


def offered(message):
    cut, drop = map(yaml.safe_load, re.findall("`(maxLength: .*?|longRows: .*?)`", message))
    return cut, cut | drop


def test_rows_beyond_the_models_limit_are_named_with_lines_that_work(new_job, tmp_path):
    data = with_rows(tmp_path, 5, 300, 200, 400)
    with pytest.raises(BadInput, match=r"at most 256 tokens, and 2 rows of .* have more") as error:
        new_job(data).run()

    assert re.findall(r"rows\.jsonl, (line \d)", str(error.value)) == ["line 4", "line 2"]
    runs = [new_job(data, data=line, training={"epochs": 1}).run() for line in offered(str(error.value))]
    assert [run.details("data", "examples", "truncated") for run in runs] == [[(4, 2)], [(2, 0)]]


def test_a_row_beyond_the_memory_is_named_with_lines_that_work(new_job, model_of, command, tmp_path):
    model = {"name": model_of(max_position_embeddings=2**20)}

    def validate(**data):
        spec = new_job(with_rows(tmp_path, 5, 300_000, 3000), model=model, data=data).spec
        return command(
            "validate", tiny.write_job(tmp_path / "job.yaml", spec), "--gpu-memory", "1500Mi", "--json"
        )

    refused = validate()

    assert refused.status == 2
    assert re.findall(r"rows\.jsonl, (line \d)", refused.err) == ["line 2"]
    for line in offered(refused.err):
        assert not any("may not fit" in each for each in json.loads(validate(**line).out)["warnings"])
