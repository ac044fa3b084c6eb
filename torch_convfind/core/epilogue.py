"""Operations fused before or after a convolution."""

from __future__ import annotations

from collections.abc import Callable
from itertools import compress, pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F

from .view import View

# Each takes the tensor, then the operation's `args`. The order is that of `enum Activation` in epilogue.cuh.
ACTIVATIONS: dict[str, Callable[..., torch.Tensor]] = {
    "identity": lambda x: x,
    "relu": F.relu,
    "clamp": F.hardtanh,  # low, high
    "leaky_relu": F.leaky_relu,  # slope
    "elu": F.elu,  # alpha
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "silu": F.silu,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "softplus": F.softplus,  # beta, threshold
    "abs": torch.abs,
    "hardswish": F.hardswish,
    "hardsigmoid": F.hardsigmoid,
    "mish": F.mish,
}
RELAYS = ("mask", "gate", "norm_gradient")
"""The operations with which backward-data begins the backward of the site that made its input."""
PER_SAMPLE = ("sample_statistics", "sample_sums")
"""The reductions of a GroupNorm or InstanceNorm."""
ODD_RESIDUALS = ("residual_scale", "residual_stride")
"""They say that the residual is not stored as the output is."""
PIXELWISE = ("pixelwise", "activation_gradient")
"""What follows a convolution that must keep its output, or needs all of a pixel's channels; and a gradient of that."""
PIXEL_NORMS = (None, "layer_norm", "rms_norm", "normalize")
PIXEL_TABLES = ("bias", "gamma", "beta")
DIFFERENTIATED_ACTIVATIONS = ("leaky_relu", "clamp", "gelu", "gelu_tanh", "silu")
PROLOGUE_ACTIVATIONS = ("identity", "relu", "clamp")
NORM_ACTIVATIONS = ("identity", "relu", "clamp", "leaky_relu", "silu")
_ARITY = {"clamp": 2, "leaky_relu": 1, "elu": 1, "softplus": 2, "batch_norm": 3, "norm_gradient": 3, "blend": 3}
_ARITY |= {"sample_sums": 3, "quantize": 1, "pixelwise": 16, "activation_gradient": 4, "residual_stride": 2}
_STAGES = {
    **{"bias": 0, "batch_norm": 1, "scale_shift": 1, "blend": 2, "residual": 3},
    **dict.fromkeys(ODD_RESIDUALS, 2.5),
    **dict.fromkeys((*ACTIVATIONS, "gate"), 4),
    **dict.fromkeys(("statistics", "mask", "norm_gradient", *PER_SAMPLE, *PIXELWISE, "quantize"), 5),
}


