"""The float64 reference and the check, when one image is larger than a chunk."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from torch_convfind.algorithms import aten
from torch_convfind.core.plan import Call, Plan
from torch_convfind.core.problem import DIRECTIONS, Problem
from torch_convfind.search import reference
from torch_convfind.search.check import Trial, WrongResult, seeded_inputs

from .harness import geometries, load, seeded

CPU = torch.device("cpu")


@seeded(40, 10)
@given(data=st.data())
def test_any_cut_gives_stock_values(data):
    image, taps, options = data.draw(geometries(data.draw(st.integers(1, 3)), taps=3, image=5))
    options |= {"groups": 2, "device": "cpu", "dtype": torch.float64}
    options["direction"] = data.draw(st.sampled_from(DIRECTIONS))
    problem = Problem.create((2, 4, *image), (6, 2, *taps), **options)
    if data.draw(st.booleans()) and not any(options["padding"]):
        problem = Problem.create(problem.y.shape, problem.w.shape, transposed=True, **options)
    inputs = seeded_inputs(problem, CPU)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reference, "CHUNK_ELEMENTS", max(problem.x.numel, problem.y.numel) // 23)
        values = reference.reference(problem, inputs).values
    torch.testing.assert_close(values, aten.convolve(problem, inputs))


def test_no_chunk_of_one_huge_image_is_large():
    for shape in ((1, 2, 32800, 32800), (1, 16, 3, 9000, 9000), (1, 1, 1 << 32), (70000, 4, 32, 32)):
        whole = torch.empty(shape, device="meta")
        sizes = [whole[box].numel() for box in reference.chunks(shape, whole.device)]
        assert sum(sizes) == whole.numel()
        assert max(sizes) <= reference.CHUNK_ELEMENTS


def test_the_check_names_a_wrong_element_in_a_later_chunk(monkeypatch):
    monkeypatch.setattr(reference, "CHUNK_ELEMENTS", 16)
    problem = Problem.create((1, 2, 9, 12), (3, 2, 3, 3), padding=1, device="cpu")

    def solve(tensors):
        tensors["y"].copy_(aten.convolve(problem, tensors))[0, 2, 7, 11] += 1

    executable, _ = load(Plan((Call(solve),)), problem.inputs, problem.outputs, "cpu")
    with pytest.raises(WrongResult, match=r"y\[0, 2, 7, 11\]"):
        Trial(problem, CPU, exact=True).check(executable)
