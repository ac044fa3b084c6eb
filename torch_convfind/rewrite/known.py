"""The modules and functions whose meaning fusion knows.

Those of other libraries are recognised by the qualified name of their code, so that none has to be imported and a
subclass with its own `forward` is not mistaken for its base.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F

from ..ops.modules import NORM_RANKS
from .wrapping import unwrapped


@dataclass(frozen=True)
class Method:
    """Calls the method of this name on its first argument."""

    name: str

    def __call__(self, owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(owner, self.name)(*args, **kwargs)


@dataclass(frozen=True)
class NormClass:
    frozen: bool  # computes `x * scale + shift` from its buffers, in the promoted type, in training mode too
    then: tuple[str, ...] = ()  # the children that its forward goes on to call


_NORMS = {
    "torch.nn.modules.batchnorm._BatchNorm.forward": NormClass(frozen=False),
    "timm.layers.norm_act.BatchNormAct2d.forward": NormClass(frozen=False, then=("drop", "act")),
    "timm.layers.norm_act.FrozenBatchNormAct2d.forward": NormClass(frozen=True, then=("drop", "act")),
    "torchvision.ops.misc.FrozenBatchNorm2d.forward": NormClass(frozen=True),
}

# Functions that scale each sample at random, with the name of their probability.
DROP_PATHS = {"timm.layers.drop.drop_path": "drop_prob", "torchvision.ops.stochastic_depth.stochastic_depth": "p"}
DROPOUTS = {F.dropout, F.dropout1d, F.dropout2d, F.dropout3d}

ADDS = {operator.add, torch.add, Method("add")}
ADDS_IN_PLACE = {operator.iadd, Method("add_")}
POOLS = {F.avg_pool1d, F.avg_pool2d, F.avg_pool3d, F.max_pool1d, F.max_pool2d, F.max_pool3d}


def qualified_name(function: Any) -> str:
    return f"{getattr(function, '__module__', '')}.{getattr(function, '__qualname__', '')}"


def norm_class(module: nn.Module) -> NormClass | None:
    forward = unwrapped(type(module).forward)
    found = None if hasattr(forward, "__wrapped__") else _NORMS.get(qualified_name(forward))
    if found is None or not (found.frozen or isinstance(module, tuple(NORM_RANKS))):
        return None
    return None if "parametrizations" in module._modules else found


def _spellings(stem: str) -> list[Callable[..., Any]]:
    """Every function and tensor method of this name, in place or not."""
    both = (stem, f"{stem}_")
    functions = [getattr(namespace, name) for name in both for namespace in (torch, F) if hasattr(namespace, name)]
    return functions + [Method(name) for name in both if hasattr(torch.Tensor, name)]


# Each takes the arguments that follow the input, and gives the equal module. `torch.clamp` is not here: at its bounds
# it passes the gradient on, and `Hardtanh` does not.
_ACTIVATIONS: dict[str, Callable[..., nn.Module | str]] = {
    "relu": nn.ReLU,
    "relu6": nn.ReLU6,
    "hardtanh": nn.Hardtanh,
    "leaky_relu": nn.LeakyReLU,
    "elu": nn.ELU,
    "gelu": nn.GELU,
    "silu": nn.SiLU,
    "sigmoid": nn.Sigmoid,
    "tanh": nn.Tanh,
    "softplus": nn.Softplus,
    "abs": lambda: "abs",
    "hardswish": nn.Hardswish,
    "hardsigmoid": nn.Hardsigmoid,
}
ACTIVATIONS = {function: build for name, build in _ACTIVATIONS.items() for function in _spellings(name)}
