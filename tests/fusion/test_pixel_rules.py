"""Activations, pixel norms and cached frames join their convolutions: on a Hopper GPU, or else in the emulator."""

import contextlib
import copy

import pytest
import torch
import torch.nn.functional as F
from diffusers.models.autoencoders.autoencoder_kl_wan import WanResidualBlock
from timm.models.convnext import ConvNeXtBlock
from torch import nn

import torch_convfind as cf
from torch_convfind.capture import layouts, marks
from torch_convfind.graph import hardware
from torch_convfind.graph.fp8 import in_fp8
from torch_convfind.quantizing import gains

from ..harness import HAS_GPU
from ..sizes import audit
from ..support import forget_plans
from .compare import twins


@pytest.fixture
def hopper(kernels, monkeypatch):
    if hardware.target(torch.empty(0, device=kernels).device).arch != 90:
        pytest.skip("needs Hopper")
    monkeypatch.setattr(layouts, "pays", lambda output: True)
    if not HAS_GPU:  # only a GPU's fake tensors are trusted to have stock's strides beside a channels-last input
        monkeypatch.setattr(layouts, "_is_planar", lambda node: True)
    with cf.using("igemm_sm90", "direct") if HAS_GPU else contextlib.nullcontext():
        yield kernels


def steps_with(model, text):
    """The solver of each step that has this text."""
    return [line.split()[-1] for line in cf.fusions(model).plan.splitlines() if text in line]


def assert_as_accurate(run, stock, fused):
    """`run` gives a model's results, as a list."""
    for exact, theirs, ours in zip(run(copy.deepcopy(stock).double()), run(stock), run(fused), strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        assert (ours - exact).norm() <= 1.5 * (theirs - exact).norm() + 2e-3 * exact.norm()


def images(model, *shape):
    weight = next(model.parameters())
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).bfloat16().to(weight)


def trained(model, x):
    with torch.autocast(x.device.type, torch.bfloat16):
        out = model(x.requires_grad_())
    gradients = torch.autograd.grad(out, [x, *model.parameters()], images(model, *out.shape).to(out.dtype))
    return [out.detach(), *gradients]


def test_convnext_trains_as_a_norm_and_convolutions(hopper):
    blocks = 2 if HAS_GPU else 1  # a second reads the stream in two types
    stock, fused = twins(nn.Sequential(*(ConvNeXtBlock(16, ls_init_value=1.0) for _ in range(blocks))).to(hopper))
    assert_as_accurate(lambda model: trained(model, images(model, 3, 16, 6, 7)), stock, fused)
    for epilogue in ("+also(bias,gelu)", "+activation_gradient(gelu)", "+also(bias,layer_scale,residual)"):
        assert steps_with(fused, epilogue) == ["igemm_sm90"] * blocks
    assert steps_with(fused, "pass ") == ["layer_norm"] * blocks
    assert not steps_with(fused, "gradient of bias + gelu")


