"""The layout copies that let channels-last solvers take any strides."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from torch_convfind.algorithms import registry
from torch_convfind.algorithms.passes.transpose import transpose
from torch_convfind.core.device import H100
from torch_convfind.core.problem import Operand
from torch_convfind.core.view import View

from ..harness import half_problem, load, seeded, verify


@seeded(14, 30)
@given(data=st.data())
def test_copies_any_view_both_ways(data):
    dtype = data.draw(st.sampled_from([torch.bfloat16, torch.float32, torch.float64]))
    shape = [data.draw(st.sampled_from(sizes)) for sizes in ([3, 1], [72, 3, 1, 20], [7, 1, 4], [12, 7, 8, 1])]
    dense = View.dense(shape, channels_last=True)
    parent = View.dense([size + data.draw(st.sampled_from([0, 0, 8, 1])) for size in shape], data.draw(st.booleans()))
    view, aligned = View(tuple(shape), parent.strides), data.draw(st.booleans())

    inward, where = load(
        transpose(dtype, "a", view, "b", to_dense=True, aligned=aligned), ["a"], {"b": Operand(dense, dtype)}
    )
    source = torch.randn(parent.numel + 1).to(where, dtype).as_strided(*view, int(not aligned))
    (copy,) = inward.run(source)
    assert torch.equal(copy, source)
    planes = View.dense(shape)
    outward, _ = load(transpose(dtype, "a", planes, "b", to_dense=False), ["b"], {"a": Operand(planes, dtype)})
    assert torch.equal(outward.run(copy)[0], source)


@pytest.mark.parametrize("direction", ["fwd", "bwd_weights"])
def test_a_strided_pointwise_filter_copies_only_the_pixels_that_it_reads(direction):
    problem = half_problem((2, 16, 9, 12), (24, 16, 1, 1), stride=(2, 3), direction=direction, channels_last=False)
    assert next(registry.candidates("igemm_sm90", problem, H100)).plan.scratch["x_channels_last"] == 2 * 2 * 16 * 5 * 4
    verify("igemm_sm90", problem, 0)


def test_unaligned_operands_and_residual():
    problem = half_problem((2, 16, 5, 6), (24, 16, 2, 2), epilogue=["bias", "residual"])
    verify("igemm_sm90", replace(problem, aligned=False), 0)
