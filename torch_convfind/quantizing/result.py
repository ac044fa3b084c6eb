"""What `quantize` returns."""

from __future__ import annotations

import math
from dataclasses import dataclass

from ..dispatch.reporting import table


@dataclass(frozen=True)
class Layer:
    """One convolution module. What was not measured is None."""

    module: str  # its name in `named_modules()`
    share: float  # of the arithmetic of the model's convolutions
    snr: float | None = None  # of the outputs, in dB, with this layer alone in FP8
    saved_us: float | None = None  # of a call of `calibrate`
    reason: str | None = None  # why it is not in FP8
    fp8_residual: bool = False  # the residual that it adds is stored in FP8 too

    @property
    def fp8(self) -> bool:
        return self.reason is None


@dataclass(frozen=True, repr=False)
class Quantization:
    """It prints as a table. The times are those of one call of `calibrate`, and None in a simulation."""

    layers: tuple[Layer, ...]
    min_snr: float
    simulated: bool  # the device has no FP8
    snr: float = math.inf  # in dB, measured on the whole model with the chosen layers in FP8
    ms_before: float | None = None
    ms_after: float | None = None

    @property
    def chosen(self) -> tuple[str, ...]:
        return tuple(layer.module for layer in self.layers if layer.fp8)

    @property
    def speedup(self) -> float | None:
        return self.ms_before / self.ms_after if self.ms_before and self.ms_after else None

    def __repr__(self) -> str:
        rows = [
            (
                one.module or "(the model)",
                "with residual" if one.fp8_residual else "yes" if one.fp8 else "no",
                100 * one.share,
                one.snr,
                one.saved_us,
                one.reason or "",
            )
            for one in self.layers
        ]
        lines = [table(("module", "fp8", "arithmetic_%", "snr_alone_db", "saved_us", "why not"), rows)] * bool(rows)
        if not self.chosen:
            return "\n".join([*lines, f"no layer qualifies for FP8 at {self.min_snr:g} dB, so none runs in it"])
        share = sum(layer.share for layer in self.layers if layer.fp8)
        lines += [
            f"{len(self.chosen)} of {len(self.layers)} layers run in FP8, with {share:.0%} of the arithmetic",
            f"signal-to-noise ratio: {self.snr:.1f} dB (at least {self.min_snr:g} was asked for)",
            f"speed: {self.speedup:.2f}x (calibrate took {self.ms_before:.2f} ms, and now {self.ms_after:.2f})"
            if self.speedup
            else "this device has no FP8: its rounding is simulated, which is slower than the model was",
        ]
        return "\n".join(lines)
