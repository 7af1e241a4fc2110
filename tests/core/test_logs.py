"""The logs are mended from each other, with no training."""

import random

import pytest

from steadytune.store import logs, salvage
from steadytune.store.attempts import Claim
from steadytune.store.folder import RunFolder


def line(step):
    return {"step": step, "time": 1.0, "loss": 1 / step, "learningRate": 0.1, "tokens": 9, "gradNorm": 1.0}


def event(number):
    return {"time": float(number), "type": "warning", "message": str(number), "details": {}}


def claim_of(path, number):
    (claim := Claim(RunFolder(path), number)).take("job")
    return claim


@pytest.fixture
def claim(tmp_path):
    """Of the third attempt. Each before it has logged four steps and four events."""
    for number in (1, 2):
        claim, past = claim_of(tmp_path, number), range(1, 4 * number - 3)
        for path, make in ((claim.folder.metrics, line), (claim.folder.events, event)):
            log = logs.Log.rebuild(claim, path, map(make, past))
            for each in range(4 * number - 3, 4 * number + 1):
                log.append(make(each))
            log.sync()
            log.close()
    return claim_of(tmp_path, 3)


def salvaged(claim, name):
    told = []
    if name == "metrics":
        return salvage.metrics_until(claim, 2, 8, told.append), told
    return salvage.events_before(claim, told.append), told


@pytest.mark.parametrize("is_deleted", [True, False])
@pytest.mark.parametrize("place", ["", "attempts/0001", "attempts/0002"])
@pytest.mark.parametrize(("name", "make", "key"), [("metrics", line, '"step"'), ("events", event, '"type"')])
def test_what_one_log_has_lost_comes_from_the_other(claim, tmp_path, name, make, key, place, is_deleted):
    path = tmp_path / place / f"{name}.jsonl"
    path.unlink() if is_deleted else path.write_text(path.read_text().replace(key, '"x"', 1))

    lines, (repair,) = salvaged(claim, name)

    assert lines == [make(number) for number in range(1, 9)]
    assert repair.startswith("The logs under attempts/ are missing" if place else f"{name}.jsonl is missing")
    logs.Log.rebuild(claim, tmp_path / f"{name}.jsonl", lines).close()
    assert salvaged(claim_of(tmp_path, 4), name) == (lines, []), "what was repaired stays so"


def test_a_commit_stores_only_the_lines_that_the_attempts_log_lacks(claim):
    carried = claim.folder.attempt(2) / logs.CARRIED
    logs.carry(claim.folder, 2, logs.encode(map(line, (7, 8))).decode())
    assert not carried.exists()

    logs.carry(claim.folder, 2, logs.encode(map(line, (8, 9))).decode())
    assert logs.read_log(carried, logs.is_metrics).lines == [line(9)]


def test_the_last_line_is_the_one_that_a_whole_reading_ends_with(tmp_path):
    rng, path = random.Random(0), tmp_path / "log"
    for _ in range(300):
        pieces = [b"\n", b"{}\n", b'{"step": 1', b"\0\0", logs.encode([line(rng.randrange(1, 99))])]
        path.write_bytes(b"".join(rng.choices(pieces, k=rng.randrange(5))))
        assert logs.last_metrics(path) == [{}, *logs.read_log(path, logs.is_metrics).lines][-1]


@pytest.mark.parametrize("is_tidied", [False, True])
def test_a_log_follows_into_the_next_attempt_only_while_its_file_is_whole(claim, tmp_path, is_tidied):
    log = logs.Log.rebuild(claim, claim.folder.events, [event(1)])
    if is_tidied:
        claim.folder.events.write_text("")

    assert log.follow(following := claim_of(tmp_path, 4)) is not is_tidied
    log.append(event(2))
    log.sync()
    assert logs.read_log((claim if is_tidied else following).path / "events.jsonl", logs.is_event).lines == [
        event(2)
    ]
    log.close()
