"""A convolution backend for PyTorch that checks and times its kernels beside stock and remembers the fastest."""

import torch  # noqa: F401 (before the extension, so that both use torch's OpenMP runtime)

from . import nn
from .algorithms.registry import solvers
from .core.problem import Problem
from .core.solver import NoSolverError, Solver
from .dispatch.controls import find, register_solver, tuning, using
from .dispatch.reporting import report
from .ops.batchnorm import bn_act, conv_bn_act
from .ops.functional import conv1d, conv2d, conv3d, conv_bias_act, conv_transpose1d, conv_transpose2d, conv_transpose3d
from .ops.override import disable, enable
from .rewrite.fusing import fuse
from .rewrite.listing import fusions
from .rewrite.patching import patch, unpatch
from .runtime.files import ConvfindWarning

__all__ = [
    "ConvfindWarning",
    "NoSolverError",
    "Problem",
    "Solver",
    "bn_act",
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_bias_act",
    "conv_bn_act",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
    "disable",
    "enable",
    "find",
    "fuse",
    "fusions",
    "nn",
    "patch",
    "register_solver",
    "report",
    "solvers",
    "tuning",
    "unpatch",
    "using",
]
