"""A model's FP8 layers and their scales, as a JSON file."""

from __future__ import annotations

import json
import math
import os
from typing import Any

from torch import nn

from ..capture import marks
from ..capture.fusing import fuse
from ..capture.patching import CONVOLUTIONS, Model, modules_of
from ..core.fp8 import LEAST_SCALE, MOST_SCALE
from ..records.exchange import read_text, write_text
from ..runtime.files import parse_json

_TAG, _FORMAT = "convfind_quantization", 1


def _layers(model: nn.Module, caller: str) -> dict[str, Any]:
    """By the names that they have with or without torch.compile's wrapper."""
    modules_of(model, caller)
    named = ((name.replace("_orig_mod.", ""), module) for name, module in model.named_modules())
    return {name: module for name, module in named if isinstance(module, CONVOLUTIONS)}


def _outline(module: Any) -> list[int]:
    return [module.in_channels, module.out_channels, *module.kernel_size]


def save_quantization(model: nn.Module, path: str | os.PathLike[str]) -> int:
    """Writes which layers `quantize` has chosen, with their scales, and returns their number. It holds no weights."""
    layers = {
        name: {"shape": _outline(module), "scale": scale, "fp8_residual": marks.has_fp8_residual(module)}
        for name, module in _layers(model, "save_quantization").items()
        if (scale := marks.scale_of(module))
    }
    lines = ",\n".join(f"{json.dumps(name)}: {json.dumps(layer)}" for name, layer in layers.items())
    write_text(path, f'{{"{_TAG}": {_FORMAT}, "layers": {{\n{lines}\n}}}}\n')
    return len(layers)


def load_quantization(model: Model, path: str | os.PathLike[str]) -> Model:
    """`fuse`, with the saved layers in FP8 and no others. Works in place and returns `model`. Nothing is measured.

    A file that is damaged, or is for another model, raises ValueError and changes nothing.
    """
    layers = _layers(model, "load_quantization")
    try:
        scales = _scales(parse_json(read_text(path)), layers)
    except ValueError as error:
        raise ValueError(f"cannot load {path}: {error}") from None
    for name, module in layers.items():
        marks.mark(module, *scales.get(name, (None, False)))
    return fuse(model)


def _scales(data: Any, layers: dict[str, Any]) -> dict[str, tuple[float, bool]]:
    """Each with whether the layer's residual is in FP8."""
    if not (isinstance(data, dict) and _TAG in data and isinstance(data.get("layers"), dict)):
        raise ValueError("save_quantization did not write it")
    if data[_TAG] != _FORMAT:
        raise ValueError(f"it has format {data[_TAG]!r}, and this version reads format {_FORMAT}")
    scales = {}
    for name, saved in data["layers"].items():
        fields: Any = saved if isinstance(saved, dict) else {}
        shape, scale = fields.get("shape"), fields.get("scale")
        if name not in layers:
            raise ValueError(f"the model has no convolution named {name!r}")
        if shape != (own := _outline(layers[name])):
            raise ValueError(f"the channels and filter of {name!r} are {own} in the model and {shape!r} in the file")
        if type(scale) not in (int, float) or not LEAST_SCALE <= scale <= MOST_SCALE or math.frexp(scale)[0] != 0.5:
            raise ValueError(f"the scale of {name!r} must be a power of two from 2^-126 to 2^120, not {scale!r}")
        if type(fp8_residual := fields.get("fp8_residual", False)) is not bool:
            raise ValueError(f"fp8_residual of {name!r} must be true or false, not {fp8_residual!r}")
        scales[name] = float(scale), fp8_residual
    return scales
