"""A module's repeated call reuses its choice, and only when it is the same call."""

import copy

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import torch_convfind as cf
from torch_convfind.core.problem import DIRECTIONS
from torch_convfind.dispatch.cache import call_signature
from torch_convfind.ops.eligibility import whole_call

pytestmark = pytest.mark.usefixtures("fresh")


@pytest.fixture
def layer(device):
    """A stock module, its patched twin after two calls, and their input."""
    stock, x = nn.Conv2d(4, 4, 3, padding=1).to(device).double(), torch.randn(2, 4, 6, 6, device=device).double()
    ours = cf.patch(copy.deepcopy(stock))
    for _ in range(2):
        ours(x)
    return stock, ours, x


def forward_calls():
    return sum(row.calls for row in cf.report() if row.direction == "fwd")


@pytest.mark.parametrize("solver", ["aten", "direct"])
@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("narrowed", [False, True])
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_a_hit_gives_the_first_calls_results(device, rank, narrowed, bias, solver):
    conv = cf.patch(getattr(nn, f"Conv{rank}d")(4, 4, 3, bias=bias).to(device))
    x = torch.randn(2, 4, *[5] * rank, device=device, dtype=torch.bfloat16 if narrowed else None, requires_grad=True)

    def step():
        with torch.autocast(device, torch.bfloat16, enabled=narrowed):
            y = conv(x)
        return y, *torch.autograd.grad(y, (x, *conv.parameters()), y.detach())

    with cf.using(solver):
        first = step()
        assert_close(step(), first)
    assert {(row.solver, row.calls) for row in cf.report()} == {(solver, 2)}


@pytest.mark.parametrize("narrowed", [False, True])
@pytest.mark.parametrize("on_stock", ["fwd", "bwd_data", "bwd_weights", "bwd_data bwd_weights"])
def test_stock_and_our_kernels_share_a_layer(device, on_stock, narrowed):
    stock = nn.Conv2d(4, 4, 3).to(device)
    for parameter in stock.parameters():
        parameter.data = torch.randint_like(parameter, -2, 3)
    ours = cf.patch(copy.deepcopy(stock))
    solvers = {direction: "aten" if direction in on_stock.split() else "direct" for direction in DIRECTIONS}

    def step(conv, x):
        with torch.autocast(device, torch.bfloat16, enabled=narrowed):
            y = conv(x)
        return y, *torch.autograd.grad(y, (x, *conv.parameters()), y.detach().sign())

    with cf.using(*(f"{solver}:{direction}" for direction, solver in solvers.items())):
        for _ in range(3):  # small integers, so that every sum is exact
            x = torch.randint(-2, 3, (2, 4, 5, 5), device=device).to(torch.bfloat16 if narrowed else torch.float32)
            assert_close(step(ours, x.requires_grad_()), step(stock, x), rtol=0, atol=1e-3)
    assert {row.direction: (row.solver, row.calls) for row in cf.report()} == {d: (s, 3) for d, s in solvers.items()}


@pytest.mark.parametrize("name", ["stride", "dilation", "groups"])
@pytest.mark.parametrize("one", [1.0, (1.0, 1.0), "1", 1 << 64])
@pytest.mark.parametrize("function", [cf.conv2d, cf.conv_bias_act])
def test_an_argument_that_only_resembles_a_hits_is_refused(function, name, one):
    x, w = torch.randn(1, 2, 4, 4), torch.randn(2, 2, 3, 3)
    for _ in range(2):
        function(x, w, **{name: (1, 1) if type(one) is tuple and name != "groups" else 1})
    with pytest.raises(Exception) as refusal:
        torch.conv2d(x, w, **{name: one})
    with pytest.raises(refusal.type):
        function(x, w, **{name: one})
    assert forward_calls() == 2


def test_a_transposed_call_is_not_mistaken_for_a_plain_one():
    x, w = torch.randn(1, 2, 4, 4), torch.randn(2, 2, 3, 3)
    for _ in range(2):
        assert_close(cf.conv2d(x, w), torch.conv2d(x, w))
        assert_close(cf.conv_transpose2d(x, w), torch.conv_transpose2d(x, w))
    assert forward_calls() == 4


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("stride", (2, 2)),
        ("stride", [2, 1]),
        ("padding", 0),
        ("padding", "valid"),
        ("dilation", (2, 2)),
        ("padding_mode", "reflect"),
    ],
)
def test_a_changed_attribute_is_obeyed(layer, name, value):
    stock, ours, x = layer
    for module in (stock, ours):
        setattr(module, name, value)
    for _ in range(2):
        assert_close(ours(x), stock(x))
    assert forward_calls() == 4


def test_autocast_is_obeyed_after_hits_without_it_and_the_reverse(device):
    conv, x = cf.nn.Conv2d(4, 4, 3).to(device), torch.randn(2, 4, 6, 6, device=device)
    for _ in range(2):
        assert conv(x).dtype is torch.float32
        for dtype in (torch.bfloat16, torch.float16):
            with torch.autocast(device, dtype):
                assert {conv(one).dtype for one in (x, x.bfloat16(), x.half())} == {dtype}
        with pytest.raises(RuntimeError, match="type"):
            conv(x.bfloat16())
    assert forward_calls() == 14


class Marked(torch.Tensor):
    pass


@pytest.mark.parametrize("place", range(3))
def test_a_subclass_goes_to_stock(layer, place):
    _, ours, x = layer
    operands = [x, ours.weight, ours.bias]
    operands[place] = operands[place].as_subclass(Marked)
    assert type(ours._conv_forward(*operands)) is Marked
    assert forward_calls() == 2


@pytest.mark.parametrize("block", [lambda: FlopCounterMode(display=False), forward_ad.dual_level])
def test_modes_go_to_stock(layer, block):
    stock, ours, x = layer
    with block():
        y = ours(x)
    assert_close(y, stock(x))
    assert forward_calls() == 2


def test_transforms_and_tracers_go_to_stock(layer):
    stock, ours, x = layer
    assert_close(torch.vmap(lambda scale: scale * ours(x))(x.new_ones(1))[0], stock(x))
    traced = torch.jit.trace(ours, x, check_trace=False)
    assert_close(traced(2 * x), stock(2 * x))
    assert forward_calls() == 2


def test_the_class_fixes_the_rank_whatever_the_filter_has():
    stock, x = nn.Sequential(nn.Conv1d(2, 2, (3, 3)), nn.ReLU()), torch.randn(1, 2, 5, 5)
    for conv in (stock, cf.patch(copy.deepcopy(stock)), cf.fuse(copy.deepcopy(stock))):
        with pytest.raises(RuntimeError, match="conv1d"):
            conv(x)


@pytest.mark.parametrize("key", [call_signature, whole_call])
def test_the_tf32_flag_is_in_the_key_of_float32_calls_alone(key, monkeypatch):
    wide, narrow, keys = torch.zeros(2), torch.zeros(2, dtype=torch.bfloat16), []
    for allowed in (False, True):
        monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", allowed)
        keys.append((key(None, narrow, wide), key(narrow)))
    assert [first == second for first, second in zip(*keys, strict=True)] == [False, True]