class Op(NamedTuple):
    """One fused operation. A list of them applies in this order, each at most once:

    | kind | operands | meaning |
    | `bias` | `bias` | adds one value a channel |
    | `batch_norm` | `mean`, `variance`, and `gamma`, `beta` if affine | eval-mode BatchNorm; see `batch_norm()` |
    | `blend` | | weights the terms of the residual's sum; see `Blend` |
    | `residual_scale` | `residual_scale` | says that the residual is stored in FP8, with that scale |
    | `residual_stride` | | says that it has only every `args[0]`-th row and `args[1]`-th column: the rest is zero |
    | `residual` | `residual`, laid out as the output | adds it |
    | a key of `ACTIVATIONS` | | the activation |
    | `statistics` | writes `statistics`, [2, channels] | mean and biased variance of the rounded output |

    Without a `blend`, the activation may come before the residual instead.

    The `RELAYS` take the place of the activation or the statistics:

    | `mask` | writes `mask`, a bit an element in memory order | forward, after `relu`: set unless the output is zero |
    | `gate` | `mask` | zeroes the output where its bit is clear |
    | `norm_gradient` | `raw`, laid out as the output, and `coefficients` | see `norm_gradient()` |

    So do those `PER_SAMPLE`:

    | `sample_statistics` | writes `statistics`, [samples, 2, channels] | as `statistics` |
    | `sample_sums` | `raw` and `coefficients`, [samples, 5, channels] | see `sample_sums()` |

    And so do these:

    | `pixelwise` | `pixel_bias`, `pixel_gamma`, `pixel_beta` | a norm over each pixel, and more; see `Pixelwise` |
    | `activation_gradient` | `raw`, laid out as the output, and `coefficients` | see `activation_gradient()` |
    | `quantize` | `expected_scale` | the rounded output in FP8; see `quantize()` |

    A prologue is `scale_shift`, which applies the first two rows of `coefficients` to `raw`, and then perhaps one of
    `PROLOGUE_ACTIVATIONS`. It fills the input `x`.
    """

    kind: str
    args: tuple[float, ...] = ()

    def __str__(self) -> str:
        if self.kind in ("norm_gradient", "sample_sums"):
            return f"{self.kind}({norm_activation(self)})"
        if self.kind == "activation_gradient":
            return f"{self.kind}({_numbered_activation(self.args)})"
        if self.kind == "pixelwise":
            return str(Pixelwise.decoded(self))
        if self.kind == "quantize":
            return "also_fp8" if self.args[0] else "to_fp8"
        return self.kind + (f"({','.join(f'{arg:g}' for arg in self.args)})" if self.args else "")


Ops = tuple[Op, ...]
BIAS, RESIDUAL, RELU, STATISTICS = Op("bias"), Op("residual"), Op("relu"), Op("statistics")
SAMPLE_STATISTICS, RESIDUAL_SCALE = Op("sample_statistics"), Op("residual_scale")
MASK, GATE, SCALE_SHIFT = Op("mask"), Op("gate"), Op("scale_shift")


class Blend(NamedTuple):
    """How a residual joins a value: as `own * value + other * residual`, or `late`, after the activation.

    A residual below zero has the weight `negative`, which can undo a leaky ReLU that it has been through.
    """

    own: float = 1.0
    other: float = 1.0
    negative: float = 1.0
    late: bool = False

    @classmethod
    def of(cls, ops: Ops) -> Blend:
        if op := find_op(ops, "blend"):
            return cls(op.args[0], op.args[1], op.args[2])
        return cls(late=any(first.kind in ACTIVATIONS and second == RESIDUAL for first, second in pairwise(ops)))

    @property
    def has_weights(self) -> bool:
        return self[:3] != (1, 1, 1)

    def with_activation(self, activation: Op) -> Ops:
        activating = (activation,) * (activation.kind != "identity")
        return (
            (*activating, RESIDUAL)
            if self.late
            else (*[Op("blend", self[:3])] * self.has_weights, RESIDUAL, *activating)
        )

    def sum(self, value: torch.Tensor, residual: torch.Tensor) -> torch.Tensor:
        if self.negative != self.other:
            return self.own * value + torch.where(residual < 0, residual * self.negative, residual * self.other)
        return torch.add(value if self.own == 1 else value * self.own, residual, alpha=self.other)


def _activation_numbers(activation: Op) -> tuple[float, ...]:
    return float(list(ACTIVATIONS).index(activation.kind)), *map(float, (*activation.args, 0, 0)[:2])


def _numbered_activation(numbers: tuple[float, ...]) -> Op:
    kind = list(ACTIVATIONS)[int(numbers[0])]
    return Op(kind, numbers[1 : 1 + _ARITY.get(kind, 0)])


class Stream(NamedTuple):
    """ConvNeXt's residual, which autocast keeps in float32. The result is `value * pixel_factors + pixel_residual`."""

    has_factors: bool = False  # one a sample, of the result's type
    fp32_residual: bool = False
    fp32_result: bool = False
    narrow: bool = False  # the result also goes to `narrow`, in the convolution's dtype


