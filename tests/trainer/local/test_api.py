"""`steadytune.run`, `steadytune.open_run`, `--set`, and going on with another learning rate."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

import steadytune
from tests import tiny
from tests.pages import Page
from tests.runs import merged


def test_a_job_runs_from_a_dict_and_the_summary_covers_all_of_it(small_spec, new_job, tmp_path, capsys):
    begun = new_job().run({("forward", 3): "stop"})
    job = merged(small_spec, {"model": {"name": Path(small_spec["model"]["name"])}})

    run = steadytune.run(job, output=begun.path, set={"training.epochs": 3, "checkpoint.keepLast": 2})

    assert [line["step"] for line in run.metrics] == [1, 2, 3, 4, 5, 6]
    assert [each.step for each in run.checkpoints] == [4, 6]
    assert (run.events[-1]["type"], run.spec.training.epochs) == ("finish", 3)
    assert (run.export, run.merged) == (begun.path / "model", None)
    printed = capsys.readouterr().err
    assert re.search(r"Succeeded at step 6.*\nTime: .*paused", printed), printed


def test_a_dict_keeps_its_text_in_an_ascii_locale(tmp_path):
    script = r"""import steadytune
try:
    steadytune.run({"model": {"name": "m"}, "data": {"train": "d"}, "na\xefve\U0001f600": 1}, "run")
except steadytune.BadInput as error:
    print(ascii(str(error)))
"""
    locale = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}

    printed = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, env=os.environ | locale)

    assert rb"spec.na\xefve\U0001f600: unknown field" in printed


def test_a_mistake_is_raised_as_ours(small_spec, tmp_path):
    with pytest.raises(steadytune.BadInput, match=r"^spec\.training\.learningrate: unknown field"):
        steadytune.run(
            tiny.write_job(tmp_path / "j.yaml", small_spec), tmp_path, {"training.learningrate": 1}
        )
    with pytest.raises(steadytune.BadInput, match="is not a run folder"):
        steadytune.open_run(tmp_path)


def test_output_that_looks_like_an_error_is_not_taken_for_one(tmp_path, monkeypatch, capsys):
    (tmp_path / "sitecustomize.py").write_text("print('error: only a line of output', flush=True)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)

    with pytest.raises(steadytune.BadInput, match=r"^Cannot read the job file .*none\.yaml: [^\n]*$"):
        steadytune.run(tmp_path / "none.yaml", tmp_path / "run")

    assert capsys.readouterr().err == "error: only a line of output\n"


def test_a_run_is_read_without_torch(new_job):
    script = (
        "import sys, steadytune; r = steadytune.open_run(sys.argv[1]); r.metrics, r.events, r.checkpoints"
    )
    script += "; print(r.export.name, 'torch' in sys.modules)"

    assert subprocess.check_output([sys.executable, "-c", script, new_job().run().path]) == b"model False\n"


@pytest.mark.parametrize(
    ("change", "restore"), [({"learningRate": 1e-3}, "all"), ({"batchSize": 3}, "optimizer")]
)
def test_the_lines_for_going_on_with_another_setting_work(new_job, change, restore):
    first = new_job().run({("forward", 2): "stop"})
    with pytest.raises(steadytune.BadInput, match="write under spec") as refusal:
        first.run(training=change)

    lines = yaml.safe_load(str(refusal.value).partition("spec:\n")[2])
    second = new_job(lines, training=change).run()

    assert lines["startFrom"]["restore"] == restore
    assert second.metrics()[0]["step"] == (3 if restore == "all" else 1)
    assert ("the run that it continues" in Page.of(second.path).text("Loss")) == (restore == "all")


def test_a_report_compares_runs_and_shows_samples(new_job, command, tmp_path):
    asked = {"evaluation": {"samplePrompts": ["<b>red</b>"], "sampleTokens": 2}}
    runs = [new_job(asked, training={"learningRate": rate}).run() for rate in (0.001, 0.01)]

    result = command("report", *(each.path for each in runs), "--output", tmp_path / "both.html")

    page = Page((tmp_path / "both.html").read_text())
    assert (result.status, result.err) == (0, "")
    assert page.rows("Settings that differ") == [["training.learningRate", "0.001", "0.01"]]
    assert [(row[0], row[3]) for row in page.rows("Results")] == [
        (each.path.name, f"{each.metrics()[-1]['loss']:.4f}") for each in runs
    ]
    assert len(page.section("Loss").findall(".//path")) == 2
    assert re.match("Samples <b>red</b> Step 2 .* Step 4", Page.of(runs[0].path).text("Samples"), re.S)
