"""Writes a region's forward steps, chain by chain, for inputs of known sizes, layouts and types."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from ..algorithms.passes import expansion, groupnorm, walk
from ..algorithms.passes import pool as pooling
from ..algorithms.passes.tail import IDENTITY, INVERTIBLE, TWO_SLOPES, Slope, Tail
from ..core.device import Device
from ..core.epilogue import BIAS, RELU, Blend, Op
from ..core.problem import DTYPE_NAMES, Geometry, Problem
from ..core.symbols import computed
from ..core.view import View
from ..dispatch.describe import is_channels_last_in_stock
from . import norms, slices, sync_batchnorm, upsampling
from .operators import (
    Activation,
    Add,
    BatchNorm,
    Concat,
    Conv,
    Graph,
    GroupNorm,
    Link,
    MaxPool,
    Node,
    Scale,
    Slice,
    Standalone,
    Unfit,
    Upsample,
)
from .partition import Chain, chains
from .steps import Convolve, GroupPass, InTorch, Moments, Pass, Steps, Value, dense_like, with_pitches

Named = dict[str, Value]
POINTWISE = Geometry((1, 1), (0, 0), (1, 1), False, (0, 0), 1)
_RELU6 = Op("clamp", (0.0, 6.0))
# A pass that divides by the number of batches cannot be the one to raise it.
_COUNT = InTorch("count the batch", ("batches",), lambda batches: batches.add_(1))


class Context(NamedTuple):
    """What a plan depends on, besides its inputs."""

    device: torch.device
    target: Device
    autocast: torch.dtype | None = None
    compiled: bool = False  # layouts must follow from the operands' alone, since a fake tensor shows no backend
    symbolic: bool = False  # what is saved must not depend on how large the images are
    channels_last: bool = False  # for every image, whatever stock would do: the caller restores those that show


def autocast_type(dtype: torch.dtype, autocast: torch.dtype | None) -> torch.dtype:
    return autocast if autocast and dtype.is_floating_point and dtype is not torch.float64 else dtype


def looks_channels_last(view: View) -> bool:
    """To torch. A reshape at batch 1 can leave a batch stride that is too small for that."""
    shape, strides = view
    return len(shape) > 3 and bool(0 < strides[1] < strides[2]) and bool(strides[0] >= shape[2] * strides[2])


def _is_channels_last_in_stock(x: View, w: View, dtype: torch.dtype, device: torch.device, geometry: Geometry) -> bool:
    image, weight = (torch.empty_strided(*view, dtype=dtype, device=device) for view in (x, w))
    return is_channels_last_in_stock(image, weight, geometry)


def _is_expanded(view: View) -> bool:
    return any(stride == 0 and size > 1 for size, stride in zip(*view, strict=True))


@dataclass
class Forward:
    graph: Graph
    context: Context
    values: dict[int, Value]
    steps: Steps
    placement: slices.Placement

    @classmethod
    def write(cls, graph: Graph, inputs: Sequence[Value], context: Context) -> Forward:
        """Raises Unfit."""
        nodes, values = slices.nested(graph.nodes), dict(zip(graph.inputs, inputs, strict=True))
        placement = slices.Placement.of(nodes, any(value.learns for value in inputs))
        forward, activated = cls(graph, context, values, Steps(context.target), placement), dict[object, Value]()
        read_by_others = {graph.output, *(n for node in nodes if not isinstance(node.op, Conv) for n in node.inputs)}
        for chain in chains(nodes, {graph.output}):
            head, *rest = chain.nodes
            forward.steps.origin = head.output
            is_shared = isinstance(head.op, Activation) and not rest and head.output not in read_by_others
            key = head[:2] if is_shared else head.output  # branches often begin with the same activation
            try:
                values[chain.output] = activated[key] = activated.get(key) or forward._chain(chain)
            except Unfit as unfit:
                raise Unfit(next(one for one in graph.nodes if one.output == unfit.node.output), unfit.reason) from None
        layers = {node.output: node.op for node in nodes if isinstance(node.op, Conv)}
        for step in () if forward.output.learns else forward.steps.written:
            if isinstance(step.work, Convolve) and step.origin in layers:
                layer = layers[step.origin]
                step.work = Convolve(step.work.problem, layer.expected_scale, layer.fp8_residual)
        view = forward.output.view
        if view.is_contiguous and view.is_channels_last and len(view.shape) > 2:
            # Later operators take their layout from the strides of the axes of size one.
            restride = InTorch("set strides", ("image",), Tensor.as_strided_, sizes=tuple(view))
            forward.steps.add(restride, image=forward.output)
        return forward

    @property
    def output(self) -> Value:
        return self.values[self.graph.output]

    def operands(self, node: Node) -> list[Value | None]:
        return [None if number is None else self.values.get(number) for number in node.inputs]

    def _chain(self, chain: Chain) -> Value:
        head = chain.nodes[0]
        if isinstance(head.op, Standalone):
            return head.op.write(self, head)
        x, given = self.values[head.images[0]], Named()
        if isinstance(head.op, Slice):
            return slices.cut(head, x, self.steps)
        if isinstance(head.op, Concat | Upsample):
            parts = [self.values[number] for number in head.images]
            if not (self.context.channels_last or all(looks_channels_last(part.view) for part in parts)):
                raise Unfit(head, "an image is not channels-last")
            if isinstance(head.op, Upsample):
                return upsampling.write(head, x, self.steps, self.placement)
            return self.placement.join(head, parts, self.steps)
        if isinstance(head.op, Conv):
            problem, operands = self._convolution(head, head.op.geometry)
            if len(chain.nodes) == 1 and "bias" not in operands:
                into = self.placement.place(chain.output, problem.y, problem.dtype)
                problem = replace(problem, y=into.view) if into else problem
                return self.steps.add(Convolve(problem), into, **operands)["y"]
            if chain.find(BatchNorm) and "bias" in operands:
                problem = replace(problem, epilogue=(BIAS,))
            elif "bias" in operands:  # a pass that adds the bias makes its gradient for free
                given["bias"] = operands.pop("bias")
            x = Value(problem.y, problem.dtype, any(value.learns for value in operands.values()))
        elif chain.find(MaxPool) and _walked(x) != x.view:
            x = self.steps.copy(x, _walked(x), x.dtype)
        if norm := chain.find(GroupNorm):
            x = x if head is norm else self.steps.add(Convolve(problem), **operands)["y"]
            return self._grouped(chain, norm, x, given)
        tail = self._tail(chain, x, given)
        if tail.norm and tail.norm.momentum is None and "batches" in given:
            self.steps.add(_COUNT, batches=given["batches"])
        if not isinstance(head.op, Conv):
            if tail.slope is Slope.FROM_INPUTS and (isinstance(head.op, Add) or getattr(head.op, "frozen", False)):
                x = self._private(x)
            out = self._pass(Pass, chain, tail, x, given)
        elif self._widens(chain, problem, tail):
            out = self._widening(chain, problem, tail, operands, given)
        else:
            out = self._pass(Pass, chain, tail, self.steps.add(Convolve(problem), **operands)["y"], given)
        if not tail.pool and out.view.is_contiguous and self._loses_layout(chain):
            out.view = View.dense(out.view.shape)
        return out

    def _pass(self, kind: type[Pass | GroupPass], chain: Chain, tail: Tail, x: Value, given: Named) -> Value:
        into = None
        if not tail.pool and tail.dtype is tail.out_dtype:
            into = self.placement.place(chain.output, tail.view, tail.dtype, tail.slope is Slope.FROM_OUTPUT)
        tail = with_pitches(tail, x=x, residual=given.get("residual"), out=into)
        out = self.steps.add(kind(tail), into, x=x, **given)["out"]
        if ranks := chain.collective and chain.collective.ranks:
            sync_batchnorm.synchronise(self.steps, ranks)
        return out

    def _grouped(self, chain: Chain, node: Node, x: Value, given: Named) -> Value:
        """Stock's result is contiguous, but for that of the CPU's GroupNorm."""
        device, view = self.context.device, _walked(x)
        assert isinstance(node.op, GroupNorm)
        keeps = device.type == "cpu" and node.op.groups is not None and looks_channels_last(view)
        if not self.context.channels_last and (keeps or view.is_contiguous) and view != View.dense(view.shape, keeps):
            raise Unfit(node, "the norm's input has unusual strides")
        if not self.context.channels_last and view.is_contiguous and view.is_channels_last:
            raise Unfit(node, "the norm's input has one channel or one pixel")
        x = self.steps.readable(x, View.dense(view.shape, keeps or self.context.channels_last), x.dtype)
        names = ("offsets", "gamma", "beta", "scales", "shifts")
        for name, value in zip(names, self.operands(node)[1:], strict=True):
            shape = (*view.shape[:2], *[1] * (len(view.shape) - 2)) if name in groupnorm.PER_SAMPLE else view.shape[1:2]
            if value and (value.view.shape != shape or (name in groupnorm.PER_SAMPLE and value.dtype is not x.dtype)):
                raise Unfit(node, f"the norm's {name} do not match its input")
            given |= {name: self.steps.like(value, View.dense(shape), value.dtype, is_weight=True)} if value else {}
        return self._pass(GroupPass, chain, self._tail(chain, x, given), x, given)

    def _loses_layout(self, chain: Chain) -> bool:
        """Whether stock's result is contiguous for an image that is in both layouts at once."""
        makes_new = (isinstance(node.op, Scale) or not getattr(node.op, "in_place", True) for node in chain.nodes)
        norm = chain.find(BatchNorm)
        return any(makes_new) or bool(norm and (self.context.device.type == "cpu" or getattr(norm.op, "frozen", False)))

    def _private(self, value: Value) -> Value:
        """Stock does not save it, so its owner may change it before backward."""
        is_given = any(value.root is self.values[number] for number in self.graph.inputs)
        return self.steps.copy(value, dense_like(value.view), value.dtype) if is_given else value

    def _convolution(self, node: Node, geometry: Geometry) -> tuple[Problem, Named]:
        (x, w, bias), (_, target, autocast, *_) = self.operands(node), self.context
        assert x is not None and w is not None
        dtype = autocast_type(x.dtype, autocast)
        if dtype not in DTYPE_NAMES or {autocast_type(one.dtype, autocast) for one in (w, bias) if one} != {dtype}:
            raise Unfit(node, "the operands are not of one floating-point type")
        try:
            shape = geometry.output_shape(x.view.shape, w.view.shape)
        except ValueError as error:
            raise Unfit(node, str(error)) from None
        if bias and bias.view.shape != shape[1:2]:
            raise Unfit(node, "the bias does not match the weight")
        if x.dtype is not dtype or _is_expanded(x.view):
            x = self.steps.copy(x, dense_like(x.view), dtype)
        y = View.dense(shape, self._is_channels_last(node, x, w, geometry))
        if target.type == "cuda" and (self.context.channels_last or looks_channels_last(y)):
            w = self.steps.like(w, View.dense(w.view.shape, channels_last=True), dtype, is_weight=True)
        elif w.dtype is not dtype or _is_expanded(w.view):
            w = self.steps.copy(w, dense_like(w.view), dtype, is_weight=True)
        operands = {"x": x, "w": w}
        if bias:
            operands["bias"] = self.steps.like(bias, View.dense(shape[1:2]), dtype)
            if reason := walk.declines(y):
                raise Unfit(node, reason)
        aligned = x.aligned and w.aligned
        return Problem("fwd", target.type, dtype, x.view, w.view, y, geometry, aligned=aligned), operands

    def _is_channels_last(self, node: Node, x: Value, w: Value, geometry: Geometry) -> bool:
        device = self.context.device
        if self.context.channels_last:
            return True
        if self.context.compiled:
            is_kept = device.type == "cuda" and x.dtype is torch.float64  # from cuDNN's channels-last kernels
            return not is_kept and (looks_channels_last(x.view) or looks_channels_last(w.view))
        try:
            return computed(_is_channels_last_in_stock, x.view, w.view, x.dtype, device, geometry)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise Unfit(node, str(error)) from None

    def _tail(self, chain: Chain, x: Value, given: Named) -> Tail:
        """What follows the convolution, as one pass over `x`. Its other operands are added to `given`."""
        x, target = replace(x, view=_walked(x)), self.context.target
        tail = Tail(x.view, x.dtype, x.dtype)
        for node in chain.nodes:
            op = node.op
            if isinstance(op, Conv):
                continue
            if x.dtype not in DTYPE_NAMES or len(x.view.shape) < 2:
                raise Unfit(node, "the input is not a floating-point batch")
            if reason := walk.declines(x.view):
                raise Unfit(node, reason)
            if isinstance(op, Link) and node is chain.nodes[0]:
                self._check_link(node, x)
            if isinstance(op, BatchNorm):
                state = zip(norms.STATE, self.operands(node)[1:], strict=True)
                given |= {name: value for name, value in state if value}
                norm = norms.batch(node, op, x, given, self.context.channels_last)
                tail = replace(tail, norm=norm, out_dtype=self._normalised_type(chain, node, x))
            elif isinstance(op, GroupNorm):
                norm = norms.grouped(node, op, x, given)
                tail = replace(tail, norm=norm, out_dtype=self._normalised_type(chain, node, x))
            elif isinstance(op, Scale):
                given["factors"] = factors = self.values[node.parameters[0]]
                wanted = View.dense((x.view.shape[0], *[1] * (len(x.view.shape) - 1)))
                if factors.learns or not factors.is_like(wanted, tail.out_dtype):
                    raise Unfit(node, "the factors are not one constant a sample, of the image's type")
            elif isinstance(op, Add) and chain.residual is not None:
                residual = self.values[chain.residual]
                if not replace(residual, view=_walked(residual)).is_like(x.view, tail.out_dtype):
                    raise Unfit(node, "the residual differs from the output in shape, layout or type")
                take = self.steps.readable if tail.dtype is tail.out_dtype else self.steps.like
                given["residual"] = take(residual, x.view, tail.out_dtype)
                first, second, total = op.factors
                own, other = (first, second) if chain.residual == node.images[1] else (second, first)
                tail = replace(tail, blend=Blend(own * total, other * total, other * total, chain.is_late))
            elif isinstance(op, Activation):
                if op.op.kind == "softplus" and self.context.autocast and self.context.device.type == "cuda":
                    raise Unfit(node, "autocast gives softplus a float32 output")
                tail = replace(tail, activation=op.op)
            elif isinstance(op, MaxPool):
                if not pooling.applies(op.pool, x.view, target.type):
                    raise Unfit(node, "a max-pool is fused only on the GPU, in channels-last, up to 3x3")
                tail = replace(tail, pool=op.pool)
        tail = replace(tail, operands=frozenset(given))
        if x.learns or any(value.learns for value in given.values()):
            tail = replace(tail, slope=_slope(tail, self.context))
        if tail.slope is Slope.FROM_INPUTS and "residual" in given and not tail.blend.late:
            given["residual"] = self._private(given["residual"])
        return tail

    def _check_link(self, node: Node, x: Value) -> None:
        """Stock's result takes its strides from its operands', in ways that only the usual ones make plain."""
        view = x.view
        usual = (View.dense(view.shape), View.dense(view.shape, channels_last=True))
        is_in_doubt = view not in usual or (view.is_contiguous and view.is_channels_last)
        if not x.aligned or len(view.shape) < 3 or (is_in_doubt and not self.context.channels_last):
            raise Unfit(node, "the input is no image with the usual strides")

    def _normalised_type(self, chain: Chain, node: Node, x: Value) -> torch.dtype:
        own = self.values[node.parameters[0]].dtype if getattr(node.op, "frozen", False) else x.dtype
        if getattr(node.op, "groups", None) and self.context.autocast and self.context.device.type == "cuda":
            own = torch.promote_types(own, torch.float32)
        readers = [reader for reader in self.graph.nodes if chain.output in reader.inputs]
        is_cast_back = readers and all(isinstance(reader.op, Conv) for reader in readers) and not chain.find(Add)
        if own is x.dtype or (is_cast_back and self.context.autocast is x.dtype and not chain.find(Scale)):
            return x.dtype
        if self.context.target.type != "cuda":
            raise Unfit(node, "the norm widens its input, which the CPU's passes do not")
        return own

    def _widens(self, chain: Chain, problem: Problem, tail: Tail) -> bool:
        """Whether the convolution's output is best never stored, and its statistics taken from its input."""
        if self.context.symbolic or self.context.target.type != "cuda" or problem.geometry != POINTWISE:
            return False
        if problem.epilogue or problem.dtype is not torch.bfloat16 or tail.norm_dtype is not torch.float32:
            return False
        if not tail.training or tail.pool or "factors" in tail.operands or not {"gamma", "beta"} <= tail.operands:
            return False
        if tail.blend != Blend() or chain.output in self.placement.homes or chain.collective:
            return False
        if chain.residual is not None and self.values[chain.residual].gaps:
            return False
        is_private = chain.output != self.graph.output  # unlike stock's ReLU6, this path saves the output
        if tail.activation not in (IDENTITY, RELU, *[_RELU6] * is_private) or problem.w.shape[2:] != (1, 1):
            return False
        x, w, y = problem.x, problem.w, problem.y
        is_dense = x.is_channels_last and not x.is_contiguous and y.is_channels_last and w.is_contiguous
        return is_dense and expansion.pays(x.shape[1], y, self.context.target)

    def _widening(self, chain: Chain, problem: Problem, tail: Tail, operands: Named, given: Named) -> Value:
        assert tail.norm is not None
        x, w = (self.steps.like(operands[name], problem.views[name], problem.dtype) for name in "xw")
        state = {name: value for name, value in given.items() if name in norms.STATE}
        problem = replace(problem, aligned=True)
        found = self.steps.add(Moments(tail, problem.x.shape[1]), x=x, w=w, **state)
        y = self.steps.add(Convolve(problem), x=x, w=w)["y"]
        given = {name: value for name, value in given.items() if name != "batches"}
        given |= {"mean": found["batch_mean"], "variance": found["batch_variance"]}
        # The next block's backward-data can apply a mask. Otherwise the output tells the slope.
        masks = tail.slope is Slope.FROM_MASK and tail.activation == RELU and chain.output != self.graph.output
        slope = Slope.FROM_MASK if masks and self.context.target.arch == 90 else None
        applied = replace(tail, operands=frozenset(given), norm=tail.norm._replace(training=False), slope=slope)
        return self.steps.add(Pass(applied, after_moments=True), x=y, **given)["out"]


def _walked(value: Value) -> View:
    """The dense view by which the passes know a slice."""
    dense = dense_like(value.view)
    return dense if value.is_slice_like(dense, value.dtype) else value.view


def _slope(tail: Tail, context: Context) -> Slope:
    kind = tail.activation.kind
    if tail.activation == IDENTITY:
        return Slope.NONE
    if tail.blend.late:
        return Slope.FROM_INPUTS
    if tail.norm is None and kind in INVERTIBLE:
        return Slope.FROM_OUTPUT
    masks = "residual" in tail.operands and kind in TWO_SLOPES and context.target.type == "cuda"
    if context.symbolic and (tail.channels == 1 or not tail.view.is_channels_last):
        masks = False  # the size of a planar mask depends on which vectors divide the image
    return Slope.FROM_MASK if masks else Slope.FROM_INPUTS
