"""One record, one check and one choice serve a class of sizes."""

import contextlib
import gc
import itertools
import re
import sys

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import torch_convfind as cf
from torch_convfind.algorithms import registry
from torch_convfind.algorithms.cuda.any_size import ANY_SIZE
from torch_convfind.core.device import H100
from torch_convfind.core.formulas import traced
from torch_convfind.core.plan import Call, Plan
from torch_convfind.core.policy import Policy
from torch_convfind.core.problem import DIRECTIONS
from torch_convfind.core.sizes import sizes_of
from torch_convfind.dispatch import choosing, classes, usage
from torch_convfind.dispatch.scope import state
from torch_convfind.ops import convolution
from torch_convfind.records import checks, store
from torch_convfind.runtime.driver import describe_device
from torch_convfind.search import samples

from .. import support
from ..harness import geometries, half_problem, seeded
from ..support import forget, plant_record
from . import audit

WEIGHT = (8, 4, 3)


def problem(length, batch=2, device="cpu"):
    return cf.Problem.create((batch, 4, length), WEIGHT, padding=1, device=device)


def convolve(length, batch=2, device="cpu"):
    """Compares with stock, and returns the solver and source that served."""
    x, w = torch.randn(batch, 4, length, device=device), torch.randn(WEIGHT, device=device)
    assert_close(cf.conv1d(x, w, padding=1), F.conv1d(x, w, padding=1), atol=0.05 if x.is_cuda else 1e-4, rtol=0)
    verdict = usage.usages[problem(length, batch, device)].last
    return verdict.solver, verdict.source


def test_a_new_size_in_a_known_class_only_binds_numbers(few, device, work):
    plant_record(problem(1000, device=device), direct=1, aten=2)
    for length in (700, 701, 701):
        convolve(length, device=device)
    work.clear()
    for _ in range(3):  # its first call, the one that makes a program, and a later one
        assert {convolve(length, device=device) for length in range(702, 999, 37)} == {("direct", "guessed")}
        assert not work
    assert usage.usages[problem(739, device=device)].calls == 3


@pytest.mark.parametrize("transposed", [False, True])
def test_a_call_that_differs_from_a_known_one_only_in_its_image_gets_stocks_result_or_error(few, device, transposed):
    name, w = "conv_transpose2d" if transposed else "conv2d", torch.randn(4, 4, 3, 3, device=device).double()
    shapes = [(2, 4, 9, 9), (1, 4, 5, 12), (2, 5, 9, 9), (2, 4, 2, 9), (3, 4, 3, 3), (2, 4, 1, 1), (0, 4, 9, 9)]
    for shape, layout in itertools.product(shapes, (torch.contiguous_format, torch.channels_last)):
        whole = torch.randn(shape, device=device).double().contiguous(memory_format=layout)
        for x in (whole, whole.mT, whole[..., ::2]):
            try:
                expected = getattr(F, name)(x, w)
            except RuntimeError as error:
                with pytest.raises(RuntimeError, match=re.escape(str(error))):
                    getattr(cf, name)(x, w)
            else:
                with support.only_ours("fwd") if x.numel() else contextlib.nullcontext():
                    assert_close(getattr(cf, name)(x, w), expected, check_stride=True)


def test_a_check_of_a_class_serves_later_processes_until_the_code_changes(few, work, monkeypatch):
    plant_record(problem(1000), direct=1, aten=2)
    for length in (700, 701):
        convolve(length)
    forget(), work.clear()
    assert (convolve(33), convolve(5001, batch=3), work["checks"]) == (("direct", "guessed"),) * 2 + (0,)
    forget()
    monkeypatch.setattr(checks, "_build", lambda: "another")
    assert (convolve(33), work["checks"]) == (("direct", "guessed"), 1)


def test_a_damaged_check_counts_for_nothing(few, fresh, work):
    plant_record(problem(1000), direct=1, aten=2)
    convolve(700)
    (path,) = fresh.glob("checks/*/*")
    path.write_bytes(path.read_bytes()[:-3])
    forget()
    assert (convolve(700)[0], work["checks"]) == ("direct", 2)


