"""The manual's links lead somewhere, and its jobs are valid."""

import re
import subprocess

import pytest

from steadytune.spec.jobfile import parse_spec, read_job
from tests import manual


def prose(page):
    return manual.FENCE.sub("", page.read_text())


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}


@pytest.mark.parametrize("page", manual.PAGES, ids=lambda page: str(page.relative_to(manual.REPOSITORY)))
def test_links_resolve(page):
    broken = []
    for path, anchor in re.findall(r"]\((?!\w+:)([^)#\s]*)#?([^)\s]*)\)", prose(page)):
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{path}#{anchor}")

    assert broken == []


@pytest.mark.parametrize("job", list(manual.jobs()), ids=lambda job: job["metadata"]["name"])
def test_the_jobs_in_it_are_valid(job):
    assert parse_spec(job["spec"]).storage


def test_the_quickstart_writes_a_valid_job_beside_its_data(tmp_path):
    (tmp_path / "examples").symlink_to(manual.REPOSITORY / "examples")
    preparation = manual.commands("quickstart.md", "Train").partition("\nsteadytune ")[0]

    subprocess.run(["bash", "-euc", preparation], cwd=tmp_path, check=True)

    (path,) = tmp_path.glob("runs/*/job.yaml")
    spec = read_job(path)
    assert (path.parent / spec.data.train).is_file()
    assert spec.export.merge  # The page goes on to serve merged/.
