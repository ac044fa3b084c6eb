"""An NCHW model runs channels-last inside, and nothing outside can tell."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torchvision.models import resnet

import torch_convfind as cf
from torch_convfind.capture import layouts
from torch_convfind.core.problem import Operand
from torch_convfind.core.view import View
from torch_convfind.graph.loading import loader_for
from torch_convfind.graph.shuffling import Shuffle
from torch_convfind.graph.steps import Copy, Value
from torch_convfind.ops.layout import merged, relaid

from .compare import Block, assert_agree, fused_with, image, operators_run, twins
from .test_models import SMALL


@pytest.fixture(autouse=True)
def turns(monkeypatch):
    """Turns on the CPU and in float64 too, and lists the layout changes that a forward makes."""
    made = []

    def noting(tensor, channels_last):
        result = relaid(tensor, channels_last)
        made.extend([channels_last] * (result is not tensor))
        return result

    monkeypatch.setattr(layouts, "pays", lambda output: True)
    monkeypatch.setattr(layouts._RELAID, "function", noting)
    return made


def test_a_resnet_turns_once_on_the_way_in_and_once_on_the_way_out(device, turns):
    body = resnet.ResNet(resnet.BasicBlock, [2, 1, 1, 1])
    stock, fused = twins(nn.Sequential(*list(body.children())[:6]).to(device, torch.float64))
    assert_agree(stock, fused, image(2, 3, 36, 36, device=device))
    if device == "cpu":  # on a GPU, float64 convolutions always give NCHW, so each region turns again
        assert turns == [True, False]
        assert {row.problem.x.layout for row in cf.report() if row.problem.x.shape == (2, 64, 9, 9)} == {
            "channels_last"
        }
    assert all(parameter.grad.is_contiguous() for parameter in fused.parameters())
    with torch.no_grad():
        torch.testing.assert_close(*(m.eval()(image(2, 3, 36, 36, device=device)).view(2, -1) for m in (fused, stock)))


@pytest.mark.parametrize(
    "name", ["torchvision efficientnet", "torchvision densenet", "timm resnet", "timm pre-activation"]
)
def test_models_agree(device, name, turns):
    stock, fused = twins(SMALL[name]().to(device, torch.float64))
    assert_agree(stock, fused, image(3, 3, 40, 40, device=device))
    assert turns
    assert device == "cuda" or len(turns) <= (16 if "densenet" in name else 4)


class Doubling(nn.Module):
    """Needs stock's strides, and changes its input in place."""

    def forward(self, x):
        with torch.enable_grad():
            x.view(-1).mul_(2)
        return x


class Inner(Block):
    def __init__(self):
        super().__init__()
        self.doubling = Doubling()

    def forward(self, x):
        return self.bn1(self.conv1(self.doubling(x))) + x


class Outer(Block):
    def __init__(self):
        super().__init__()
        self.inner, self.block = Inner(), Block()


def views(self, x):
    return self.block(self.block(x)).view(len(x), -1)


def changed_by_a_child(self, x):
    out = self.bn1(self.conv1(x))
    return self.inner(out) + out


def changed_through_an_alias(self, x):
    out = self.bn1(self.conv1(x)) * 1
    alias = out
    alias += x
    alias[:, 0] = 0
    return self.block(out), out


def dropout_and_strides(self, x):
    out = self.block(x)
    return F.dropout(out, 0.5, self.training), out * out.stride(1)


def mixed_layouts(self, x):
    other = x.contiguous(memory_format=torch.channels_last)
    out = self.block(x)
    return other + out, other + self.bn1(self.conv1(out)), torch.cat([out, x], 1), out.mean(2)


def gated(self, x):
    out = self.block(x)
    gate = self.conv2(out.mean((2, 3), keepdim=True)).sigmoid()
    return out * gate, self.conv1(F.interpolate(gate, size=4))


@pytest.mark.parametrize(
    "forward", [views, changed_by_a_child, changed_through_an_alias, dropout_and_strides, mixed_layouts, gated]
)
def test_nothing_sees_the_layout(forward, turns):
    stock, fused = twins(type("Wired", (Outer,), {"forward": forward})())
    assert_agree(stock, fused, image())
    assert True in turns


FROM_TOKENS = {
    "reshape": lambda tokens: tokens.mT.reshape(-1, 4, 5, 6),
    "view": lambda tokens: tokens.mT.view(-1, 4, 5, 6),
    "unflatten": lambda tokens: tokens.mT.unflatten(2, (5, 6)),
    "permute": lambda tokens: tokens.view(-1, 5, 6, 4).permute(0, 3, 1, 2),
}


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("way", FROM_TOKENS)
@pytest.mark.halved
def test_an_image_made_of_tokens_leads_to_stocks_strides(device, way, layout, batch, turns):
    """At batch 1, torch takes some of these for NCHW and others for channels-last."""

    def forward(self, tokens, skip):
        x = FROM_TOKENS[way](tokens) + self.block(skip)
        return self.conv1(x), F.interpolate(x, scale_factor=2)

    stock, fused = twins(type("Wired", (Outer,), {"forward": forward})().to(device, memory_format=layout))
    assert_agree(stock, fused, image(batch, 30, 4, device=device), image(batch, 4, 5, 6, device=device))
    assert fused_with(fused)["block.conv1"] == "conv batch_norm relu"
    assert True in turns or layout is torch.channels_last


