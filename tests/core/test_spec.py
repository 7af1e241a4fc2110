import pytest

from steadytune.errors import BadInput
from steadytune.spec import recipe
from steadytune.spec.jobfile import parse_spec, read_job
from steadytune.units import seconds
from tests import spec_cases
from tests.runs import merged
from tests.trainer.data import spec_cases as data_cases

JOB = """\
apiVersion: steadytune.dev/v1alpha1
kind: FineTuneJob
metadata: {name: café}
spec:
  model: {name: m, revision: 2024-01-01}
  data: {train: données.jsonl}
  training:
    learningRate: 1e-4
    maxSteps: 1e3
  checkpoint:
"""


def spec_with(changes):
    return parse_spec(merged(spec_cases.MINIMAL, changes))


@pytest.mark.parametrize(("changes", "words"), spec_cases.INVALID + data_cases.INVALID)
def test_invalid_specs(changes, words):
    with pytest.raises(BadInput, match=r"^spec") as error:
        spec_with(changes)
    assert words in str(error.value)


@pytest.mark.parametrize("changes", spec_cases.VALID + data_cases.VALID)
def test_valid_specs_survive_being_sent(changes):
    assert parse_spec(spec_with(changes).plain()) == spec_with(changes)


@pytest.mark.parametrize(("changes", "allowed"), spec_cases.EDITS + data_cases.EDITS)
def test_what_changes_the_recipe(changes, allowed):
    assert (recipe.differences(spec_with({}), spec_with(changes)) == []) == allowed


def test_spelling_out_a_default_is_the_same_recipe():
    short = spec_with({"lora": {"targets": ["a", "b"]}})
    long = spec_with({"lora": {"targets": ["b", "a"], "alpha": 32}, "training": {"learningRate": 2e-4}})

    assert recipe.differences(short, long) == []


def test_workers_follow_the_gpus():
    gpus = {"resources": {"limits": {"nvidia.com/gpu": "8"}}}

    assert [spec_with(each).workers_per_node for each in ({}, gpus, gpus | {"processesPerNode": 2})] == [
        1,
        8,
        2,
    ]


@pytest.mark.parametrize(
    "content",
    [
        JOB.encode(),
        JOB.replace("\n", "\r\n").encode("utf-8-sig"),
        JOB.encode("utf-16"),
        f"---\nkind: PersistentVolumeClaim\n---\n{JOB}---\n".encode(),
    ],
)
def test_job_files_as_people_save_them(tmp_path, content):
    (tmp_path / "job.yaml").write_bytes(content)
    spec = read_job(tmp_path / "job.yaml")

    assert (spec.training.learning_rate, spec.model.revision) == (1e-4, "2024-01-01")
    assert spec.training.max_steps == 1000
    assert (spec.data.train, spec.checkpoint.keep_last) == ("données.jsonl", 3)


def nested(pattern, levels):
    """Each anchor holds aliases of the one before."""
    return f"[&a0 {{k: v}}, {', '.join(f'&a{n + 1} ' + pattern.format(f'a{n}') for n in range(levels))}]"


