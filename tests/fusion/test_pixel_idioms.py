"""Libraries' spellings of pixel norms, ConvNeXt blocks and causal convolutions are fused, and agree with stock."""

import copy

import pytest
import torch
import torch.nn.functional as F
from diffusers.models.autoencoders.autoencoder_kl_cogvideox import CogVideoXResnetBlock3D
from diffusers.models.autoencoders.autoencoder_kl_hunyuan_video import HunyuanVideoUpsampleCausal3D
from diffusers.models.autoencoders.autoencoder_kl_ltx import LTXVideoResnetBlock3d
from timm.models.convnext import ConvNeXtBlock
from torch import nn
from torchvision.models.convnext import CNBlock
from transformers import ConvNextConfig
from transformers.models.convnext.modeling_convnext import ConvNextLayer

import torch_convfind as cf
from torch_convfind.capture import layouts, upsampling

from .compare import assert_agree, image, observe, operators_run, twins

FP64 = torch.float64


@pytest.fixture
def turns(monkeypatch):
    monkeypatch.setattr(layouts, "pays", lambda output: True)
    monkeypatch.setattr(upsampling, "pays", lambda image, weight: True)


class Layers(nn.Module):
    def __init__(self, rank, **settings):
        super().__init__()
        conv = getattr(nn, f"Conv{rank}d")
        self.first, self.conv = conv(6, 6, 1), conv(6, 6, 3, **settings)
        self.gamma, self.beta = (nn.Parameter(torch.randn(6)) for _ in range(2))
        self.double()

    def tables(self, x):
        return (one.view(-1, *[1] * (x.dim() - 2)) for one in (self.gamma, self.beta))


def wired(forward, rank, device="cpu", **settings):
    return twins(type("Wired", (Layers,), {"forward": forward})(rank, **settings).to(device))


def normalize(self, x):
    gamma, beta = self.tables(x)
    return F.silu(F.normalize(x.double(), dim=1).to(x.dtype) * 6**0.5 * gamma + 0.0 + beta)


def layer_norm(self, x):
    return F.gelu(F.layer_norm(x.movedim(1, -1), (6,), self.gamma, self.beta).movedim(-1, 1))


def rms_norm(self, x):
    return F.rms_norm(x.transpose(1, 2), (6,), self.gamma).relu_().transpose(2, 1)


def centred_arithmetic(self, x):
    (gamma, beta), mean = self.tables(x), x.mean(1, keepdim=True)
    return gamma * ((x - mean) / torch.sqrt(((x - mean) ** 2).mean(1, keepdim=True) + 1e-6)) + beta


@pytest.mark.parametrize(
    ("norm", "rank"),
    [(layer_norm, 2), (rms_norm, 1), (centred_arithmetic, 2)],
)
def test_a_norm_is_one_pass(device, turns, norm, rank):
    def forward(self, x):
        return self.conv(shown := norm(self, self.first(x))), shown

    stock, fused = wired(forward, rank, device)
    assert_agree(stock, fused, x := image(2, 6, *(3, 4, 5)[-rank:], device=device))
    assert not {"mul", "div", "native_layer_norm", "silu", "gelu", "relu_"} & operators_run(fused, x)


def test_arithmetic_that_is_no_norm_of_the_channels_stays(turns):
    def forward(self, x):
        x, y = self.first(x), x * 2
        wrong_axis = x * (x.square().mean(2, keepdim=True) + 1e-6).rsqrt()
        wrong_image = y * (x.square().mean(1, keepdim=True) + 1e-6).rsqrt()
        variance = y.square().mean(1, keepdim=True)
        changed = y.detach().mul_(2) * 1 * (variance + 1e-6).rsqrt()
        along_rows = F.normalize(x, dim=1) * self.gamma + self.beta
        return wrong_axis, wrong_image, changed, F.layer_norm(x, (6,), self.gamma), along_rows, F.normalize(x, 1)

    stock, fused = wired(forward, 2)
    with torch.no_grad():
        torch.testing.assert_close(fused(x := image(2, 6, 6, 6)), stock(x), check_stride=True)


def causal(self, x, cache):
    """Keeps its norm's last two frames in the list, and pads with zeros what the list lacks."""
    x = normalize(self, self.first(x))
    kept, missing = x[:, :, -2:].clone(), 2
    if cache:
        missing -= cache[0].shape[2]
        x = torch.cat([cache.pop().to(x.device), x], dim=2)
    cache.append(kept)
    return self.conv(F.pad(x, (1, 1, 1, 1, missing, 0)))


