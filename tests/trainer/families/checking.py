"""What it means that an architecture works: a plain loop's losses, an exact resume, and a usable export."""

import warnings
from pathlib import Path

import pytest
import torch
from peft import PeftConfig, PeftModel, get_peft_model
from transformers import AutoConfig
from transformers.pytorch_utils import Conv1D

from steadytune.store.folder import RunFolder
from steadytune.store.record import read_record
from steadytune_trainer.model.base import wrapper
from steadytune_trainer.model.kernels import nf4
from steadytune_trainer.model.lora import first_value
from steadytune_trainer.model.skeleton import Skeleton
from tests import plain
from tests.trainer.families.shrinking import auto_class

LORA = {"lora": {"rank": 4}, "export": {"merge": True}}
# With a small epsilon, Adam takes a whole step along a gradient that is mere rounding, and routers flip.
SETTINGS = {"checkpoint": {"everySteps": 1}, "training": {"epsilon": 1e-3}}
METHODS = {"full": {}, "LoRA": LORA, "QLoRA": LORA | {"model": {"quantization": {}}}}


def load(folder):
    """With stock transformers, which must find every weight."""
    nf4.kernels()  # Or PEFT imports bitsandbytes itself, which then asks the hub on some CPUs.
    kind = auto_class(AutoConfig.from_pretrained(folder))
    options = {"dtype": torch.float32, "attn_implementation": "eager", "output_loading_info": True}
    model, found = kind.from_pretrained(folder, **options)
    assert not any(found.values()), found
    return model


def base_of(run):
    """Under QLoRA, each quantized matrix has the values that bitsandbytes gives it."""
    model = load(folder := Path(run.spec["model"]["name"]))
    skeleton = Skeleton.of_run(folder, read_record(RunFolder(run.path)), with_weights=False)
    prefixes = wrapper.prefixes_in(wrapper.whole(skeleton.module, folder, False), skeleton.module)
    for path in skeleton.quantized:
        layer = model.get_submodule(wrapper.renamed(path, prefixes))
        is_transposed = getattr(layer, "is_transposed", isinstance(layer, Conv1D))
        for name, weight in layer.named_parameters():
            for matrix in [] if "bias" in name else weight.data if weight.ndim == 3 else [weight.data]:
                plain.round_to_nf4(matrix.T if is_transposed else matrix)
    return model, {theirs: ours for ours, theirs in prefixes.items()}


def _freeze_as_built(model):
    """`from_pretrained` thaws what the model's code freezes, such as a table of sines for the positions."""
    with torch.device("meta"):
        built = type(model)(model.config)
    for name, weight in built.named_parameters():
        model.get_parameter(name).requires_grad_(weight.requires_grad)


def untrained(run):
    """Stock PEFT adapts the layers that the export names, and gets the run's first values."""
    model, back = base_of(run)
    if "lora" not in run.spec:
        _freeze_as_built(model)
        return model
    config = PeftConfig.from_pretrained(run.path / "model")
    config.inference_mode = False
    with warnings.catch_warnings(action="ignore"):
        adapted = get_peft_model(model, config)
    for name, weight in model.named_parameters():
        if ".lora_" in name:
            weight.data = first_value(wrapper.renamed(name.replace(".default", ""), back), weight.shape, 42)
    return adapted


def check(new_job, folder, method, *parts):
    """Returns the run, which was killed once."""
    parts = [{"model": {"name": str(folder)}, **SETTINGS}, METHODS[method], *parts]
    whole = new_job(*parts).run()
    run = new_job(*parts)
    run.run({("forward", 3): "hang"}, kill_when=lambda: 2 in run.steps_saved()).run()
    assert run.details("start", "step") == [0, 2]
    run.assert_same_result(whole)

    _, expected = plain.train(run, model=untrained(run).train())
    assert run.metrics()[0]["gradNorm"] == pytest.approx(expected[0]["gradNorm"], rel=1e-3)
    plain.assert_same_losses(run.metrics(), expected)

    exports = [load(run.path / ("merged" if "lora" in run.spec else "model"))]
    if "lora" in run.spec:
        exports.append(PeftModel.from_pretrained(base_of(run)[0], run.path / "model"))
    for model in exports:
        loss = plain.mean_loss(model.eval(), plain.examples(run, "eval"))
        assert loss == pytest.approx(run.metrics()[-1]["evalLoss"], abs=1e-4)
    return run


def check_bf16(new_job, folder):
    """A GPU's default precision. Its first step must have about the loss of fp32."""
    training = {"precision": "bf16", "epochs": 1}
    run = new_job({"model": {"name": str(folder)}, "lora": {"rank": 4}, "training": training}).run()

    expected = plain.mean_loss(load(folder), plain.examples(run)[:5])
    assert run.metrics()[0]["loss"] == pytest.approx(expected, rel=0.02)
