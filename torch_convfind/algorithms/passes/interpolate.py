"""A plan for linear upsampling on the GPU between the buffers `small` and `large`, or back for its gradient."""

from __future__ import annotations

from ...core.plan import Address, Constants, Int64, Kernel, Launch, Params, Plan, ceil_div
from ...core.problem import VECTOR_BYTES, Operand
from .walk import THREADS

LONGEST_SIDE = 1 << 16
"""Of the large image. Up to here, fp32 places each position within a step of where it belongs."""


def interpolate(small: Operand, large: Operand, factors: tuple[int, ...], corners: bool, backward: bool) -> Plan:
    """Both are channels-last, or slices of whole vectors. `corners` is torch's `align_corners`."""
    assert small.view.pitch and large.view.pitch
    vector, count = VECTOR_BYTES // large.dtype.itemsize, (small if backward else large).view.numel
    constants: Constants = {"SmallT": small.dtype, "LargeT": large.dtype, "CORNERS": corners, "BACKWARD": backward}
    constants |= dict(zip(("DEPTH", "HEIGHT", "WIDTH"), (1, 1, *factors)[-3:], strict=True))
    params: Params = {"small": Address("small"), "large": Address("large"), "count": Int64(count // vector)}
    sizes = {"vectors": small.view.shape[1], "small_pitch": small.view.pitch, "large_pitch": large.view.pitch}
    params |= {name: size // vector for name, size in sizes.items()}
    params |= dict(zip(("depth", "height", "width"), small.view.with_rank(3).shape[2:], strict=True))
    kernel = Kernel("convfind_interpolate", "passes/interpolate.cuh", "Interpolate", constants, THREADS)
    return Plan((Launch(kernel, (ceil_div(count // vector, THREADS),), params, dependent=True),))
