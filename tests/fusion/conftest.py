import pytest

from torch_convfind.ops import copies, deferral, eligibility, fused
from torch_convfind.ops import tail as ops

from ..emulator import EmulatedGpu
from ..harness import HAS_GPU


def _forget():
    fused.routes.clear()
    for cache in (ops._after_epilogue, copies._transposition, copies._cast, copies._turn, deferral._pass):
        cache.cache_clear()


@pytest.fixture
def kernels(monkeypatch):
    """The device on which tensors meet the GPU's kernels."""
    if not HAS_GPU:
        gpu = EmulatedGpu()
        monkeypatch.setattr(eligibility, "target", lambda device: (gpu.device, gpu))
    _forget()
    yield "cuda" if HAS_GPU else "cpu"
    _forget()
