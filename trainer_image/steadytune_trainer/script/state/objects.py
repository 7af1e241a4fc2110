"""How to get the state out of each kind of object, and how to put it back."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from steadytune_trainer.script.state import buckets, generators
from steadytune_trainer.script.state.values import Unstorable


class Stateful:
    """Any object with `state_dict` and `load_state_dict`."""

    def __init__(self, target: Any) -> None:
        self.target = target

    def state(self) -> Any:
        return self.target.state_dict()

    def state_before_training(self) -> Any:
        # A stateful loader would begin its epoch, and draw its order too early.
        return None if isinstance(self.target, torch.utils.data.DataLoader) else self.state()

    def load(self, state: Any) -> None:
        self.target.load_state_dict(state)

    def is_weight(self, key: str, tensor: torch.Tensor) -> bool:
        """Whether it must be finite to be worth saving. `key` is its path within the state."""
        return False

    def is_rebuilt(self, key: str) -> bool:
        """Whether the script gives it the same values at each start. It is saved only once it has changed."""
        return False


class Module(Stateful):
    def __init__(
        self, target: nn.Module, is_rebuilt: Callable[[str], bool] = lambda _: False, trains: bool = True
    ) -> None:
        """`is_rebuilt` is asked about the names of its buffers, and of the weights that do not train."""
        self._ddp: DistributedDataParallel | None = None
        while True:
            if isinstance(target, DistributedDataParallel):
                self._ddp, target = target, target.module
            elif type(target).__name__ == "OptimizedModule":
                target = target.get_submodule("_orig_mod")
            else:
                break
        super().__init__(target)
        self._weights = dict(target.named_parameters(remove_duplicate=False))
        self._is_rebuilt, self._trains = is_rebuilt, trains

    def state(self) -> Any:
        return self.state_before_training() | {"buckets": self._ddp and buckets.order_of(self._ddp)}

    def state_before_training(self) -> Any:
        frozen = [name for name, each in self.target.named_parameters() if not each.requires_grad]
        return {"weights": dict(self.target.state_dict()), "frozen": frozen}

    def load(self, state: Any) -> None:
        whole = self.target.state_dict()
        if name := min(whole.keys() ^ state["weights"].keys(), default=None):
            raise ValueError(f"{name} is {'only here' if name in whole else 'only there'}")
        for name, saved in state[
            "weights"
        ].items():  # In place, as `whole` also carries its layers' versions.
            whole[name] = saved
            if saved is REBUILT:
                del whole[name]
        self.target.load_state_dict(whole, strict=False)
        frozen = set(state["frozen"])
        for name, weight in self.target.named_parameters():
            if weight.requires_grad == (name in frozen):
                weight.requires_grad_(name not in frozen)
        if self._ddp and state["buckets"]:
            buckets.rebuild(self._ddp, state["buckets"])

    def is_weight(self, key: str, tensor: torch.Tensor) -> bool:
        return key.removeprefix("weights/") in self._weights

    def is_rebuilt(self, key: str) -> bool:
        weight = self._weights.get(name := key.removeprefix("weights/"))
        is_trained = self._trains and weight is not None and weight.requires_grad
        return not is_trained and self._is_rebuilt(name)


class Optimizer(Stateful):
    def load(self, state: Any) -> None:
        super().load(state)
        inner = getattr(self.target, "optimizer", self.target)  # Accelerate wraps it.
        if type(inner).load_state_dict is not torch.optim.Optimizer.load_state_dict:
            return
        # torch has cast each tensor to its weight's type, which rounds fp32 moments of bf16 weights.
        for saved_group, group in zip(state["param_groups"], inner.param_groups, strict=True):
            for index, weight in zip(saved_group["params"], group["params"], strict=True):
                if index in state["state"]:
                    inner.state[weight].update(state["state"][index])

    def is_weight(self, key: str, tensor: torch.Tensor) -> bool:
        return key.startswith("state/") and tensor.ndim > 0


class Generator(Stateful):
    def state(self) -> Any:
        return generators.state_of(self.target)

    def load(self, state: Any) -> None:
        generators.set_state(self.target, state)


class Dictionary(Stateful):
    def state(self) -> Any:
        return self.target

    def load(self, state: Any) -> None:
        self.target.clear()
        self.target.update(state)


REBUILT = object()
"""Stands, in a state that is loaded, for a tensor that has the right values already."""


def stateful(name: str, target: object) -> Stateful:
    if isinstance(target, nn.Module):
        return Module(target)
    if isinstance(target, torch.optim.Optimizer):
        return Optimizer(target)
    if isinstance(target, generators.TYPES):
        return Generator(target)
    if hasattr(target, "state_dict") and hasattr(target, "load_state_dict"):
        return Stateful(target)
    if isinstance(target, dict):
        return Dictionary(target)
    raise Unstorable(name, f"a {type(target).__name__} without state_dict and load_state_dict")
