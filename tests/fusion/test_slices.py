"""`cat` and `chunk` cost no copies, and sums and activations between convolutions stay inside the region."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torchvision.models.densenet import _DenseBlock

import torch_convfind as cf
from torch_convfind.capture import layouts
from torch_convfind.graph.operators import LINEAR_MODES, Upsample

from .compare import assert_agree, image, observe, operators_run, twins, wired
from .test_passes import through_passes


def conv(inputs, outputs, taps=3):
    return nn.Conv2d(inputs, outputs, taps, padding=taps // 2)


def unit(inputs, outputs, taps=1):
    return nn.Sequential(nn.Conv2d(inputs, outputs, taps, 1, taps // 2, bias=False), nn.BatchNorm2d(outputs), nn.SiLU())


class Growing(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.grow, self.last = conv(8, 16), nn.ModuleList([conv(16, 8), conv(24, 8)]), conv(32, 16)
        self.end = conv(16, 8)

    def forward(self, x):
        features = [x := self.first(x)]
        for layer in self.grow:
            features.append(F.leaky_relu(layer(torch.cat(features, 1) if features[1:] else x), 0.2, True))
        return self.end(self.last(torch.cat(features, 1)) * 0.2 + x)


class CrossStage(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.inner, self.last = unit(8, 16), unit(8, 8, 3), unit(24, 8)

    def forward(self, x):
        parts = list(self.first(x).chunk(2, 1))
        parts.append(parts[-1] + self.inner(parts[-1]))
        return self.last(torch.cat(parts, 1))


class Skip(nn.Module):
    def __init__(self):
        super().__init__()
        self.down, self.up, self.last = conv(8, 8), conv(8, 16), conv(24, 8)
        self.norms = nn.ModuleList(nn.GroupNorm(4, channels) for channels in (8, 16, 24))

    def forward(self, x):
        skip = F.silu(self.norms[0](self.down(x)))
        joined = torch.cat([self.norms[1](self.up(self.norms[0](skip))).relu(), skip], 1)
        return (self.last(F.silu(self.norms[2](joined))) + skip) / 2**0.5


class Vocoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last, self.inner = conv(8, 8), conv(8, 8), nn.ModuleList(conv(8, 8) for _ in range(4))

    def forward(self, x):
        x, branches = self.first(x), []
        for layers in (self.inner[:2], self.inner[2:]):
            y = x
            for layer in layers:
                y = layer(F.leaky_relu(y, 0.1)) + y
            branches.append(y)
        branches[0] += branches[1]
        return self.last(F.leaky_relu(branches[0] / 2))


class Neck(nn.Module):
    def __init__(self):
        super().__init__()
        self.fine, self.coarse, self.last = unit(8, 8), nn.Conv2d(8, 16, 1, (1, 2)), unit(24, 8)
        self.dropout = nn.Dropout(0)

    def forward(self, x):
        x = self.dropout(self.fine(x))
        return self.last(torch.cat([F.interpolate(self.coarse(x), scale_factor=(1, 2)), x], 1))


def dense():
    return nn.Sequential(conv(8, 8), _DenseBlock(3, 8, 1, 8, 0), unit(32, 8))


MODELS = [Growing, CrossStage, Skip, Vocoder, Neck, dense]


@pytest.fixture(autouse=True)
def _turns_after_group_norms(request, monkeypatch):
    """As on a GPU. Stock's GroupNorm leaves channels-last."""
    if "Skip" in request.node.name:
        monkeypatch.setattr(layouts, "pays", lambda output: True)


def pair(build, device, dtype=torch.float64):
    return twins(build().to(device, dtype, memory_format=torch.channels_last))


def given(device, dtype=torch.float64, batch=3):
    return image(batch, 8, 5, 6, dtype=dtype, device=device).contiguous(memory_format=torch.channels_last)


def forward_steps(model):
    plan = cf.fusions(model).plan
    assert plan.count("region, forward") == 1, plan
    return plan.partition("region, backward")[0].splitlines()[1:]


@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize("build", MODELS)
@pytest.mark.halved
def test_it_is_one_region_without_copies(build, batch):
    (stock, fused), x = pair(build, "cpu"), given("cpu", batch=batch)
    assert_agree(stock, fused, x)
    assert not [step for step in forward_steps(fused) if "to a slice" in step or "one by one" in step]
    with torch.no_grad():
        torch.testing.assert_close(fused.eval()(x), stock.eval()(x))
        assert not operators_run(fused, x) & {"cat", "chunk", "div", "upsample_nearest2d"}


