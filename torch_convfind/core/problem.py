"""What is to be computed: one direction of one convolution."""

from __future__ import annotations

import math
import operator
import os
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Literal, NamedTuple, get_args

import torch

from .epilogue import (
    GATE,
    ODD_RESIDUALS,
    PER_SAMPLE,
    PIXELWISE,
    PROLOGUE_ACTIVATIONS,
    RELAYS,
    RELU,
    Op,
    Ops,
    Pixelwise,
    Stream,
    differentiated,
    find_op,
    quantize,
    validate_ops,
)
from .fp8 import CHANNELS, E4M3
from .view import View

Direction = Literal["fwd", "bwd_data", "bwd_weights"]
DIRECTIONS: tuple[Direction, ...] = get_args(Direction)
# `x`, `w` and `y` name the input, weight and output of the forward pass, and in the other directions their gradients.
OUTPUT_OF: dict[Direction, str] = {"fwd": "y", "bwd_data": "x", "bwd_weights": "w"}
DTYPE_NAMES = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "fp32", torch.float64: "fp64"}
VECTOR_BYTES = 16
MOST_PIXEL_CHANNELS = 4096


def tf32_forbidden() -> bool:
    """Whether NVIDIA's switch keeps cuDNN and cuBLAS from TF32, whatever torch's flags say."""
    return os.environ.get("NVIDIA_TF32_OVERRIDE", "").strip() == "0"


def tf32_allowed() -> bool:
    """Reflects both `allow_tf32` and `fp32_precision`; reading the former raises once the two have been mixed."""
    return torch._C._get_fp32_precision_getter("cuda", "conv") == "tf32" and not tf32_forbidden()


def cudnn_benchmarks() -> bool:
    return torch._C._get_cudnn_benchmark() and torch._C._get_cudnn_enabled()


