"""Tunes a whole Lightning `fit`: a small ResNet on scikit-learn's handwritten digits, with validation.

The block stays open round the run, so the sanity check, training, validation and each short last batch are tuned as
they are met. Under `strategy="ddp"` every rank runs this script, and they share one cache.
"""

from __future__ import annotations

import argparse

import lightning
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset, random_split
from torchvision.models.resnet import BasicBlock

import torch_convfind as cf


class Classifier(lightning.LightningModule):
    def __init__(self, width: int) -> None:
        super().__init__()
        stem = nn.Conv2d(1, width, 3, padding=1, bias=False), nn.BatchNorm2d(width), nn.ReLU()
        self.network = nn.Sequential(*stem, BasicBlock(width, width), nn.Flatten(), nn.Linear(64 * width, 10))

    def training_step(self, batch: list[Tensor]) -> Tensor:
        return F.cross_entropy(self.network(batch[0]), batch[1])

    def validation_step(self, batch: list[Tensor]) -> None:
        self.log("accuracy", (self.network(batch[0]).argmax(1) == batch[1]).float().mean(), sync_dist=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), 3e-3)


def main(argv: list[str] | None = None) -> float:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--width", type=int, default=32, help="channels of each layer")
    arguments = parser.parse_args(argv)
    torch.manual_seed(0)
    digits = load_digits()
    images = torch.tensor(digits.images, dtype=torch.float32)[:, None] / 8 - 1
    training, validation = random_split(TensorDataset(images, torch.tensor(digits.target)), [0.8, 0.2])
    trainer = lightning.Trainer(
        accelerator=arguments.device,
        precision="bf16-mixed" if arguments.device == "cuda" else "32-true",
        max_epochs=arguments.epochs,
        logger=False,
        enable_checkpointing=False,
    )

    model = cf.fuse(Classifier(arguments.width).to(memory_format=torch.channels_last))
    with cf.tuning():
        trainer.fit(model, DataLoader(training, 64, shuffle=True), DataLoader(validation, 120))

    accuracy = float(trainer.callback_metrics["accuracy"])
    trainer.print(f"{cf.report()}\n\naccuracy {accuracy:.1%}")
    return accuracy


if __name__ == "__main__":
    main()
