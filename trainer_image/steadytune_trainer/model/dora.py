"""DoRA: each output of an adapted layer is divided by the norm of its weights, and has a trained magnitude.

PEFT's own layer builds the adapted matrix in every pass, and knows neither our NF4 nor tensor parallelism.
"""

from typing import Any

import torch
from peft.tuners.lora import Linear, LoraLayer
from torch import nn
from transformers.pytorch_utils import Conv1D

from steadytune_trainer.model.kernels.nf4 import Nf4Linear
from steadytune_trainer.model.parallel.tensor_linear import SplitLinear, TensorExchange
from steadytune_trainer.runtime.slices import local

MAGNITUDE = ".lora_magnitude_vector"


def _matrix(layer: Any, dtype: torch.dtype) -> torch.Tensor:
    """This rank's part, with a row for each output."""
    if isinstance(layer, Nf4Linear):
        return layer.matrix(layer.weight, dtype)
    if isinstance(layer, SplitLinear):
        return layer.matrix()
    weight: torch.Tensor = layer.weight.T if isinstance(layer, Conv1D) else layer.weight
    return weight


def row_norms(matrix: torch.Tensor) -> torch.Tensor:
    norms: torch.Tensor = torch.linalg.vector_norm(matrix, dim=1, dtype=torch.float32)
    return norms


class _DoraLinear(Linear):
    def forward(self, x: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
        base: Any = self.base_layer
        magnitude: Any = self.lora_magnitude_vector["default"].weight
        exchange: TensorExchange | None = getattr(base, "exchange", None)
        # The norm is rounded as the magnitude is, so that an untrained adapter changes nothing.
        scale = magnitude.float() / self._norms(x.dtype, exchange).to(magnitude.dtype).float()
        bias = 0 if base.bias is None else local(base.bias)
        if exchange:
            scale = exchange.for_outputs(scale)
            bias = exchange.gathered(bias) if torch.is_tensor(bias) and not exchange.split.paired else bias
        dropped, plain = self.lora_dropout["default"](x), base(x)
        product = (plain if dropped is x else base(dropped)) - bias
        update = self.lora_B["default"](self.lora_A["default"](dropped) * self.scaling["default"])
        outputs: torch.Tensor = plain + update + (scale - 1).to(x.dtype) * (product + update)
        return outputs

    @torch.no_grad()
    def _norms(self, dtype: torch.dtype, exchange: TensorExchange | None) -> torch.Tensor:
        """Of the rows of W + BA, as |W|^2 + 2 W.BA + |BA|^2. The paper treats them as constants."""
        weight, a = _matrix(self.base_layer, dtype), _matrix(self.lora_A["default"], dtype)
        b = _matrix(self.lora_B["default"], dtype).float() * self.scaling["default"]
        crossed = 2 * (weight @ a.T).float() + b @ (a.float() @ a.float().T)
        squares = row_norms(weight).square() + (crossed * b).sum(1)
        return (exchange.row_sums(squares) if exchange else squares).sqrt()


def problem(model: nn.Module) -> str | None:
    odd = (
        name
        for name, each in model.named_modules()
        if isinstance(each, LoraLayer) and type(each) is not Linear
    )
    if name := next(odd, None):
        return (
            f"spec.lora.dora: it works only on linear layers, and {name} is none. Change spec.lora.targets."
        )
    return None


def install(model: nn.Module) -> None:
    for layer in model.modules():
        if type(layer) is Linear and layer.lora_magnitude_vector:
            layer.__class__ = _DoraLinear
