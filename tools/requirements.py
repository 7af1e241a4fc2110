"""For the Dockerfiles: `requirements.py EXTRA,...` lists what ./pyproject.toml needs to build and to run.

An image copies only these lists, so the rest of that file can change without torch being installed again.
"""

import sys
import tomllib
from pathlib import Path

file = tomllib.loads(Path("pyproject.toml").read_text())
extras = [file["project"]["optional-dependencies"][name] for name in sys.argv[1].split(",")]
Path("requirements.txt").write_text("\n".join(sum(extras, file["project"]["dependencies"])))
Path("build-requirements.txt").write_text("\n".join(file["build-system"]["requires"]))
