from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from torch_convfind.algorithms import direct
from torch_convfind.core.epilogue import ACTIVATIONS, Op, batch_norm
from torch_convfind.core.problem import DIRECTIONS, DTYPE_NAMES, Problem
from torch_convfind.core.view import View

from ..harness import assert_compiles_cleanly, geometries, seeded, verify

TARGETS = pytest.mark.parametrize("target", ["cpu", "cuda"])
ARGUMENTS = {"clamp": (-1.0, 2.0), "leaky_relu": (0.1,), "elu": (0.7,), "softplus": (2.0, 20.0)}


@st.composite
def problems(draw, **fixed):
    rank, groups, transposed = draw(st.integers(1, 3)), draw(st.integers(1, 3)), draw(st.booleans())
    image, taps, options = draw(geometries(rank, taps=3, image=4))
    n, c, k = (draw(st.integers(1, 3)) for _ in range(3))
    weight = (c * groups, k, *taps) if transposed else (k * groups, c, *taps)
    if transposed:
        options["padding"] = [pad // 3 for pad in options["padding"]]
        options["output_padding"] = [
            draw(st.integers(0, max(pair) - 1)) for pair in zip(options["stride"], options["dilation"], strict=True)
        ]
    options |= {"groups": groups, "transposed": transposed, "channels_last": draw(st.booleans()), **fixed}
    problem = Problem.create((n, c * groups, *image), weight, **options)
    name = draw(st.sampled_from(list(problem.inputs)[:2]))
    view = problem.views[name]
    strides = tuple(stride * draw(st.sampled_from([1, 1, 2, 0])) for stride in view.strides)
    return replace(problem, **{name: View(view.shape, strides)}, aligned=draw(st.booleans()))


@TARGETS
@pytest.mark.parametrize("dtype", DTYPE_NAMES, ids=DTYPE_NAMES.values())
@pytest.mark.parametrize("direction", DIRECTIONS)
@seeded(8, 12)
@given(data=st.data())
def test_any_geometry_and_layout(target, dtype, direction, data):
    problem = data.draw(problems(device=target, dtype=dtype, direction=direction))
    verify("direct", problem)


@TARGETS
@pytest.mark.parametrize("kind", ACTIVATIONS)
def test_epilogue(target, kind):
    ops = ["bias", batch_norm(1e-3), "residual", Op(kind, ARGUMENTS.get(kind, ()))]
    verify("direct", Problem.create((2, 2, 7, 6), (5, 2, 1, 2), device=target, epilogue=ops))


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_wide_indices(direction, monkeypatch):
    huge = Problem.create((1, 2, 32800, 32800), (2, 1, 3, 3), groups=2, direction=direction, device="cuda")
    assert direct._needs_wide_indices(huge)
    assert_compiles_cleanly("direct", huge)
    monkeypatch.setattr(direct, "_needs_wide_indices", lambda problem: True)
    verify("direct", Problem.create((2, 4, 7, 6), (6, 2, 3, 2), groups=2, direction=direction, device="cuda"))


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_compiles(direction):
    assert_compiles_cleanly("direct", Problem.create((2, 4, 7, 6), (6, 4, 3, 2), direction=direction, device="cuda"))
