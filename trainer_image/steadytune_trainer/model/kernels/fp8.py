"""A block's matrix products in 8 bits, through torchao, which only a job with `training.fp8` needs.

Each token has a scale of its own, and the weights' gradients stay in bf16. So an example's result does not
depend on the others in its pass, and a row may have any length.
"""

from dataclasses import replace

import torch
from torch import nn
from torchao.float8 import Float8LinearConfig
from torchao.float8.float8_linear import Float8Linear

SIDE_MULTIPLE = 16
_CONFIG = Float8LinearConfig.from_recipe_name("rowwise_with_gw_hp")


class Fp8Linear(Float8Linear):  # type: ignore[misc]
    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        """Without the compiler, the scaling would take longer than it saves."""
        if not torch.compiler.is_compiling():
            return nn.functional.linear(inputs, self.weight, self.bias)
        outputs: torch.Tensor = super().forward(inputs)
        return outputs.clone()  # An adapter adds to it in place. The compiler drops the copy.


def convert(block: nn.Module, emulated: bool) -> None:
    """An adapter's narrow products would gain nothing."""
    for name, layer in list(block.named_modules()):
        if type(layer) is nn.Linear and "lora_" not in name and _fits(layer):
            block.set_submodule(name, Fp8Linear.from_float(layer, replace(_CONFIG, emulate=emulated)))


def _fits(layer: nn.Linear) -> bool:
    return all(side % SIDE_MULTIPLE == 0 and side > SIDE_MULTIPLE for side in layer.weight.shape)
