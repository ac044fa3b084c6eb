"""`fuse` changes no result, whatever a `forward` does."""

import contextlib
import copy
import gc
import random
import threading
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import torch_convfind as cf
from torch_convfind.capture.wrapping import FUSED

from ..support import only_ours
from .compare import WHOLE, Block, assert_agree, first, fused_with, image, reasons, twins, wired

SCALE = 1.0
LOG = []


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return -grad


def used_twice(self, x):
    y = self.conv1(x)
    return self.relu(self.bn1(y)) + y


def aliased_add(self, x):
    out = alias = self.bn1(self.conv1(x))
    out += x
    return F.relu(out), alias


def add_into_the_input(self, x):
    x = x * 2
    before = x
    x += self.bn1(self.conv1(x * 1))
    return F.relu(x), before


def input_changed_before_the_add(self, x):
    x = x + 0
    out = self.bn1(self.conv1(x.clone()))
    x.mul_(3)
    return F.relu(out + x)


def random_draws(self, x):
    out = self.bn1(self.conv1(x))
    noise = torch.rand(x.shape, dtype=x.dtype)
    return F.dropout(F.relu(out + noise), 0.5, self.training)


def shared_norm(self, x):
    return F.relu(self.bn1(self.conv1(x)) + self.bn1(self.conv2(x)))


def shared_convolution(self, x):
    return first(self, first(self, x))


def broadcast_residual(self, x):
    mean = x.mean((2, 3), keepdim=True)
    return F.relu(self.bn1(self.conv1(x)) + mean)


def number_as_residual(self, x):
    size = x.shape[1]
    return F.relu(self.bn1(self.conv1(x)) + size)


def own_input_as_residual(self, x):
    return F.silu(self.bn1(x) + x)