@pytest.mark.parametrize("build", MODELS)
def test_the_gpus_kernels_are_as_accurate_as_stock(kernels, build):
    (stock, fused), x = pair(build, kernels, torch.bfloat16), given(kernels, torch.bfloat16)
    exact = observe(copy.deepcopy(stock).double(), x.double())

    def error(model):
        seen = observe(model, x)
        pairs = [(seen[kind], exact[kind]) for kind in ("outputs", "inputs")]
        pairs.append([[g for n, g in one["gradients"].items() if "weight" in n] for one in (seen, exact)])
        return max((a - b).norm() / b.norm() for found, right in pairs for a, b in zip(found, right, strict=True))

    assert error(fused) <= 2 * error(stock)
    assert not [step for step in forward_steps(fused) if "to a slice" in step or "one by one" in step]


@pytest.mark.oldest
def test_under_autocast_upsampling_and_dropout_end_no_region(device):
    (stock, fused), x = pair(Neck, device, torch.float32), given(device, torch.bfloat16)
    with torch.autocast(device, torch.bfloat16):
        found, expected = fused(x), stock(x)
    torch.testing.assert_close(found, expected, atol=0.05, rtol=0.05)
    assert any("pass upsample" in step for step in forward_steps(fused))


@pytest.mark.oldest
def test_a_dropout_that_is_off_returns_its_input():
    def forward(self, x):
        y = self.conv1(x)
        z, same = self.conv2(y), F.dropout(y, training=False)
        same.flatten(2).relu_()
        return z.relu(), y

    stock, fused = wired(forward)
    with torch.no_grad():
        torch.testing.assert_close(fused(image()), stock(image()))


@pytest.mark.parametrize("shape", [(2, 8, 3), (2, 8, 2, 3, 2)])
def test_upsampling_in_other_ranks(kernels, monkeypatch, shape):
    monkeypatch.setattr(layouts, "pays", lambda output: True)
    layer, factors = (nn.Conv1d, 4) if len(shape) == 3 else (nn.Conv3d, (2, 1, 2))
    model = nn.Sequential(layer(8, 8, 1), nn.Upsample(scale_factor=factors), layer(8, 8, 1))
    stock, fused = twins(model.to(kernels, torch.float64))
    assert_agree(stock, fused, image(*shape, device=kernels))
    assert "gradient of upsample" in cf.fusions(fused).plan


@pytest.mark.parametrize("corners", [False, True])
@pytest.mark.parametrize(
    ("shape", "factors"), [((2, 8, 37), 4), ((2, 8, 2, 5), 2), ((1, 8, 1, 7), (2, 8)), ((2, 8, 3, 2, 4), (2, 1, 2))]
)
def test_linear_upsampling(kernels, monkeypatch, shape, factors, corners):
    monkeypatch.setattr(layouts, "pays", lambda output: True)
    layer, mode = (nn.Conv1d, nn.Conv2d, nn.Conv3d)[len(shape) - 3], LINEAR_MODES[len(shape) - 3]
    model = nn.Sequential(layer(8, 8, 1), nn.Upsample(None, factors, mode, corners), layer(8, 8, 1))
    stock, fused = twins(model.to(kernels, torch.float64))
    assert_agree(stock, fused, image(*shape, device=kernels))
    assert "gradient of linear upsample" in cf.fusions(fused).plan


@pytest.mark.parametrize("widens", [False, True])
def test_linear_upsampling_rounds_once(kernels, widens):
    op, x = Upsample((2, 2), False, widens), torch.randn(2, 5, 6, 16, device=kernels).bfloat16().movedim(-1, 1)
    ours = through_passes(x.requires_grad_(), (op,))
    exact, grad = Upsample((2, 2), False, True).reference(x), torch.randn_like(ours)
    torch.testing.assert_close(ours, exact.to(torch.float32 if widens else x.dtype))
    torch.testing.assert_close(*(torch.autograd.grad(y, x, grad.to(y.dtype)) for y in (ours, exact)))


class Decoder(nn.Module):
    def __init__(self, joins):
        super().__init__()
        self.first, self.down, self.joins = nn.Conv2d(16, 16, 3, 1, 1), nn.Conv2d(16, 16, 3, 2, 1), joins
        self.norm, self.last = nn.GroupNorm(2, 16), nn.Conv2d(16 + 16 * joins, 16, 1)

    def forward(self, x):
        skip = self.first(x)
        up = F.interpolate(self.down(skip), scale_factor=2, mode="bilinear")
        return self.last(torch.cat([skip, up], 1) if self.joins else self.norm(up + skip).relu())


