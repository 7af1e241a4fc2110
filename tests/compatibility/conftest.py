import shutil

import pytest

from tests.compatibility.formats import HERE


@pytest.fixture
def stored(folder, tmp_path):
    """A copy of one commit's jobs, inputs and run folders."""
    return shutil.copytree(HERE / folder, tmp_path / folder)