@pytest.mark.parametrize("way", FROM_TOKENS)
def test_a_norm_of_one_image_made_of_tokens_is_fused(device, monkeypatch, way):
    def forward(self, tokens):
        return self.conv1(F.silu(F.group_norm(FROM_TOKENS[way](tokens), 2)))

    monkeypatch.setattr(layouts, "pays", lambda output: False)
    stock, fused = twins(type("Wired", (Block,), {"forward": forward})().to(device))
    assert_agree(stock, fused, tokens := image(1, 30, 4, device=device))
    assert not {"group_norm", "silu"} & operators_run(fused, tokens)


def test_a_group_norm_after_a_permute_leads_to_stocks_strides(device):
    def forward(self, x):
        return F.group_norm(F.layer_norm(self.conv1(x).permute(0, 2, 3, 1), (4,)).permute(0, 3, 1, 2), 2)

    assert_agree(*twins(type("Wired", (Block,), {"forward": forward})().to(device)), image(device=device))


def test_hooks_and_gradients_get_stocks_strides():
    _, fused = twins(nn.Sequential(Block(), Block(), Block()))
    x, seen = image().requires_grad_() * 1, []
    x.register_hook(lambda grad: seen.append(grad))
    fused[1].register_forward_hook(lambda module, args, out: seen.extend([args[0], out]))
    fused(x).square().sum().backward()
    assert [tensor.stride() for tensor in seen] == [x.stride()] * 3


def test_channels_last_weights_keep_stocks_channels_last_output():
    stock, fused = twins(nn.Sequential(Block(), Block().to(memory_format=torch.channels_last), Block()))
    assert_agree(stock, fused, image())


def test_second_derivatives_under_autocast(device):
    stock, fused = twins(nn.Sequential(Block(), Block()).to(device, torch.float32))
    results = []
    for model, dtype in ((stock.double(), torch.float64), (fused, torch.bfloat16)):
        x = image(8, 4, 8, 8, dtype=torch.bfloat16, device=device).to(dtype).requires_grad_()
        with torch.autocast(device, torch.bfloat16):  # which leaves float64 alone
            out = model(x)
        (grad,) = torch.autograd.grad(out.square().sum(), x, create_graph=True)
        weights = [block.conv1.weight for block in model]
        results.append(torch.stack(torch.autograd.grad(grad.square().sum(), weights)))
    exact, ours = results
    assert (ours - exact).norm() < 0.25 * exact.norm()


def test_our_kernels_transpose_exactly(kernels):
    x = torch.randn(3, 24, 5, 8, device=kernels)
    assert "copy_" not in operators_run(lambda: relaid(relaid(x, True), False))
    nhwc = relaid(x, channels_last=True)
    assert nhwc.is_contiguous(memory_format=torch.channels_last)
    assert torch.equal(nhwc, x)
    assert torch.equal(relaid(nhwc, channels_last=False).view(-1), x.view(-1))


@pytest.mark.parametrize("shape", [(5, 3, 7, 7), (3, 300, 3, 3), (2, 130, 1, 11), (2, 5, 31, 31)])
@pytest.mark.parametrize("types", [("float32", "bfloat16"), ("float32", "float32"), ("float16", "float16")])
def test_one_kernel_turns_and_casts_a_weight(kernels, shape, types):
    own, narrow = (getattr(torch, name) for name in types)
    w = torch.randn(shape, device=kernels).to(own)
    expected = w.to(narrow, memory_format=torch.channels_last)
    for source, wanted in ((w, expected), (expected, w.to(narrow).to(own))):
        copy = Copy(Value.of(source).operand, Operand(View(shape, wanted.stride()), wanted.dtype), is_weight=True)
        torch.testing.assert_close(
            loader_for(copy, w.device).load().run(source)[0], wanted, rtol=0, atol=0, check_stride=True
        )


@pytest.mark.parametrize(
    ("shape", "factors", "dtype"),
    [
        ((2, 16, 3, 5, 7), (2, 2, 2), torch.bfloat16),
        ((1, 8, 1, 4, 3), (1, 2, 3), torch.float16),
        ((3, 4, 9, 11), (4, 4), torch.float32),
    ],
)
def test_depth_to_space_is_one_pass_of_ours(kernels, shape, factors, dtype):
    (samples, channels, *sides), rank = shape, len(factors)
    deep = torch.randn(samples, *sides, channels, *factors, device=kernels).to(dtype).flatten(rank + 1).movedim(-1, 1)
    pairs = (axis for place in range(rank) for axis in (2 + rank + place, 2 + place))
    spread, counts = deep.unflatten(1, (channels, *factors)).permute(0, 1, *pairs), [1, 1, *[2] * rank]
    expected = spread.reshape(samples, channels, *(side * factor for side, factor in zip(sides, factors, strict=True)))
    assert torch.equal(merged(spread, counts), expected)
    assert "copy_" not in operators_run(lambda: merged(spread, counts))
    work = Shuffle(Value.of(deep).operand, factors)
    assert torch.equal(work.in_torch(deep)[0], expected)
    turned = spread.transpose(-1, -3)
    assert torch.equal(merged(turned, counts).flatten(), turned.flatten())
