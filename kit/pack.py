"""Packs the project, and the wheels that a bare GPU machine lacks, into one file that Python can run."""

import argparse
import re
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Iterable
from pathlib import Path

ROOT = Path(__file__).parents[1]
LIMIT_BYTES = 60 * 10**6
PYTHON = "3.12"
PLATFORMS = ["manylinux2014_x86_64", *(f"manylinux_2_{minor}_x86_64" for minor in range(17, 29))]
PROJECT = [
    *("steadytune", "trainer_image/steadytune_trainer"),
    *("benchmarks", "examples", "kit", "tests", "pyproject.toml", "LICENSE"),
]
# Those for other makers' GPUs and other CUDA versions are three quarters of all the wheels.
UNUSED = re.compile(r"bitsandbytes/libbitsandbytes_(?!cpu|cuda13)")
MAIN = "from kit.command import main\n\nraise SystemExit(main())\n"


def download(folder: Path, python: str) -> list[Path]:
    command = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--only-binary=:all:"]
    command += [f"--python-version={python}", *(f"--platform={each}" for each in PLATFORMS)]
    command += ["--requirement=kit/wheels.txt", "--constraint=constraints.txt", f"--dest={folder}"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"pip could not download the wheels of kit/wheels.txt:\n{done.stderr}")
    return sorted(folder.glob("*.whl"))


def pack(output: Path, wheels: Iterable[Path], data: Path | None, limit_bytes: int = LIMIT_BYTES) -> None:
    output.parent.mkdir(parents=True, exist_ok=True)
    draft = output.with_name(f"{output.name}.draft")
    with zipfile.ZipFile(draft, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as bundle:
        bundle.writestr("__main__.py", MAIN)
        # Some wheels install packages of these names, which would win over folders without this file.
        for name in ("benchmarks", "tests"):
            bundle.writestr(f"{name}/__init__.py", "")
        for source in (ROOT / name for name in PROJECT):
            for path in [source, *sorted(source.rglob("*"))]:
                if path.is_file() and "__pycache__" not in path.parts:
                    bundle.write(path, path.relative_to(source.parent))
        for path in wheels:
            with zipfile.ZipFile(path) as wheel:
                for name in wheel.namelist():
                    if not UNUSED.match(name):
                        bundle.writestr(f"wheels/{path.stem}/{name}", wheel.read(name))
        if data:
            bundle.write(data, f"data/{data.name}")
    if (size := draft.stat().st_size) >= limit_bytes:
        draft.unlink()
        raise SystemExit(
            f"The bundle would take {size / 1e6:.1f} MB, and must stay under {limit_bytes / 1e6:g} MB. "
            "Pack less data, or fewer wheels in kit/wheels.txt."
        )
    draft.replace(output)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m kit.pack", description=__doc__)
    add = parser.add_argument
    add("--output", type=Path, default=Path("dist/steadytune-kit.pyz"), help="Default: %(default)s")
    add("--data", type=Path, help="rows for the real job, such as GSM8K's test.jsonl")
    add("--python", default=PYTHON, help="the version on the GPU machine. Default: %(default)s")
    options = parser.parse_args()
    if options.data and not options.data.is_file():
        parser.error(f"--data: {options.data} is not a file")
    with tempfile.TemporaryDirectory() as folder:
        pack(options.output, download(Path(folder), options.python), options.data)
    print(f"{options.output}: {options.output.stat().st_size / 1e6:.1f} MB.")
    print(f"Copy it to the GPU machine, and run there: python3 {options.output.name}")


if __name__ == "__main__":
    main()
