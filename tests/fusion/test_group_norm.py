"""GroupNorm and InstanceNorm against float64: the CPU's passes, and the GPU's on a GPU or else in the emulator."""

import copy
import functools
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch_convfind as cf
from torch_convfind.algorithms.passes import groupnorm
from torch_convfind.algorithms.passes.tail import Norm, Slope, Tail
from torch_convfind.capture import layouts, upsampling
from torch_convfind.core.device import H100
from torch_convfind.core.epilogue import Op
from torch_convfind.core.view import View
from torch_convfind.graph import operators
from torch_convfind.ops.region import Fused, Region
from torch_convfind.runtime import compiler, source

from .compare import assert_agree, fused_with, image, operators_run, twins

BF16, FP16, FP32, FP64 = torch.bfloat16, torch.float16, torch.float32, torch.float64
SMALL = ("offsets", "gamma", "beta", "scales", "shifts")


@pytest.fixture(autouse=True)
def _always_folds(monkeypatch):
    monkeypatch.setattr(upsampling, "pays", lambda image, weight: True)


def check(device, shape, groups, dtype=FP32, turned=True, activation="silu", operands=("gamma", "beta"), **options):
    """Forward and backward, where the image is also the residual if `operands` says so."""
    x = torch.randn(shape, device=device) + options.get("mean", 0.5)
    x.view(-1)[0] += options.get("outlier", 0)
    leaves = {"x": x.to(dtype).movedim(1, -1).contiguous().movedim(-1, 1) if turned else x.to(dtype)}
    for name in (name for name in SMALL if name in operands):
        is_wide = name in ("gamma", "beta")
        size = shape[1:2] if is_wide else (*shape[:2], *[1] * (len(shape) - 2))
        leaves[name] = torch.randn(size, device=device).to(torch.promote_types(dtype, FP32) if is_wide else dtype)
    numbers = {name: number for number, name in enumerate(leaves)}
    nodes = [operators.Node(operators.GroupNorm(groups, 1e-3), (0, *map(numbers.get, SMALL)), 10)]
    nodes += [operators.Node(operators.Add(), (10, 0), 11)] * ("residual" in operands)
    nodes += [operators.Node(operators.Activation(Op(activation)), (nodes[-1].output,), 12)]
    region = Region(operators.Graph.of(nodes), turned)

    given = [one.requires_grad_() for one in leaves.values()]
    exact = [one.detach().double().requires_grad_() for one in given]
    out, expected = region(*given), region.graph.reference(exact, None)
    assert isinstance(region.latest, Fused)
    grad = torch.randn_like(out) * (expected.abs() > 1e-2)  # near ReLU's corner either slope is right
    found, wanted = torch.autograd.grad(out, given, grad), torch.autograd.grad(expected, exact, grad.double())
    with torch.no_grad():
        assert torch.equal(region(*given), out)
    for name, ours, right in zip(("out", *leaves), (out, *found), (expected, *wanted), strict=True):
        unit = max(torch.finfo(ours.dtype).eps, 1e-12 if dtype is FP64 else 3e-5) * options.get("slack", 1)
        unit = max(unit, torch.finfo(dtype).eps) * 2 if "residual" in operands else unit
        assert (ours - right).abs().max() <= unit * right.abs().max() + 1e-10, name


CASES = {
    "diffusion": {"shape": (3, 48, 9, 11), "groups": 4, "dtype": BF16, "operands": SMALL},
    "planar": {"shape": (2, 6, 12, 10), "groups": 3, "dtype": FP16, "turned": False, "operands": SMALL[:3]},
    "instance": {"shape": (2, 8, 5, 6, 7), "groups": None, "activation": "relu", "operands": ("residual",)},
    "one wide group": {"shape": (2, 300, 7), "groups": 1, "dtype": FP64, "operands": (*SMALL, "residual")},
}
MORE_CASES = {
    "odd planes": {"shape": (5, 6, 7, 7), "groups": 2, "dtype": BF16, "turned": False, "operands": ("residual",)},
    "large mean": {"shape": (2, 16, 32, 32), "groups": 4, "mean": 100.0, "slack": 4},
    "outlier": {"shape": (1, 16, 64, 64), "groups": 2, "outlier": 1e4},
    "no activation": {"shape": (4, 32, 300), "groups": 8, "turned": False, "activation": "identity"},
    "many samples": {"shape": (150, 24, 4, 4), "groups": 24, "dtype": BF16},
}
LARGE_CASES = {
    "one large image": {"shape": (1, 128, 512, 512), "groups": 32, "dtype": BF16},
    "a U-Net's": {"shape": (16, 384, 64, 64), "groups": 32, "dtype": BF16, "operands": SMALL},
    "volume": {"shape": (2, 32, 64, 64, 64), "groups": None, "dtype": BF16},
}


