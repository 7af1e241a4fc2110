"""`steadytune report` on made-up logs."""

import os
import random
import re
import shutil
from copy import copy
from pathlib import Path

import pytest

from steadytune.errors import BadInput
from steadytune.store.folder import RunFolder
from steadytune.store.hold import hold
from steadytune_trainer.cli import report
from steadytune_trainer.report.history import RunHistory
from steadytune_trainer.report.timeline import Timeline
from tests.logs import Logs
from tests.pages import Page


def eventful(path):
    logs = Logs(path).attempt().train(7).fail(after=30, kind="Hang").attempt(4, after=5).train(12)
    return logs.event("stop", step=12).attempt(12, after=9000, job="second").train(20).event("finish", 6)


def test_the_story_of_a_run(tmp_path):
    page = Page.of(eventful(tmp_path).write())

    assert (page.state, page.flaws) == ("Succeeded", [])
    assert page.figures() == {
        "Step": "20",
        "Loss": "0.0500",
        "Last evaluation loss": "0.1000",
        "Best evaluation loss": "0.1000",
        "Alarms": "none",
        "Time": "2.1 min",
        "Trained tokens": "140",
        "Failures": "1",
    }
    assert [row[2:] for row in page.rows("Timeline")] == [
        ["-", "2", "-", "1 to 7", "1", "Hang"],
        ["-", "2", "-", "5 to 12", "2", "Stopped"],
        ["-", "2", "-", "13 to 20", "2", "Finished"],
    ]
    assert "attempt 1, rank 1, step 8" in page.text("Failures")
    assert "went on 45.0 s later, from step 4, with 3 steps to redo" in page.text("Failures")
    assert page.split() == {
        "training": "40.0 s",
        "blocked by saves": "5.0 s",
        "evaluating": "6.0 s",
        "exporting": "6.0 s",
        "redone steps": "6.0 s",
        "starting": "20.0 s",
        "recovering": "45.0 s",
    }
    assert "besides 2.5 h paused" in page.text("Where the time went")


@pytest.mark.parametrize("sizes", [(3, 2, 3), (2, 2, 2)])
def test_the_size_over_time_is_drawn_if_it_has_changed(tmp_path, sizes):
    logs = Logs(tmp_path)
    for number, nodes in enumerate(sizes):
        logs.attempt(4 * number, nodes=nodes).train(4 * number + 4).event("stop")
    page = Page.of(logs.write())

    assert tuple(int(row[2]) for row in page.rows("Timeline")) == sizes
    assert ("Nodes in training" in page.text("Timeline")) == (len(set(sizes)) > 1)


def test_the_curves_and_saves_are_where_the_logs_say(tmp_path):
    page = Page.of(eventful(tmp_path).write())

    def points(section, style):
        shape = page.section(section).find(f".//path[@class='{style}']").get("d")
        return [(float(x), float(y)) for x, y in re.findall(r"([\d.]+),([\d.]+)", shape)]

    top = 1.04  # The highest loss, and some room.
    assert sorted(set(points("Loss", "line training"))) == [
        (5 * step, pytest.approx(100 * (1 - 1 / step / top), abs=0.1)) for step in range(1, 21)
    ]
    assert [x for x, _ in points("Loss", "dots evaluating")] == [50, 100]
    assert [round(x * 1.28) for x, _ in points("Timeline", "dots save")] == [19, 79, 91, 110, 122]


def test_a_leader_that_was_cut_off_adds_no_time(tmp_path):
    logs = Logs(tmp_path).attempt().train(6)
    cut_off = logs.now
    logs.train(100).now = cut_off
    logs.attempt(4, after=1).event("failure", kind="NodeLost", attempt=1).train(12)

    history = RunHistory(RunFolder(logs.write()))
    split = Timeline(history.attempts).split

    assert split.total == logs.now - 1.7e9
    assert split.redone_seconds == 4
    assert [bool(attempt.failure) for attempt in history.attempts] == [True, False]


@pytest.mark.parametrize(
    ("end", "state"),
    [
        (lambda logs: logs.fail(), "Failed"),
        (lambda logs: logs.event("stop"), "Stopped"),
        (lambda logs: logs.event("finish").attempt(3), "Unfinished"),
    ],
)
def test_a_run_is_running_while_its_folder_is_held(tmp_path, end, state):
    end(Logs(tmp_path).attempt().train(3)).write()

    held = hold(RunFolder(tmp_path), "job", "--output")
    assert Page.of(tmp_path).state == "Running"
    os.close(held)
    assert Page.of(tmp_path).state == state


