"""A region's later calls replay the program of its first, and nothing but their host time may differ."""

import pytest
import torch
import torch.nn.functional as F

import torch_convfind as cf
from torch_convfind.runtime.executable import Executable

from .compare import Block, assert_agree, twins


def draw(device, *shape):
    return torch.randn(shape or (3, 4, 5, 6), device=device, dtype=torch.float64)


def solvers_run(work):
    before = {row.problem: row.calls for row in cf.report()}
    work()
    rows = [row for row in cf.report() if row.calls > before.get(row.problem, 0)]
    return sorted((row.direction, row.solver, row.calls - before.get(row.problem, 0)) for row in rows)


def test_later_steps_are_single_calls_with_the_same_results(device, monkeypatch):
    stock, fused = twins(Block().to(device))
    with cf.using("direct"):
        first = solvers_run(lambda: assert_agree(stock, fused, draw(device)))
        monkeypatch.delattr(Executable, "run")
        for _ in range(2):
            assert solvers_run(lambda: assert_agree(stock, fused, draw(device))) == first


@pytest.mark.parametrize("direction", ["fwd", "bwd_data", "bwd_weights"])
def test_stock_may_run_between_our_plans(device, direction):
    stock, fused = twins(Block().to(device))
    others = {"fwd", "bwd_data", "bwd_weights"} - {direction}
    with cf.using(f"aten:{direction}", *(f"direct:{other}" for other in others)):
        for _ in range(3):
            ran = solvers_run(lambda: assert_agree(stock, fused, draw(device)))
            assert {one for one, solver, _ in ran if solver == "aten"} == {direction}


def test_a_new_choice_ends_the_replay(device, fresh):
    stock, fused = twins(Block().to(device))

    def names():
        return {solver for _, solver, _ in solvers_run(lambda: assert_agree(stock, fused, draw(device)))}

    for name in ("direct", "aten", "direct"):
        with cf.using(name):
            assert names() == names() == {name}
    names()
    assert "found" not in {row.source for row in cf.report()}
    with cf.tuning(min_calls=6, progress=False):
        for _ in range(6):
            names()
    names()
    assert {row.source for row in cf.report()} == {"found"}


def test_frozen_parameters_get_no_gradient_and_thawed_ones_do(device):
    stock, fused = twins(Block().to(device))
    for wanted in (True, True, False, False, True):
        for model in (stock, fused):
            model.conv2.requires_grad_(wanted), model.bn1.requires_grad_(wanted)
        assert_agree(stock, fused, draw(device))


def compare_calls(x, residual):
    w = draw(x.device, 4, 4, 1, 1).requires_grad_()
    outputs = (
        cf.conv_bn_act(x, w, None, None, training=True, residual=residual),
        F.relu(F.batch_norm(F.conv2d(x, w), None, None, training=True) + residual),
    )
    torch.testing.assert_close(*([out, *torch.autograd.grad(out, w, x)] for out in outputs))


def test_one_tensor_given_twice_may_later_be_two(device):
    x = draw(device)
    for residual in (x, draw(device), x):
        compare_calls(x, residual)


def test_a_copy_that_torch_makes_is_made_every_time(device):
    for _ in range(3):
        compare_calls(draw(device), draw(device, 361)[1:].view(3, 4, 5, 6))


def test_a_plain_layers_parameters_are_cast_by_our_kernels(kernels):
    conv, x = cf.nn.Conv2d(3, 5, 1).to(kernels), draw(kernels, 2, 3, 4, 4).bfloat16()
    for _ in range(3):
        conv.weight.data.normal_(), conv.bias.data.normal_()
        with torch.autocast(kernels, torch.bfloat16), cf.using("direct"), torch.autograd.profiler.profile() as profile:
            y = conv(x)
            ours = y, *torch.autograd.grad(y, list(conv.parameters()), y.detach())
        with torch.autocast(kernels, torch.bfloat16):
            y = F.conv2d(x, conv.weight, conv.bias)
        stock = y, *torch.autograd.grad(y, list(conv.parameters()), ours[0].detach())
        torch.testing.assert_close(ours, stock, rtol=0.02, atol=0.05)
    assert not {"aten::copy_", "aten::sum"} & {event.name for event in profile.function_events}