@pytest.mark.parametrize("case", (CASES | MORE_CASES).values(), ids=CASES | MORE_CASES)
def test_cpu_passes(case):
    check("cpu", **case)


@pytest.mark.parametrize(
    "case",
    [
        *(pytest.param(case, id=name) for name, case in CASES.items()),
        *(pytest.param(case, id=name, marks=pytest.mark.gpu) for name, case in (MORE_CASES | LARGE_CASES).items()),
    ],
)
def test_gpu_passes(kernels, case):
    check(kernels, **case)


def test_the_cpus_bits_do_not_depend_on_its_threads(request):
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    model, x, found = cf.fuse(nn.Sequential(nn.GroupNorm(4, 16), nn.SiLU())), torch.randn(3, 16, 64, 64), []
    for threads in (1, 2, 3):
        torch.set_num_threads(threads)
        out = model(x.requires_grad_())
        found.append((out, torch.autograd.grad(out, [x, *model.parameters()], x)))
    torch.testing.assert_close(found[1:], found[:1] * 2, rtol=0, atol=0)
    assert fused_with(model) == {"0": "group_norm silu"}


def test_a_nan_stays_in_its_sample_and_group(kernels):
    model, x = (
        cf.fuse(nn.Sequential(nn.GroupNorm(2, 8), nn.ReLU()).to(kernels)),
        torch.randn(3, 8, 6, 6, device=kernels),
    )
    x[1, 5, 2, 2] = torch.nan
    torch.testing.assert_close(model(x), F.group_norm(x, 2).relu(), equal_nan=True)
    assert fused_with(model) == {"0": "group_norm relu"}


class Conditioned(nn.Module):
    """The residual block of a diffusion model, and the doubling after it."""

    def __init__(self, width=8, modulates=False):
        super().__init__()
        self.norm1, self.norm2, self.modulates = nn.GroupNorm(2, width), nn.GroupNorm(4, width), modulates
        self.conv1, self.conv2, self.up = (nn.Conv2d(width, width, 3, padding=1) for _ in range(3))
        self.time = nn.Linear(3, 2 * width)

    def forward(self, x, time):
        h = self.conv1(F.silu(self.norm1(x)))
        scale, shift = self.time(time)[:, :, None, None].chunk(2, 1)
        h = self.norm2(h) * (1 + scale) + shift if self.modulates else self.norm2(h + shift)
        return self.up(F.interpolate((x + self.conv2(F.silu(h))) / 1.0, scale_factor=2.0))


@pytest.mark.parametrize("turned", [False, True])
@pytest.mark.parametrize(("batch", "modulates"), [(1, False), (3, False), (3, True)])
def test_a_diffusion_block(device, monkeypatch, batch, modulates, turned):
    monkeypatch.setattr(layouts, "pays", lambda output: turned)
    stock, fused = twins(Conditioned(modulates=modulates).to(device, FP64))
    inputs = image(batch, 8, 5, 6, device=device), image(batch, 3, device=device)
    assert_agree(stock, fused, *inputs)
    assert fused_with(fused).items() >= {("norm1", "group_norm silu"), ("conv1", "conv bias group_norm silu")}
    plan = cf.fusions(fused).plan
    assert ("+statistics" in plan, "added to another" in plan, "* 8x8x4x4" in plan) == (batch == 1, True, True)
    assert not {"group_norm", "silu", "div", "upsample_nearest2d"} & operators_run(fused, *inputs)


