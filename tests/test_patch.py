"""`patch` routes every kind of convolution module, and breaks nothing that works on the original."""

import copy
import io
import pickle
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations

import torch_convfind as cf

MODULES = [nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d]


class Standardised(nn.Conv2d):
    def forward(self, x):
        weight = self.weight - self.weight.mean((1, 2, 3), keepdim=True)
        return nn.functional.conv2d(x, weight=weight, bias=self.bias, stride=self.stride, padding=self.padding)


class Doubled(nn.Conv2d):
    def forward(self, x):
        return 2 * super().forward(x)


class OwnInnerMethod(nn.Conv2d):
    def _conv_forward(self, input, weight, bias):
        return nn.functional.conv2d(input, weight.flip(-1), bias)


def is_routed(model, *args, **kwargs):
    """Whether a call reaches the dispatcher, which refuses it when every solver is excluded."""
    try:
        with cf.using(exclude=cf.solvers()):
            model(*args, **kwargs)
    except cf.NoSolverError:
        return True
    return False


def assert_patched_agrees(stock, x, **kwargs):
    patched = cf.patch(copy.deepcopy(stock))
    assert type(patched) is type(stock) or hasattr(stock, "parametrizations")
    assert is_routed(patched, x, **kwargs)
    assert not is_routed(stock, x, **kwargs)
    results = []
    for model in (stock, patched):
        leaf = x.clone().requires_grad_()
        with cf.using("direct"):
            out = model(leaf, **kwargs)
            results.append((out, *torch.autograd.grad(out.square().sum(), [leaf, *model.parameters()])))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


def small_net():
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.ConvTranspose2d(4, 2, 2), Standardised(2, 2, 1))


@pytest.mark.parametrize("cls", MODULES)
def test_every_module_type(cls):
    assert_patched_agrees(cls(4, 6, 3, stride=2, padding=1, groups=2), torch.randn(2, 4, *[5] * int(cls.__name__[-2])))


@pytest.mark.parametrize("mode", ["zeros", "reflect", "replicate", "circular"])
@pytest.mark.parametrize("padding", [(1, 2), "same"])
def test_every_padding_mode(mode, padding):
    assert_patched_agrees(nn.Conv2d(3, 4, 3, padding=padding, padding_mode=mode), torch.randn(2, 3, 6, 7))


def test_a_transposed_module_takes_output_size():
    assert_patched_agrees(nn.ConvTranspose2d(3, 4, 3, stride=2), torch.randn(2, 3, 4, 4), output_size=(10, 9))


@pytest.mark.parametrize("cls", [Standardised, Doubled, OwnInnerMethod])
def test_subclasses_keep_their_own_code(cls):
    assert_patched_agrees(cls(3, 4, 3), torch.randn(2, 3, 6, 6))


def test_parametrizations_added_before_or_after():
    x = torch.randn(2, 3, 6, 6)
    assert_patched_agrees(parametrizations.weight_norm(nn.Conv2d(3, 4, 3)), x)
    assert is_routed(parametrizations.weight_norm(cf.patch(nn.Conv2d(3, 4, 3))), x)


@pytest.mark.parametrize("cls", [nn.LazyConv2d, nn.LazyConvTranspose2d])
def test_lazy_modules(cls):
    model, x = cf.patch(cls(4, 3)), torch.randn(2, 3, 6, 6)
    assert model(x).shape[1] == 4
    assert is_routed(model, x)


def test_hooks_and_state_dict_are_kept():
    model, seen = small_net(), []
    model[0].register_forward_hook(lambda module, args, out: seen.append(module))
    keys = list(model.state_dict())
    assert cf.patch(model) is model
    model(torch.randn(1, 3, 6, 6))
    assert seen == [model[0]]
    assert list(model.state_dict()) == keys


def test_patching_twice_and_unpatching():
    model, x = cf.patch(cf.patch(small_net())), torch.randn(1, 3, 6, 6)
    assert is_routed(model, x)
    assert cf.unpatch(model) is model
    assert not is_routed(model, x)
    assert all(vars(ours).keys() == vars(stock).keys() for ours, stock in zip(model, small_net(), strict=True))


@pytest.mark.parametrize("cls", [nn.Conv2d, nn.ConvTranspose2d, Standardised])
@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), lambda m: m._replicate_for_data_parallel()]
)
def test_copies_and_replicas_use_their_own_weights(cls, duplicate):
    model, x = cf.patch(cls(3, 3, 1, bias=False)), torch.randn(1, 3, 4, 4)
    other = duplicate(model)
    other.weight, other.bias = nn.Parameter(torch.zeros(3, 3, 1, 1)), None
    assert is_routed(other, x)
    assert not other(x).any()
    assert model(x).any()


@pytest.mark.parametrize("rewrite", [cf.patch, cf.fuse])
def test_a_saved_model_does_not_need_the_package(rewrite):
    model = rewrite(nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ConvTranspose2d(4, 2, 2)))
    model(torch.randn(2, 3, 6, 6))
    assert b"torch_convfind" not in pickle.dumps(model)


def test_importing_wraps_nothing():
    code = "import torch, torch_convfind; assert not hasattr(torch.nn.Conv2d._conv_forward, '__wrapped__')"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("rewrite", [cf.patch, cf.fuse, lambda model: model])
def test_scripting_tracing_and_export(rewrite):
    cf.fuse(small_net())  # the classes are wrapped, whether or not this model is flagged
    model, x = rewrite(small_net()), torch.randn(2, 3, 6, 6)
    saved = io.BytesIO()
    torch.jit.save(torch.jit.script(model), saved)
    saved.seek(0)
    exported = torch.export.export(model, (x,))
    assert "convfind" not in str(exported.graph)
    for converted in (
        torch.jit.load(saved),
        torch.jit.trace(model, x),
        exported.module(),
        torch.fx.symbolic_trace(model),
    ):
        torch.testing.assert_close(converted(x), model(x))


@pytest.mark.parametrize("rewrite", [cf.patch, cf.fuse])
def test_compiles_as_one_graph_and_stays_routed(rewrite):
    model, x = rewrite(small_net()), torch.randn(2, 3, 6, 6)
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    results = [(out, *torch.autograd.grad(out.sum(), list(model.parameters()))) for out in (compiled(x), model(x))]
    torch.testing.assert_close(*results)
    assert is_routed(compiled, x)


@pytest.mark.filterwarnings("ignore")
def test_quantization_still_converts_the_modules():
    quantization = torch.ao.quantization
    model = cf.patch(nn.Sequential(quantization.QuantStub(), nn.Conv2d(3, 4, 3), quantization.DeQuantStub())).eval()
    model.qconfig, x = quantization.default_qconfig, torch.randn(2, 3, 6, 6)
    prepared = quantization.prepare(model)
    expected = prepared(x)
    converted = quantization.convert(prepared)
    assert isinstance(converted[1], torch.ao.nn.quantized.Conv2d)
    torch.testing.assert_close(converted(x), expected, atol=0.1, rtol=0)


def test_timm_classes_that_call_the_function_themselves():
    layers = pytest.importorskip("timm.layers")
    for module in (layers.StdConv2d(3, 4, 3), layers.Conv2dSame(3, 4, 3, stride=2)):
        assert_patched_agrees(module, torch.randn(2, 3, 6, 6))


@pytest.mark.parametrize("function", [cf.patch, cf.unpatch, cf.fuse, cf.fusions])
def test_only_modules_are_taken(function):
    with pytest.raises(TypeError, match=r"takes a torch\.nn\.Module, not dict"):
        function({})