@pytest.mark.parametrize(
    "is_wrong", [lambda n: n % 2, lambda n: n % 256 == 0, lambda n: n < 4], ids=["odd", "whole", "tiny"]
)
def test_a_kernel_that_is_wrong_at_some_sizes_gets_no_class(few, monkeypatch, is_wrong):
    direct = registry.get_solver("direct")
    plan = direct.plan

    def spoilt(problem, device, config):
        error = float(is_wrong(problem.x.shape[-1]))
        return plan(problem, device, config) + Plan((Call(lambda tensors: tensors["y"].add_(error)),))

    monkeypatch.setattr(direct, "plan", spoilt)
    plant_record(problem(1000), direct=1, aten=2)
    assert convolve(700)[0] == "direct"
    with pytest.warns(cf.ConvfindWarning, match="direct is not used .* on an input of"):
        assert {convolve(length)[0] for length in (702, 703, 768)} == {"aten"}


def test_a_record_or_pin_of_its_own_outranks_the_class(few):
    plant_record(problem(1000), direct=1, aten=2)
    plant_record(problem(400, batch=4), direct=2, aten=1)
    store.pin(problem(1203), describe_device(torch.device("cpu")), ("aten", ()))
    assert [convolve(length)[0] for length in (1200, 1201, 1202, 1203, 1204)] == [*["direct"] * 3, "aten", "direct"]
    assert [convolve(length)[0] for length in (700, 701, 702)] == ["aten"] * 3
    store.pin(problem(1205), describe_device(torch.device("cpu")), ("aten", ()))
    cf.unpin(problem(1203))
    assert [convolve(length)[0] for length in (1203, 1205)] == ["direct", "aten"]


def test_tuning_times_one_size_of_a_class_and_those_that_recur(few, work):
    with cf.tuning():
        assert [convolve(length)[1] == "found" for length in (100, 101, 149, 67, 151)] == [True, *[False] * 3, True]
        assert work["finds"] == 2
        sources = [convolve(102)[1] for _ in range(choosing.RECURRING_CALLS)]
        assert (sources.index("found"), work["finds"]) == (choosing.RECURRING_CALLS - 1, 3)
    with cf.tuning(force=True):
        assert convolve(103)[1] == "found"


def test_what_was_settled_outside_tuning_does_not_stop_it(few):
    assert {convolve(length) for length in (70, 71, 72)} == {("aten", "stock")}
    with cf.tuning():
        assert convolve(73)[1] == "found"


def test_a_kernel_is_compiled_for_one_size_only_at_first_or_once_that_recurs(monkeypatch):
    audit.pretend_h100(monkeypatch)
    weight = torch.zeros(64, 1, 3, 3, dtype=torch.bfloat16)

    def is_baked(side):
        x = torch.zeros(32, side, side, 64, dtype=torch.bfloat16).movedim(-1, 1)
        cf.conv2d(x, weight, padding=1, groups=64)
        verdict = next(met.last for problem, met in usage.met().items() if problem.x.shape == x.shape)
        assert verdict.solver != "aten"
        return ANY_SIZE not in verdict.config

    assert [is_baked(side) for side in (56, 57, 58, 59)] == [True, False, False, False]
    assert [is_baked(60) for _ in range(choosing.RECURRING_CALLS)].index(True) == choosing.RECURRING_CALLS - 1


def test_a_class_is_checked_at_small_sizes_that_end_on_and_past_a_tile():
    large = half_problem((64, 256, 200, 304), (256, 256, 3, 3), padding=1, stride=2)
    found = samples.samples(candidate := next(registry.candidates("igemm_sm90", large, H100)))
    assert all(one.sources == candidate.sources and one.problem.flops < large.flops / 8 for one in found)
    outputs = [one.problem.y.shape[2:] for one in found]
    assert (16, 16) in outputs and (17, 19) in outputs and min(outputs) <= (2, 2)
    assert any(size % 2 == 0 for size in sizes_of(found[-1].problem)[1:])  # whose last column no filter reaches


