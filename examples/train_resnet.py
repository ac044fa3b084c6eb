"""Trains a torchvision ResNet on an image folder (one subfolder a class) or on synthetic data, with mixed precision.

python examples/train_resnet.py images --fuse
torchrun --nproc-per-node 8 examples/train_resnet.py images --fuse
"""

from __future__ import annotations

import argparse
import contextlib
import os
import time
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
import torchvision
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler
from torchvision.transforms import v2

import torch_convfind as cf

PRECISIONS = {"bf16": torch.bfloat16, "fp16": torch.float16, "off": None}


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not positive")
    return int(text)


def parse(argv: list[str] | None) -> argparse.Namespace:
    gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(
        description=__doc__.partition("\n")[0], formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("data", nargs="?", type=Path, help="an image folder; synthetic data if left out")
    parser.add_argument(
        "--model", default="resnet50", choices=torchvision.models.list_models(torchvision.models, "*resne*")
    )
    parser.add_argument("--batch", type=positive, default=128 if gpu else 8, help="images a step, on each rank")
    parser.add_argument("--size", type=positive, default=224, help="of the images")
    parser.add_argument("--epochs", type=positive, default=1, help="passes over the data")
    parser.add_argument("--steps", type=positive, default=50, help="an epoch, on synthetic data")
    parser.add_argument("--lr", type=float, default=0.01, help="the learning rate")
    parser.add_argument("--amp", choices=PRECISIONS, default="bf16" if gpu else "off", help="mixed precision")
    parser.add_argument("--workers", type=int, default=4, help="processes that load images")
    parser.add_argument("--device", default="cuda" if gpu else "cpu", help="where to train")
    parser.add_argument("--budget", type=float, help="the most seconds to spend on tuning")
    parser.add_argument("--save", type=Path, help="a file for the trained state_dict")
    backend = parser.add_mutually_exclusive_group()
    backend.add_argument("--stock", action="store_true", help="leave torch_convfind out, for comparison")
    backend.add_argument("--fuse", action="store_true", help="also fuse BatchNorm, residual adds and activations")
    arguments = parser.parse_args(argv)
    for folder in (arguments.data, arguments.save and arguments.save.parent):
        if folder and not folder.is_dir():
            parser.error(f"{folder} is not a folder")
    return arguments


def batches(arguments: argparse.Namespace, rank: int, ranks: int) -> tuple[Iterator[tuple[Tensor, Tensor]], int]:
    """This rank's share of every epoch, and the number of classes."""
    if arguments.data is None:
        images = torch.randn(arguments.batch, 3, arguments.size, arguments.size, device=arguments.device)
        batch = images, torch.randint(1000, (arguments.batch,), device=arguments.device)
        return (batch for _ in range(arguments.steps * arguments.epochs)), 1000
    steps = [v2.RandomResizedCrop(arguments.size), v2.RandomHorizontalFlip(), v2.ToImage()]
    steps += [v2.ToDtype(torch.float32, scale=True), v2.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])]
    try:
        folder = torchvision.datasets.ImageFolder(arguments.data, v2.Compose(steps))
    except FileNotFoundError as error:
        raise SystemExit(f"{arguments.data} needs a subfolder of images for each class: {error}") from None
    sampler = DistributedSampler(folder, ranks, rank)
    loader = DataLoader(
        folder,
        min(arguments.batch, len(sampler)),
        sampler=sampler,
        drop_last=True,  # a short last batch would be a new problem for every layer
        num_workers=arguments.workers,
        pin_memory=arguments.device != "cpu",
    )

    def epochs() -> Iterator[tuple[Tensor, Tensor]]:
        for epoch in range(arguments.epochs):
            sampler.set_epoch(epoch)
            yield from loader

    return epochs(), len(folder.classes)


def train(arguments: argparse.Namespace, rank: int = 0, ranks: int = 1) -> list[float]:
    device, dtype = torch.device(arguments.device), PRECISIONS[arguments.amp]
    torch.backends.cudnn.benchmark = True
    torch.manual_seed(rank)
    data, classes = batches(arguments, rank, ranks)
    model = torchvision.models.get_model(arguments.model, num_classes=classes)
    model.to(device, memory_format=torch.channels_last)
    if not arguments.stock:
        (cf.fuse if arguments.fuse else cf.patch)(model)
    replica = DistributedDataParallel(model) if dist.is_initialized() else model
    optimizer = torch.optim.SGD(model.parameters(), arguments.lr, momentum=0.9, weight_decay=1e-4, fused=True)
    scaler = torch.amp.GradScaler(device.type, enabled=dtype == torch.float16)

    losses, began, seen = [], time.perf_counter(), 0
    with (
        contextlib.nullcontext()
        if arguments.stock
        else cf.tuning(budget=arguments.budget, progress=False if rank else None)
    ):
        for step, (images, labels) in enumerate(data, 1):
            images = images.to(device, memory_format=torch.channels_last, non_blocking=True)
            with torch.autocast(device.type, dtype, enabled=dtype is not None):
                loss = F.cross_entropy(replica(images), labels.to(device, non_blocking=True))
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            seen += ranks * len(images)
            if rank == 0 and (step <= 2 or step % 10 == 0):  # the first step includes tuning
                losses.append(loss.item())
                print(f"step {step:5}   loss {losses[-1]:.3f}   {seen / (time.perf_counter() - began):.1f} images/s")
                began, seen = time.perf_counter(), 0
    if rank == 0 and not arguments.stock:
        print(cf.report())
    if rank == 0 and arguments.save:
        torch.save(model.state_dict(), arguments.save)
    return losses


def main(argv: list[str] | None = None) -> list[float]:
    arguments = parse(argv)
    if not dist.is_torchelastic_launched():
        return train(arguments)
    on_gpu = torch.device(arguments.device).type == "cuda"
    if on_gpu:
        arguments.device = f"cuda:{os.environ['LOCAL_RANK']}"
        torch.cuda.set_device(arguments.device)
    dist.init_process_group("nccl" if on_gpu else "gloo")
    try:
        return train(arguments, dist.get_rank(), dist.get_world_size())
    finally:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
