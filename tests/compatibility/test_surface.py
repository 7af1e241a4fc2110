"""Nothing in `surface.txt` goes away, and whatever is added to the product is added there."""

import pkgutil

import pytest

import steadytune
from tests.compatibility import surface

LISTED = surface.parse(surface.LIST.read_text())


def test_the_product_still_has_all_that_is_listed():
    assert surface.broken(LISTED, surface.describe()) == [], "See docs/stability.md."


def test_the_list_has_all_of_the_product():
    new = set(surface.updated_list().splitlines()) - set(surface.LIST.read_text().splitlines())

    assert not new, "Run `make generate`."


@pytest.mark.parametrize("entry", LISTED["package entry points"])
def test_an_entry_point_leads_to_a_function(entry):
    assert callable(pkgutil.resolve_name(entry.partition("=")[2]))


@pytest.mark.parametrize(
    ("today", "breaks"),
    [
        ("f(): 1:a! 2:b", []),
        ("f(): 1:a! 2:b 3:c\ng(): 1:a!", []),
        ("f(): 1:a 2:b", []),
        ("g(): 1:a! 2:b", ["f() is gone"]),
        ("f(): 1:a!", ["f() has lost 2:b"]),
        ("f(): 1:a! 2:c 3:b", ["f() has lost 2:b"]),
        ("f(): 1:a! 2:b!", ["f() now requires 2:b"]),
        ("f(): 1:a! 2:b c!", ["f() now requires c"]),
    ],
)
def test_growing_the_list_keeps_its_lines_and_hides_no_break(today, breaks):
    old, today = "f(): 1:a! 2:b", surface.parse(today)
    grown = surface.grown(old, today)

    assert old in grown.splitlines()
    assert surface.grown(grown, today) == grown
    assert surface.broken(surface.parse(old), today) == surface.broken(surface.parse(grown), today) == breaks


def test_a_removed_property_is_missed(monkeypatch):
    monkeypatch.delattr(steadytune.Run, "merged")

    assert "python steadytune.Run has lost merged" in surface.broken(LISTED, surface.describe())
