"""`data.sources`: what an epoch takes of each, and what a job says about them."""

import json
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from steadytune.errors import BadInput
from steadytune.spec.jobfile import parse_spec
from steadytune_trainer.data.batches import Batches
from tests import plain, tiny
from tests.runs import parse_lines
from tests.trainer.data.reading import write_rows


def spec_of(**data):
    return {"model": {"name": "m"}, "data": data, "training": {"batchSize": 3}}


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.lists(st.tuples(st.integers(1, 9), st.floats(0.05, 3)), min_size=1, max_size=3), st.booleans())
def test_every_epoch_has_each_sources_share_and_all_examples_come_equally_often(sources, shuffle):
    sizes = [size for size, _ in sources]
    spec = parse_spec(spec_of(sources=[{"path": "p", "repeat": r} for _, r in sources], shuffle=shuffle))
    batches, seen, edges = Batches(sum(sizes), spec, sizes), Counter(), np.cumsum([0, *sizes])

    for epoch in range(5):
        steps = range(epoch * batches.steps_per_epoch + 1, (epoch + 1) * batches.steps_per_epoch + 1)
        taken = np.concatenate([batches.examples(step) for step in steps])
        seen.update(taken.tolist())
        assert np.histogram(taken, edges)[0].tolist() == [max(1, round(n * r)) for n, r in sources]
        assert (
            Batches(sum(sizes), spec, sizes).examples(steps[-1]).tolist()
            == batches.examples(steps[-1]).tolist()
        )
        for start, size in zip(edges, sizes, strict=False):
            assert np.ptp([seen[start + index] for index in range(size)]) <= 1


@pytest.fixture
def mixed(tmp_path):
    rows = parse_lines(tiny.write_data(tmp_path / "rows", 16, seed=1).read_text())
    sources = [
        {"path": str(tiny.write_data(tmp_path / "help desk.jsonl", 4)), "repeat": 2},
        {
            "path": str(
                write_rows(tmp_path / "more.jsonl", [{"q": r["prompt"], "a": r["completion"]} for r in rows])
            ),
            "split": "train[:50%]",
            "repeat": 0.5,
            "columns": {"prompt": "q", "completion": "a"},
        },
    ]
    return {"data": {"train": None, "eval": None, "sources": sources, "evalFraction": 0.25}}


def test_a_mix_trains_on_its_repeats_and_evaluates_each_source(new_job, mixed):
    run = new_job(mixed, training={"batchSize": 9, "epochs": 1}, nodes=2).run()

    examples, held_out = plain.examples(run), plain.examples(run, "eval")
    model, expected = plain.train(run, data=examples[:3] * 2 + examples[3:6])
    (line,), (shares,) = run.metrics(), run.details("mix", "sources")
    assert (line["loss"], line["tokens"]) == (pytest.approx(expected[0]["loss"]), expected[0]["tokens"])
    for name, own in {
        "evalLoss": held_out,
        "evalLoss/help_desk": held_out[:1],
        "evalLoss/more": held_out[1:],
    }.items():
        assert line[name] == pytest.approx(plain.mean_loss(model, own), abs=1e-3)
    tokens = [sum(sum(each.trained) for each in part) for part in (examples[:3], examples[3:])]
    assert [(each["rows"], each["examplesPerEpoch"]) for each in shares] == [(3, 6), (6, 3)]
    assert shares[0]["trainedTokenShare"] == pytest.approx(2 * tokens[0] / (2 * tokens[0] + tokens[1] / 2))


def test_a_mix_resumes_exactly_and_names_a_source_that_changed(new_job, mixed, tmp_path):
    settings = {"data": {"shuffle": True}, "training": {"batchSize": 4, "epochs": 3}}
    run = new_job(mixed, settings).run({("backward", 6): "kill"})
    (tmp_path / "more.jsonl").rename(tmp_path / "kept")
    write_rows(tmp_path / "more.jsonl", [{"q": "a", "a": "b"}])

    with pytest.raises(BadInput, match=r"the content of spec\.data\.sources\.1\.path"):
        run.run()
    (tmp_path / "kept").replace(tmp_path / "more.jsonl")
    run.run().assert_same_result(new_job(mixed, settings).run())


def test_the_commands_show_each_source(new_job, mixed, command, tmp_path):
    job = tiny.write_job(tmp_path / "job.yaml", spec := new_job(mixed).spec)

    assert "help_desk: 3 rows, 6 examples an epoch" in command("validate", job).out
    assert json.loads(command("validate", job, "--json").out)["stepsPerEpoch"] == 2
    lines = parse_lines(command("preview", job, "--json", "--limit=1").out)
    assert [each["source"] for each in lines] == ["help_desk", "more"]
    del spec["data"]["sources"][1]["columns"]
    assert "Choose in spec.data.sources.1.columns" in command("validate", tiny.write_job(job, spec)).err


def test_a_list_under_train_is_shown_the_right_form():
    with pytest.raises(BadInput, match=r"sources: \[{path: first\.jsonl}"):
        parse_spec(spec_of(train=["a.jsonl", "b.jsonl"]))