def test_ordinary_anchors_work(tmp_path):
    resources = "  resources: {limits: &all {cpu: 2, memory: 4Gi}, requests: {<<: *all, cpu: 1}}\n"
    (tmp_path / "job.yaml").write_text(JOB + resources)

    assert read_job(tmp_path / "job.yaml").resources.requests == {"cpu": 1, "memory": "4Gi"}


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "exactly one document"),
        (f"{JOB}---\n{JOB}".encode(), "it has 2"),
        (f"{JOB}  training: {{seed: 1}}\n".encode(), "training is set twice"),
        (f"{JOB}nodes: 2\n".encode(), "Job settings go under spec"),
        (f"{JOB}\tnodes: 2\n".encode(), "line 11"),
        (f"{JOB}  lora:\n".encode(), "spec.lora is empty"),
        (f"{JOB}  lorra:\n".encode(), "Did you mean lora"),
        (JOB.replace("v1alpha1", "v1").encode(), "apiVersion must be"),
        (JOB.replace("1e-4", ".nan").encode(), "spec.training.learningRate"),
        (JOB.encode("cp1252"), "not valid YAML.*Save the file as UTF-8"),
        (JOB.replace("  training", "\ttraining").encode(), "Line 7 of .* is indented with a tab"),
        (JOB.replace("  data", "\xa0\xa0data").encode(), "Line 6 of .* has a no-break space"),
        (JOB.replace("2024-01-01", "007").encode(), "revision: .*reads it as 7. Put it in quotes"),
        (JOB.replace("jsonl}", "jsonl, columns: {text: no}}").encode(), "text: .*Put it in quotes"),
        (JOB.replace("jsonl}", "jsonl, split: 25%}").encode(), r"not a split; write one like train\["),
        (JOB.replace("{train: données.jsonl}", "\n    responseMarker: ### A:").encode(), "begins a comment"),
        (f'{JOB}  "\\e[2J": 1\n'.encode(), r"spec.\\x1b\[2J: unknown field"),
        (f"{JOB}  nodes: {'{a: ' * 600}".encode(), "line 11: .*limit of 64 levels of nesting"),
        (f"{JOB}  nodes: {nested('[*{0}, *{0}, *{0}, *{0}]', 30)}".encode(), "limit of 100,000 values"),
        (f"{JOB}  nodes: {nested('{{<<: [*{0}, *{0}]}}', 30)}".encode(), "limit of 100,000 values"),
        (f"{JOB}  nodes: {nested('[*{0}]', 80)}".encode(), "limit of 64 levels"),
        (f"{JOB}  nodes: [&a {'x' * 50_000}{', *a' * 100}]".encode(), "limit of 3,145,728 characters"),
        (f"{JOB}  podTemplate: &a {{spec: *a}}".encode(), r"line 11: \*a lies inside its own anchor"),
        (JOB.encode() + bytes(3 << 20), "above the limit of 3 MiB"),
        (f"{JOB}  nodes: {'9' * 5000}".encode(), "not valid YAML"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_broken_job_files(tmp_path, content, words):
    (tmp_path / "job.yaml").write_bytes(content)

    with pytest.raises(BadInput, match=words):
        read_job(tmp_path / "job.yaml")


@pytest.mark.parametrize(("text", "value"), [("250ms", 0.25), ("1.5s", 1.5), ("10m", 600), ("1h30m", 5400)])
def test_durations(text, value):
    assert seconds(text) == value


def test_fields_are_set_from_the_command_line(tmp_path):
    (tmp_path / "job.yaml").write_text(JOB + "  resources: {limits: &a {cpu: 1}, requests: *a}\n")
    changes = ["training.learningRate=3e-4", "lora.targets=[a, b]", "lora.targets.1=c=d", "model.revision="]

    spec = read_job(tmp_path / "job.yaml", [*changes, "resources.limits.cpu=2"])

    assert (spec.training.learning_rate, spec.lora.targets, spec.model.revision) == (
        3e-4,
        ["a", "c=d"],
        "main",
    )
    assert (spec.resources.limits, spec.resources.requests) == ({"cpu": 2}, {"cpu": 1})


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ("training.seed", "write a field and its value"),
        ("spec.nodes=2", "begins inside spec. Write nodes"),
        ("trainig.seed=1", "Did you mean training"),
        ("model.name.x=1", "is a value, which has no fields"),
        ("training.betas=[1", "value of --set training.betas is not valid YAML"),
    ],
)
def test_a_change_that_cannot_be_made(tmp_path, change, words):
    (tmp_path / "job.yaml").write_text(JOB)

    with pytest.raises(BadInput, match=words):
        read_job(tmp_path / "job.yaml", [change])
