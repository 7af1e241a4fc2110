"""`startFrom.adapter` goes on from what PEFT itself has saved."""

import json
import re
import shutil
import warnings

import pytest
import torch
import yaml
from peft import LoraConfig, get_peft_model

from steadytune.errors import BadInput
from tests import plain, tiny
from tests.standins import Hub
from tests.trainer.hub.pods import Pods
from tests.trainer.train.test_layouts import LAYOUTS

THEIRS = {"r": 4, "lora_alpha": 4, "target_modules": r".*\.(q|down)_proj"}
OURS = {"rank": 4, "alpha": 4, "targets": ["q_proj", "down_proj"]}


@pytest.fixture
def saved(model_of, tmp_path):
    def save(base=None, **changes):
        with warnings.catch_warnings(action="ignore"):
            model = get_peft_model(plain.load(base or model_of()), LoraConfig(**THEIRS | changes))
            for weight in (each for each in model.parameters() if each.requires_grad):
                weight.data += 0.05 * torch.randn_like(weight)
            model.save_pretrained(tmp_path / "adapter")
        return model

    return save


@pytest.mark.parametrize(
    ("changes", "ranks"),
    [({}, "sharded+tensor"), ({"use_dora": True, "use_rslora": True, "modules_to_save": ["lm_head"]}, "one")],
    ids=["plain", "DoRA with a trained head"],
)
def test_the_line_that_it_offers_trains_on_from_the_adapter(
    new_job, model_of, saved, tmp_path, changes, ranks
):
    theirs = saved(base := model_of(tie_word_embeddings=False), **changes)
    run = new_job(LAYOUTS[ranks], model={"name": base}, lora={}, startFrom={"adapter": "adapter"})
    with pytest.raises(BadInput, match="not the one that this job trains") as refusal:
        run.run()

    run.run({("forward", 1): "stop"}, **yaml.safe_load(re.search("`(.*)`", str(refusal.value))[1]))
    shutil.rmtree(tmp_path / "adapter")

    plain.assert_same_losses(run.run().metrics(), plain.train(run, model=theirs)[1])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rank_pattern": {"q_proj": 2}}, "cannot train an adapter with rank_pattern"),
        ({"init_lora_weights": "pissa"}, 'cannot train an adapter with init_lora_weights: "pissa"'),
        ({"modules_to_save": ["norm"]}, "norm.weight is .64. there and not trained here"),
        ({"target_modules": ["q_proj"]}, "down_proj.lora_A.weight is absent there"),
        ({"modules_to_save": ["lm_head", "embed_tokens"]}, "trained apart two weights that this model ties"),
    ],
)
def test_validate_refuses_an_adapter_that_would_mean_something_else(
    new_job, saved, command, tmp_path, changes, message
):
    saved(**changes)
    lora = OURS | ({"extraModules": ["lm_head"]} if "apart" in message else {})
    job = tiny.write_job(tmp_path / "job.yaml", new_job(lora=lora, startFrom={"adapter": "adapter"}).spec)

    done = command("validate", job)

    assert done.status == 2
    assert re.search(message, done.err), done.err


def test_damaged_files_and_the_wrong_field_are_named(new_job, saved, command, tmp_path):
    saved()
    (tmp_path / "adapter/adapter_model.safetensors").write_text("version https://git-lfs")

    def refusal(**start):
        return command(
            "validate", tiny.write_job(tmp_path / "job.yaml", new_job(lora=OURS, startFrom=start).spec)
        ).err

    assert "adapter is damaged" in refusal(adapter="adapter")
    assert "name it in spec.startFrom.adapter" in refusal(run="adapter")


RUN = """
import sys
from steadytune_trainer import cli
for job in sys.argv[1:]:
    print(cli.main([*job.split(), "--json"]))
"""


@pytest.mark.long
def test_an_adapter_and_a_chat_template_come_from_the_hub(new_job, model_of, saved, tmp_path):
    saved()
    sibling = shutil.copytree(model_of(), tmp_path / "sibling")
    (sibling / "chat_template.jinja").write_text(f"fox fox fox {tiny.CHAT_TEMPLATE}")
    files = {path.name: path.read_bytes() for path in [*sibling.iterdir(), *(tmp_path / "adapter").iterdir()]}
    jobs = {
        "validate both": {"startFrom": {"adapter": Hub.NAME}, "model": {"chatTemplate": f"hf://{Hub.NAME}"}},
        "validate none": {},
        "validate lost": {"startFrom": {"adapter": "team/lost"}},
        "validate other": {"model": {"chatTemplate": f"hf://{Hub.NAME}@v9"}},
    }
    for name, changes in jobs.items():
        tiny.write_job(tmp_path / name.split()[1], new_job(changes, lora=OURS).spec)

    with Hub(files) as hub:
        output, errors = Pods(hub, tmp_path).python(RUN, *jobs).communicate()

    *plans, statuses = output.split("}\n0\n")
    both, none = (json.loads(f"{each}}}")["data"] for each in plans)
    assert both["tokens"] > none["tokens"]
    assert statuses.split() == ["2", "2"]
    assert "the hub shows no such adapter" in errors
    assert "spec.model.chatTemplate: team/model has no revision v9" in errors
    assert "adapter_model.safetensors" in hub.downloads()
    assert "model.safetensors" not in hub.downloads()
