"""Modules."""

from .conv import Conv2d
from .fused import ConvBiasAct2d, ConvBNAct2d

__all__ = ["Conv2d", "ConvBNAct2d", "ConvBiasAct2d"]
