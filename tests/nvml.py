"""A driver that the real `pynvml` loads and asks, and that reports whatever a test sets."""

import os
import subprocess
from pathlib import Path

LIBRARY = "libnvidia-ml.so.1"


class StandInDriver:
    def __init__(self, built, facts):
        self.library, self._facts, self._xids = built / LIBRARY, facts, 0
        search = os.pathsep.join(filter(None, [str(built), os.environ.get("LD_LIBRARY_PATH")]))
        self.variables = {"LD_LIBRARY_PATH": search, "STEADYTUNE_TEST_NVML": str(facts)}
        facts.mkdir()

    @staticmethod
    def build(folder):
        source = Path(__file__).with_suffix(".c")
        subprocess.run(["cc", "-shared", "-fPIC", "-o", folder / LIBRARY, source], check=True)

    def set(self, **facts):
        """`plain` is a GPU with neither ECC nor events."""
        for name, value in facts.items():
            (self._facts / "draft").write_text(str(int(value)))
            (self._facts / "draft").replace(self._facts / name)

    def raise_xid(self, *xids):
        for xid in xids:
            self.set(**{f"xid-{self._xids}": xid})
            self._xids += 1