class Pixelwise(NamedTuple):
    """`activation(norm(v + bias) * scale * gamma + beta)` of the output `v`, with a norm over its channels.

    The result takes the output's place, or if it `keeps` that, goes to `finished` and is made from the rounded `v`.
    `tables` are those of `PIXEL_TABLES` that are given. Gamma and beta may be `fp32`.
    In the place of a norm and an activation there may be a `stream`.
    """

    activation: Op = Op("identity")
    norm: str | None = None  # one of `PIXEL_NORMS`
    eps: float = 0.0
    scale: float = 1.0
    tables: tuple[str, ...] = ()
    fp32: bool = False
    keeps: bool = False
    stream: Stream | None = None

    @property
    def op(self) -> Op:
        flags = *(name in self.tables for name in PIXEL_TABLES), self.fp32, self.keeps
        flags += (self.stream is not None, *(self.stream or Stream()))
        numbers = *_activation_numbers(self.activation), PIXEL_NORMS.index(self.norm), self.eps, self.scale, *flags
        return Op("pixelwise", tuple(map(float, numbers)))

    @classmethod
    def decoded(cls, op: Op) -> Pixelwise:
        (norm, eps, scale), (fp32, keeps, has_stream, *types) = op.args[3:6], map(bool, op.args[9:])
        tables, stream = tuple(compress(PIXEL_TABLES, op.args[6:9])), Stream(*types) if has_stream else None
        return cls(_numbered_activation(op.args), PIXEL_NORMS[int(norm)], eps, scale, tables, fp32, keeps, stream)

    @classmethod
    def of(cls, ops: Ops) -> Pixelwise | None:
        return cls.decoded(op) if (op := find_op(ops, "pixelwise")) else None

    def __str__(self) -> str:
        present = {
            "bias": "bias" in self.tables,
            self.norm or "layer_scale": self.norm or "gamma" in self.tables,
            str(self.activation): self.activation.kind != "identity",
            "drop_path": self.stream and self.stream.has_factors,
            "residual": self.stream,
        }
        return f"{'also' if self.keeps else 'then'}({','.join(name for name, is_there in present.items() if is_there)})"


def activation_gradient(activation: Op, sums: bool) -> Op:
    """Multiplies the output by the slope of `activation` at `raw * scale + shift`: the first rows of `coefficients`.

    With `sums` it also writes `grad_beta`, the sum of each channel of the result, which is the gradient of a bias.
    """
    return Op("activation_gradient", (*_activation_numbers(activation), float(sums)))


def differentiated(ops: Ops) -> tuple[Op, bool] | None:
    """The arguments of their `activation_gradient`."""
    op = find_op(ops, "activation_gradient")
    return (_numbered_activation(op.args), bool(op.args[3])) if op else None


def batch_norm(eps: float, affine: bool = True, fp32: bool = True) -> Op:
    """Eval-mode BatchNorm whose tensors are float32, or else of the convolution's dtype."""
    return Op("batch_norm", (eps, float(affine), float(fp32)))


def norm_gradient(activation: Op) -> Op:
    """The reduction of a training BatchNorm, taking the rounded output as the gradient of `activation(norm(raw))`.

    The rows of `coefficients` are that BatchNorm's scale, shift, mean and inverse deviation. It writes `grad_gamma`,
    `grad_beta`, and in `corrections` the slope and offset of csrc/cuda/passes/channel.cuh.
    """
    return Op("norm_gradient", (float(NORM_ACTIVATIONS.index(activation.kind)), *(*activation.args, 0.0, 0.0)[:2]))


def sample_sums(activation: Op) -> Op:
    """As `norm_gradient`, for each sample. It writes `sums`, [samples, channels, 2]: of g and of g (raw - mean)."""
    return norm_gradient(activation)._replace(kind="sample_sums")


def quantize(keeps: bool) -> Op:
    """Stores the output as core/fp8.py says, and writes its `scale`.

    The values take the output's place, or if it `keeps` that, go to `quantized`.
    """
    return Op("quantize", (float(keeps),))


