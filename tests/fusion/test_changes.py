"""Whatever stock obeys is obeyed, whether it was set before `fuse` or after a call."""

import contextlib
import copy
import os
import pickle
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations

import torch_convfind as cf
from torch_convfind.capture import fusing
from torch_convfind.capture.wrapping import FUSED

from .compare import WHOLE, Block, assert_agree, fused_with, image, operators_run, reasons, twins, wired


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
    "hook": (hook, {"conv1": "conv batch_norm", "conv2": WHOLE["conv2"]}),
    "pre-hook": (
        lambda model: model.relu.register_forward_pre_hook(lambda _, args: args[0] + 1),
        {"conv1": "conv batch_norm"},
    ),
    "backward hook": (
        lambda model: model.conv2.register_full_backward_hook(lambda _, grads, __: (grads[0] * 2,)),
        {"conv2": ""},
    ),
    "instance forward": (instance_forward, {"conv1": "", "bn1": "batch_norm relu"}),
    "norm subclass": (lambda model: setattr(model, "bn1", OwnNorm(4).double()), {"conv1": "conv batch_norm"}),
    "conv subclass": (lambda model: setattr(model, "conv1", OwnConv(4, 4, 1).double()), {"conv1": ""}),
    "parametrization": (lambda model: parametrizations.spectral_norm(model.conv1), WHOLE),
    "SyncBatchNorm": (lambda model: nn.SyncBatchNorm.convert_sync_batchnorm(model), WHOLE),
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
        fused(image())
        with register(lambda module, args, out: seen.append((module, bool(out.sum() > 0) and 1))):
            fused(image())
            assert "plain Python" in reasons(fused)["conv1"]
        assert not {"batch_norm", "relu_", "add_"} & operators_run(fused, image())
    assert [module for module, _ in seen].count(fused.bn1) == 2


def test_attributes_that_change_on_every_call_end_the_capturing():
    stock, fused = wired(lambda self, x: self.conv1(x) * len(self.label))
    for gain in range(20):
        stock.label = fused.label = "x" * gain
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


def tiled(self, x, w, b):
    return F.conv2d(F.pad(x, (self.padding[0],) * 4, mode="circular"), w, b)