class Geometry(NamedTuple):
    """The arguments that follow the tensors in `aten::convolution`, with one entry a spatial axis."""

    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    transposed: bool
    output_padding: tuple[int, ...]
    groups: int

    def output_shape(self, x: Sequence[int], w: Sequence[int]) -> tuple[int, ...]:
        """The shape of `y`. Raises ValueError, naming the cause, if the three do not make a convolution."""
        rank = len(x) - 2
        if not 1 <= rank <= 3 or len(w) != len(x):
            raise ValueError(f"input {list(x)} and weight {list(w)} must both have 3, 4 or 5 dimensions")
        if any(size < 1 for size in (*x, *w, self.groups)):  # `min` would tie symbolic sizes to each other
            raise ValueError(f"sizes and groups must be positive: input {list(x)}, weight {list(w)}, {self.groups}")
        for name, least in (("stride", 1), ("padding", 0), ("dilation", 1), ("output_padding", 0)):
            values = getattr(self, name)
            if len(values) != rank or min(values) < least:
                raise ValueError(f"{name} must be {rank} integers of at least {least}, not {list(values)}")
        if w[0] % self.groups or x[1] != (w[0] if self.transposed else w[1] * self.groups):
            raise ValueError(f"weight {list(w)} in {self.groups} groups does not fit {x[1]} input channels")
        image = []
        axes = zip(x[2:], w[2:], self.stride, self.padding, self.dilation, self.output_padding, strict=True)
        for size, taps, stride, pad, dilation, extra in axes:
            reach = (taps - 1) * dilation + 1
            if extra >= (max(stride, dilation) if self.transposed else 1):
                raise ValueError("output_padding needs a transposed convolution with a larger stride or dilation")
            if self.transposed:
                image.append((size - 1) * stride - 2 * pad + reach + extra)
            else:
                image.append((size + 2 * pad - reach) // stride + 1)
        if any(size < 1 for size in image):
            raise ValueError(f"a filter of {list(w[2:])} leaves no output from an image of {list(x[2:])}")
        return (x[0], w[1] * self.groups if self.transposed else w[0], *image)


class Operand(NamedTuple):
    view: View
    dtype: torch.dtype


class Frames(NamedTuple):
    """The frames of a volume `x` that the buffer `x` does not hold.

    Either it begins with frames of `zeros`, and then with a channels-last volume of its own, `earlier`. Or copies of
    the first and last frames come `before` and `after` the others.
    """

    zeros: int = 0
    earlier: int = 0
    before: int = 0
    after: int = 0

    @property
    def are_copies(self) -> bool:
        return bool(self.before or self.after)

    def __str__(self) -> str:
        if self.are_copies:
            return f"replicate({self.before},{self.after})"
        return ",".join(f"{name}({count})" for name, count in (("pad", self.zeros), ("cat", self.earlier)) if count)


SCALE = Operand(View.dense((1,)), torch.float32)


def fp8_weight(shape: Sequence[int], outputs_axis: int) -> View:
    """The layout that FP8 kernels read: [output channel][tap][input channel]."""
    if outputs_axis == 0:
        return View.dense(shape, channels_last=True)
    outer, inner, *taps = View.dense((shape[1], shape[0], *shape[2:]), channels_last=True).strides
    return View(tuple(shape), (inner, outer, *taps))


def _mask(image: View) -> Operand:
    return Operand(View.dense((image.numel // 8,)), torch.uint8)


@dataclass(frozen=True)
class Problem:
    """One direction of a 1-D to 3-D convolution, with everything that decides which solver is fastest.

    The epilogue applies to the output (`y` forward, `x` in backward-data) and a forward prologue makes `x`.
    `aligned` says that every operand starts on a 16-byte boundary, `tf32` that stock may use TF32, and `benchmark`
    that it runs with `cudnn.benchmark` on.

    With `fp8`, the image that is read and the weight are stored as core/fp8.py says, with an `image_scale` and a
    `weight_scales` for each output channel. All else is of `dtype`. With `frames`, `x` is given in parts.
    """

    direction: Direction
    device: str
    dtype: torch.dtype
    x: View
    w: View
    y: View
    geometry: Geometry
    epilogue: Ops = ()
    prologue: Ops = ()
    aligned: bool = True
    tf32: bool = False
    benchmark: bool = False
    fp8: bool = False
    frames: Frames | None = None

    def __post_init__(self) -> None:
        if self.direction not in DIRECTIONS:
            raise ValueError(f"direction must be one of {', '.join(DIRECTIONS)}, not {self.direction!r}")
        if self.device not in ("cpu", "cuda"):
            raise ValueError(f"device must be 'cpu' or 'cuda', not {self.device!r}")
        if self.dtype not in DTYPE_NAMES:
            raise ValueError(f"dtype must be bfloat16, float16, float32 or float64, not {self.dtype}")
        if self.y.shape != (shape := self.geometry.output_shape(self.x.shape, self.w.shape)):
            raise ValueError(f"the output has shape {list(shape)}, not {list(self.y.shape)}")
        validate_ops(self.epilogue)
        validate_ops(self.prologue)
        if self.output_view.layout == "strided" and (self.output == "w" or not self.output_view.is_slice):
            raise ValueError("the output must be contiguous, channels-last, or some channels of a channels-last image")
        if self.epilogue and self.direction == "bwd_weights":
            raise ValueError("backward-weights takes no epilogue")
        if self.has("scale_shift"):
            raise ValueError("scale_shift belongs in the prologue")
        if self.is_relay:
            self._validate_relay()
        if self.is_per_sample:
            self._validate_per_sample()
        if self.fp8 or self.has("quantize") or self.has("residual_scale"):
            self._validate_fp8()
        if self.has("residual_stride") and not (self.rank == 2 and self.aligned and self.output_view.is_channels_last):
            raise ValueError("residual_stride needs an aligned 2-D problem with a channels-last output")
        if self.is_pixelwise:
            self._validate_pixelwise()
        if self.frames:
            self._validate_frames(self.frames)

    def __hash__(self) -> int:
        """Kept, because a new size goes into several tables."""
        known = self.__dict__
        if "_hash" not in known:
            known["_hash"] = hash(_fields_of(self))
        return known["_hash"]

    def __getstate__(self) -> dict[str, object]:
        """Another process hashes strings differently."""
        return {name: value for name, value in vars(self).items() if name != "_hash"}

    @property
    def _is_16_bit_on_gpu(self) -> bool:
        return self.device == "cuda" and self.dtype.itemsize == 2 and self.aligned

    def _validate_pixelwise(self) -> None:
        view = self.output_view
        if self.is_relay or not (self._is_16_bit_on_gpu and view.is_channels_last and view.shape[1] % 8 == 0):
            raise ValueError(
                f"{' and '.join(PIXELWISE)} need a 16-bit, aligned problem on a GPU, with no prologue, "
                "and a channels-last output with a multiple of 8 channels"
            )
        if view.shape[1] > MOST_PIXEL_CHANNELS or view.numel // view.shape[1] > 1 << 30:
            raise ValueError(f"{' and '.join(PIXELWISE)} take up to {MOST_PIXEL_CHANNELS} channels and 2^30 pixels")
        if self.has("activation_gradient") and (self.fp8 or len(self.epilogue) > 1):
            raise ValueError("activation_gradient goes with no FP8, and no other operation")

    def _validate_frames(self, frames: Frames) -> None:
        g = self.geometry
        if not (self._is_16_bit_on_gpu and self.direction == "fwd" and self.rank == 3) or g.transposed or g.padding[0]:
            raise ValueError("frames need a 16-bit, aligned 3-D forward problem on a GPU, with no padding along depth")
        if self.is_relay or self.fp8 or self.has("quantize") or not self.x.is_channels_last or self.x.shape[1] % 8:
            raise ValueError("frames need a channels-last input with a multiple of 8 channels, and no mask or FP8")
        if min(frames) < 0 or bool(frames.zeros or frames.earlier) == frames.are_copies:
            raise ValueError("frames are either zeros and earlier ones, or copies of the edges")
        if sum(frames) >= self.x.shape[2]:
            raise ValueError(f"{sum(frames)} of the input's {self.x.shape[2]} frames leave none for the image")

    def _validate_fp8(self) -> None:
        if self.dtype is torch.float64 or self.is_relay or self.has("sample_sums"):
            raise ValueError(f"FP8 goes with no float64, prologue, sample_sums, {', '.join(RELAYS)}")
        if self.fp8 and (self.direction == "bwd_weights" or self.geometry.groups > 1):
            raise ValueError("FP8 operands go with no groups, and not with backward-weights")
        view = self.output_view
        is_whole = self.aligned and view.is_channels_last and view.shape[1] % CHANNELS == 0
        if self.has("quantize") and not is_whole:
            raise ValueError(f"quantize needs aligned operands, and a multiple of {CHANNELS} channels, laid out last")
        if self.has("residual_scale") and not is_whole:
            raise ValueError(f"an FP8 residual must be aligned, with a multiple of {CHANNELS} channels, laid out last")

    def _validate_per_sample(self) -> None:
        view, is_narrow = self.output_view, self.device == "cuda" and self.dtype.itemsize == 2 and self.aligned
        is_image = view.is_channels_last and not view.is_contiguous and view.shape[1] % 8 == 0
        if self.is_relay or not (is_narrow and is_image and view.shape[0] < 1 << 16):
            raise ValueError(
                f"{' and '.join(PER_SAMPLE)} need a 16-bit, aligned problem on a GPU, with no prologue or mask, "
                "and a channels-last output with a multiple of 8 channels and under 65,536 samples"
            )

    def _validate_relay(self) -> None:
        view, kinds = self.x if self.prologue else self.output_view, {op.kind for op in self.epilogue}
        plain = self.rank == 2 and not self.geometry.transposed and self.device == "cuda" and self.dtype.itemsize == 2
        if not (plain and self.aligned and view.is_channels_last and view.shape[1] % 8 == 0):
            raise ValueError(
                f"a prologue, {', '.join(RELAYS)} need a 16-bit, aligned, untransposed 2-D problem on a GPU, "
                "and a channels-last image with a multiple of 8 channels"
            )
        if self.output_view.is_slice:
            raise ValueError("a prologue goes with a dense output")
        if self.prologue:
            first, *rest = (op.kind for op in self.prologue)
            if first != "scale_shift" or not set(rest) <= set(PROLOGUE_ACTIVATIONS):
                raise ValueError("a prologue is scale_shift, and then perhaps relu or clamp")
            if self.direction != "fwd" or kinds.intersection(RELAYS):
                raise ValueError("a prologue goes with a forward convolution that writes no mask")
        elif "mask" in kinds:
            if self.direction != "fwd" or RELU not in self.epilogue:
                raise ValueError("mask follows a forward convolution's relu")
        elif self.direction != "bwd_data" or not kinds <= {"residual_stride", "residual", *RELAYS}:
            raise ValueError("gate and norm_gradient follow backward-data, and nothing else but a residual")
        elif GATE in self.epilogue and any(self.epilogue[-1].args):
            raise ValueError("after a gate, norm_gradient takes no activation")

    @classmethod
    def create(
        cls,
        input: Sequence[int],
        weight: Sequence[int],
        *,
        stride: int | Sequence[int] = 1,
        padding: int | Sequence[int] = 0,
        dilation: int | Sequence[int] = 1,
        groups: int = 1,
        transposed: bool = False,
        output_padding: int | Sequence[int] = 0,
        direction: Direction = "fwd",
        device: str | None = None,
        dtype: torch.dtype = torch.float32,
        channels_last: bool = False,
        epilogue: Sequence[Op | str] = (),
        prologue: Sequence[Op | str] = (),
        tf32: bool | None = None,
        benchmark: bool | None = None,
        fp8: bool = False,
        frames: Frames | None = None,
    ) -> Problem:
        """A problem on dense operands of the given shapes; by default on any GPU, and as torch's flags say."""

        def each(value: int | Sequence[int]) -> tuple[int, ...]:
            return (value,) * (len(input) - 2) if isinstance(value, int) else tuple(value)

        geometry = Geometry(each(stride), each(padding), each(dilation), transposed, each(output_padding), groups)
        x, w, y = (View.dense(shape, channels_last) for shape in (input, weight, geometry.output_shape(input, weight)))
        device = device or ("cuda" if torch.cuda.is_available() else "cpu")
        after, before = (tuple(Op(op) if isinstance(op, str) else op for op in ops) for ops in (epilogue, prologue))
        if tf32 is None:
            tf32 = device == "cuda" and dtype == torch.float32 and tf32_allowed()
        benchmark = device == "cuda" and (cudnn_benchmarks() if benchmark is None else benchmark)
        if fp8 and channels_last:
            w = fp8_weight(weight, int(transposed != (direction == "bwd_data")))
        return cls(direction, device, dtype, x, w, y, geometry, after, before, True, tf32, benchmark, fp8, frames)

    @property
    def rank(self) -> int:
        """The number of spatial axes."""
        return len(self.x.shape) - 2

    def with_rank(self, rank: int) -> Problem:
        """The same computation on the same memory, with leading spatial axes of size one added."""
        g, ones, zeros = self.geometry, (1,) * (rank - self.rank), (0,) * (rank - self.rank)
        geometry = Geometry(
            ones + g.stride, zeros + g.padding, ones + g.dilation, g.transposed, zeros + g.output_padding, g.groups
        )
        x, w, y = (view.with_rank(rank) for view in self.views.values())
        return replace(self, x=x, w=w, y=y, geometry=geometry)

    @property
    def views(self) -> dict[str, View]:
        return {"x": self.x, "w": self.w, "y": self.y}

    @property
    def output(self) -> str:
        return OUTPUT_OF[self.direction]

    @property
    def output_view(self) -> View:
        return self.views[self.output]

    @property
    def source(self) -> str:
        """The image that forward or backward-data reads."""
        return "y" if self.direction == "bwd_data" else "x"

    @property
    def outputs_axis(self) -> int:
        """The axis of the weight along which the output's channels lie."""
        return int(self.geometry.transposed != (self.direction == "bwd_data"))

    @property
    def inputs(self) -> dict[str, Operand]:
        """Every buffer that is given, by the name that plans use for it."""
        dtype = E4M3 if self.fp8 else self.dtype
        inputs = {name: Operand(view, dtype) for name, view in self.views.items() if name != self.output}
        if self.prologue:
            inputs = {"raw": inputs["x"], "w": inputs["w"]}
        if frames := self.frames:
            inputs["x"] = self._frames_of_x(self.x.shape[2] - sum(frames))
            inputs |= {"earlier": self._frames_of_x(frames.earlier)} if frames.earlier else {}
        channels = View.dense(self.output_view.shape[1:2])
        if self.fp8:
            inputs |= {"image_scale": SCALE, "weight_scales": Operand(channels, torch.float32)}
        if self.has("bias"):
            inputs["bias"] = Operand(channels, self.dtype)
        if norm := find_op(self.epilogue, "batch_norm"):
            _, affine, fp32 = norm.args
            for name in ("mean", "variance", "gamma", "beta")[: 4 if affine else 2]:
                inputs[name] = Operand(channels, torch.float32 if fp32 else self.dtype)
        if self.has("residual"):
            inputs["residual"] = Operand(self.output_view, self.dtype)
        if self.has("residual_scale"):
            inputs |= {"residual": Operand(self.output_view, E4M3), "residual_scale": SCALE}
        if op := find_op(self.epilogue, "residual_stride"):
            samples, count, *space = self.output_view.shape
            sizes = (-(-size // int(step)) for size, step in zip(space, op.args, strict=True))
            inputs["residual"] = Operand(View.dense((samples, count, *sizes), channels_last=True), self.dtype)
        if self.has("gate"):
            inputs["mask"] = _mask(self.x)
        if self.has("norm_gradient"):
            inputs |= {"raw": Operand(self.x, self.dtype), "coefficients": self._table(self.x, 4)}
        if self.has("activation_gradient"):
            inputs |= {"raw": Operand(self.output_view, self.dtype), "coefficients": self._table(self.output_view, 4)}
        if pixelwise := Pixelwise.of(self.epilogue):
            inputs |= self._pixelwise_inputs(pixelwise)
        if self.has("sample_sums"):
            image = self.output_view
            inputs |= {"raw": Operand(image, self.dtype), "coefficients": self._table(image, image.shape[0], 5)}
        if self.prologue:
            inputs |= {"coefficients": self._table(self.x, 4), "x": inputs["raw"]}
        if self.has("quantize"):
            inputs["expected_scale"] = SCALE
        return inputs

    @property
    def outputs(self) -> dict[str, Operand]:
        outputs = {self.output: Operand(self.output_view, self.dtype)}
        if self.has("statistics"):
            outputs["statistics"] = self._table(self.output_view, 2)
        if self.has("sample_statistics"):
            outputs["statistics"] = self._table(self.output_view, self.output_view.shape[0], 2)
        if self.has("sample_sums"):
            outputs["sums"] = Operand(View.dense((*self.output_view.shape[:2], 2)), torch.float32)
        if self.has("mask"):
            outputs["mask"] = _mask(self.y)
        if self.has("norm_gradient"):
            outputs["corrections"] = self._table(self.x, 2)
            outputs |= dict.fromkeys(("grad_gamma", "grad_beta"), self._table(self.x))
        if (pixelwise := Pixelwise.of(self.epilogue)) and pixelwise.keeps:
            stream = pixelwise.stream or Stream()
            outputs["finished"] = Operand(self.output_view, self._dtype_or_fp32(stream.fp32_result))
            outputs |= {"narrow": outputs[self.output]} if stream.narrow else {}
        if (gradient := differentiated(self.epilogue)) and gradient[1]:
            outputs["grad_beta"] = Operand(View.dense(self.output_view.shape[1:2]), self.dtype)
        if self.has("quantize"):
            outputs |= {self.quantized: Operand(self.output_view, E4M3), "scale": SCALE}
        return outputs

    @property
    def quantized(self) -> str:
        """The output to which `quantize` writes its values."""
        return "quantized" if quantize(keeps=True) in self.epilogue else self.output

    def _dtype_or_fp32(self, fp32: bool) -> torch.dtype:
        return torch.float32 if fp32 else self.dtype

    def _pixelwise_inputs(self, op: Pixelwise) -> dict[str, Operand]:
        image, channels = self.output_view, View.dense(self.output_view.shape[1:2])
        given = {name: Operand(channels, self._dtype_or_fp32(op.fp32 and name != "bias")) for name in op.tables}
        if op.stream:
            given["residual"] = Operand(image, self._dtype_or_fp32(op.stream.fp32_residual))
        if op.stream and op.stream.has_factors:
            given["factors"] = Operand(View.dense(image.shape[:1]), self._dtype_or_fp32(op.stream.fp32_result))
        return {f"pixel_{name}": operand for name, operand in given.items()}

    def _frames_of_x(self, count: int) -> Operand:
        n, c, _, *plane = self.x.shape
        return Operand(View.dense((n, c, count, *plane), channels_last=True), self.dtype)

    def _table(self, image: View, *rows: int) -> Operand:
        return Operand(View.dense((*rows, image.shape[1])), self._dtype_or_fp32(self.dtype is not torch.float64))

    @property
    def is_relay(self) -> bool:
        """Whether it does part of the work of the site that made its input."""
        return bool(self.prologue) or any(op.kind in RELAYS for op in self.epilogue)

    @property
    def is_per_sample(self) -> bool:
        return any(op.kind in PER_SAMPLE for op in self.epilogue)

    @property
    def is_pixelwise(self) -> bool:
        return any(op.kind in PIXELWISE for op in self.epilogue)

    @property
    def has_odd_residual(self) -> bool:
        return any(op.kind in ODD_RESIDUALS for op in self.epilogue)

    def has(self, kind: str) -> bool:
        return kind in [op.kind for op in self.epilogue]

    @property
    def flops(self) -> int:
        return 2 * (self.x if self.geometry.transposed else self.y).numel * math.prod(self.w.shape[1:])

    @property
    def reduction_length(self) -> int:
        """The most products that are summed into one output element."""
        if self.direction == "bwd_weights":
            return self.flops // (2 * self.w.numel)
        source = self.x if self.direction == "fwd" else self.y
        return source.shape[1] // self.geometry.groups * math.prod(self.w.shape[2:])

    def __str__(self) -> str:
        """A short description, without the direction."""

        def joined(values: Sequence[int]) -> str:
            return "x".join(map(str, values))

        g = self.geometry
        words = [f"{joined(self.x.shape)} * {joined(self.w.shape)}"]
        for letter, values, usual in (("s", g.stride, 1), ("p", g.padding, 0), ("d", g.dilation, 1)):
            if set(values) != {usual}:
                words.append(letter + joined(values if len(set(values)) > 1 else values[:1]))
        words += [f"g{g.groups}"] * (g.groups > 1) + ["transposed"] * g.transposed
        layout = {"channels_last": "nhwc", "contiguous": "nchw"}.get(self.x.layout, "strided")
        layout = f"nhwc/{self.x.pitch}" if self.x.is_slice else layout
        words += [
            "fp8 to " * self.fp8 + ("tf32" if self.tf32 else DTYPE_NAMES[self.dtype]),
            layout + f" to /{self.y.pitch}" * self.y.is_slice,
            *["benchmark"] * self.benchmark,
            self.device,
        ]
        before = (self.frames,) if self.frames else self.prologue
        return " ".join(words + [f"{op}>" for op in before] + [f"+{op}" for op in self.epilogue])


_fields_of = operator.attrgetter(*(field.name for field in fields(Problem)))
