"""A checkpoint must save the same tensors when it is computed again, so each block has to run as it first did."""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch.utils.checkpoint

from ..ops.eligibility import saving_hooks

_paths: weakref.WeakKeyDictionary[Any, list[Any]] = weakref.WeakKeyDictionary()  # by the checkpoint's frame
_replays: weakref.WeakKeyDictionary[Callable[..., Any], Iterator[Any]] = weakref.WeakKeyDictionary()


def current() -> list[Any] | Iterator[Any] | None:
    """In a checkpoint's first run, a list to which to add how each block runs. In a later one, those entries."""
    if (hooks := saving_hooks(False)) is None:
        return None
    pack = inspect.unwrap(hooks[0])
    if getattr(pack, "__module__", None) != torch.utils.checkpoint.__name__:
        return None
    cells = dict(zip(pack.__code__.co_freevars, pack.__closure__ or (), strict=True))
    if "frame" in cells:
        return _paths.setdefault(cells["frame"].cell_contents, [])
    if "target_frame_ref" not in cells:
        return None
    return _replays.setdefault(pack, iter(_paths.get(cells["target_frame_ref"].cell_contents(), ())))
