import pytest

from torch_convfind.ops import fused
from torch_convfind.ops import tail as ops

from ..emulator import EmulatedGpu
from ..harness import HAS_GPU


def _forget():
    fused.routes.clear()
    ops._after_epilogue.cache_clear()


@pytest.fixture
def kernels(monkeypatch):
    """The device on which tensors meet the GPU's kernels."""
    if not HAS_GPU:
        gpu = EmulatedGpu()
        monkeypatch.setattr(ops, "target", lambda device: (gpu.device, gpu))
    _forget()
    yield "cuda" if HAS_GPU else "cpu"
    _forget()
