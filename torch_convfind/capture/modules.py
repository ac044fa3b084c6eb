"""Which modules `fuse` captures, and which module made each call in a graph."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import fx, nn
from torch.nn.modules.batchnorm import _NormBase

from ..nn import Conv2d
from .patching import CONVOLUTIONS
from .wrapping import FUSED, INTERCEPTED, ROUTED

_LEAST_SHARE = 1 / 20
"""Of a block's layers. Capturing a transformer for the sake of one convolution would take longer than it ever saves."""


def is_block(module: nn.Module) -> bool:
    """Whether `module` has a `forward` that may call a convolution or a norm and then something else."""
    if isinstance(module, (*CONVOLUTIONS, torch.jit.ScriptModule)) or type(module).forward is nn.Module.forward:
        return False
    layers = [inner for inner in module.modules() if inner._parameters or inner._buffers]
    ours = sum(isinstance(layer, (*CONVOLUTIONS, _NormBase, nn.GroupNorm)) for layer in layers)
    return bool(module._modules) and ours > 0 and ours >= _LEAST_SHARE * len(layers)


def _is_left_out(module: nn.Module) -> bool:
    """It has been unpatched, or added since."""
    flags = vars(module)
    if isinstance(module, CONVOLUTIONS):
        return not (ROUTED in flags or INTERCEPTED in flags or isinstance(module, Conv2d))
    return FUSED not in flags and is_block(module)


def namer(block: nn.Module) -> Callable[[fx.Node], str | None]:
    """Gives the name under `block` of the module that made a call, or None if the call is to stay as it is."""
    names = {str(id(module)): None if _is_left_out(module) else name for name, module in block.named_modules()}

    def module_of(node: fx.Node) -> str | None:
        keys = (key.partition("@")[0] for key in node.meta.get("nn_module_stack", ()))
        stack = [names[key] for key in keys if key in names]
        return None if None in stack else stack[-1] if stack else ""

    return module_of
