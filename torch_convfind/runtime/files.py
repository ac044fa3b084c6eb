"""The cache folder. Nothing here raises because of what is, or cannot be put, on disk."""

from __future__ import annotations

import contextlib
import os
import uuid
import warnings
from pathlib import Path

_warned: set[str] = set()


class ConvfindWarning(UserWarning):
    """Something costs speed, but not correctness."""


def warn_once(topic: str, message: str) -> None:
    if topic not in _warned:
        _warned.add(topic)
        warnings.warn(f"torch_convfind: {message}", ConvfindWarning, stacklevel=2)


def cache_folder() -> Path:
    if chosen := os.environ.get("TORCH_CONVFIND_CACHE"):
        return Path(os.path.expanduser(chosen))
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "torch_convfind"


def warn_about_cache(message: str) -> None:
    warn_once(f"cache {cache_folder()}", message)


def read(path: Path) -> bytes | None:
    try:
        return path.read_bytes()
    except FileNotFoundError:
        return None
    except OSError as error:
        warn_about_cache(f"cannot read the cache ({error})")
        return None


def write(path: Path, data: bytes) -> None:
    """Replaces the file in one step, so that readers and other writers need no lock."""
    temporary = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary.write_bytes(data)
        temporary.replace(path)
    except OSError as error:
        warn_about_cache(f"cannot write the cache ({error}); results last for this process only")
        with contextlib.suppress(OSError):
            temporary.unlink()
