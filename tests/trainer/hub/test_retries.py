"""Faults that may pass are waited for, in plain sight."""

import socket
from datetime import UTC, datetime, timedelta
from email.utils import format_datetime
from functools import partial
from itertools import repeat
from signal import SIGINT

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from steadytune_trainer.hub.retries import LONGEST_BACKOFF_SECONDS, asked_wait, next_wait
from tests.runs import free_port
from tests.standins import Hub, status
from tests.trainer.hub.pods import NEEDED, WEIGHTS, content, folder_of, until_said

NOON = "Sun, 01 Mar 2026 12:00:00 GMT"


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({}, 0),
        ({"Retry-After": " 7"}, 7),
        ({"Retry-After": "Sun, 01 Mar 2026 12:01:30 GMT", "Date": NOON}, 90),
        ({"Retry-After": "Sun Mar  1 12:00:05 2026", "Date": NOON}, 5),
        ({"Retry-After": "Sun, 01 Mar 2026 11:00:00 GMT", "Date": NOON}, 0),
        ({"Retry-After": "soon"}, 0),
        ({"Retry-After": "-3"}, 0),
        ({"Retry-After": "Sun, 01 Mar 99999999999999999999 12:00:00 GMT"}, 0),
        ({"RateLimit": '"api";r=0;t=55'}, 55),
        ({"RateLimit": '"api";r=9;t=55'}, 0),
    ],
)
def test_the_wait_that_an_answer_asks_for(headers, seconds):
    assert asked_wait(headers) == seconds


def test_a_date_without_the_servers_clock_is_read_by_ours():
    later = format_datetime(datetime.now(UTC) + timedelta(hours=10), usegmt=True)

    assert asked_wait({"Retry-After": later}) == pytest.approx(36_000, rel=0.01)


@settings(derandomize=True, deadline=None)
@given(st.integers(1, 2000), st.floats(0, 400), st.floats(0, 400), st.integers(0, 300))
def test_no_retry_comes_early_and_patience_ends(failures, elapsed, asked, patience):
    seconds, again = next_wait(failures, elapsed, asked, patience)

    assert again == (elapsed < patience >= asked)
    assert 0 <= seconds <= patience
    if again:
        backoff = min(2 ** (failures - 1), LONGEST_BACKOFF_SECONDS)
        assert max(asked, min(backoff / 2, patience - elapsed)) <= seconds <= max(asked, backoff)


@pytest.mark.long
def test_every_passing_fault_at_every_request(hub, pods):
    hub.fail("HEAD */main/config.json", [status(429, Retry_After=2)])
    hub.fail("GET /api/*", [status(502)])
    hub.fail("HEAD */tokenizer.json", [hub.drop])
    hub.fail("GET */config.json", [hub.stall])
    hub.fail("GET */tokenizer.json", [status(503)])
    breaks = [partial(hub.send_file, at_most=5000), partial(hub.send_file, at_most=9000, ranges=False)]
    ranges = []

    def send_the_rest(request):
        ranges.append(request.headers["Range"])
        hub.send_file(request)

    hub.fail(f"GET */{WEIGHTS}", [*breaks, send_the_rest])
    hub.files[WEIGHTS] = b"".join(number.to_bytes(4) for number in range(5000))

    process = pods.start(HF_HUB_DOWNLOAD_TIMEOUT="1")
    said, errors = process.communicate()

    assert (process.returncode, errors) == (0, "")
    assert content(next(pods.cache.glob("hub/*/snapshots/*"))) == NEEDED | {WEIGHTS: hub.files[WEIGHTS]}
    assert (ranges, hub.downloads().count(WEIGHTS)) == (["bytes=9000-"], 3)
    assert hub.times[1] - hub.times[0] >= 2
    assert "Fetching team/model: 127.0.0.1 answered 429 Too Many Requests. Trying again in 2s." in said
    for problem in ("answered 502", "answered 503", "did not answer in time", "to 127.0.0.1 broke"):
        assert problem in said


def test_when_patience_runs_out_the_message_has_the_fix_and_no_secret(hub, pods):
    signed = f"{hub.url}/store/{'x' * 300}?signature=secret"
    hub.fail(f"GET */{WEIGHTS}", repeat(status(302, Location=signed)))
    hub.fail("GET /store/*", repeat(status(503, X_Error_Message=f"{Hub.TOKEN} at {signed}")))

    message = pods.refusal(HF_TOKEN=Hub.TOKEN, STEADYTUNE_HUB_RETRY_SECONDS="1")

    assert message.startswith("Unavailable: The cache lacks files of team/model, and the hub did not supply")
    assert "(127.0.0.1 answered 503 Service Unavailable; gave up after " in message
    assert "raise STEADYTUNE_HUB_RETRY_SECONDS, set HF_ENDPOINT" in message
    assert not any(secret in message for secret in (Hub.TOKEN, "secret", "xxx"))


def test_a_wait_is_progress_for_the_job_behind_too_and_ctrl_c_ends_it(hub, pods):
    hub.fail(f"GET */{WEIGHTS}", [status(429, Retry_After=280)])
    first = pods.start()
    until_said(first, "answered 429 Too Many Requests. Trying again in 5m.")
    second = pods.start()
    for _ in range(8):  # More than the small files' arrival accounts for.
        until_said(second, "Waiting for another download of team/model")

    first.send_signal(SIGINT)

    assert first.wait(200) == -SIGINT
    assert content(folder_of(second)) == NEEDED


def test_a_misspelt_folder_with_no_hub_is_bad_input_after_a_few_tries(pods):
    process = pods.start(model={"name": "models/tinny"}, HF_ENDPOINT=f"http://127.0.0.1:{free_port()}")
    said, errors = process.communicate()

    assert errors.startswith(f"BadModel: spec.model.name: there is no folder {pods.home}/models/tinny, and")
    assert "(127.0.0.1 cannot be reached: " in errors
    assert "Check the name" in errors
    assert said.splitlines().count("Fetching models/tinny.") == 2


def test_a_first_connection_that_times_out_may_pass(pods):
    hurry = {"HF_HUB_ETAG_TIMEOUT": "1", "STEADYTUNE_HUB_RETRY_SECONDS": "0"}
    # Once its queue is full, the kernel ignores callers.
    with (
        socket.create_server(("127.0.0.1", 0), backlog=0) as full,
        socket.create_connection(full.getsockname()),
    ):
        message = pods.refusal(HF_ENDPOINT=f"http://127.0.0.1:{full.getsockname()[1]}", **hurry)

    assert message.startswith("Unavailable: spec.model.name: there is no folder")
    assert "127.0.0.1 did not answer in time" in message


def test_a_patience_that_is_no_number(pods):
    assert "Set it to a whole number of seconds" in pods.refusal(STEADYTUNE_HUB_RETRY_SECONDS="5m")
