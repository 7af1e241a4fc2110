import subprocess
import sys

import pytest

from tests.manual import REPOSITORY


@pytest.mark.long
def test_a_short_chaos_run():
    command = [sys.executable, "-m", "tests.chaos", "--faults=1", "--only=killed_worker"]
    result = subprocess.run(command, cwd=REPOSITORY, capture_output=True, text=True)

    assert result.returncode == 0, result.stdout + result.stderr
    assert "bit-identical" in result.stdout
