"""A convolution module's call, by the shortest way if the dispatcher has seen its like before.

Between kernels the host's caches are cold and Python frames are dear, so `is_ordinary` and the lookups of `choose` and
`choose_narrowed` are spelled out in one. A miss, and anything unusual, takes the way through `functional`.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ..core.epilogue import BIAS
from ..dispatch.cache import call_signature
from ..dispatch.scope import state
from . import functional
from .arguments import remembered_geometry
from .autograd import run
from .call import autocast_dtype_for
from .eligibility import PLAIN, dispatch_modes, tracing, transforming
from .modules import padded
from .tracers import only_inlined

_BY_RANK = {1: functional.conv1d, 2: functional.conv2d, 3: functional.conv3d}
_WITH_BIAS = (BIAS,)
_compiling, _autocasting = torch.compiler.is_dynamo_compiling, torch._C._is_any_autocast_enabled


@only_inlined
def conv_forward(_: object, conv: Any, x: Tensor, w: Tensor, bias: Tensor | None) -> Tensor:
    """`conv._conv_forward`, for a module with stock's attributes. The first argument is the method that it replaces."""
    if (
        not _compiling()
        and type(x) in PLAIN
        and type(w) in PLAIN
        and (bias is None or type(bias) in PLAIN)
        and conv.padding_mode == "zeros"
        and not (dispatch_modes() or transforming() or forward_ad._current_level >= 0 or tracing())
    ):
        inputs, epilogue = ((x, w), ()) if bias is None else ((x, w, bias), _WITH_BIAS)
        try:
            geometry = remembered_geometry(
                len(conv.output_padding), False, conv.groups, conv.stride, conv.padding, conv.dilation, 0
            )
        except TypeError:  # a list cannot be a key
            geometry = None
        scope = state.scope
        if not (_autocasting() and (dtype := autocast_dtype_for(x))):
            choice = scope.choices.get(("fwd", geometry, epilogue, call_signature(None, *inputs)))
        else:
            choice = scope.choices.get((geometry, call_signature(*inputs))) if x.dtype is dtype else None
        if choice is not None:
            output = choice.shortcut and choice.shortcut.convolve(choice, scope, inputs)
            return run(choice, scope, *inputs) if output is None else output
    x, padding = padded(conv, x)
    return _BY_RANK[len(conv.output_padding)](x, w, bias, conv.stride, padding, conv.dilation, conv.groups)