def streamed(model, x):
    cache, seen = [], []
    for frames in x.split([1, 2, 3], 2):
        seen += [model(frames, cache), *cache]
    return seen


class Streaming(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        return streamed(self.model, x)


def test_a_causal_convolution_reads_what_the_norm_wrote(device, turns):
    stock, fused = wired(causal, 3, device)
    assert_agree(Streaming(stock), Streaming(fused), x := image(1, 6, 6, 4, 5, device=device))
    assert "pass bias + normalize + silu + cat\n" in cf.fusions(fused).plan
    x = x.requires_grad_() * 1
    assert not {"cat", "constant_pad_nd", "mul"} & operators_run(lambda: streamed(fused, x))
    fused(x[:, :, :1], [])
    assert "fwd 1x6x1x4x5 * 6x6x1x3x3 p0x1x1" in cf.fusions(fused).plan


PADDED = {
    "even": (2, lambda x: F.pad(x, (2, 2, 1, 1)), {"padding": 1}, False),
    "unread": (2, lambda x: F.pad(x, (0, 1)), {"stride": 2}, False),
    "unread at some lengths": (1, lambda x: F.pad(x, (0, 1)), {"stride": 2}, True),
    "strided": (2, lambda x: F.pad(x, (0, 1, 0, 1)), {"stride": 2}, True),
    "dilated": (1, lambda x: F.pad(x, (8, 0)), {"dilation": 6}, True),
    "reflected": (2, lambda x: x, {"padding": (1, 2), "padding_mode": "reflect"}, True),
}


@pytest.mark.parametrize("name", PADDED)
def test_padding_is_geometry_or_a_pass_of_ours(device, turns, name):
    rank, pad, settings, needs_pass = PADDED[name]
    stock, fused = wired(lambda self, x: self.conv(pad(self.first(x))), rank, device, **settings)
    assert_agree(stock, fused, x := image(2, 6, *(3, 4, 5)[-rank:], device=device))
    assert not {"pad", "cat", "upsample_nearest3d"} & operators_run(fused, x)
    assert ("pass pad" in cf.fusions(fused).plan) == needs_pass


def test_an_image_may_change_after_it_was_padded():
    def forward(self, x):
        y = self.first(x)
        return y.add_(self.conv(F.pad(y, (1, 1, 1, 1)))) + self.conv(F.pad(x, (1, 1, 1, 1), value=1.0))

    assert_agree(*wired(forward, 2), image(2, 6, 4, 5))
    stock, fused = wired(lambda self, x: self.conv(F.pad(x, (1, 1, 1, 1))), 2)
    for model in (stock, fused):
        x = image(2, 6, 4, 5)
        x.add_(model(x)).sum().backward()
    torch.testing.assert_close(fused.conv.weight.grad, stock.conv.weight.grad)


def resampled(self, x):
    """Channels become frames, and each frame is doubled as an image."""
    (b, c, t, h, w), y = x.shape, self.first(x).contiguous()
    y = y.reshape(b, 2, 3, t, h, w)
    y = torch.stack((y[:, 0], y[:, 1]), 3).reshape(b, 3, 2 * t, h, w).permute(0, 2, 1, 3, 4).reshape(-1, 3, h, w)
    y = F.interpolate(y.double(), scale_factor=(2.0, 2.0), mode="nearest-exact").type_as(y)
    y = F.conv2d(y, self.conv.weight[:, :3, 0], padding=1)
    return self.conv(y.view(b, 2 * t, c, 2 * h, 2 * w).permute(0, 2, 1, 3, 4))


def test_reshapes_between_convolutions_keep_channels_last(turns):
    stock, fused = (model.float() for model in wired(resampled, 3))
    x = image(2, 6, 2, 4, 5, dtype=torch.float32)
    torch.testing.assert_close(observe(fused, x), observe(stock, x), rtol=1e-4, atol=1e-4)
    assert not {"stack", "upsample_nearest2d", "_upsample_nearest_exact2d"} & operators_run(fused, x)
    assert "nchw" not in cf.fusions(fused).plan


BLOCKS = {
    "timm": lambda: ConvNeXtBlock(16, drop_path=0.4, ls_init_value=1.0),
    "torchvision": lambda: CNBlock(16, 1.0, 0.4),
    "transformers": lambda: ConvNextLayer(ConvNextConfig(layer_scale_init_value=1.0), 16, 0.4),
}


def convnext(library, device):
    return twins(nn.Sequential(nn.Conv2d(3, 16, 1), BLOCKS[library](), BLOCKS[library]()).to(device, FP64))


@pytest.mark.parametrize("library", BLOCKS)
def test_convnext_blocks_are_one_region(device, turns, library):
    stock, fused = convnext(library, device)
    assert_agree(stock, fused, x := image(5, 3, 4, 5, device=device))
    assert not {"linear", "layer_norm", "gelu", "mul"} & operators_run(fused, x)
    assert cf.fusions(fused).plan.count("pass bias + layer_scale + drop_path + residual") == 2
    assert cf.fusions(fused).plan.count("region, forward") == 1


def test_convnext_under_autocast_has_stocks_types_and_errors_of_its_size(device):
    stock, fused = (model.eval() for model in convnext("timm", device))

    def results(model, dtype):
        model, x = copy.deepcopy(model).to(dtype), image(5, 3, 8, 8, dtype=dtype, device=device)
        with torch.autocast(device, torch.bfloat16):
            out = model(x)
        grads = torch.autograd.grad(out, list(model.parameters()), image(*out.shape, device=device).to(out.dtype))
        return out, torch.cat([grad.flatten() for grad in grads])

    ours, theirs, exact = results(fused, torch.float32), results(stock, torch.float32), results(stock, FP64)
    assert (ours[0].dtype, ours[0].stride()) == (theirs[0].dtype, theirs[0].stride())
    for one, other, right in zip(ours, theirs, exact, strict=True):
        assert (one - right).norm() < 1.3 * (other - right).norm()


def test_second_derivatives(turns):
    results = []
    for model in wired(causal, 3):
        x = image(2, 6, 2, 3, 3).requires_grad_()
        (grad,) = torch.autograd.grad(model(x, [x[:, :, :1].cos()]).sin().sum(), x, create_graph=True)
        results.append(torch.autograd.grad(grad.square().sum(), list(model.parameters())))
    torch.testing.assert_close(*results)


def test_under_torch_compile_with_symbolic_sizes(device, turns):
    def forward(self, x, earlier):
        x = causal(self, x, [earlier])
        pixels = F.layer_norm(x.movedim(1, -1), (6,))
        return x + (self.gamma * F.linear(pixels, self.first.weight.flatten(1))).movedim(-1, 1)

    stock, fused = wired(forward, 3, device)
    torch.compiler.reset()
    fused.compile(backend="aot_eager", fullgraph=True, dynamic=True)
    for size in (3, 7):
        assert_agree(stock, fused, *(image(1, 6, frames, size + 1, size + 2, device=device) for frames in (size, 2)))
    assert all(part in cf.fusions(fused).plan for part in ("normalize + silu + cat", "layer_scale + residual"))


VIDEO = {
    "cogvideox": (
        lambda: CogVideoXResnetBlock3D(8, groups=2, temb_channels=0, spatial_norm_dim=8),
        "modulation + silu + pad",
    ),
    "hunyuan": (lambda: HunyuanVideoUpsampleCausal3D(8), "pass upsample + pad"),
    "ltx": (lambda: LTXVideoResnetBlock3d(8, is_causal=False), "rms_norm + silu + pad"),
    "ltx with a shortcut": (lambda: LTXVideoResnetBlock3d(8, 16, is_causal=False), "pass layer_norm + copy"),
}


@pytest.mark.parametrize("name", VIDEO)
def test_blocks_of_other_video_models(device, turns, monkeypatch, name):
    """In fp32, since LTX's norm narrows float64."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    stock, fused = twins(VIDEO[name][0]().to(device))
    inputs = [image(2, 8, 5, 4, 6, dtype=torch.float32, device=device)]
    inputs += [None, inputs[0][:, :, :3, :2, :3]] * (name == "cogvideox")
    torch.testing.assert_close(observe(fused, *inputs), observe(stock, *inputs), rtol=1e-3, atol=1e-3)
    assert VIDEO[name][1] in cf.fusions(fused).plan
