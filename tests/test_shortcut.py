"""A layer that stock serves in every direction goes to torch's own autograd node, and nothing else changes."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import torch_convfind as cf

from .support import only_ours, plant_record

pytestmark = pytest.mark.usefixtures("fresh")


@pytest.fixture
def operands(device):
    """Of a layer that has been through one step."""
    shapes = (2, 3, 6, 6), (4, 3, 3, 3), (4,)
    tensors = [torch.randn(shape, device=device, dtype=torch.float64, requires_grad=True) for shape in shapes]
    y = cf.conv2d(*tensors)
    assert not is_torchs(y)
    assert_right(y, tensors)
    return tensors


def is_torchs(y):
    return y.grad_fn.name() == "ConvolutionBackward0"


def assert_right(y, operands, grad=None, wanted=slice(None)):
    grad = torch.randn_like(y) if grad is None else grad
    got = torch.autograd.grad(y, operands[wanted], grad)
    with cf.using("aten"):  # in case of enable()
        assert_close(got, torch.autograd.grad(F.conv2d(*operands), operands[wanted], grad))


def served():
    return {row.direction: (row.solver, row.calls) for row in cf.report()}


def test_later_steps_take_it_and_are_counted(operands):
    for _ in range(2):
        y = cf.conv2d(*operands)
        assert is_torchs(y)
        assert_right(y, operands)
    cf.conv2d(*operands)
    assert served() == {"fwd": ("aten", 4), "bwd_data": ("aten", 3), "bwd_weights": ("aten", 3)}


def test_it_gives_the_same_bits():
    conv, x = cf.nn.Conv2d(8, 8, 3), torch.randn(4, 8, 20, 20, requires_grad=True)
    runs = [torch.autograd.grad(conv(x).sin().sum(), (x, conv.weight, conv.bias)) for _ in range(2)]
    assert_close(*runs, rtol=0, atol=0)


def test_a_block_round_backward_alone_is_obeyed(operands):
    y = cf.conv2d(*operands)
    assert is_torchs(y)
    with only_ours("bwd_data", "bwd_weights"):
        got = torch.autograd.grad(y.sum(), operands)
    assert_close(got, torch.autograd.grad(F.conv2d(*operands).sum(), operands))
    assert not is_torchs(cf.conv2d(*operands))


def test_a_new_record_ends_it(operands, tmp_path):
    y = cf.conv2d(*operands)
    plant_record(next(row.problem for row in cf.report() if row.direction == "bwd_data"), aten=9, direct=1)
    cf.export_records(tmp_path / "records.json")
    cf.import_records(tmp_path / "records.json")
    assert_right(y, operands)
    assert served()["bwd_data"] == ("direct", 2)
    assert not is_torchs(cf.conv2d(*operands))


def test_another_kind_of_backward_ends_it_for_good(operands):
    assert_right(y := cf.conv2d(*operands), operands, y.new_ones(()).expand_as(y))
    for _ in range(2):
        y = cf.conv2d(*operands)
        assert not is_torchs(y)
        assert_right(y, operands)


@pytest.mark.parametrize("wanted", [slice(0, 1), slice(1, 2), slice(2, 3)])
def test_fewer_gradients(operands, wanted):
    assert_right(cf.conv2d(*operands), operands, wanted=wanted)


def test_double_backward(operands):
    results = []
    for conv in (cf.conv2d, F.conv2d):
        (grad,) = torch.autograd.grad(conv(*operands).square().sum(), operands[0], create_graph=True)
        results.append(torch.autograd.grad(grad.square().sum(), operands))
    assert_close(*results)


def test_checkpointing_and_enable_keep_our_function(operands):
    y = checkpoint(cf.conv2d, *operands, use_reentrant=False)
    assert not is_torchs(y)
    assert_right(y, operands)
    with cf.enable():
        for _ in range(2):
            y = cf.conv2d(*operands)
            assert not is_torchs(y)
            y.backward(torch.randn_like(y))
    assert served()["bwd_weights"] == ("aten", 4)


def test_min_calls_still_comes_due():
    conv, x = cf.nn.Conv2d(2, 2, 1), torch.randn(1, 2, 3, 3)
    with cf.tuning(min_calls=3), cf.using("aten"):
        for _ in range(3):
            conv(x).sin().sum().backward()
    assert {row.source for row in cf.report()} == {"found"}


def test_a_hook_on_one_output_reaches_no_other(operands):
    seen, first, second = [], cf.conv2d(*operands), cf.conv2d(*operands)
    first.register_hook(seen.append)
    assert is_torchs(first)
    assert_right(second, operands)
    assert not seen
    assert_right(first, operands)
    assert len(seen) == 1


def test_each_backward_of_a_kept_graph_is_served_and_counted_once(operands):
    y = cf.conv2d(*operands)
    grad = torch.randn_like(y)
    expected = torch.autograd.grad(F.conv2d(*operands), operands, grad)
    for _ in range(2):
        with only_ours("bwd_data", "bwd_weights"):
            assert_close(torch.autograd.grad(y, operands, grad, retain_graph=True), expected)
    assert served()["bwd_data"][1] == 3
    assert_close(torch.autograd.grad(y, operands, grad), expected)
    assert served()["bwd_data"] == ("aten", 4)


def test_a_frozen_weight_is_not_counted(operands):
    x, w, bias = operands
    assert_right(cf.conv2d(x, w.detach(), bias), operands, wanted=slice(1))
    assert served() == {"fwd": ("aten", 2), "bwd_data": ("aten", 2), "bwd_weights": ("aten", 1)}


def test_it_survives_a_call_in_inference_mode(operands):
    with cf.using("aten"):
        for _ in range(2):
            assert_right(cf.conv2d(*operands), operands)
    with cf.using("aten"):  # a new block, for which the hooks are made again
        with torch.inference_mode():
            assert_close(cf.conv2d(*operands), F.conv2d(*operands))
        y = cf.conv2d(*operands)
        assert is_torchs(y)
        assert_right(y, operands)
