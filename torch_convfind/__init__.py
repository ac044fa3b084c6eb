"""A convolution backend for PyTorch that checks and times its kernels beside stock and remembers the fastest."""

import torch  # noqa: F401 (before the extension, so that both use torch's OpenMP runtime)

from . import nn
from .algorithms.registry import solvers
from .core.problem import Problem
from .core.solver import NoSolverError, Solver
from .dispatch.controls import find, register_solver, tuning, using
from .dispatch.reporting import report
from .ops.functional import conv1d, conv2d, conv3d, conv_bias_act, conv_transpose1d, conv_transpose2d, conv_transpose3d
from .ops.override import disable, enable
from .runtime.files import ConvfindWarning

__all__ = [
    "ConvfindWarning",
    "NoSolverError",
    "Problem",
    "Solver",
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_bias_act",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
    "disable",
    "enable",
    "find",
    "nn",
    "register_solver",
    "report",
    "solvers",
    "tuning",
    "using",
]
