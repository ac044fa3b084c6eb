"""`fuse` changes no result, whatever a `forward` does and whatever happens to the model afterwards."""

import contextlib
import copy
import pickle
import random
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint

import torch_convfind as cf

from .compare import Block, assert_agree, fused_with, image, operators_run, reasons, twins

WHOLE = {"conv1": "conv batch_norm relu", "conv2": "conv bias batch_norm residual relu"}
SCALE = 1.0
LOG = []


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return -grad


def wired(forward):
    return twins(type("Wired", (Block,), {"forward": forward})())


def first(self, x):
    return self.relu(self.bn1(self.conv1(x)))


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
        (used_twice, {"conv1": "", "bn1": "batch_norm relu"}),
        (aliased_add, {"conv1": "conv batch_norm"}),
        (add_into_the_input, {"conv1": "conv batch_norm"}),
        (input_changed_before_the_add, {"conv1": "conv batch_norm"}),
        (random_draws, {"conv1": "conv batch_norm"}),
        (shared_norm, {"conv1": "conv batch_norm", "conv2": "conv bias batch_norm residual relu"}),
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
    ("forward", "reason"),
    [
        (custom_function, "uses Reverse.apply"),
        (inner_no_grad, "`with`"),
        (inner_autocast, "`with`"),
        (reads_grad_mode, "torch.is_grad_enabled"),
        (python_random, "reads random"),
        (writes_to_self, "writes to a module"),
        (appends_to_a_global, "reads LOG, a list"),
        (branches_on_values, "branches on a tensor"),
        (checkpointed, "checkpoint"),
        (hooks_a_tensor, "register_hook"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_what_cannot_be_proved_runs_as_it_is(forward, reason):
    stock, fused = wired(forward)
    LOG.clear()
    assert_agree(stock, fused, image())
    assert reason in reasons(fused)["conv1"]
    assert len(LOG) == 2 * (forward is appends_to_a_global), "tracing had a side effect"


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


class OwnNorm(nn.BatchNorm2d):
    def forward(self, x):
        return super().forward(x) * 2


class OwnConv(nn.Conv2d):
    def forward(self, x):
        return super().forward(x) + 1


def hook(model):
    model.bn1.register_forward_hook(lambda module, args, out: out * 2)


def instance_forward(model):
    model.conv1.forward = lambda x: nn.Conv2d.forward(model.conv1, x) * 2


CHANGES = {
    "eval": (lambda model: model.eval(), WHOLE),
    "frozen BatchNorm": (lambda model: model.bn1.eval().requires_grad_(False), WHOLE),
    "frozen convolution": (lambda model: model.conv1.requires_grad_(False), WHOLE),
    "momentum": (lambda model: setattr(model.bn1, "momentum", None), WHOLE),
    "stride": (lambda model: vars(model.conv1).update(padding=(2, 2), dilation=(2, 2)), WHOLE),
    "state": (
        lambda model: model.load_state_dict({k: v + 1 for k, v in model.state_dict().items()}, assign=True),
        WHOLE,
    ),
    "data": (lambda model: [parameter.data.mul_(2) for parameter in model.parameters()], WHOLE),
    "layout": (lambda model: model.conv1.to(memory_format=torch.channels_last), {"conv1": WHOLE["conv1"]}),
    "activation": (
        lambda model: setattr(model, "relu", nn.LeakyReLU(0.2)),
        {"conv1": "conv batch_norm leaky_relu(0.2)"},
    ),
    "no norm": (lambda model: setattr(model, "bn1", nn.Identity()), {"conv1": "conv relu"}),
    "new convolution": (lambda model: setattr(model, "conv2", nn.Conv2d(4, 4, 1).double()), {"conv2": ""}),
    "hook": (hook, {"conv1": "", "conv2": WHOLE["conv2"]}),
    "pre-hook": (
        lambda model: model.relu.register_forward_pre_hook(lambda _, args: args[0] + 1),
        {"conv1": "conv batch_norm"},
    ),
    "backward hook": (
        lambda model: model.conv2.register_full_backward_hook(lambda _, grads, __: (grads[0] * 2,)),
        {"conv2": "", "bn2": "batch_norm residual relu"},
    ),
    "instance forward": (instance_forward, {"conv1": "", "bn1": "batch_norm relu"}),
    "norm subclass": (lambda model: setattr(model, "bn1", OwnNorm(4).double()), {"conv1": ""}),
    "conv subclass": (lambda model: setattr(model, "conv1", OwnConv(4, 4, 1).double()), {"conv1": ""}),
    "parametrization": (lambda model: parametrizations.spectral_norm(model.conv1), {"conv1": ""}),
    "SyncBatchNorm": (lambda model: nn.SyncBatchNorm.convert_sync_batchnorm(model), {"conv1": "", "conv2": ""}),
}


@pytest.mark.parametrize(("change", "expected"), CHANGES.values(), ids=CHANGES)
def test_follows_later_changes(change, expected):
    stock, fused = twins(Block())
    assert_agree(stock, fused, image())
    for model in (stock, fused):
        torch.manual_seed(3)
        change(model)
    for _ in range(2):
        assert_agree(stock, fused, image())
    assert expected.items() <= fused_with(fused).items()
    assert all(row.reason for row in cf.fusions(fused) if not row.fused)


def test_an_activations_attribute_changes():
    stock, fused = twins(nn.Sequential(nn.Conv2d(4, 4, 1), nn.LeakyReLU(0.1)).double())
    for slope in (0.1, 0.5):
        stock[1].negative_slope = fused[1].negative_slope = slope
        assert_agree(stock, fused, image())


def test_it_fuses_again_once_a_hook_is_removed():
    _, fused = twins(Block())
    seen = []
    for register in (fused.bn1.register_forward_hook, nn.modules.module.register_module_forward_hook):
        with register(lambda module, *_: seen.append(module)):
            assert "batch_norm" in operators_run(fused, image())
            assert "hooks" in reasons(fused)["conv1"]
        assert not {"batch_norm", "relu_", "add_"} & operators_run(fused, image())
    assert seen.count(fused.bn1) == 2


def test_attributes_that_change_on_every_call_stop_the_tracing():
    stock, fused = wired(lambda self, x: first(self, x) * self.gain)
    for gain in range(30):
        stock.gain = fused.gain = gain
        torch.testing.assert_close(fused(image()), stock(image()))
    assert "keep changing" in reasons(fused)["conv1"]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_copies_are_fused_and_independent(duplicate):
    stock, fused = twins(Block())
    assert_agree(stock, fused, image())
    other = duplicate(fused)
    fused.conv1.weight.data.zero_()
    assert_agree(stock, other, image())
    assert "batch_norm" not in operators_run(duplicate(other), image())


def test_unpatch_restores_stock():
    _, fused = twins(Block())
    fused(image())
    assert vars(cf.unpatch(fused)).keys() == vars(Block()).keys()
    assert "batch_norm" in operators_run(fused, image())
    assert not any(row.fused for row in cf.fusions(fused))


@pytest.mark.parametrize("reentrant", [True, False])
def test_activation_checkpointing(reentrant):
    class Outer(nn.Module):
        def __init__(self):
            super().__init__()
            self.block = Block()

        def forward(self, x):
            return checkpoint(self.block, x, use_reentrant=reentrant)

    stock, fused = twins(Outer())
    assert_agree(stock, fused, image())
    assert all(row.fused for row in cf.fusions(fused))


def test_saved_tensors_may_come_back_in_another_layout():
    stock, fused = twins(Block().to(memory_format=torch.channels_last))
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor.contiguous(), lambda tensor: tensor):
        assert_agree(stock, fused, image().contiguous(memory_format=torch.channels_last))


def test_a_gradient_penalty():
    results = []
    for model in twins(Block()):
        x = image().requires_grad_()
        (grad,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
        results.append(torch.autograd.grad(grad.square().sum(), [x, *model.parameters()]))
    torch.testing.assert_close(*results)


def test_function_transforms_and_forward_mode():
    results = []
    for model in twins(Block().eval()):
        parameters, x = dict(model.named_parameters()), image()
        with torch.autograd.forward_ad.dual_level():
            tangent = torch.autograd.forward_ad.unpack_dual(model(torch.autograd.forward_ad.make_dual(x, x))).tangent
        gradients = torch.func.grad(lambda p, model=model, x=x: torch.func.functional_call(model, p, x).sum())(
            parameters
        )
        jacobian = torch.autograd.functional.jacobian(lambda x, model=model: model(x).sum((0, 2, 3)), x, vectorize=True)
        results.append((tangent, gradients, torch.vmap(model)(x[:, None]), jacobian))
    torch.testing.assert_close(*results)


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
