"""Convolution-heavy models from their own libraries, with random weights. `small` gives a toy size."""

from __future__ import annotations

import functools
import os
import tempfile
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# ultralytics would otherwise install packages, report usage and write to the home folder.
os.environ |= {"YOLO_OFFLINE": "true", "YOLO_AUTOINSTALL": "false", "YOLO_VERBOSE": "false"}
os.environ.setdefault("YOLO_CONFIG_DIR", tempfile.gettempdir())


class Workload(NamedTuple):
    """The model is in the mode in which it is timed."""

    model: nn.Module
    inputs: tuple[Tensor, ...]
    call: Callable[..., Tensor] = lambda model, *inputs: model(*inputs)


def _decode(model: Any, latents: Tensor) -> Tensor:
    return model.decode(latents, return_dict=False)[0]


def sd_vae_decode(small: bool) -> Workload:
    """FLUX's VAE (SDXL's, with 16 latent channels): one 1024x1024 image."""
    from diffusers import AutoencoderKL

    model = AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
        block_out_channels=(32, 32, 64, 64) if small else (128, 256, 512, 512),
        layers_per_block=2,
        latent_channels=16,
        sample_size=1024,
        use_quant_conv=False,
        use_post_quant_conv=False,
        norm_num_groups=8 if small else 32,
    )
    side = 4 if small else 128
    return Workload(model.eval(), (torch.randn(1, 16, side, side),), _decode)


def ddpm_unet(small: bool) -> Workload:
    """The UNet of diffusers' unconditional training example: 128x128, batch 16."""
    from diffusers import UNet2DModel

    batch, side = (2, 64) if small else (16, 128)
    model = UNet2DModel(
        sample_size=side,
        layers_per_block=2,
        norm_num_groups=4 if small else 32,
        block_out_channels=(16, 16, 32, 32, 32, 32) if small else (128, 128, 256, 256, 512, 512),
        down_block_types=("DownBlock2D",) * 4 + ("AttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "AttnUpBlock2D") + ("UpBlock2D",) * 4,
    )
    inputs = torch.randn(batch, 3, side, side), torch.randint(0, 1000, (batch,))
    return Workload(model, inputs, lambda model, x, time: model(x, time, return_dict=False)[0])


def wan_vae_decode(small: bool) -> Workload:
    """Wan 2.1's VAE: 5 latent frames to 17 frames of 480x832."""
    from diffusers import AutoencoderKLWan

    latents = torch.randn((1, 16, 3, 4, 6) if small else (1, 16, 5, 60, 104))
    return Workload(AutoencoderKLWan(base_dim=8 if small else 96).eval(), (latents,), _decode)


def yolo11m(small: bool) -> Workload:
    """YOLO11-m, 640x640, batch 32. The output is the head's raw boxes and scores."""
    from ultralytics.nn.tasks import DetectionModel

    def call(model: nn.Module, x: Tensor) -> Tensor:
        out = model(x)
        return torch.cat([out["boxes"].flatten(), out["scores"].flatten()])

    model = DetectionModel("yolo11n.yaml" if small else "yolo11m.yaml", nc=80, verbose=False)
    return Workload(model.train(), (torch.rand((2, 3, 64, 64) if small else (32, 3, 640, 640)),), call)


def nnunet3d(small: bool) -> Workload:
    """nnU-Net's 3d_fullres: six stages, InstanceNorm and LeakyReLU, 2x1x128^3."""
    from monai.networks.nets import DynUNet

    filters, side = ([4, 8, 16, 16], 16) if small else ([32, 64, 128, 256, 320, 320], 128)
    twos = [2] * (len(filters) - 1)
    model = DynUNet(3, 1, 14, [3] * len(filters), strides=[1, *twos], upsample_kernel_size=twos, filters=filters)
    return Workload(model, (torch.randn(2, 1, side, side, side),))


def hifigan(small: bool) -> Workload:
    """SpeechT5's vocoder: 16 clips of 400 frames."""
    from transformers import SpeechT5HifiGan, SpeechT5HifiGanConfig

    model = SpeechT5HifiGan(SpeechT5HifiGanConfig(upsample_initial_channel=32 if small else 512))
    for module in model.modules():  # under the library's own initial weights the signal vanishes
        if isinstance(module, nn.Conv1d | nn.ConvTranspose1d):
            module.reset_parameters()
    model.mean.zero_()
    model.scale.fill_(1)
    return Workload(model.eval(), (torch.randn((2, 4, 80) if small else (16, 400, 80)),))


def _classifier(name: str, small: bool) -> Workload:
    import timm

    return Workload(timm.create_model(name), (torch.randn((2, 3, 64, 64) if small else (128, 3, 224, 224)),))


class _DenseBlock(nn.Module):
    def __init__(self, width: int, growth: int) -> None:
        super().__init__()
        self.growing = nn.ModuleList(nn.Conv2d(width + i * growth, growth, 3, 1, 1) for i in range(4))
        self.last = nn.Conv2d(width + 4 * growth, width, 3, 1, 1)

    def forward(self, x: Tensor) -> Tensor:
        features = [x]
        for conv in self.growing:
            features.append(F.leaky_relu(conv(torch.cat(features, 1) if features[1:] else x), 0.2, inplace=True))
        return self.last(torch.cat(features, 1)) * 0.2 + x


class _ScaledResidual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x) * 0.2 + x


class _Upscaler(nn.Module):
    def __init__(self, width: int, growth: int, blocks: int) -> None:
        super().__init__()
        self.first, self.last = nn.Conv2d(3, width, 3, 1, 1), nn.Conv2d(width, 3, 3, 1, 1)
        body = (_ScaledResidual(*(_DenseBlock(width, growth) for _ in range(3))) for _ in range(blocks))
        self.body = nn.Sequential(*body, nn.Conv2d(width, width, 3, 1, 1))
        self.up1, self.up2, self.fine = (nn.Conv2d(width, width, 3, 1, 1) for _ in range(3))

    def forward(self, x: Tensor) -> Tensor:
        x = self.first(x)
        x = x + self.body(x)
        for conv in (self.up1, self.up2):
            x = F.leaky_relu(conv(F.interpolate(x, scale_factor=2, mode="nearest")), 0.2, inplace=True)
        return self.last(F.leaky_relu(self.fine(x), 0.2, inplace=True))


def rrdb(small: bool) -> Workload:
    """Real-ESRGAN's x4 generator with 6 blocks, as its anime model has."""
    model, side = (_Upscaler(16, 8, 2), 16) if small else (_Upscaler(64, 32, 6), 256)
    return Workload(model.eval(), (torch.rand(1, 3, side, side),))


MODELS: dict[str, Callable[[bool], Workload]] = {
    **{build.__name__: build for build in (sd_vae_decode, ddpm_unet, wan_vae_decode, yolo11m, nnunet3d, hifigan, rrdb)},
    **{name: functools.partial(_classifier, name) for name in ("convnext_tiny", "efficientnet_b0")},
}