class Normalised(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.last = nn.Conv2d(8, 24, 1), nn.LayerNorm(24), nn.Conv2d(24, 8, 1)

    def forward(self, x):
        return self.last(F.silu(self.norm(self.first(x).movedim(1, -1)).movedim(-1, 1)))


def test_a_layer_norm_trains_in_the_epilogue(hopper):
    stock, fused = twins(Normalised().to(hopper))
    assert_as_accurate(lambda model: trained(model, images(model, 3, 8, 6, 7)), stock, fused)
    assert steps_with(fused, "+also(bias,layer_norm,silu)") == ["igemm_sm90"]


@torch.no_grad()
def decoded(block, lengths):
    cache, seen = [None, None], []
    for frames in images(block, 1, 72, sum(lengths), 3, 4).split(lengths, 2):
        seen += [block(frames.contiguous(), cache, [0]), *cache]
    return seen


def test_a_video_block_reads_its_cache_in_place(hopper):
    stock, fused = twins(WanResidualBlock(72, 72).to(hopper, torch.bfloat16).eval())
    assert_as_accurate(lambda block: decoded(block, [1, 3, 3]), stock, fused)
    assert steps_with(fused, "cat(2)> +bias +then(normalize,silu)") == ["igemm_sm90"]
    assert steps_with(fused, "cat(2)> +bias +residual") == ["igemm_sm90"]
    assert steps_with(fused, "pass ") == ["silu"]
    assert all(row.fused for row in cf.fusions(fused))
    assert not steps_with(fused, "copy 1x72")


@torch.no_grad()
def test_in_fp8_one_pass_joins_and_converts_the_frames_and_the_norm_stays_fused(hopper):
    stock, fused = twins(WanResidualBlock(80, 80).to(hopper, torch.bfloat16).eval())
    x = images(stock, 1, 80, 2, 2, 3)
    cache = [x.contiguous(memory_format=torch.channels_last_3d)] * 2
    fused(x, cache.copy(), [0])
    found = [site for own in gains.sites(fused).values() for site in own]
    assert [(site.problem.frames.earlier, in_fp8(site.step).frames, site.share_of_a_pass) for site in found] == [
        (2, None, 1)
    ] * 2
    for conv in (fused.conv1, fused.conv2):
        marks.mark(conv, 2**-4)
    ours, theirs = (block(x, cache.copy(), [0]) - x for block in (cf.fuse(fused), stock))
    assert (ours - theirs).norm() < 0.08 * theirs.norm()
    assert steps_with(fused, "+bias +then(normalize,silu)") + steps_with(fused, "fp8 to bf16") == ["igemm_sm90"] * 3
    assert steps_with(fused, "pass ") == ["silu", "to_fp8", "to_fp8"]


@pytest.mark.gpu
@pytest.mark.parametrize("lengths", [[1, 1, 1, 1], [2, 2, 1]], ids=str)
def test_short_chunks_keep_the_cache_whole(hopper, lengths):
    stock, fused = twins(WanResidualBlock(72, 72).to(hopper, torch.bfloat16).eval())
    assert_as_accurate(lambda block: decoded(block, lengths), stock, fused)
    assert len(steps_with(fused, "cat(2)>")) == 2
    assert not steps_with(fused, "copy 1x72")


class Keeping(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv3d(8, 72, (3, 1, 1))

    def forward(self, x, cache):
        listed, returned, stored, both = (x[:, :, -2:].clone() for _ in range(4))
        y = self.conv(torch.cat([cache[0], x], 2))
        cache[:], self.stored = (listed, both), stored
        return y, returned, both.to(x.dtype)


@torch.no_grad()
def test_only_what_goes_to_the_list_alone_is_channels_last(hopper):
    results = []
    for model in twins(Keeping().to(hopper, torch.bfloat16)):
        cache = [images(model, 1, 8, 2, 3, 4), None]
        results.append((*model(images(model, 1, 8, 3, 3, 4), cache)[1:], model.stored, *cache))
    (*stock, stock_listed, stock_both), (*ours, listed, both) = results
    torch.testing.assert_close((ours, both), (stock, stock_both), check_stride=True)
    assert torch.equal(listed, stock_listed)
    assert (listed.stride(1), stock_listed.is_contiguous()) == (1, True)


class Replicating(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.conv = nn.GroupNorm(2, 8), nn.Conv3d(8, 72, (3, 1, 3), padding=(0, 0, 1))

    def forward(self, x):
        x = F.silu(self.norm(x))
        return self.conv(torch.cat([x[:, :, :1].repeat(1, 1, 2, 1, 1), x], 2))


@torch.no_grad()
def test_replicated_frames_are_not_written(hopper):
    stock, fused = twins(Replicating().to(hopper, torch.bfloat16))
    assert_as_accurate(lambda model: [model(images(model, 2, 8, 3, 2, 5))], stock, fused)
    assert steps_with(fused, "replicate(2,0)>") == ["igemm_sm90"]


def test_formulas_for_new_sizes_launch_what_planning_would(fresh, monkeypatch):
    audit.pretend_h100(monkeypatch)
    monkeypatch.setattr(layouts, "_is_planar", lambda node: True)
    compared = audit.audit(monkeypatch)
    convnext, video = cf.fuse(ConvNeXtBlock(64)), cf.fuse(WanResidualBlock(96, 96).bfloat16().eval())
    for side in range(50, 55):
        with torch.autocast("cpu", torch.bfloat16):
            y = convnext(torch.zeros(4, 64, side, side + 7))
        y.backward(y.detach())
        cache = [torch.zeros(1, 2, side, side + 7, 96).bfloat16().movedim(-1, 1) for _ in range(2)]
        with torch.no_grad():
            video(torch.zeros(1, 96, 4, side, side + 7).bfloat16(), cache, [0])
    assert steps_with(convnext, "+also(") + steps_with(video, "cat(2)>") == ["igemm_sm90"] * 4
    assert min(compared[kind] for kind in ("routines", "passes", "convolutions")) >= 6, compared
    forget_plans()
