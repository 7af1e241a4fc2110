"""Messages that are too long."""

from hypothesis import given, settings
from hypothesis import strategies as st

from steadytune.bounded import MESSAGE_LIMIT
from steadytune.events import Event
from steadytune.text import shorten

URL = "https://hub.example/team/model/resolve/main/config.json"


@settings(derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(["word", "x" * 70, URL, f"({URL})"])).map(" ".join), st.integers(3, 300))
def test_a_url_is_kept_or_dropped_whole(message, limit):
    short = shorten(message, limit)

    assert len(short) <= limit
    assert short == message or (len(message) > limit and message.startswith(short.removesuffix("...")))
    assert "h" not in short.replace(URL, "")
    assert len(short) >= min(len(message), limit - len(URL) - 1)


def test_what_pods_report_is_shortened_so():
    start = "x" * (MESSAGE_LIMIT - 20)

    assert Event(time=0, type="failure", message=f"{start} {URL}").message == f"{start} ..."