def unpacks(self, x):
    n, c, h, w = x.shape
    low, high = first(self, x).chunk(2, dim=1)
    return (low * high).reshape(n, c // 2, h * w)


def returns_a_structure(self, x):
    return {"a": [first(self, x), None], "b": (torch.sigmoid(self.conv2(x))[..., 1:] * self.bn2.weight[0], 3)}


@pytest.mark.parametrize(
    ("forward", "expected"),
    [
        (Block.forward, WHOLE),
        (used_twice, {"conv1": "", "bn1": "batch_norm relu residual"}),
        (aliased_add, {"conv1": "conv batch_norm residual"}),
        (add_into_the_input, {"conv1": "conv batch_norm"}),
        (input_changed_before_the_add, {"conv1": "conv batch_norm residual relu"}),
        (random_draws, {"conv1": "conv batch_norm residual relu"}),
        (shared_norm, {}),
        (shared_convolution, {"conv1": "conv batch_norm relu"}),
        (broadcast_residual, {"conv1": "conv batch_norm"}),
        (number_as_residual, {"conv1": "conv batch_norm"}),
        (own_input_as_residual, {"bn1": "batch_norm residual silu"}),
        (unpacks, {"conv1": "conv batch_norm relu"}),
        (returns_a_structure, {"conv1": "conv batch_norm relu", "conv2": "conv bias sigmoid"}),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_dataflow(forward, expected):
    stock, fused = wired(forward)
    for training in (True, False):
        assert_agree(stock.train(training), fused.train(training), image())
        assert expected.items() <= fused_with(fused).items()
    with torch.no_grad():
        torch.manual_seed(0)
        result = fused(image())
        torch.manual_seed(0)
        torch.testing.assert_close(result, stock(image()))


def custom_function(self, x):
    return Reverse.apply(first(self, x))


def inner_no_grad(self, x):
    with torch.no_grad():
        gate = self.conv2(x)
    return first(self, x) * gate


def inner_autocast(self, x):
    with torch.autocast("cpu", enabled=False):
        return first(self, x)


def reads_grad_mode(self, x):
    return first(self, x) * (2 if torch.is_grad_enabled() else 1)


def python_random(self, x):
    return first(self, x) * (random.random() > -1)


def writes_to_self(self, x):
    self.last = x.shape
    return first(self, x)


def appends_to_a_global(self, x):
    LOG.append(1)
    return first(self, x)


def branches_on_values(self, x):
    return first(self, x) if x.sum() > 0 else first(self, -x)


def checkpointed(self, x):
    return checkpoint(first, self, x, use_reentrant=False)


def hooks_a_tensor(self, x):
    out = first(self, x)
    out.register_hook(lambda grad: 2 * grad)
    return out


@pytest.mark.parametrize(
    "forward", [inner_no_grad, inner_autocast, reads_grad_mode, python_random, writes_to_self, appends_to_a_global]
)
def test_python_has_its_usual_effects(forward):
    stock, fused = wired(forward)
    LOG.clear()
    for _ in range(2):
        assert_agree(stock, fused, image())
    assert fused_with(fused)["conv1"] == "conv batch_norm relu" or forward is python_random  # which torch 2.11 refuses
    assert len(LOG) == 4 * (forward is appends_to_a_global)
    assert getattr(fused, "last", None) == getattr(stock, "last", None)


def reads_history(self, x):
    return first(self, x) * (2 if x.grad_fn is None else 3)


@pytest.mark.parametrize(
    ("forward", "reason"),
    [
        (custom_function, "autograd function"),
        (branches_on_values, "x.sum() > 0"),
        (checkpointed, "checkpoint"),
        (hooks_a_tensor, "it calls"),
        (reads_history, "reads_history"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_what_cannot_be_captured_runs_patched_and_says_why(forward, reason, capfd):
    stock, fused = wired(forward)
    with only_ours("fwd", "bwd_data", "bwd_weights"):
        assert_agree(stock, fused, image())
    assert reason in reasons(fused)["conv1"]
    assert capfd.readouterr() == ("", "")


def test_a_first_call_that_fills_a_cache_does_not_decide():
    def forward(self, x):
        if not hasattr(self, "gain"):
            self.gain = 2 if x.sum() > 0 else 3
        return first(self, x) * self.gain

    stock, fused = wired(forward)
    for expected in ("", "conv batch_norm relu"):
        assert_agree(stock, fused, image())
        assert fused_with(fused)["conv1"] == expected


def test_a_bad_input_does_not_decide():
    _, fused = twins(Block())
    with pytest.raises(RuntimeError, match="channels"):
        fused(image(3, 5, 5, 5))
    fused(image())
    assert fused_with(fused) == WHOLE


@pytest.mark.oldest
def test_a_capture_keeps_no_tensor_alive():
    fused, x = cf.fuse(Block()), image().requires_grad_()
    out = fused(x)
    out.sum().backward()
    images, weight = [weakref.ref(x), weakref.ref(out)], weakref.ref(fused.conv1.weight)
    del x, out
    assert [one() for one in images] == [None, None]
    del fused
    assert weight() is None


@pytest.mark.oldest
def test_a_tensor_is_told_from_a_marker():
    def forward(self, x, cached):
        return first(self, x) * (2 if cached == "empty" else 3) + (5 if "empty" != cached else 7)  # noqa: SIM300

    stock, fused = wired(forward)
    for cached in (image(), "empty", "other", None, image()):
        assert_agree(stock, fused, image(), cached=cached)
        assert fused_with(fused)["conv1"] == WHOLE["conv1"]


def test_its_children_are_captured_in_turn():
    stock, fused = wired(lambda self, x: self.inner(x) if x.sum() > 0 else self.inner(-x))
    stock.inner, fused.inner = twins(Block())
    assert_agree(stock, fused, image())
    assert fused_with(fused)["inner.conv2"] == WHOLE["conv2"]


@pytest.mark.parametrize(
    "test",
    [
        lambda self, x, other: x.dtype is torch.float64,
        lambda self, x, other: other is x,
        lambda self, x, other: self.act == F.relu,
        lambda self, x, other: self.kind is nn.BatchNorm2d,
        lambda self, x, other: self.twin is self.conv1,
    ],
)
def test_is_and_equals_get_pythons_answers(test):
    stock, fused = wired(lambda self, x, other: first(self, x) * (2 if test(self, x, other) else 3))
    x = image()
    for holds in (True, False):
        for model in (stock, fused):
            model.to(torch.float64 if holds else torch.float32)
            model.act, model.kind = (F.relu, nn.BatchNorm2d) if holds else (F.silu, nn.GroupNorm)
            model.twin = model.conv1 if holds else model.conv2
        pair = (x, x) if holds else (x.float(), x.float())
        torch.testing.assert_close(fused(*pair), stock(*pair))
        assert fused_with(fused)["conv1"] == "conv batch_norm relu"


def test_the_users_dynamo_is_left_as_it_was():
    before, counters = torch._dynamo.config.get_config_copy(), copy.deepcopy(torch._dynamo.utils.counters["frames"])
    for _ in range(torch._dynamo.config.recompile_limit + 1):
        fused = cf.fuse(nn.Sequential(nn.Conv2d(4, 4, 1), nn.ReLU()).double())
        fused(image())
        assert fused_with(fused) == {"0": "conv bias relu"}
    assert torch._dynamo.config.get_config_copy() == before
    assert torch._dynamo.utils.counters["frames"] == counters


@pytest.mark.parametrize("collects", [True, False])
@pytest.mark.parametrize("is_refused", [True, False])
def test_the_garbage_collector_is_left_as_it_was(collects, is_refused):
    _, model = wired(branches_on_values if is_refused else first)
    (gc.enable if collects else gc.disable)()
    try:
        model(image())
        assert gc.isenabled() == collects
    finally:
        gc.enable()
    assert bool(vars(model)[FUSED].captures) != is_refused


def test_sizes_that_change_share_a_capture(monkeypatch):
    stock, fused = twins(Block())
    for size in (5, 7):
        assert_agree(stock, fused, image(size, 4, size + 1, size + 4))
    monkeypatch.delattr(torch._dynamo.convert_frame, "compile_frame")
    assert_agree(stock, fused, image(2, 4, 13, 3))
    assert fused_with(fused) == WHOLE


def test_optional_arguments_are_traced_for_each_form():
    def forward(self, x, skip=None, *, scale=1):
        out = self.bn1(self.conv1(x))
        return F.relu(out if skip is None else out + skip) * scale

    stock, fused = wired(forward)
    for args, kwargs in [((), {}), ((image(),), {}), ((None,), {"scale": 3}), ((), {"skip": image(), "scale": 2.5})]:
        assert_agree(stock, fused, image(), *args, **kwargs)
    assert fused_with(fused)["conv1"] == "conv batch_norm residual relu"


def test_a_global_that_changes(monkeypatch):
    stock, fused = wired(lambda self, x: first(self, x) * SCALE)
    assert_agree(stock, fused, image())
    monkeypatch.setitem(globals(), "SCALE", 5.0)
    assert_agree(stock, fused, image())
    assert fused_with(fused)["conv1"] == "conv batch_norm relu"


class Maybe(nn.Module):
    def forward(self, x):
        return x if x.sum() > 0 else None


def test_a_child_that_may_return_none():
    def forward(self, x):
        extra = self.maybe(x)
        return first(self, x) if extra is None else first(self, x) + extra

    stock, fused = wired(forward)
    stock.maybe = fused.maybe = Maybe()
    for x in (image().abs(), -image().abs()):
        assert_agree(stock, fused, x)


def test_a_hook_that_writes_what_forward_then_reads():
    stock, fused = wired(lambda self, x: first(self, self.conv2(x)) * self.gain)

    def prepare(model):
        model.gain = 1
        model.conv2.register_forward_hook(lambda *_: setattr(model, "gain", model.gain + 1))

    prepare(stock)
    prepare(fused)
    assert_agree(stock, fused, image())


def test_a_list_that_forward_extends():
    def forward(self, xs):
        xs.append(first(self, xs[0]))
        return xs[-1]

    xs = [image()]
    wired(forward)[1](xs)
    assert len(xs) == 2


@pytest.mark.parametrize("x", [image(3, 5, 5, 5), image(4, 5, 5), image(1, 4, 1, 1), image().float(), None])
def test_bad_inputs_raise_what_stock_raises(x):
    stock, fused = twins(Block())
    with pytest.raises((RuntimeError, ValueError, TypeError)) as expected:
        stock(x)
    with pytest.raises(expected.type):
        fused(x)


def test_an_empty_batch():
    stock, fused = twins(Block().eval())
    assert fused(image(0, 4, 5, 5)).shape == stock(image(0, 4, 5, 5)).shape


def test_threads_may_trace_and_run_at_once():
    stock, fused = twins(Block().eval())
    x, results = image(), []

    def work(model):
        with contextlib.suppress(Exception), torch.no_grad():
            results.extend(copy.deepcopy(model)(x) + model(x) for _ in range(5))

    threads = [threading.Thread(target=work, args=(model,)) for model in (fused, fused, stock)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    torch.testing.assert_close(results, [2 * stock(x)] * 15)


CONTEXTS = {
    "nothing": contextlib.nullcontext,
    "no_grad": torch.no_grad,
    "inference_mode": torch.inference_mode,
    "autocast": lambda: torch.autocast("cpu"),
    "a default device": lambda: torch.device("cpu"),
}


@pytest.mark.oldest
@pytest.mark.parametrize("made_inside", ["nothing", "input", "model and input"])
@pytest.mark.parametrize("context", CONTEXTS)
def test_a_repeated_call_is_captured_once(context, made_inside):
    (stock, fused), x = twins(Block().eval()), image(2, 4, 5, 5)
    with CONTEXTS[context]():
        if made_inside == "model and input":
            stock, fused = twins(Block().eval())
        for _ in range(3):
            given = x if made_inside == "nothing" else x.clone()
            found, expected = fused(given), stock(given)
            torch.testing.assert_close(found, expected)
            assert (found.requires_grad, found.is_inference()) == (expected.requires_grad, expected.is_inference())
    assert len(vars(fused)[FUSED].captures) == 1
    assert fused_with(fused) == WHOLE


@pytest.mark.oldest
def test_the_default_device_is_obeyed_and_outlives_a_capture():
    _, fused = wired(lambda self, x: (self.relu(self.bn1(self.conv1(x))), torch.ones(1)))
    x = image(2, 4, 5, 5)
    for device in ("meta", "cpu", "meta"):
        with torch.device(device):
            assert {fused(x)[1].device.type, torch.ones(1).device.type} == {device}
            assert fused_with(fused)["conv1"] == WHOLE["conv1"]
        assert fused(x)[1].is_cpu