def test_second_derivatives(device):
    results = []
    for model in twins(Conditioned(modulates=True).to(device, FP64)):
        x = image(2, 8, 4, 4, device=device).requires_grad_()
        (grad,) = torch.autograd.grad(model(x, image(2, 3, device=device)).square().sum(), x, create_graph=True)
        results.append(torch.autograd.grad(grad.square().sum(), [x, *model.parameters()]))
    torch.testing.assert_close(*results)
    assert fused_with(model)["conv1"] == "conv bias group_norm silu"


@pytest.mark.parametrize("dynamic", [False, True])
def test_under_torch_compile(device, monkeypatch, dynamic):
    monkeypatch.setattr(layouts, "pays", lambda output: True)
    stock, fused = twins(Conditioned().to(device, FP64))
    torch.compiler.reset()
    fused.compile(backend="aot_eager", fullgraph=True, dynamic=dynamic)
    for size in (5, 7)[: 1 + dynamic]:
        assert_agree(stock, fused, image(size - 1, 8, size, size + 1, device=device), image(size - 1, 3, device=device))
    assert fused_with(fused)["conv1"] == "conv bias group_norm silu"


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("last", [nn.Identity(), nn.GroupNorm(2, 32), nn.InstanceNorm2d(32, affine=True)], ids=str)
def test_autocast_gives_stocks_types_and_errors_of_its_size(device, layout, last):
    stock = nn.ModuleList([Conditioned(32), copy.deepcopy(last)]).to(device, memory_format=layout)
    stock, fused = twins(type("Whole", (nn.ModuleList,), {"forward": lambda self, *x: self[1](self[0](*x))})(stock))

    def results(model, dtype):
        x = image(4, 32, 16, 16, dtype=dtype, device=device).contiguous(memory_format=layout).requires_grad_()
        with torch.autocast(device, BF16):
            out = model(x, image(4, 3, dtype=dtype, device=device))
        grads = torch.autograd.grad(out, [x, *model.parameters()], image(*out.shape, device=device).to(out.dtype))
        return out, torch.cat([grad.flatten() for grad in grads])

    exact, theirs, ours = results(copy.deepcopy(stock).double(), FP64), results(stock, FP32), results(fused, FP32)
    assert (ours[0].dtype, ours[0].stride()) == (theirs[0].dtype, theirs[0].stride())
    for our, their, right in zip(ours, theirs, exact, strict=True):
        assert (our - right).norm() <= 1.5 * (their - right).norm()
    assert "group_norm" in fused_with(fused)["0.conv1"]


@pytest.mark.parametrize("rank", [1, 3])
def test_other_ranks_stay_channels_last(device, monkeypatch, rank):
    monkeypatch.setattr(layouts, "pays", lambda output: True)
    conv, up, norm = (getattr(nn, f"{name}{rank}d") for name in ("Conv", "ConvTranspose", "InstanceNorm"))
    layers = conv(2, 4, 3), norm(4, affine=True), nn.LeakyReLU(inplace=True), up(4, 4, 2, 2), nn.Tanh(), conv(4, 3, 1)
    stock, fused = twins(nn.Sequential(*layers).to(device, FP64))
    assert_agree(stock, fused, image(2, 2, *[5] * rank, device=device))
    assert fused_with(fused)["0"] == "conv bias instance_norm leaky_relu(0.01)"
    assert {row.problem.y.layout for row in cf.report()} == {"channels_last"}


def test_kernels_compile_for_hopper_without_spills():
    view, operands = View.dense((16, 256, 64, 64), channels_last=True), frozenset({*SMALL, "bias", "addend"})
    tail = Tail(view, BF16, BF16, operands, Op("silu"), Norm(1e-5, FP32, True, groups=32), slope=Slope.FROM_INPUTS)
    for launch in (groupnorm.forward(tail, H100) + groupnorm.backward(tail, H100, operands)).launches:
        log = compiler.run_nvrtc(source.translation_unit(launch), H100.arch, "--no-cache").log
        assert re.search(r" 0 bytes stack frame, 0 bytes spill stores", log), log