def test_a_run_that_has_not_begun(tmp_path):
    (tmp_path / "holders").mkdir()

    assert Page.of(tmp_path).state == "Not started"


def test_the_top_level_logs_alone_will_do(tmp_path):
    shutil.rmtree(eventful(tmp_path).write() / "attempts")

    assert [row[-1] for row in Page.of(tmp_path).rows("Timeline")] == ["Hang", "Stopped", "Finished"]


def test_damage_is_named_and_the_rest_is_shown(tmp_path, capsys):
    eventful(tmp_path).write()
    (tmp_path / "run.json").write_text("{")
    (tmp_path / "metrics.jsonl").write_bytes(b'\0\xff\n[]\n{"step": 21, "lo')

    page = Page.of(tmp_path)

    assert page.flaws == [
        "run.json cannot be read, so the settings are left out.",
        "metrics.jsonl is damaged: 2 of its lines are left out.",
    ]
    assert capsys.readouterr().err == "".join(f"warning: {each}\n" for each in page.flaws)
    assert page.figures()["Step"] == "20"


def test_users_text_stays_text_and_nothing_is_fetched(tmp_path):
    text = "\"'><script src=//x>alert(1)<!-- &amp; <img>"
    folder = tmp_path / text.replace("/", "")
    Logs(folder).attempt().train(2).event("warning", text=text).fail(1, text, text, pod=text).write()
    (folder / "attempts/0001/rank-1.traceback.txt").write_bytes(b"</pre>\xff\x1b" + text.encode())
    (tmp_path / "private").write_text("private")
    (folder / "attempts/0001/rank-1.stacks.txt").symlink_to(tmp_path / "private")
    (folder / "report.html").symlink_to(tmp_path / "private")

    page = Page.of(folder)

    assert page.root.find(".//h1").text == folder.name
    assert page.text("Failures").count(text) == 4
    assert text in page.text("Warnings")
    assert not {"script", "img", "link"} & {each.tag for each in page.root.iter()}
    assert {each.get("href") or each.get("src") for each in page.root.iter()} == {None, "#failure-1"}
    assert not re.search(r"url\(|@import|private", page.html)
    assert (tmp_path / "private").read_text() == "private"


def test_the_page_of_a_long_run_is_small_and_keeps_a_spike(tmp_path):
    logs = Logs(tmp_path).attempt().train(20_000)
    logs.files["metrics.jsonl"][12_344]["loss"] = 50

    page = Page.of(logs.write())

    assert len(page.html) < 300_000
    assert "50" in [each.text for each in page.section("Loss").iterfind(".//text[@class='y']")]
    assert re.search(
        r" 61\.\d+,3\.85 ", page.section("Loss").find(".//path[@class='range training']").get("d")
    )


def test_the_page_can_go_elsewhere(tmp_path, capsys):
    folder = eventful(tmp_path / "run").write()

    report.main(folder, [], Path("-"))
    assert Page(capsys.readouterr().out).state == "Succeeded"
    report.main(folder, [], tmp_path / "page.html")
    assert Page((tmp_path / "page.html").read_text()).state == "Succeeded"
    assert not (folder / "report.html").exists()
    with pytest.raises(BadInput, match="Name another file with --output"):
        report.main(folder, [], tmp_path / "nowhere/page.html")


VALUES = [None, "x", [], {}, -1, 0, 1e-320, 1e-29, 2**62, 9e10, 1e308, float("nan"), float("inf")]


@pytest.mark.parametrize("seed", range(60))
def test_no_value_in_a_log_breaks_the_page(tmp_path, seed):
    rng, logs = random.Random(seed), eventful(tmp_path)
    for name in rng.choices(sorted(logs.files), k=rng.randint(1, 30)):
        lines = logs.files[name]
        del lines[rng.choice([1, 2, *[99] * 10]) :]
        part = rng.choice(lines)
        while part and isinstance(part[key := rng.choice(sorted(part))], dict):
            part = part[key]
        part[key] = copy(rng.choice(VALUES))

    page = Page.of(logs.write())

    assert not re.search(r"nan|inf", " ".join(each.get("d") for each in page.root.iter("path")))