@pytest.mark.gpu
@pytest.mark.parametrize("joins", [False, True])
def test_linear_upsampling_under_autocast(joins):
    (stock, fused), x = twins(Decoder(joins).cuda()), torch.randn(2, 16, 12, 10, device="cuda")
    with torch.autocast("cuda", torch.bfloat16):
        found, expected = fused(x), stock(x)
    torch.testing.assert_close(found, expected, atol=0.05, rtol=0.05, check_stride=True)
    ours, theirs = (torch.autograd.grad(y, m.down.weight, x)[0] for y, m in ((found, fused), (expected, stock)))
    assert (ours - theirs).norm() < 0.05 * theirs.norm()
    assert "gradient of linear upsample" in cf.fusions(fused).plan


def test_inference_is_convolutions_alone():
    for build, count in ((Growing, 5), (CrossStage, 3)):
        _, fused = pair(build, "cpu")
        with torch.no_grad():
            fused.eval()(given("cpu"))
        steps = [step for step in forward_steps(fused) if "scaled residual" not in step]
        assert all(" fwd " in step for step in steps), steps
        assert len(steps) == count


def test_a_residual_is_recovered_from_its_leaky_relu():
    _, fused = pair(Vocoder, "cpu")
    with torch.no_grad():
        fused(given("cpu"))
    steps = forward_steps(fused)
    assert sum("+blend(1,1,10)" in step for step in steps) == 4
    assert sum(" fwd " not in step for step in steps) == 1


@pytest.mark.parametrize(("build", "dynamic"), [(Growing, False), (CrossStage, True)])
def test_under_torch_compile(device, build, dynamic):
    stock, fused = pair(build, device)
    fused.compile(backend="aot_eager", fullgraph=True, dynamic=dynamic)
    for batch in (3, 4)[: 1 + dynamic]:
        assert_agree(stock, fused, given(device, batch=batch))
    assert device == "cuda" or len(forward_steps(fused)) > 3


def test_the_compiler_gets_the_gradients_of_parts_from_outside(device):
    class Joining(nn.Module):
        def __init__(self):
            super().__init__()
            self.last = conv(16, 8)

        def forward(self, x):
            return self.last(torch.cat([x.sin(), x.cos()], 1))

    torch.compiler.reset()  # or an earlier model would have made the channels symbolic
    stock, fused = pair(Joining, device)
    fused.compile(backend="aot_eager", fullgraph=True)
    assert_agree(stock, fused, given(device))
    assert "to a slice" in cf.fusions(fused).plan


def test_saved_slices_survive_checkpoints_hooks_and_a_second_derivative():
    def second(model, x):
        (grad,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
        return grad

    def packed(model, x):
        with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.contiguous, lambda saved: saved):
            return model(x)

    stock, fused = pair(CrossStage, "cpu")
    for run in (second, packed, lambda model, x: checkpoint(model, x, use_reentrant=False)):
        x = given("cpu").requires_grad_()
        found = [torch.autograd.grad(run(m, x).sin().sum(), [x, m.first[0].weight]) for m in (fused, stock)]
        torch.testing.assert_close(*found)


def test_a_returned_concatenation_may_be_changed_before_backward():
    class Branches(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b, self.c, self.unused = conv(8, 8), conv(8, 8), unit(8, 8), conv(24, 8)

        def forward(self, x):
            a = self.a(x)
            joined = torch.cat([a, self.b(a).relu(), self.c(x)], 1)
            self.unused(joined)
            return joined

    found = []
    for model in pair(Branches, "cpu"):
        x = given("cpu").requires_grad_()
        found.append(torch.autograd.grad(model(x).mul_(2).sin().sum(), [x, model.b.weight]))
    torch.testing.assert_close(*found)


def test_weights_are_copied_together(kernels):
    model = nn.Sequential(nn.Conv2d(8, 300, 1), nn.Conv2d(300, 8, 3), nn.ReLU(), nn.Conv2d(8, 8, 2)).to(kernels)
    (stock, fused), x = twins(model), given(kernels, torch.bfloat16)
    with torch.autocast(kernels, torch.bfloat16):
        seen = [observe(one, x) for one in (fused, stock)]
    for name, right in seen[1]["gradients"].items():
        assert (seen[0]["gradients"][name] - right).norm() < 0.03 * right.norm()
    assert cf.fusions(fused).plan.count("copy 6 weights") == 2
