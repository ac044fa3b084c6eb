"""A fused model at many sizes: one capture, one plan, and stock's results."""

import os
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch_convfind as cf
from torch_convfind.capture import layouts, upsampling
from torch_convfind.runtime.source import translation_unit

from ..fusion.compare import assert_agree, image, operators_run, twins
from ..fusion.test_random_blocks import random_block, visible
from ..support import only_ours
from . import audit


class Mixed(nn.Module):
    """A little of each kind of step."""

    def __init__(self, width=8):
        super().__init__()
        self.first, self.bn = nn.Conv2d(width, width, 3, 2, 1, bias=False), nn.BatchNorm2d(width)
        self.depthwise, self.norm = nn.Conv2d(width, width, 3, padding=1, groups=width), nn.GroupNorm(2, width)
        self.up, self.last = nn.ConvTranspose2d(2 * width, width, 2, 2), nn.Conv2d(width, width, 1)

    def forward(self, x):
        y = F.relu(self.bn(self.first(x)))
        z = F.silu(self.norm(self.depthwise(y))) + y
        return self.last(F.leaky_relu(self.up(torch.cat([y, z], 1))))


def test_a_sequence_is_captured_once_and_then_planned_once_more(device, work):
    layers = nn.Conv1d(4, 8, 3), nn.BatchNorm1d(8), nn.GELU(), nn.ConvTranspose1d(8, 4, 4, 2), nn.ReLU()
    stock, fused = twins(nn.Sequential(*layers).to(device, torch.float64))
    for length in (140, 141):
        assert_agree(stock, fused, x := image(2, 4, length, device=device))
    assert (work["captures"], vars(x)) == (1, {})
    work.clear()
    for length in range(143, 250, 14):
        assert_agree(stock, fused, image(2, 4, length, device=device))
    assert not work
    assert "2x4x241" in cf.fusions(fused).plan
    assert not {"batch_norm", "gelu"} & operators_run(fused, image(2, 4, 251, device=device))


@pytest.mark.oldest
def test_both_sides_of_an_image_are_free_once_either_has_changed(device, work, monkeypatch):
    monkeypatch.setattr(layouts, "pays", lambda _: True)
    stock, fused = twins(Mixed().to(device, torch.float64))
    for sides in ((12, 14), (15, 14), (17, 9), (8, 21), (20, 20)):
        assert_agree(stock, fused, image(2, 8, *sides, device=device))
        assert "region, backward" in (plan := cf.fusions(fused).plan) and "one by one" not in plan
    assert work["captures"] == 2


class Remembering(nn.Conv2d):
    """As a detector does with its anchors."""

    shape = None

    def forward(self, x):
        if self.shape != x.shape:
            self.shape, self.ramp = x.shape, torch.arange(x.shape[2] * x.shape[3]).view(x.shape[2:])
        return super().forward(x).relu() + self.ramp


@pytest.mark.oldest
def test_a_shape_that_a_module_remembers_is_free_too(work):
    stock, fused = twins(nn.Sequential(Remembering(4, 4, 1)).double())
    for sides in ((9, 10), (11, 12), (13, 14), (13, 15), (16, 15)):
        assert_agree(stock, fused, image(2, 4, *sides))
    assert work["captures"] == 2
    assert_agree(stock, fused, image(2, 4, 16, 15))
    assert fused[0].shape == stock[0].shape


class Attending(nn.Module):
    """At batch 1, stock's strides after such a reshape have to be worked out again."""

    def __init__(self):
        super().__init__()
        self.norm, self.conv, self.strides = nn.GroupNorm(2, 8), nn.Conv2d(8, 8, 3), torch.ones(1)

    def forward(self, x):
        tokens = x.flatten(2).transpose(1, 2).contiguous().tanh()
        y = F.pad(tokens.transpose(1, 2).reshape(x.shape) + x, (1, 0, 0, 1), "replicate")
        y = self.conv(F.interpolate(self.norm(y), scale_factor=2))
        return y + y.new_full((y.shape[3],), self.strides[0])


def test_our_own_rewrites_fix_no_size(work, monkeypatch):
    monkeypatch.setattr(layouts, "pays", lambda _: True)
    stock, fused = twins(Attending().double())
    for sides in ((5, 6), (7, 9), (10, 11)):
        assert_agree(stock, fused, image(1, 8, *sides))
        assert "pass group_norm" in cf.fusions(fused).plan
    assert work["captures"] == 2
    assert not [row.reason for row in cf.fusions(fused) if "plain Python" in (row.reason or "")]


@pytest.mark.parametrize("seed", range(int(os.environ.get("EXAMPLES", 5))))
def test_a_random_block_agrees_with_stock_at_random_sizes(device, monkeypatch, seed):
    draw = random.Random(seed)
    monkeypatch.setattr(layouts, "pays", lambda output: seed % 2 == 0)
    monkeypatch.setattr(upsampling, "pays", lambda image, weight: True)
    while True:
        block, layout, source = random_block(draw, device)
        (stock, fused), learns = twins(block), [draw.random() < 0.6 for _ in range(2)]
        xs = [image(3, 4, n, n, device=device).contiguous(memory_format=layout) for n in draw.sample(range(3, 20), 5)]
        try:
            expected = [visible(stock, [x, x.cos()], learns, seed) for x in xs]
        except (RuntimeError, ValueError):  # it changes in place what autograd needs
            continue
        if "self.conv" in source:
            break
    for x, wanted in zip(xs, expected, strict=True):
        torch.testing.assert_close(visible(fused, [x, x.cos()], learns, seed), wanted, rtol=1e-7, atol=1e-7)


def test_on_an_h100_formulas_launch_exactly_what_planning_would(monkeypatch):
    audit.pretend_h100(monkeypatch)
    compared, model, draw = audit.audit(monkeypatch), cf.fuse(Mixed(64)), random.Random(0)
    for _ in range(9):
        with torch.autocast("cpu", torch.bfloat16):
            y = model(torch.zeros(4, 64, draw.randint(48, 62), draw.randint(48, 62)))
        y.backward(y.detach())
    assert min(compared[kind] for kind in ("routines", "passes", "convolutions")) >= 20, compared


def test_without_stock_a_new_size_compiles_no_depthwise_kernel_of_its_own(monkeypatch):
    audit.pretend_h100(monkeypatch)
    model, sources = cf.fuse(Mixed(64)), []
    monkeypatch.setattr(audit.IdleGpu, "function", lambda _, launch: sources.append(translation_unit(launch)) or 1)
    for widths in ((49, 53, 57, 61), (51, 55, 59)):
        known = set(sources)
        for width in widths:
            with torch.autocast("cpu", torch.bfloat16), torch.no_grad(), only_ours("fwd"):
                model(torch.zeros(4, 64, 60, width))
    assert any("DepthwiseRows" in text for text in known)
    assert set(sources) == known


@pytest.mark.gpu
def test_tensor_maps_are_bound_by_formula_too(work):
    stock, fused = twins(nn.Sequential(nn.Conv2d(64, 64, 3, 2, 1, bias=False), nn.BatchNorm2d(64), nn.ReLU()).cuda())
    for first in (49, 51):
        work.clear()
        for height in range(first, 64, 4):
            x = torch.randn(4, 64, height, 60, device="cuda").contiguous(memory_format=torch.channels_last)
            with torch.autocast("cuda", torch.bfloat16), torch.no_grad(), only_ours("fwd"):
                ours, theirs = fused(x), stock(x)
            assert (ours - theirs).norm() < 0.02 * theirs.norm()
    assert not work
