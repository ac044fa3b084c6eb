"""A BatchNorm's tensors and settings for one call, from a module or from a function's arguments."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..algorithms.passes.tail import Norm


def tensors_of(module: Any, usual_place: dict[str, Any], first: str, second: str) -> tuple[Any, Any]:
    """Two parameters or buffers, mostly without the cost of `Module.__getattr__`. Replicas keep theirs elsewhere."""
    try:
        return usual_place[first], usual_place[second]
    except KeyError:
        return getattr(module, first), getattr(module, second)


class BatchNorm(NamedTuple):
    mean: Tensor | None
    variance: Tensor | None
    gamma: Tensor | None
    beta: Tensor | None
    training: bool  # normalises by the batch's statistics, and updates `mean` and `variance`
    momentum: float | None  # None: a plain average over `batches` batches
    eps: float
    batches: Tensor | None = None
    frozen: bool = False  # torchvision's FrozenBatchNorm2d, whose output has the wider of its own and the input's types

    @classmethod
    def of(cls, module: Any, frozen: bool = False) -> BatchNorm:
        mean, variance = tensors_of(module, module._buffers, "running_mean", "running_var")
        gamma, beta = tensors_of(module, module._buffers if frozen else module._parameters, "weight", "bias")
        if frozen:
            return cls(mean, variance, gamma, beta, False, 0.0, module.eps, None, True)
        if not module.training:
            return cls(mean, variance, gamma, beta, mean is None and variance is None, 0.0, module.eps)
        if not module.track_running_stats:
            return cls(None, None, gamma, beta, True, 0.0, module.eps)
        batches, momentum = module._buffers.get("num_batches_tracked"), module.momentum
        if batches is None:
            batches = module.num_batches_tracked
        return cls(
            mean, variance, gamma, beta, True, momentum or 0.0 if batches is None else momentum, module.eps, batches
        )

    def objection(self, channels: int, dtype: torch.dtype, device: torch.device) -> str | None:
        """Why the passes cannot apply it to such an input, if they cannot. Stock then runs it, or raises."""
        if (self.mean is None) != (self.variance is None) or (self.mean is None and not self.training):
            return "BatchNorm lacks running statistics"
        momentum = 0.0 if self.momentum is None and self.batches is not None else self.momentum
        numbers = type(self.eps) in (int, float) and type(momentum) in (int, float)
        if not (numbers and momentum >= 0 and (self.eps > 0 or (self.eps == 0 and not self.training))):  # type: ignore[operator]
            return "BatchNorm's eps or momentum is not a positive number"
        own = self.dtype(dtype)
        if own is not dtype and (own is not torch.float32 or dtype.itemsize != 2):
            return f"BatchNorm is in {own} and its input in {dtype}"
        wanted = ((channels,), own, device, True)
        for tensor in self[:4]:
            if tensor is not None and (tensor.shape, tensor.dtype, tensor.device, tensor.is_contiguous()) != wanted:
                return "BatchNorm's tensors do not match its input"
        if self.mean is not None and (self.mean.requires_grad or self.variance.requires_grad):  # type: ignore[union-attr]
            return "BatchNorm's running statistics require gradients"
        batches = self.batches
        if batches is not None and (batches.numel(), batches.dtype, batches.device) != (1, torch.int64, device):
            return "BatchNorm's batch counter does not match its input"
        return None

    def dtype(self, otherwise: torch.dtype) -> torch.dtype:
        for tensor in self[:4]:
            if tensor is not None:
                return tensor.dtype
        return otherwise

    def described(self, input_dtype: torch.dtype) -> Norm:
        return Norm(self.eps, self.dtype(input_dtype), self.training, self.momentum)

    def stock(self, x: Tensor) -> Tensor:
        """The same by stock operators, for a BatchNorm that counts no batches."""
        if not self.frozen:
            return F.batch_norm(x, *self[:7])  # type: ignore[arg-type]
        mean, variance, gamma, beta = (tensor.reshape(1, -1, 1, 1) for tensor in self[:4])  # type: ignore[union-attr]
        scale = gamma * (variance + self.eps).rsqrt()
        return x * scale + (beta - mean * scale)
