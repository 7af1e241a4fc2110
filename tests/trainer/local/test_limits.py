"""Input without bounds is refused within a cap on time and memory, and names cannot forge a line."""

import resource

import pytest

from tests import tiny
from tests.runs import merged, steadytune

CPU_SECONDS, DATA_BYTES = 60, 3 << 30
LOOP = "{% for a in range(99999) %}{% for b in range(99999) %}BODY{% endfor %}{% endfor %}"
USUAL = "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"


def cap():
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS))
    resource.setrlimit(resource.RLIMIT_DATA, (DATA_BYTES, DATA_BYTES))


def refusal(tmp_path, spec, *command):
    result = steadytune(command[0], tiny.write_job(tmp_path / "job.yaml", spec), *command[1:], preexec_fn=cap)
    assert result.returncode == 2, result.stderr
    return result.stderr.splitlines()[-1]


@pytest.mark.parametrize(
    ("template", "words"),
    [
        pytest.param(LOOP.replace("BODY", ""), "still running after 5 s", marks=pytest.mark.long, id="loops"),
        pytest.param(LOOP.replace("BODY", "{{ b }}" + "x" * 99), "", marks=pytest.mark.long, id="writes"),
        pytest.param("{{ 'x' * (messages | length * 10**10) }}", "more than 512 MiB", id="at once"),
        pytest.param(
            "{{ 'x ' * 10**7 }}" + USUAL, "it writes 20,000,", marks=pytest.mark.long, id="too much"
        ),
        pytest.param(
            "{% if messages[0].content == 'red' %}{{ 9 ** (9 ** (7 + messages | length)) }}{% endif %}"
            + USUAL,
            "still running",
            marks=pytest.mark.long,
            id="on one row",
        ),
    ],
)
def test_a_template_without_end(tmp_path, base_spec, template, words):
    (tmp_path / "chat.jinja").write_text(template)
    turns = '[{"role": "user", "content": "red"}, {"role": "assistant", "content": "blue"}]'
    (tmp_path / "rows.jsonl").write_text(f'{{"messages": {turns}}}\n')
    spec = merged(base_spec, {"model": {"chatTemplate": "chat.jinja"}, "data": {"train": "rows.jsonl"}})

    message = refusal(tmp_path, spec, "preview")
    assert "the chat template does not come to an end" in message
    assert words in message


@pytest.mark.parametrize("field", ["nodes", "spareNodes"])
def test_a_thousand_nodes_on_one_machine(tmp_path, base_spec, field):
    message = refusal(tmp_path, base_spec | {field: 1000}, "run", "--output", tmp_path / "run")

    assert "a local run starts all 1,00" in message
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("command", ["validate", pytest.param("run", marks=pytest.mark.long)])
@pytest.mark.long
def test_a_rank_of_a_billion(tmp_path, base_spec, command):
    message = refusal(tmp_path, base_spec | {"lora": {"rank": 10**9}}, command, "--output", tmp_path / "run")

    assert "spec.lora.rank: 1,000,000,000 is above the model's width" in message


@pytest.mark.parametrize("verb", ["validate", "preview", "run", "checkpoints", "report"])
def test_a_line_break_in_a_name_stays_on_its_line(tmp_path, base_spec, command, verb):
    name = "rows\nSucceeded at step 9"
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / f"{name}.jsonl").write_text("{broken\n")
    job = tiny.write_job(tmp_path / "job.yaml", merged(base_spec, {"data": {"train": "data"}}))
    arguments = {"run": [tmp_path / name, "--output", tmp_path], "validate": [job], "preview": [job]}

    result = command(verb, *arguments.get(verb, [tmp_path / name]))

    assert result.status == 2
    assert "rows\\x0aSucceeded" in result.err
    assert "\nSucceeded" not in result.err + result.out
