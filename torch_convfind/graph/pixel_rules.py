"""The fusion rules for what `igemm_sm90` does to whole pixels and frames: `PIXELWISE` operations, and `Frames`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import torch

from ..algorithms.passes.tail import Slope, Tail
from ..core import epilogue as epilogues
from ..core.device import Device
from ..core.epilogue import (
    PIXEL_TABLES,
    Pixelwise,
    Stream,
)
from ..core.problem import Frames
from .pairs import Pair, Proposal
from .pixel_steps import GroupedPixelPass, PixelPass
from .steps import (
    Coefficients,
    Convolve,
    Copy,
    Pass,
    PassGradient,
    Step,
    Value,
)

_WIDEST_TILE = 256
_MOST_STREAM_TERMS = 2048  # a longer sum wants tiles that leave no registers for a layer scale's residual


def _is_bias_and_activation(tail: Tail) -> bool:
    """In training, with an activation whose slope its output does not tell."""
    operands = tail.operands & {"bias"}
    return tail == Tail(tail.view, tail.dtype, tail.dtype, operands, tail.activation, slope=Slope.FROM_INPUTS)


def _may_finish_pixels(pair: Pair, direction: str) -> bool:
    """Whether the maker is a convolution of the kind whose kernel has the `PIXELWISE` operations."""
    problem, read = pair.convolution(direction), pair.reader.inputs.get("x" if direction == "fwd" else "grad")
    if not problem or pair.target.arch != 90 or read is not pair.value:
        return False
    return problem.geometry.groups == 1 and problem.views[problem.source].shape[1] % 8 == 0


def activation(pair: Pair) -> Proposal | None:
    """The convolution writes both its output, which backward needs, and what the activation makes of that."""
    reader, work = pair.reader, pair.reader.work
    if not (_may_finish_pixels(pair, "fwd") and type(work) is Pass and _is_bias_and_activation(work.tail)):
        return None
    if reader.outputs["out"].home:
        return None
    bias = {name: reader.inputs[name] for name in work.tail.operands}
    op = Pixelwise(work.tail.activation, tables=tuple(bias), keeps=True).op
    fused = pair.extended((op,), _of_pixels(bias), {"finished": reader.outputs["out"]})
    table = Step(Coefficients(work.tail), bias, {"coefficients": reader.outputs["coefficients"]}, reader.origin)
    return Proposal(table, fused, "record")


def activation_gradient(pair: Pair) -> Proposal | None:
    """Backward-data applies the slope of the activation that made its input, and sums the gradient of its bias."""
    reader, work = pair.reader, pair.reader.work
    if not (_may_finish_pixels(pair, "bwd_data") and pair.is_private and isinstance(work, PassGradient)):
        return None
    if not _is_bias_and_activation(work.tail):
        return None
    op = epilogues.activation_gradient(work.tail.activation, "grad_beta" in reader.outputs)
    saved = {"raw": reader.inputs["x"], "coefficients": reader.inputs["coefficients"]}
    return Proposal(pair.extended((op,), saved, {"x": reader.outputs["g"], **reader.outputs}), None, "record")


def _of_pixels(given: dict[str, Value]) -> dict[str, Value]:
    return {f"pixel_{name}": value for name, value in given.items()}


def pixel_norm(pair: Pair) -> Proposal | None:
    """A norm over a pixel's channels joins the convolution, if one tile can hold them."""
    reader, work = pair.reader, pair.reader.work
    if not (_may_finish_pixels(pair, "fwd") and isinstance(work, PixelPass) and work == PixelPass(work.tail)):
        return None
    tail, tables = work.tail, {name: reader.inputs[name] for name in PIXEL_TABLES if name in reader.inputs}
    if not tail.norm or tail.operands != set(tables) or tail.shape[1] > _WIDEST_TILE:
        return None
    if tail.out_dtype is not tail.dtype or tail.table_dtype not in (tail.dtype, torch.float32):
        return None
    is_wide, keeps = tail.table_dtype is torch.float32, not pair.is_private
    op = Pixelwise(tail.activation, tail.norm, tail.eps, tail.scale, tuple(tables), is_wide, keeps).op
    fused = pair.extended((op,), _of_pixels(tables), {"finished" if keeps else "y": reader.outputs["out"]})
    return Proposal(None, fused, "record")


