"""One call of a fused operator, and what the kernels can do with it. Its sizes may be symbolic."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..algorithms.passes import pool as pooling
from ..algorithms.passes import walk
from ..algorithms.passes.tail import IDENTITY, INVERTIBLE, Pool, Tail
from ..core.epilogue import BIAS, RESIDUAL, STATISTICS, Op, Ops, batch_norm
from ..core.problem import DTYPE_NAMES, Geometry
from ..core.view import View
from .arguments import autocast, geometry_of, with_named_padding
from .copies import has_layout
from .eligibility import lacks_passes
from .norm import BatchNorm
from .tail import slope_for

NOT_PLAIN = "an operand is not a plain tensor, or a transform or tracer is active"

Conv = tuple[Any, Any, Any, Any, Any, Any]
"""Weight, bias, stride, padding, dilation and groups."""


class Unfit(Exception):
    """These tensors cannot be fused. Nothing has been changed, and the caller should run the operations one by one."""


class Extras(NamedTuple):
    """What only `fuse` asks for."""

    drop: Callable[[Tensor], Tensor] | None = None  # scales each sample of its argument at random
    pool: Pool | None = None
    forks: bool = False  # see `Route`
    channels_last: bool = False  # the input has been made so, and the weight should be too
    feeds_convolutions: bool = False  # and nothing else, so nothing sees the output's own type or changes it in place
    sole_reader: bool = False  # another site made the input, and nothing else sees it except through the fork
    defers: bool = False  # the caller hands the output to such a reader, or to `deferral.settle`


NO_EXTRAS = Extras()


def epilogue_inputs(x: Tensor, w: Tensor, bias: Any, norm: BatchNorm | None, residual: Any) -> tuple[Tensor, ...]:
    return tuple([one for one in (x, w, bias, *(norm[:4] if norm else ()), residual) if one is not None])


def autocast_dtype_for(x: Tensor) -> torch.dtype | None:
    device = "cuda" if x.is_cuda else "cpu"
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None


def prepared(x: Tensor, conv: Conv, autocast_dtype: torch.dtype | None) -> tuple[Geometry, Tensor, Tensor, Any]:
    """The geometry, and the input and bias as autocast and named padding leave them. The weight is cast later."""
    w, bias, stride, padding, dilation, groups = conv
    if not (isinstance(w, Tensor) and (bias is None or isinstance(bias, Tensor))):
        raise Unfit(NOT_PLAIN)
    rank, named = w.dim() - 2, type(padding) is str
    if not 1 <= rank <= 3 or x.dim() != rank + 2:
        raise Unfit("the input is not a batch")
    geometry = geometry_of(rank, stride, 0 if named else padding, dilation, False, 0, groups)
    if autocast_dtype and (x.dtype is not autocast_dtype or bias is not None):
        x, *rest = autocast(x) if bias is None else autocast(x, bias)
        bias = rest[0] if rest else None
    if named and geometry:
        x, geometry = with_named_padding(x, w, padding, geometry)
    if geometry is None:
        raise Unfit("the convolution's arguments are not plain integers")
    return geometry, x, w, bias


class Call(NamedTuple):
    geometry: Geometry | None
    x: Tensor
    w: Any
    bias: Tensor | None
    norm: BatchNorm | None
    residual: Tensor | None
    activation: Op
    extras: Extras
    autocast_dtype: torch.dtype | None

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return epilogue_inputs(*self[1:6])

    @property
    def is_differentiable(self) -> bool:
        return torch.is_grad_enabled() and any(one.requires_grad for one in self.tensors)

    @property
    def weight_dtype(self) -> torch.dtype:
        casts = self.w.is_floating_point() and self.w.dtype is not torch.float64
        return self.autocast_dtype if self.autocast_dtype and casts else self.w.dtype

    @property
    def out_dtype(self) -> torch.dtype:
        dtype, norm = self.x.dtype, self.norm
        if norm is None or not norm.frozen or (self.extras.feeds_convolutions and self.autocast_dtype is dtype):
            return dtype
        return torch.promote_types(dtype, norm.dtype(dtype))

    def require_passes(self) -> None:
        geometry, x, w, _, norm, _, activation, extras, autocast_dtype = self
        if reason := lacks_passes(x.device):
            raise Unfit(reason)
        if activation.kind == "softplus" and x.is_cuda and autocast_dtype and not extras.feeds_convolutions:
            raise Unfit("autocast gives softplus a float32 output")
        if x.dtype not in DTYPE_NAMES or x.dim() < 2:
            raise Unfit("the input is not a floating-point batch")
        if norm and (reason := norm.objection(w.shape[0] if geometry else x.shape[1], x.dtype, x.device)):
            raise Unfit(reason)

    @property
    def fits_epilogue(self) -> bool:
        """Whether one kernel can do all but the max-pool."""
        if (norm := self.norm) is None:
            return not self.is_differentiable or self.activation == IDENTITY or self.activation.kind in INVERTIBLE
        if self.is_differentiable or norm.training or self.extras.drop or (norm.gamma is None) != (norm.beta is None):
            return False
        return self.out_dtype is self.x.dtype

    @property
    def whole_epilogue(self) -> Ops:
        norm = self.norm
        steps = (
            BIAS if self.bias is not None else None,
            norm and batch_norm(float(norm.eps), norm.gamma is not None, norm.dtype(self.x.dtype) is torch.float32),
            RESIDUAL if self.residual is not None else None,
            self.activation if self.activation != IDENTITY else None,
        )
        return tuple(step for step in steps if step)

    @property
    def epilogue_before_passes(self) -> Ops:
        """A bias goes with the pass, which then makes its gradient for free, unless a BatchNorm has to see it first."""
        return (BIAS,) * (self.bias is not None) + (STATISTICS,) * self.norm.training if self.norm else ()

    def tail(self, view: View) -> Tail:
        """What the passes are to do to a tensor with this view, if they can."""
        geometry, x, _, bias, norm, residual, activation, (drop, pool, *_), _ = self
        if reason := walk.declines(view):
            raise Unfit(reason)
        if norm and norm.training and view.numel == view.shape[1]:
            raise Unfit("there is one value a channel")
        if self.out_dtype is not x.dtype and not x.is_cuda:
            raise Unfit("a frozen BatchNorm widens its input, which the CPU's passes do not")
        if residual is not None:
            alike = (residual.shape, residual.dtype, residual.device) == (view.shape, self.out_dtype, x.device)
            if not (alike and has_layout(residual, view)):
                raise Unfit("the residual differs from the output in shape, layout, type or device")
        wanted = (view.shape[1:2], (1,), x.dtype, x.device)
        if bias is not None and (bias.shape, bias.stride(), bias.dtype, bias.device) != wanted:
            raise Unfit("the bias does not match the weight")

        given: dict[str, Any] = {"residual": residual, "factors": drop, "bias": None if norm else bias}
        if norm:
            given |= {"gamma": norm.gamma, "beta": norm.beta, "mean": norm.mean, "variance": norm.variance}
            given |= {"batches": norm.batches, "statistics": geometry if norm.training else None}
        operands = frozenset(name for name, operand in given.items() if operand is not None)
        pool = pool if pool and pooling.applies(pool, view, x.device.type) else None
        slope = slope_for(activation, residual is not None, x.device) if self.is_differentiable else None
        return Tail(view, x.dtype, self.out_dtype, operands, activation, norm and norm.described(x.dtype), pool, slope)
