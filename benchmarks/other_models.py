"""More models of the same families, on which nothing was developed and for which no record ships."""

from __future__ import annotations

from collections.abc import Callable

import torch

from .real_models import Workload, sd_vae_decode, yolo11m


def sd_vae_encoder() -> Workload:
    """The encoder of FLUX's VAE in training: 256x256, batch 8."""
    return Workload(sd_vae_decode(False).model.encoder.train(), (torch.randn(8, 3, 256, 256),))


def unet2d() -> Workload:
    """MONAI's residual UNet in training: 512x512, batch 16."""
    from monai.networks.nets import UNet

    model = UNet(2, 3, 8, (32, 64, 128, 256, 512), (2, 2, 2, 2), num_res_units=2)
    return Workload(model, (torch.randn(16, 3, 512, 512),))


def yolov8l() -> Workload:
    """YOLOv8-l in inference, after ultralytics has folded its BatchNorms: 640x640, batch 16. The output is raw."""
    from ultralytics.nn.tasks import DetectionModel

    model = DetectionModel("yolov8l.yaml", nc=80, verbose=False).fuse(verbose=False).eval()
    model.model[-1].training = True  # torch.compile cannot trace its decoding of the boxes
    return Workload(model, (torch.rand(16, 3, 640, 640),), yolo11m(True).call)


def segresnet3d() -> Workload:
    """MONAI's SegResNet in training: 2x4x128^3."""
    from monai.networks.nets import SegResNet

    return Workload(SegResNet(3, 32, 4, 3), (torch.randn(2, 4, 128, 128, 128),))


def ltx_vae_decode() -> Workload:
    """LTX-Video's VAE: 4 latent frames to 25 frames of 512x704."""
    from diffusers import AutoencoderKLLTXVideo

    latents = torch.randn(1, 128, 4, 16, 22)
    return Workload(AutoencoderKLLTXVideo().eval(), (latents,), lambda model, z: model.decode(z, return_dict=False)[0])


OTHERS: dict[str, Callable[[], Workload]] = {
    build.__name__: build for build in (sd_vae_encoder, unet2d, yolov8l, segresnet3d, ltx_vae_decode)
}
