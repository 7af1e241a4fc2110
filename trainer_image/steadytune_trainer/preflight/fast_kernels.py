"""Finds the packages that a hybrid's mixers need on a GPU, and lack."""

import inspect
import re
import sys

from steadytune_trainer.model.skeleton import Skeleton

# How transformers marks a function in torch that a package replaces. It keeps no list of them.
_REPLACED = re.compile(r'^@use_kernel_func_from_hub_with_fallback\(\s*"\w+",\s*"(\w+)"', re.MULTILINE)
_NAMES_ON_PYPI = {"fla": "fla-core (flash-linear-attention)"}


def missing(skeleton: Skeleton) -> list[str]:
    """Returns their names. transformers has imported, with the model's code, those that work."""
    mixers = map(skeleton.module.get_submodule, skeleton.family.mixers)
    modules = {sys.modules[type(each).__module__] for each in mixers}
    wanted = {package for module in modules for package in _REPLACED.findall(inspect.getsource(module))}
    return sorted(_NAMES_ON_PYPI.get(each, each.replace("_", "-")) for each in wanted - sys.modules.keys())
