import shutil

import pytest

from tests.compatibility.formats import COMMITS, HERE


@pytest.fixture(params=COMMITS)
def stored(request, tmp_path):
    """A copy of one format's jobs, inputs and run folders."""
    return shutil.copytree(HERE / request.param, tmp_path / request.param)
