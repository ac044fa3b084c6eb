"""`quantize`: measures each layer's harm and gain, chooses, and verifies the choice on the whole model."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _NormBase
from tqdm import tqdm

from ..capture import marks
from ..capture.fusing import fuse
from ..capture.patching import CONVOLUTIONS, modules_of
from ..capture.wrapping import AUTOMATIC, FLAGS, QUANTIZED
from ..comparing.measuring import seconds_each
from ..dispatch.background import wait
from ..dispatch.controls import tuning
from ..dispatch.scope import state
from ..graph import hardware
from . import choosing, gains
from .choosing import Item, Residual, layers_of
from .result import Layer, Quantization
from .trials import Calibration, Simulation, decibels, noise_of

_MOST_SNR = 300
_TIMINGS = 5
_SLOWER = 1.02  # beyond the noise of a timing


def quantize(model: nn.Module, calibrate: Callable[[Any], Any], *, min_snr: float = 30) -> Quantization:
    """`fuse`, and run in FP8 the convolutions that gain most while the outputs stay accurate. Print the result.

    calibrate: runs typical inputs through the model that it is given, and returns the outputs. It is called many times.
    min_snr: the least signal-to-noise ratio, in dB, of each output against the model's own without FP8. An output's
        mean does not count as signal.

    Works in place. FP8 is used only in eval mode under `no_grad` or `inference_mode`, and `unpatch` undoes it. A device
    without FP8 simulates the rounding. If no layer qualifies, or `calibrate` raises, the model stays as it is.
    """
    _validate(model, calibrate, min_snr)
    calibration = Calibration(model, calibrate)
    with contextlib.ExitStack() as stack:
        stack.callback(calibration.random.restore)
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        undo = stack.enter_context(_undone_on_failure(model))
        result = _Quantizer(calibration, float(min_snr)).run()
        if not result.chosen:
            undo(QUANTIZED)  # an earlier choice would not keep this limit
        return result


def _validate(model: nn.Module, calibrate: object, min_snr: object) -> None:
    modules = modules_of(model, "quantize")
    if not callable(calibrate) or isinstance(calibrate, nn.Module):
        kind = type(calibrate).__name__
        raise TypeError(f"calibrate is a function of the model, such as `lambda m: m(x)`, not a {kind}")
    if isinstance(min_snr, bool) or not isinstance(min_snr, int | float):
        raise TypeError(f"min_snr is a number of decibels, not {min_snr!r}")
    if not 0 <= min_snr <= _MOST_SNR:
        raise ValueError(f"min_snr must be between 0 and {_MOST_SNR} decibels, not {min_snr}")
    if model.training or any(module.training for module in modules if isinstance(module, _NormBase)):
        raise ValueError("FP8 is for inference, and calibrating would change running statistics: call model.eval()")


@contextlib.contextmanager
def _undone_on_failure(model: nn.Module) -> Iterator[Callable[..., None]]:
    """Gives a function that puts back the flags of `fuse` and `quantize`, but for any that it is given."""
    flags = (*FLAGS, AUTOMATIC)
    before = {
        module: {flag: vars(module)[flag] for flag in flags if flag in vars(module)} for module in model.modules()
    }

    def undo(*dropped: str) -> None:
        for module, own in before.items():
            for flag in flags:
                vars(module).pop(flag, None)
            vars(module).update({flag: value for flag, value in own.items() if flag not in dropped})

    try:
        yield undo
    except BaseException:
        undo()
        raise


class _Quantizer:
    def __init__(self, calibration: Calibration, min_snr: float) -> None:
        self._calibration, self._model, self._min_snr = calibration, calibration.model, min_snr
        self._limit = 10 ** (-min_snr / 10)
        self._layers = {name: one for name, one in self._model.named_modules() if isinstance(one, CONVOLUTIONS)}
        self._simulation = Simulation(calibration, self._layers)
        self._require_steady_outputs()
        self._devices = {name: self._layers[name].weight.device for name in self._simulation.flops}
        self._is_simulated = not all(
            not hardware.lacks_passes(one) and hardware.target(one).has_fp8 for one in self._devices.values()
        )
        total = sum(map(sum, self._simulation.flops.values())) or 1
        self._rows = {name: Layer(name, sum(self._simulation.flops.get(name, ())) / total) for name in self._layers}

    def _require_steady_outputs(self) -> None:
        outputs = self._simulation.reference
        if not any(output.numel() for output in outputs):
            raise ValueError("calibrate must return the outputs: floating-point tensors, or a list or dict of them")
        if any(output.isnan().any() for output in outputs):
            raise ValueError("the outputs that calibrate returns hold NaN even without FP8")
        if (noise := self._simulation.noise(())) > self._limit / 10:
            raise ValueError(
                f"two calls of calibrate agree only to {decibels(noise):.1f} dB without FP8: it must run the same "
                "inputs each time, so keep them in a list, and make any torch.Generator inside it"
            )

    def run(self) -> Quantization:
        with self._tuning():
            reference, saved = self._fused(()), self._gains()
        result = Quantization((), self._min_snr, self._is_simulated)
        if harms := self._harms(saved):
            ms_before = self._milliseconds()
            options = choosing.within(choosing.frontier(harms, saved), self._simulation.noise, self._limit)
            best, noise = choosing.verified(options, lambda names: noise_of(self._fused(names), reference), self._limit)
            chosen = layers_of(best.names)
            self._refuse(layers_of(harms) - chosen, "other layers gain more for their error")
            if self._confirmed(chosen):
                result = replace(result, snr=decibels(noise), ms_before=ms_before, ms_after=self._milliseconds())
            if result.speedup and result.speedup * _SLOWER < 1:
                self._refuse(chosen, f"the whole model ran at {result.speedup:.2f} times its speed")
                result = replace(result, snr=math.inf, ms_after=None)
        return replace(result, layers=tuple(self._rows.values()))

    def _refuse(self, names: Collection[str], reason: str) -> None:
        for name in names:
            self._rows[name] = replace(self._rows[name], reason=self._rows[name].reason or reason, fp8_residual=False)

    def _tuning(self) -> contextlib.AbstractContextManager[object]:
        """Outside a block, stock might stand in for kernels that are not ready. A simulation has nothing to tune."""
        return contextlib.nullcontext() if state.scope.session else tuning(budget=0 if self._is_simulated else None)

    def _fused(self, items: Collection[Item]) -> list[torch.Tensor]:
        """The outputs, as they will really be computed with these in FP8."""
        names, adders = layers_of(items), {item.adder for item in items if isinstance(item, Residual)}
        for name, module in self._layers.items():
            marks.mark(module, self._simulation.scales[name] if name in names else None, name in adders)
        fuse(self._model)  # which drops the captures of the last choice
        with self._tuning():
            return self._calibration.outputs()

    def _gains(self) -> dict[Item, float]:
        sites, measure, found = gains.sites(self._model), gains.Gains(not self._is_simulated), {}
        for name, module in self._layers.items():
            gain: float | str
            if name not in self._devices:
                gain = "calibrate does not call it"
            elif module.training:
                gain = "it is in training mode"
            elif module not in sites:
                gain = "it is called outside the fused blocks, or runs inside another operator"
            else:
                gain = measure.of(sites[module], self._simulation.flops[name], self._devices[name])
            if isinstance(gain, str):
                self._refuse([name], gain)
            else:
                found[name] = gain
                if sites[module][-1].problem.geometry.transposed != module.transposed:
                    self._simulation.folded.add(name)
                self._rows[name] = replace(self._rows[name], saved_us=None if self._is_simulated else gain)
        self._refuse([name for name, gain in found.items() if gain <= 0], "FP8 is no faster")
        saved: dict[Item, float] = {**found}
        for residual in self._residuals({name: sites[self._layers[name]] for name in found}):
            name, losses = residual.adder, sum(min(0, found[name]) for name in layers_of([residual]))
            own = sites[self._layers[name]], self._simulation.flops[name], self._devices[name]
            saved[residual] = measure.of_residual(*own) + losses
        return {item: gain for item, gain in saved.items() if gain > 0}

    @staticmethod
    def _residuals(sites: Mapping[str, Sequence[gains.Site]]) -> Iterator[Residual]:
        """Those that only these layers read."""
        names = {site.step: name for name, own in sites.items() for site in own}
        for adder, own in sites.items():
            readers, *others = {tuple(site.readers_of_residual): None for site in own}
            if readers and not others and all(step in names for step in readers):
                yield Residual(adder, tuple(names[step] for step in readers))

    def _harms(self, items: Collection[Item]) -> dict[Item, float]:
        """Of those that keep the limit by themselves."""
        harms: dict[Item, float] = {}
        for name in tqdm(items, "torch_convfind: measuring errors", unit=" layers", disable=None, leave=False):
            noise = self._simulation.noise([name])
            if isinstance(name, Residual):
                harms |= {name: noise} if 0 < noise <= self._limit else {}
                continue
            self._rows[name] = replace(self._rows[name], snr=decibels(noise))
            if noise > self._limit:
                self._refuse([name], "its error alone is too large")
            elif not noise:  # its error is unknown
                self._refuse([name], "the outputs that calibrate returns do not depend on it")
            else:
                harms[name] = noise
        return harms

    def _confirmed(self, names: Collection[str]) -> bool:
        """Whether any has just run in FP8. One that has not was not verified, and so loses its mark."""
        sites = gains.sites(self._model)
        idle = [name for name in names if not any(site.problem.fp8 for site in sites.get(self._layers[name], ()))]
        for name in names:
            adds = any(site.problem.has("residual_scale") for site in sites.get(self._layers[name], ()))
            marks.mark(self._layers[name], None if name in idle else self._simulation.scales[name], adds)
            self._rows[name] = replace(self._rows[name], reason=None, fp8_residual=adds)
        self._refuse(idle, "it stayed in 16 bits when the whole model ran")
        return len(idle) < len(names)

    def _milliseconds(self) -> float | None:
        if self._is_simulated:
            return None
        once = functools.partial(seconds_each, self._calibration.call, next(iter(self._devices.values())))
        once()
        wait()
        return 1e3 * min(once() for _ in range(_TIMINGS))
