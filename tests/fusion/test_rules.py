"""Neighbouring layers do each other's work: on a Hopper GPU, or else in the emulator."""

import contextlib
import copy
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torchvision.models.resnet import BasicBlock, Bottleneck

import torch_convfind as cf
from torch_convfind.algorithms.passes import expansion
from torch_convfind.capture import layouts
from torch_convfind.graph import hardware

from ..harness import HAS_GPU
from .compare import twins


@pytest.fixture
def hopper(kernels, monkeypatch):
    """The device. Its L2 cache is taken to be so small that every image outgrows it."""
    target = hardware.target(torch.empty(0, device=kernels).device)
    if target.arch != 90:
        pytest.skip("needs Hopper")
    small = replace(target, l2_bytes=1)
    monkeypatch.setattr(hardware, "target", lambda device: small)
    monkeypatch.setattr(expansion, "pays", lambda channels, y, device: False)
    with cf.using("halo_sm90", "igemm_sm90", "igemm_sm80", "direct") if HAS_GPU else contextlib.nullcontext():
        yield kernels


def having(model, *words):
    """The modules of the steps that have one of these words, in the order in which they ran."""
    return [line.split()[0] for line in cf.fusions(model).plan.splitlines() if any(word in line for word in words)]


def stage(device, *blocks):
    model = nn.Sequential(*(blocks or (Bottleneck(128, 32), Bottleneck(128, 32))))
    return twins(model.to(device, memory_format=torch.channels_last).bfloat16().float())


def gradients(model, run=lambda model, x: model(x), penalty=False, nchw=False, shape=(3, 7, 6, 128)):
    generator, weight = torch.Generator().manual_seed(1), next(model.parameters())
    x, grad = torch.randn(2, *shape, generator=generator).bfloat16().permute(0, 1, 4, 2, 3).to(weight.device)
    x = x.contiguous() if nchw else x
    x = (x.double() if weight.dtype is torch.float64 else x).requires_grad_()
    with torch.autocast(x.device.type, torch.bfloat16):
        out = run(model, x)
    loss = (out * grad).sum()
    if penalty:
        loss = loss + torch.autograd.grad(loss, model[1].conv1.weight, create_graph=True)[0].square().sum() / 100
    return [one.double() for one in torch.autograd.grad(loss, [x, *model.parameters()])]


def assert_as_accurate(stock, fused, **options):
    exact = gradients(copy.deepcopy(stock).double(), **options)
    errors = [
        torch.stack([(one - right).norm() / right.norm() for one, right in zip(found, exact, strict=True)])
        for found in (gradients(fused, **options), gradients(stock, **options))
    ]
    assert errors[0].mean() <= 1.5 * errors[1].mean()
    assert errors[0].max() <= 2 * errors[1].max()


@pytest.mark.parametrize("widens", [False, True])
def test_two_blocks(hopper, monkeypatch, widens):
    monkeypatch.setattr(expansion, "pays", lambda channels, y, device: widens and y.shape[1] > channels)
    stock, fused = stage(hopper)
    assert_as_accurate(stock, fused)
    torch.testing.assert_close(fused.state_dict(), stock.state_dict(), rtol=2e-2, atol=2e-3)
    assert having(fused, "scale_shift>") == ["0.conv2", "0.conv3", "1.conv2", "1.conv3"]
    assert having(fused, "+norm_gradient", "+gate") == ["1.conv3", "1.conv2", "1.conv1", "0.conv3", "0.conv2"]
    assert having(fused, "covariance") == ["0.conv3", "1.conv3"] * widens
    assert not having(fused, "sum of gradients")


def test_the_zeros_in_a_strided_shortcuts_gradient_are_not_stored(hopper):
    shortcut = nn.Sequential(nn.Conv2d(128, 128, 1, 2, bias=False), nn.BatchNorm2d(128))
    stock, fused = stage(hopper, Bottleneck(128, 32, 2, shortcut), nn.Upsample((7, 6)))
    assert_as_accurate(stock, fused)
    assert having(fused, "+residual_stride(2,2)") == ["0.conv1"]


def test_a_hook_between_blocks_gets_the_true_gradient_and_can_change_it(hopper):
    seen = []

    def tamper(grad):
        seen.append(grad.clone())
        grad.data.abs_()

    stock, fused = stage(hopper)
    for model in (stock, fused):
        model[0].register_forward_hook(lambda module, inputs, out: out.register_hook(tamper) and None)
    assert_as_accurate(stock, fused)
    assert not having(fused, "+gate")
    assert (seen[1] == 0).float().mean() < 0.05


def test_a_value_that_is_also_returned_gets_no_mask(hopper):
    class Pyramid(nn.Module):
        def forward(self, x):
            first = self.low(x)
            return first, self.high(first)

    model = Pyramid()
    model.low, model.high = stage(hopper)[0]
    stock, fused = twins(model)
    assert_as_accurate(stock, fused, run=lambda model, x: sum(model(x)))
    assert having(fused, "+norm_gradient") == ["low.conv3", "low.conv2", "high.conv3", "high.conv2"]


def with_a_partial_backward(model, x):
    out = model(x)
    torch.autograd.grad(out.sum(), model[1].conv2.weight, retain_graph=True)
    return out


def with_saved_copies(model, x):
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda tensor: tensor):
        return model(x)


def in_a_checkpoint(model, x):
    return checkpoint(model, x, use_reentrant=False)


@pytest.mark.parametrize("run", [with_a_partial_backward, with_saved_copies, in_a_checkpoint])
def test_other_ways_to_run(hopper, run):
    stock, fused = stage(hopper)
    assert_as_accurate(stock, fused, run=run)
    assert len(having(fused, "+norm_gradient", "scale_shift>")) == 9