class Quantised(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.conv2d:
            args = (args[0], (args[1] * 8).round() / 8, *args[2:])
        return function(*args, **kwargs or {})


def scaled(owner, name):
    usual = getattr(owner, name)
    return mock.patch.object(owner, name, lambda *args, **kwargs: usual(*args, **kwargs) * 1.5)


@contextlib.contextmanager
def on_instances(models):
    for model in models:
        model.conv1._conv_forward = tiled.__get__(model.conv1)
    yield
    for model in models:
        del model.conv1._conv_forward


@contextlib.contextmanager
def assigned(owner, name, value):
    usual = getattr(owner, name)
    setattr(owner, name, value)
    yield
    setattr(owner, name, usual)


class Helped(Block):
    gain = 1

    def helper(self, y, factor=2):
        return y * factor * self.gain * self.size * self.static(1) * float(os.environ.get("GAIN", 1))

    @property
    def size(self):
        return 1

    @staticmethod
    def static(value):
        return value

    def forward(self, x):
        return self.helper(super().forward(x))


OVERRIDES = {
    "instance _conv_forward": on_instances,
    "class _conv_forward": lambda models: mock.patch.object(nn.Conv2d, "_conv_forward", tiled),
    "Conv2d.forward": lambda models: scaled(nn.Conv2d, "forward"),
    "BatchNorm2d.forward": lambda models: scaled(nn.BatchNorm2d, "forward"),
    "ReLU.forward": lambda models: scaled(nn.ReLU, "forward"),
    "F.conv2d": lambda models: scaled(F, "conv2d"),
    "F.batch_norm": lambda models: scaled(F, "batch_norm"),
    "F.relu": lambda models: scaled(F, "relu"),
    "torch.relu_": lambda models: scaled(torch, "relu_"),
    "torch.batch_norm": lambda models: scaled(torch, "batch_norm"),
    "Tensor.__iadd__": lambda models: scaled(torch.Tensor, "__iadd__"),
    "function mode": lambda models: Quantised(),
    "method": lambda models: scaled(Helped, "helper"),
    "method's code": lambda models: assigned(Helped.helper, "__code__", (lambda self, y, factor: y * 3).__code__),
    "method's default": lambda models: assigned(Helped.helper, "__defaults__", (3,)),
    "base's method": lambda models: scaled(Block, "forward"),
    "static method": lambda models: mock.patch.object(Helped, "static", staticmethod(lambda value: 2)),
    "property": lambda models: mock.patch.object(Helped, "size", property(lambda self: 2)),
    "class attribute": lambda models: mock.patch.object(Helped, "gain", 2),
    "environment": lambda models: mock.patch.dict(os.environ, GAIN="2"),
    "__call__": lambda models: scaled(nn.ReLU, "__call__"),
    "global hook": lambda models: nn.modules.module.register_module_forward_hook(lambda *call: call[-1] * 1.5),
    "global pre-hook": lambda models: nn.modules.module.register_module_forward_pre_hook(lambda _, args: args[0] * 2),
}


@pytest.mark.oldest
@pytest.mark.parametrize("rewrite", [cf.patch, cf.fuse])
@pytest.mark.parametrize("override", OVERRIDES.values(), ids=OVERRIDES)
@pytest.mark.parametrize("set_first", [False, True])
def test_overrides(rewrite, override, set_first):
    stock = Helped()
    ours, usual = copy.deepcopy(stock), copy.deepcopy(stock)(image())
    if not set_first:
        assert_agree(stock, rewrite(ours), image())
    with override([stock, ours]):
        assert_agree(stock, rewrite(ours) if set_first else ours, image())
        assert not torch.allclose(copy.deepcopy(stock)(image()), usual)
    assert_agree(stock, ours, image())


class Asking(nn.Module):
    """Its result shows each thing that it asks about."""

    def __init__(self):
        super().__init__()
        self.block, self.factor, self.sides, self.names = Block(), 1, (1, 2), ["a"]
        self.first, self.second = (nn.Parameter(torch.ones(1, 1, 1, 1, dtype=torch.float64)) for _ in range(2))

    def forward(self, x, other):
        weight, relu = self.first, self.block.relu
        answers = (
            *(weight is self.second, weight is other, weight.requires_grad, weight.dtype is torch.float64),
            *(weight.dim() == 4, type(self.factor) is int, hasattr(relu, "extra"), type(relu) is nn.ReLU),
            *(self.factor, sum(self.sides), len(self.names), len(self.block._modules)),
        )
        return self.block(x) + sum(2**place * answer for place, answer in enumerate(answers))


def _twice(model, _):
    for step in (0.25, 0.5):  # the second number is likely to lie where the first did
        model.factor = 3 + step


@pytest.mark.oldest
def test_changes_are_noticed_once_the_modules_guards_are_skipped(monkeypatch):
    changes = [
        lambda model, _: setattr(model, "factor", 1.0),
        _twice,
        lambda model, _: setattr(model, "sides", (1, 3)),
        lambda model, _: model.names.append("b"),
        lambda model, _: model.first.requires_grad_(False),
        lambda model, _: setattr(model.first, "data", model.first.data.float()),
        lambda model, _: setattr(model.first, "data", model.first.data[0]),
        lambda model, _: setattr(model.block.relu, "__class__", type("Other", (nn.ReLU,), {})),
        lambda model, _: setattr(type(model.block.relu), "extra", None),
        lambda model, _: model.block.add_module("spare", nn.Identity()),
        lambda model, given: given.__setitem__(1, model.first),
        lambda model, _: setattr(model, "second", model.first),
    ]
    monkeypatch.setattr(fusing, "_DEBT_A_CAPTURE", 0)
    models = twins(Asking())
    inputs = [[image(2, 4, 5, 5), nn.Parameter(model.first.detach().clone())] for model in models]
    for change in changes:
        with torch.no_grad():
            for _ in range(2):
                before = models[1](*inputs[1])
            guards = vars(models[1])[FUSED].captures[0]._guards
            with mock.patch.object(guards.all, "guard_manager", None):
                models[1](*inputs[1])
            for model, given in zip(models, inputs, strict=True):
                change(model, given)
            expected, found = (model(inputs[1][0], given[1]) for model, given in zip(models, inputs, strict=True))
        torch.testing.assert_close(found, expected)
        assert (found - before).abs().min() > 0.5