def layer_scale(pair: Pair) -> Proposal | None:
    """ConvNeXt's layer scale, drop-path and residual join the convolution, in whichever types autocast gives them."""
    reader, work, problem = pair.reader, pair.reader.work, pair.convolution("fwd")
    if not (problem and _may_finish_pixels(pair, "fwd") and isinstance(work, PixelPass) and not work.border):
        return None
    tail, given = work.tail, {name: value for name, value in reader.inputs.items() if name != "x"}
    types = tail.table_dtype, tail.residual_dtype, tail.out_dtype
    if not (tail.is_linear and "residual" in given and set(types) <= {tail.dtype, torch.float32}):
        return None
    if given["residual"] is pair.value or problem.reduction_length > _MOST_STREAM_TERMS:
        return None
    fp32, *wide = (dtype is torch.float32 for dtype in types)
    stream, tables = Stream("factors" in given, wide[0], wide[1], work.narrow), [n for n in PIXEL_TABLES if n in given]
    keeps = not pair.is_private or stream.fp32_result or stream.narrow
    op = Pixelwise(scale=tail.scale, tables=tuple(tables), fp32=fp32, keeps=keeps, stream=stream).op
    fused = pair.extended(
        (op,), _of_pixels(given), {"finished" if keeps else "y": reader.outputs["out"], **reader.outputs}
    )
    return Proposal(None, fused, "record")


def reads_frames(weight: Sequence[int], groups: int, dtype: torch.dtype, target: Device) -> bool:
    """Whether a layer is best served by the kernel that reads `Frames` where they lie. Narrow ones have others."""
    is_wide = len(weight) == 5 and weight[0] > 64 and weight[0] % 8 == 0 and weight[1] % 8 == 0
    return is_wide and groups == 1 and dtype.itemsize == 2 and target.arch == 90


def _frames_of(work: PixelPass) -> Frames | None:
    if not work.border or max(work.border.repeats) > 1 or any(map(any, work.border.widths[1:])):
        return None
    (before, after), mode = work.border.widths[0], work.border.mode
    if mode == "replicate" and not work.earlier:
        return Frames(before=before, after=after)
    return Frames(before, int(work.frames)) if mode == "constant" and not after else None


def frames(pair: Pair) -> Proposal | None:
    """A causal convolution reads its cached frames and its padding where they lie, and not from a joined copy."""
    maker, reader, making = pair.maker, pair.reader, pair.maker.work
    work = making.then if isinstance(making, GroupedPixelPass) else making
    if not (isinstance(work, PixelPass) and isinstance(reader.work, Convolve) and pair.is_private):
        return None
    problem, tail, inputs = reader.work.problem, work.tail, dict(maker.inputs)
    if not reads_frames(problem.w.shape, problem.geometry.groups, problem.dtype, pair.target):
        return None
    if reader.inputs.get("x") is not pair.value or not (found := _frames_of(work)):
        return None
    problem, earlier = replace(problem, frames=found), inputs.pop("earlier", None)
    wanted, first = problem.inputs.get("earlier"), None
    if making is work and tail.is_linear and not tail.operands and tail.dtype is tail.out_dtype:
        x = inputs["x"]
    else:
        x, bare = Value(tail.view, tail.out_dtype), PixelPass(tail)
        rest = replace(making, then=bare) if isinstance(making, GroupedPixelPass) else bare
        first = Step(rest, inputs, {"out": x}, maker.origin)
    if earlier and wanted and not earlier.is_like(*wanted):
        if first:
            return None
        first = Step(Copy(earlier.operand, wanted), {"source": earlier}, {"result": Value(*wanted)}, maker.origin)
        earlier = first.outputs["result"]
    parts = {"x": x, **({"earlier": earlier} if earlier else {})}
    return Proposal(first, replace(reader, work=Convolve(problem), inputs=reader.inputs | parts))