@seeded(12, 40)
@given(st.data())
def test_each_cpu_solver_is_right_at_random_sizes_of_a_checked_class(data):
    solver, groups = data.draw(st.sampled_from([("cpu_dense", 1), ("cpu_grouped", 2), ("cpu_depthwise", 8)]))
    image, taps, options = data.draw(geometries(taps=3, stride=2, dilation=2, image=20))
    layout = data.draw(st.sampled_from([torch.contiguous_format, torch.channels_last]))
    w = torch.randn(8, 8 // groups, *taps, requires_grad=True)
    state.forget_choices()
    for more in range(5):
        sides = (size + more + data.draw(st.integers(0, 9)) for size in image)
        x = torch.randn(data.draw(st.integers(2, 3)), 8, *sides).contiguous(memory_format=layout).requires_grad_()
        with cf.using(solver):
            ours = cf.conv2d(x, w, groups=groups, **options)
        stock = F.conv2d(x, w, groups=groups, **options)
        results = [(y, *torch.autograd.grad(y, (x, w), stock.detach().sin())) for y in (ours, stock)]
        assert_close(*results, atol=2e-3, rtol=1e-4)
    served = {(one.verdict.solver, one.problem.direction) for found in state.classes.values() for one in found}
    assert served == {(solver, direction) for direction in DIRECTIONS}


def test_memory_stays_flat_over_many_sizes(monkeypatch):
    monkeypatch.setattr(usage, "_MOST_PROBLEMS", 64)
    monkeypatch.setattr(convolution.layers, "capacity", 64)
    x, w, blocks = torch.zeros(4 * 4100), torch.zeros(WEIGHT, requires_grad=True), []
    for lengths in (range(2048, 2560), range(2560, 4096)):
        for length in lengths:
            cf.conv1d(x[: 4 * length].view(1, 4, length), w).sum().backward()
        gc.collect()
        blocks.append(sys.getallocatedblocks())
    assert blocks[1] - blocks[0] < 1536


@pytest.mark.parametrize("solver", ["direct", "igemm_sm90", "igemm_sm80", "halo_sm90", "sweep_sm90"])
@pytest.mark.parametrize("direction", DIRECTIONS)
def test_a_gpu_solvers_formula_serves_the_next_size(solver, direction):
    here, there = (half_problem((4, 64, n, 64), (64, 64, 3, 3), padding=1, direction=direction) for n in (57, 58))
    candidate = next(registry.candidates(solver, here, H100))
    formula = traced(classes.bound, classes.numbers_of(here), candidate, audit.IdleGpu(), Policy())
    numbers = classes.numbers_of(there)
    assert formula(*numbers) == classes.bound(numbers, candidate, audit.IdleGpu(), Policy())


@pytest.mark.parametrize("epilogue", [(), ("bias", "sample_statistics")])
@pytest.mark.parametrize(("solver", "channels"), [("igemm_sm90", 128), ("thin", 16)])
def test_a_solver_offers_just_the_configs_that_it_lists(solver, channels, epilogue):
    small, large = (half_problem((2, channels, n, n), (channels, channels, 3, 3), epilogue=epilogue) for n in (6, 200))
    candidates = [list(registry.candidates(solver, one, H100)) for one in (small, large)]
    for own, other in (candidates, candidates[::-1]):
        asked = own[::5] + other[::5]
        listed = [any(one.config == mine.config for mine in own) for one in asked]
        assert [own[0].solver.offers(own[0].problem, H100, one.config) for one in asked] == listed


@pytest.mark.parametrize(("our_us", "passing"), [(30, "igemm_sm90"), (300, "aten")])
def test_a_passing_size_is_spared_cudnns_set_up_unless_ours_is_far_slower(monkeypatch, our_us, passing):
    audit.pretend_h100(monkeypatch)
    tuned, near = (half_problem((1, 64, n, 64), (64, 64, 3, 3)) for n in (56, 57))
    monkeypatch.setattr(support, "describe_device", lambda _: H100)
    plant_record(tuned, aten=10, igemm_sm90=our_us)
    monkeypatch.setattr(choosing, "why_wrong", lambda *_: None)
    new, recurring = (choosing.decide(near, torch.device("cpu"), state.scope, calls, False) for calls in (1, 32))
    assert (new.terms.verdict.solver, new.terms.is_stopgap) == (passing, passing != "aten")
    assert recurring.terms.verdict.solver == "aten"


def test_a_known_layer_leaves_an_input_that_is_too_short_to_stock():
    x, w = torch.randn(2, 4, 9), torch.randn(8, 4, 5)
    assert cf.conv1d(x, w, dilation=2).shape == (2, 8, 1)
    with pytest.raises(RuntimeError, match="Kernel size"):
        cf.conv1d(x[..., :8].contiguous(), w, dilation=2)
    assert cf.conv1d(x[:0], w, dilation=2).shape == (0, 8, 1)
