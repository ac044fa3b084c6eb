import pytest
import torch


@pytest.fixture(autouse=True)
def _true_fp32(monkeypatch):
    """`Problem.create` follows this flag, and the check allows fifty times the error under TF32."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