def norm_activation(op: Op) -> Op:
    kind = NORM_ACTIVATIONS[int(op.args[0])]
    return Op(kind, op.args[1 : 1 + _ARITY.get(kind, 0)])


def unpacked(mask: torch.Tensor, view: View) -> torch.Tensor:
    """A mask, with up to eight bits a byte, as booleans with the view of the tensor that it describes."""
    bits = torch.arange(view.numel // len(mask), dtype=torch.uint8, device=mask.device)
    return (mask[:, None] >> bits & 1).bool().as_strided(*view)


def find_op(ops: Ops, kind: str) -> Op | None:
    return next((op for op in ops if op.kind == kind), None)


def activation_of(ops: Ops) -> Op:
    return next((op for op in ops if op.kind in ACTIVATIONS), Op("identity"))


def _validate_pixelwise(op: Op) -> None:
    is_gradient = op.kind == "activation_gradient"
    known, flags = (DIFFERENTIATED_ACTIVATIONS, op.args[3:]) if is_gradient else (tuple(ACTIVATIONS), op.args[6:])
    if op.args[0] not in range(len(ACTIVATIONS)) or _numbered_activation(op.args).kind not in known:
        raise ValueError(f"{op.kind}'s first argument must number one of {', '.join(known)}")
    if not set(flags) <= {0, 1} or not (is_gradient or op.args[3] in range(len(PIXEL_NORMS))):
        raise ValueError(f"{op.kind}'s flags must be 0 or 1, and a norm's number below {len(PIXEL_NORMS)}")
    if is_gradient:
        return
    own = Pixelwise.decoded(op)
    if not (own.norm or own.keeps or own.stream):
        raise ValueError("pixelwise needs a norm or a stream, or keeps the output")
    if own.stream and (own.norm or own.activation.kind != "identity"):
        raise ValueError("a stream goes with no norm or activation")
    if own.stream and (own.stream.fp32_result or own.stream.narrow) and not own.keeps:
        raise ValueError("a stream's result takes the output's place only in that type alone")


def spread_residual(op: Op, residual: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    """The image that the residual of a `residual_stride` stands for."""
    whole = torch.empty(shape, dtype=residual.dtype, device=residual.device, memory_format=torch.channels_last).zero_()
    whole[:, :, :: int(op.args[0]), :: int(op.args[1])] = residual
    return whole


def validate_ops(ops: Ops) -> None:
    for op in ops:
        if op.kind not in _STAGES:
            raise ValueError(f"unknown fused operation {op.kind!r}; choose from {', '.join(_STAGES)}")
        if len(op.args) != _ARITY.get(op.kind, 0):
            raise ValueError(f"{op.kind} takes {_ARITY.get(op.kind, 0)} arguments, not {len(op.args)}")
        if op.kind in ("norm_gradient", "sample_sums") and op.args[0] not in range(len(NORM_ACTIVATIONS)):
            raise ValueError(f"{op.kind}'s first argument must number one of {', '.join(NORM_ACTIVATIONS)}")
        if op.kind == "quantize" and op.args[0] not in (0, 1):
            raise ValueError("quantize's argument must be 0 or 1")
        if op.kind in PIXELWISE:
            _validate_pixelwise(op)
        if op.kind == "residual_stride" and not all(arg in range(1, 65) for arg in op.args):
            raise ValueError("residual_stride's arguments must be whole numbers from 1 to 64")
        if op.kind in ("blend", *ODD_RESIDUALS) and RESIDUAL not in ops:
            raise ValueError(f"{op.kind} needs a residual")
    is_late = Blend.of(ops).late and not any(op.kind in RELAYS for op in ops)
    stages = [_STAGES["blend" if is_late and op.kind in ACTIVATIONS else op.kind] for op in ops]
    if stages != sorted(set(stages)):
        raise ValueError("fused operations go in the order bias, batch_norm, blend, residual, activation, statistics")
