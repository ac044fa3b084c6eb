"""Classifies pictures with a pretrained timm model, fused, and prints its top five beside the stock model's.

    python examples/classify.py                      # the two photographs that come with scikit-learn
    python examples/classify.py cat.jpg dog.png

The weights come from the Hugging Face hub on the first run. On a GPU both models run in bf16.
"""

from __future__ import annotations

import argparse
import copy
import time
from pathlib import Path

import timm
import torch
from PIL import Image, ImageOps
from sklearn.datasets import load_sample_images

import torch_convfind as cf


def read(path: Path) -> Image.Image:
    try:
        with Image.open(path) as picture:
            return ImageOps.exif_transpose(picture).convert("RGB")
    except (OSError, Image.DecompressionBombError) as error:
        raise SystemExit(f"cannot read {path} as a picture: {error}") from None


def milliseconds(model: torch.nn.Module, batch: torch.Tensor, repeats: int) -> float:
    model(batch).cpu()
    began = time.perf_counter()
    for _ in range(repeats):
        logits = model(batch)
    logits.cpu()
    return (time.perf_counter() - began) * 1e3 / repeats


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pictures", nargs="*", type=Path)
    parser.add_argument("--model", default="resnet50.a1_in1k", help="a timm model trained on ImageNet-1k")
    parser.add_argument("--weights", type=Path, help="a local checkpoint, in place of the download")
    arguments = parser.parse_args()
    if not timm.is_model(arguments.model):
        parser.error(f"timm has no model named {arguments.model!r}")
    if arguments.weights and not arguments.weights.is_file():
        parser.error(f"{arguments.weights} is not a file")
    paths = arguments.pictures or [Path(name) for name in load_sample_images().filenames]
    pictures = [read(path) for path in paths]

    device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
    stock = timm.create_model(arguments.model, pretrained=not arguments.weights, checkpoint_path=arguments.weights)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(stock))
    stock = stock.eval().to(device, dtype, memory_format=torch.channels_last)
    batch = torch.stack([transform(picture) for picture in pictures]).to(
        device, dtype, memory_format=torch.channels_last
    )

    fused = cf.fuse(copy.deepcopy(stock))
    with torch.inference_mode():
        with cf.tuning():
            fused(batch)
        models, names = {"fused": fused, "stock": stock}, timm.data.ImageNetInfo()
        best = {label: model(batch).float().softmax(1).topk(5) for label, model in models.items()}
        for row, path in enumerate(paths):
            print(path.name)
            for label, (chances, classes) in best.items():
                words = (names.index_to_description(index).split(",")[0] for index in classes[row].tolist())
                print(f"  {label}:", ", ".join(f"{word} {p:.1%}" for word, p in zip(words, chances[row], strict=True)))
        print(str(cf.fusions(fused)).splitlines()[-1])
        for label, model in models.items():
            print(f"{label}: {milliseconds(model, batch, 20 if device == 'cuda' else 3):.1f} ms a batch")


if __name__ == "__main__":
    main()
