"""Flips chosen bits in one layer's output, inside a wrapped solver, and counts the predictions that change."""

from __future__ import annotations

import argparse

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import Tensor, nn

import torch_convfind as cf

TRAINING_IMAGES = 1400


class Faulty(cf.Solver):
    """Runs another solver's plan, then flips `bit` in `count` output elements of each image, if the weight is `target`.

    Find's check brings its own weight, so the solver passes it, and only the chosen layer is ever wrong.
    """

    name = "faulty"

    def __init__(self, inner: str, target: Tensor, count: int) -> None:
        self.inner, self.target, self.count = cf.get_solver(inner), target, count
        self.bit: int | None = None

    def declines(self, problem, device):
        return self.inner.declines(problem, device)

    def configs(self, problem, device):
        return self.inner.configs(problem, device)

    def plan(self, problem, device, config):
        return self.inner.plan(problem, device, config) + cf.Plan((cf.Call(self.flip),))

    def flip(self, tensors: dict[str, Tensor]) -> None:
        if self.bit is not None and tensors["w"].data_ptr() == self.target.data_ptr():
            words = tensors["y"].view(torch.int32)
            order = torch.rand(len(words), words[0].numel(), generator=torch.Generator().manual_seed(0)).argsort(1)
            hit = (order < self.count).view(words.shape).to(words.device)
            words ^= hit.int() << self.bit


def trained_network(images: Tensor, labels: Tensor) -> nn.Module:
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(1, 8, 3, padding=1),
        nn.ReLU(),
        nn.Conv2d(8, 16, 3, stride=2, padding=1),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(256, 10),
    ).to(images.device)
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for batch in torch.randint(len(images), (100, 64), device=images.device):
        optimizer.zero_grad()
        F.cross_entropy(model(images[batch]), labels[batch]).backward()
        optimizer.step()
    return model.eval()


def main(argv: list[str] | None = None) -> dict[int, float]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layer", choices=["0", "2"], default="2", help="the convolution's name in the network")
    parser.add_argument(
        "--bits", type=int, nargs="+", choices=range(32), default=[0, 22, 23, 27, 30, 31], metavar="BIT"
    )
    parser.add_argument("--count", type=int, default=1, help="elements to hit in each image")
    parser.add_argument("--solver", choices=cf.solvers(), default="direct", help="the solver to wrap")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda" if torch.cuda.is_available() else "cpu")
    arguments = parser.parse_args(argv)

    digits = load_digits()
    images = torch.tensor(digits.images, dtype=torch.float32, device=arguments.device)[:, None] / 8 - 1
    labels = torch.tensor(digits.target, device=arguments.device)
    model = cf.patch(trained_network(images[:TRAINING_IMAGES], labels[:TRAINING_IMAGES]))
    images, labels = images[TRAINING_IMAGES:], labels[TRAINING_IMAGES:]
    solver = cf.register_solver(Faulty(arguments.solver, model.get_submodule(arguments.layer).weight, arguments.count))

    changed = {}
    with cf.using("faulty"), torch.no_grad():
        clean = model(images).argmax(1)
        print(f"no fault: accuracy {(clean == labels).float().mean():.1%} on {len(labels)} images")
        for bit in arguments.bits:
            solver.bit = bit
            guesses = model(images).argmax(1)
            changed[bit] = (guesses != clean).float().mean().item()
            field = "sign" if bit == 31 else "exponent" if bit >= 23 else "mantissa"
            accuracy = (guesses == labels).float().mean()
            print(f"bit {bit:2} ({field}): {changed[bit]:.1%} of predictions change, accuracy {accuracy:.1%}")
    return changed


if __name__ == "__main__":
    main()
