"""Fixtures of the tests that run whole jobs on this machine."""

import pytest

from tests.runs import RECIPES, Folder, Run, merged


@pytest.fixture(scope="session")
def undisturbed(once, base_spec):
    def folder(recipe="lora"):
        spec = merged(base_spec, RECIPES[recipe])
        return Folder(once(f"undisturbed-{recipe}", lambda home: Run(home, spec).start().finish()) / "run")

    return folder