def test_a_gradient_penalty(hopper):
    assert_as_accurate(*stage(hopper), penalty=True)


def test_a_backward_under_inference_mode(hopper, monkeypatch):
    monkeypatch.setattr(torch.autograd, "grad", torch.inference_mode()(torch.autograd.grad))
    assert_as_accurate(*stage(hopper))


def test_compiled_autograd(hopper):
    _, fused = stage(hopper)
    expected = gradients(fused)
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        found = gradients(fused)
    for ours, right in zip(found, expected, strict=True):
        assert (ours - right).norm() <= 2e-2 * right.norm()


def test_torch_compile_gets_the_same_plan(hopper, monkeypatch):
    monkeypatch.setattr(expansion, "pays", lambda channels, y, device: y.shape[1] > channels)
    stock, fused = stage(hopper)
    compiled = copy.deepcopy(fused)
    torch.compiler.reset()
    compiled.compile(backend="aot_eager", fullgraph=True)
    assert_as_accurate(stock, compiled)
    gradients(fused)
    assert having(compiled, "fwd", "bwd", "covariance", "+gate") == having(fused, "fwd", "bwd", "covariance", "+gate")
    assert having(compiled, "+gate") == ["1.conv1"]


def unit(conv=None, activation=nn.ReLU):
    conv = conv or nn.Conv2d(128, 128, 1, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(conv.out_channels), activation())


class Branching(nn.Sequential):
    def forward(self, x):
        return self[0](x) if x.isfinite().all() else x


class Broadcasting(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = unit(), unit(activation=nn.Identity)

    def forward(self, x):
        offset = x.mean((2, 3), keepdim=True)
        return (self.second(self.first(x)) + offset).relu()


class ReadingFirst(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = unit()

    def forward(self, x):
        return x.mean() + self.inner(x)


def hooked():
    module = unit()
    module.register_forward_pre_hook(lambda module, inputs: inputs[0] * 2)
    return module


READERS = {
    "hooked": hooked,
    "not captured": lambda: Branching(unit()),
    "another user first": ReadingFirst,
    "falls back": Broadcasting,
    "no BatchNorm": lambda: nn.Sequential(nn.Conv2d(128, 128, 1), nn.ReLU()),
    "grouped": lambda: unit(nn.Conv2d(128, 128, 1, groups=2, bias=False)),
    "wide 3x3": lambda: unit(nn.Conv2d(128, 128, 3, padding=1, bias=False)),
    "reflected": lambda: unit(nn.Conv2d(128, 128, 3, padding=1, padding_mode="reflect", bias=False)),
    "uneven padding": lambda: unit(nn.Conv2d(128, 128, (1, 2), padding="same", bias=False)),
    "widening": lambda: nn.Sequential(unit(nn.Conv2d(128, 256, 1, bias=False)), nn.Conv2d(256, 128, 1)),
    "with a residual": lambda: BasicBlock(128, 128),
}


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("reader", READERS)
@pytest.mark.halved
def test_any_reader_gets_a_written_value(hopper, monkeypatch, reader):
    monkeypatch.setattr(expansion, "pays", lambda channels, y, device: y.shape[1] == 256)
    assert_as_accurate(*stage(hopper, unit(), READERS[reader]()))


@pytest.mark.parametrize("turned", [1, 2])
def test_an_nchw_model(hopper, monkeypatch, turned):
    monkeypatch.setattr(layouts, "pays", lambda output: True)
    stock, fused = stage(hopper, unit(), unit())
    for model in (stock, fused):
        model[:turned].to(memory_format=torch.contiguous_format)
    assert_as_accurate(stock, fused, nchw=True)


def test_a_small_image_gets_no_prologue(hopper, monkeypatch):
    target = hardware.target(torch.empty(0, device=hopper).device)
    monkeypatch.setattr(hardware, "target", lambda device: replace(target, l2_bytes=50 << 20))
    _, fused = stage(hopper, unit(), unit())
    gradients(fused)
    assert (having(fused, "scale_shift>"), having(fused, "+norm_gradient")) == ([], ["1.0"])


@pytest.mark.gpu
@pytest.mark.parametrize("deterministic", [False, True])
def test_at_full_size_through_the_dispatcher(monkeypatch, deterministic):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", deterministic)
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs Hopper")
    stock, fused = stage("cuda", Bottleneck(256, 64), Bottleneck(256, 64))
    size = {"shape": (80, 56, 56, 256)}
    with cf.using("halo_sm90", "igemm_sm90"):
        with cf.tuning():
            gradients(fused, **size)
        assert_as_accurate(stock, fused, **size)
        same_bits = all(map(torch.equal, gradients(fused, **size), gradients(fused, **size)))
        assert same_bits or not deterministic
    rows = [row for row in cf.report() if row.problem.is_relay]
    kinds = {op.kind for row in rows for op in row.problem.prologue + row.problem.epilogue}
    assert kinds >= {"scale_shift", "mask", "gate", "norm_gradient"}
    assert all(row.calls in (4, 8) for row in rows)
    assert {row.solver for row in rows} <= {"halo_sm90", "igemm_sm90"}
    assert all("relay" in row.config for row in rows) or not deterministic, "the fixed choice is the one kernel"
    assert not [result for row in rows for result in cf.find(row.problem) if result.status == "rejected"]


def test_a_group_norms_reductions_join_the_convolutions_round_it(hopper):
    layers = nn.Conv2d(128, 32, 3, padding=1), nn.GroupNorm(4, 32), nn.SiLU(), nn.Conv2d(32, 128, 3, padding=1)
    stock, fused = stage(hopper, *layers)
    assert_as_accurate(stock, fused)
    assert having(fused, "+sample_statistics") == ["0"]
    assert having(fused, "+sample_sums(silu)") == ["3"]
    assert not having(fused, "reduction")
