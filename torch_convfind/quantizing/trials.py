"""Runs the user's inputs and measures the error of their outputs, with any set of layers simulated in FP8."""

from __future__ import annotations

import cmath
import contextlib
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from ..capture.calls import CONVOLUTIONS
from ..capture.upsampling import folded_filter
from ..comparing.copies import RandomState
from ..comparing.measuring import numbers_in, relative_error, wide_pieces
from ..core import fp8
from .choosing import Item, Residual, layers_of

_OUTPUTS_AXES = {getattr(torch, name): int("transpose" in name) for name in CONVOLUTIONS}
_JOINING = ("add", "radd", "iadd", "mul", "rmul")  # the calls that can take a residual


def decibels(noise: float) -> float:
    return -10 * math.log10(noise) if noise else math.inf


class Calibration:
    """Each run starts from the same random state."""

    def __init__(self, model: nn.Module, calibrate: Callable[[Any], Any]) -> None:
        self.model, self._calibrate, self.random = model, calibrate, RandomState()

    def call(self) -> Any:
        self.random.restore()
        with torch.no_grad():
            return self._calibrate(self.model)

    def outputs(self) -> list[Tensor]:
        return list(numbers_in(self.call()))


def _error(output: Tensor, reference: Tensor) -> float:
    """A constant is no signal. The logits of a classifier can be mostly that, and would hide a change of class."""
    finite = reference.flatten()
    if not cmath.isfinite(total := _sum(finite)):
        total = _sum(finite := finite[finite.isfinite()])
    is_constant = torch.equal(finite[1:], finite[:-1])
    return relative_error([output], [reference], 0 if is_constant else total / len(finite)) or 0.0


def _sum(values: Tensor) -> complex:
    return sum(piece.sum().item() for piece in wide_pieces(values))


def noise_of(outputs: list[Tensor], reference: list[Tensor]) -> float:
    """The error's power over the signal's variance, in the output where that is largest."""
    if len(outputs) != len(reference):
        return math.inf
    error = max(map(_error, outputs, reference))
    return error * error


class _Convolutions(TorchFunctionMode):
    """Rounds the operands of some layers, and notes those of all. Under a mode, a fused model runs as plain Python."""

    def __init__(self, scales: Mapping[str, float], folded: Collection[str], sharing: Collection[str]) -> None:
        """The images of the `sharing` layers are rounded as residuals too."""
        super().__init__()
        self._sharing, self._rounded = sharing, WeakTensorKeyDictionary()
        self._scales, self._folded, self.running = scales, folded, list[str]()
        self.peaks, self.flops = dict[str, Tensor](), defaultdict[str, list[int]](list)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._rounded and (called := getattr(func, "__name__", "")).strip("_") in _JOINING:
            given, args = args, [self._rounded.get(one, one) if isinstance(one, Tensor) else one for one in args]
            if called in ("add_", "__iadd__", "mul_") and args[0] is not given[0]:
                args[0] = given[0].copy_(self._rounded.pop(given[0]))
        if func not in _OUTPUTS_AXES or not self.running:
            return func(*args, **(kwargs or {}))
        name, axis, kwargs = self.running[-1], _OUTPUTS_AXES[func], dict(kwargs or {})
        x, w, *rest = list(args) + [kwargs.pop(key) for key in ("input", "weight")[len(args) :]]
        if name in self._scales and x.numel():
            if name in self._folded and torch.equal(small := x[..., ::2, ::2], x[..., 1::2, 1::2]):
                x, w, func, axis = small, folded_filter(w), torch.conv_transpose2d, 1
                rest, kwargs = [rest[0] if rest else kwargs.get("bias"), 2, 1], {}
            expected = x.new_full((1,), self._scales[name], dtype=torch.float32)
            exact, x = x, fp8.widened(*fp8.quantized_image(x, expected), x.dtype)
            if name in self._sharing:
                self._rounded[exact] = x
            w = fp8.widened(*fp8.quantized_weight(w, axis), w.dtype, axis)
        y = func(x, w, *rest, **kwargs)
        if x.numel() and not self._scales:
            peak = fp8.magnitudes(x).max()
            self.peaks[name] = torch.maximum(peak, self.peaks.get(name, peak))
            self.flops[name].append(2 * (x if axis else y).numel() * math.prod(w.shape[1:]))
        return y


class Simulation:
    """Of the model without fusions, so that a trial needs no capture. `flops` are those of each call of each layer."""

    def __init__(self, calibration: Calibration, layers: Mapping[str, nn.Module]) -> None:
        self._calibration, self._layers = calibration, layers
        self.folded = set[str]()  # `fuse` folds an upsampling into their filters, which changes what is rounded
        self.reference, seen = self._run({})
        self.flops = dict(seen.flops)
        self.scales = {name: fp8.expected_scale(float(peak)) for name, peak in seen.peaks.items()}

    def noise(self, items: Collection[Item]) -> float:
        sharing = {item.readers[0] for item in items if isinstance(item, Residual)}
        return noise_of(self._run({name: self.scales[name] for name in layers_of(items)}, sharing)[0], self.reference)

    def _run(self, scales: Mapping[str, float], sharing: Collection[str] = ()) -> tuple[list[Tensor], _Convolutions]:
        mode = _Convolutions(scales, self.folded, sharing)
        names = {module: name for name, module in self._layers.items()}

        def enter(module: nn.Module, _: object) -> None:
            mode.running.append(names[module])

        def leave(*_: object) -> None:
            del mode.running[-1:]

        with contextlib.ExitStack() as stack:
            for module in names:
                stack.enter_context(module.register_forward_pre_hook(enter))
                stack.enter_context(module.register_forward_hook(leave, prepend=True, always_call=True))
            with mode:
                return self._calibration.outputs(), mode
