"""Decides whether a plan computes its problem: every element against float64, on seeded operands."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator

import torch

from ..core import fp8
from ..core.epilogue import ACTIVATIONS, activation_of
from ..core.problem import Operand, Problem
from ..core.view import View
from ..runtime.executable import Executable
from . import summaries
from .reference import chunks, filled, reference

_GUARD_BYTES = 4096
_POISON = 0xFF  # a NaN in every float type
_FP8_SUM_BITS = 13  # tensor cores keep no more of a sum of FP8 products


class WrongResult(Exception):
    """The message says what was wrong, and where."""


class _Guarded:
    """Poisoned bytes between two guard bands."""

    def __init__(self, size: int, device: torch.device, shift: int = 0) -> None:
        self._start = _GUARD_BYTES + shift
        self._whole = torch.full((self._start + size + _GUARD_BYTES,), _POISON, dtype=torch.uint8, device=device)
        self.bytes = self._whole[self._start : self._start + size]

    def intact(self) -> bool:
        return bool((torch.cat([self._whole[: self._start], self._whole[-_GUARD_BYTES:]]) == _POISON).all())


def _guarded(operand: Operand, device: torch.device, aligned: bool = True) -> tuple[_Guarded, torch.Tensor]:
    view, dtype = operand
    memory = _Guarded(view.span * dtype.itemsize, device, 0 if aligned else dtype.itemsize)
    return memory, memory.bytes.view(dtype).as_strided(*view)


def seeded_inputs(
    problem: Problem, device: torch.device, exact: bool = False, seed: int = 0, steps: int = 0
) -> dict[str, torch.Tensor]:
    """Normal operands, or if `exact` random signs, whose sums need no rounding. Beyond their ends lie NaNs.

    With `steps`, FP8 operands are whole multiples of its reciprocal.
    """
    generator, inputs = torch.Generator(device).manual_seed(seed), {}
    for name, operand in problem.inputs.items():
        memory, inputs[name] = _guarded(operand, device, problem.aligned)
        flat = memory.bytes.view(operand.dtype)
        if name == "variance":
            flat.uniform_(0.5, 1.5, generator=generator)
        elif name == "mask":
            flat.random_(256, generator=generator)
        elif name == "image_scale":
            flat.fill_(2)
        elif name == "residual_scale":
            flat.fill_(4)
        elif name == "weight_scales":
            flat.random_(1, 3, generator=generator).div_(2)
        elif name == "expected_scale":  # the exact pass has one that does not fit, and what is timed one that does
            flat.fill_(2**-12 if exact else fp8.expected_scale(_likely_peak(problem)))
        elif operand.dtype is fp8.E4M3:
            flat.copy_(_fp8_values(flat.new_empty(len(flat), dtype=torch.float16), generator, exact, steps))
        elif exact:
            flat.random_(2, generator=generator).mul_(2).sub_(1)
        else:
            flat.normal_(generator=generator)
    return inputs


def _fp8_values(values: torch.Tensor, generator: torch.Generator, exact: bool, steps: int) -> torch.Tensor:
    if exact:
        return values.random_(2, generator=generator).mul_(2).sub_(1)
    values.normal_(generator=generator)
    return values.mul_(steps).round_().div_(steps) if steps else values


def _fp8_steps(problem: Problem) -> int:
    """The finest operands whose sums, up to eight deviations, the tensor cores keep whole. So FP8 needs no leeway."""
    room = 2**_FP8_SUM_BITS / (8 * problem.reduction_length**0.5)
    return 1 << max(0, int(math.log2(room) / 2))


def _likely_peak(problem: Problem) -> float:
    reach, (kind, args) = 8 * problem.reduction_length**0.5, activation_of(problem.epilogue)
    return float(ACTIVATIONS[kind](torch.tensor([-reach, reach], device="cpu"), *args).abs().max())


class Trial:
    """One set of operands with its reference, on which any number of plans can be checked."""

    def __init__(
        self, problem: Problem, device: torch.device, exact: bool, seed: int = 0, deadline: float = math.inf
    ) -> None:
        self.problem, self.device = problem, device
        self._make_inputs = functools.partial(seeded_inputs, problem, device, exact, seed, _fp8_steps(problem))
        self.inputs = self._make_inputs()
        self._originals = {name: tensor.clone() for name, tensor in self.inputs.items()}
        self._filled = filled(problem, self.inputs)
        self._originals |= self._filled
        self._reference = reference(problem, self.inputs, deadline)
        relative = 2e-4 + problem.reduction_length * 2.0**-26 + 1e-2 * problem.tf32
        if problem.dtype == torch.float64:
            relative *= 2.0**-29
        self._allowed = 0.25 if exact else self._reference.rms * relative

    def run(self, executable: Executable) -> list[torch.Tensor]:
        """The outputs, from poisoned memory. Raises WrongResult if anything else was written."""
        guarded = {name: _guarded(operand, self.device) for name, operand in self.problem.outputs.items()}
        workspace = _Guarded(executable.plan.workspace_bytes, self.device)
        for name in self._filled:
            self.inputs[name].fill_(torch.nan)
        results = executable.run_into(list(self.inputs.values()), [out for _, out in guarded.values()], workspace.bytes)
        for name, memory in (("workspace", workspace), *((name, pair[0]) for name, pair in guarded.items())):
            if not memory.intact():
                raise WrongResult(f"it wrote outside its {'output' if name == self.problem.output else name}")
        memory, output = guarded[self.problem.output]
        if (pitch := self.problem.output_view.pitch) and self.problem.output_view.is_slice:
            used, row = output.shape[1] * output.itemsize, pitch * output.itemsize
            if not (memory.bytes[used:].view(-1, row)[:, : row - used] == _POISON).all():
                raise WrongResult("it wrote to other channels than its own")
        if changed := [name for name, tensor in self.inputs.items() if not same_values(tensor, self._originals[name])]:
            self.inputs = self._make_inputs()
            fault = "its prologue made a wrong" if changed[0] in self._filled else "it changed its input"
            raise WrongResult(f"{fault} {changed[0]}")
        return results

    def check(self, executable: Executable) -> float:
        """The largest excess error as a fraction of what is allowed. Raises WrongResult beyond that."""
        output, *others = self.run(executable)
        eps = torch.finfo(self.problem.dtype).eps
        allowed = self._allowed + executable.plan.roundings * eps * self._reference.peak
        worst, scale = 0.0, None
        if output.dtype is fp8.E4M3:
            scale, peak = others.pop(), float(self._reference.values.abs().max())
            if fault := summaries.scale_fault(float(scale), peak, allowed + eps * peak):
                raise WrongResult(fault)
            output = fp8.widened(output, scale, torch.float32)
        for box in chunks(output.shape, output.device):
            expected = self._reference.values[box]
            excess = (output[box] - expected).abs_().sub_(_half_unit(expected, self.problem.dtype))
            if scale is not None:
                excess -= _half_unit(torch.maximum(expected.abs(), output[box].abs()) / scale, fp8.E4M3) * scale
            if not (largest := float(excess.max())) <= allowed:
                index = tuple(span.start + at for span, at in zip(box, _place_of_largest(excess), strict=True))
                raise WrongResult(
                    f"{self.problem.output}{list(index)} is {float(output[index]):.6g}, "
                    f"not {float(self._reference.values[index]):.6g}"
                )
            worst = max(worst, largest)
        if others and (fault := summaries.fault(self.problem, self.inputs, output, *others)):
            raise WrongResult(fault)
        return worst and worst / allowed


def same_values(first: torch.Tensor, second: torch.Tensor) -> bool:
    """`torch.equal`, for FP8 too."""
    if first.dtype is fp8.E4M3:
        first, second = first.view(torch.uint8), second.view(torch.uint8)
    return torch.equal(first, second)


def _place_of_largest(values: torch.Tensor) -> list[int]:
    """A NaN counts as largest. `torch.unravel_index` would import sympy, for seconds of a candidate's deadline."""
    flat = int(values.nan_to_num(torch.inf).argmax())
    return [flat // step % size for size, step in zip(*View.dense(values.shape), strict=True)]


def _half_unit(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Half the distance between neighbouring numbers of `dtype`, at each value."""
    info = torch.finfo(dtype)
    integer, exponent_bits = (torch.int32, 0x7F8 << 20) if values.itemsize == 4 else (torch.int64, 0x7FF << 52)
    return (values.view(integer) & exponent_bits).view(values.dtype).clamp_(min=info.tiny).mul_(info.eps / 2)


def trials(problem: Problem, device: torch.device, seed: int = 0, deadline: float = math.inf) -> Iterator[Trial]:
    """The two passes of the check, made one at a time: exact sums, then normal operands."""
    return (Trial(problem, device, exact, seed, deadline) for exact in (True, False))
