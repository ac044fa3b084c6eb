"""MIOpenDriver's flags, and the problems that they describe."""

from __future__ import annotations

import argparse
import re
from typing import Any

import torch

from ..core.epilogue import BIAS, Op, Ops, batch_norm
from ..core.problem import DIRECTIONS, Geometry, Problem
from ..core.view import View
from .options import Arguments, Parser

COMMANDS = {
    "conv": torch.float32,
    "convfp16": torch.float16,
    "convbfp16": torch.bfloat16,
    "CBAInfer": torch.float32,
    "CBAInferfp16": torch.float16,
}
ANY_COMMAND = r"(?:conv|CBAInfer)(?:b?fp\d+|int\d+|tf32)?"

# The long name with `{}` for the axis, the short flag for each of depth, height and width, the default, the least.
_AXIS_FLAGS = [
    ("in_{}", "!HW", 32, 1, "input"),
    ("fil_{}", "@yx", 3, 1, "filter"),
    ("pad_{}", "$pq", 0, 0, "padding in"),
    ("conv_stride_{}", "#uv", 1, 1, "stride in"),
    ("dilation_{}", "^lj", 1, 1, "dilation in"),
    ("trans_output_pad_{}", "%YX", 0, 0, "with -m trans, output padding in"),
]
_AXES = {"d": "depth", "h": "height", "w": "width"}
_LAYOUTS = {2: ("NCHW", "NHWC"), 3: ("NCDHW", "NDHWC")}

# Flags that we cannot honour: the one value that asks for nothing, and why.
_FILES, _TYPES = "operands are seeded, and neither read nor written", "every operand has the command's type"
_REFUSED = {("-r", "--pad_val"): ("0", "padding is always zero")}
_REFUSED_IN_CONV = {
    ("-o", "--dump_output"): ("0", _FILES),
    ("-d", "--in_data"): ("", _FILES),
    ("-e", "--weights"): ("", _FILES),
    ("-a", "--in_bias"): ("", _FILES),
    ("-D", "--dout_data"): ("", _FILES),
    ("-C", "--verification_cache"): ("", "the reference is computed each time"),
    ("-Z", "--tensor_vect"): ("0", "there are no vectorised layouts"),
    ("-L", "--vector_length"): ("1", "there are no vectorised layouts"),
    ("-U", "--in_cast_type"): ("-1", _TYPES),
    ("-R", "--wei_cast_type"): ("-1", _TYPES),
    ("-T", "--out_cast_type"): ("-1", _TYPES),
}
_REFUSED_IN_FUSION = {("-D", "--dot_graph"): ("", "there is no graph to draw")}
_FUSION_MODES = ("CBNA", "CNA", "NA", "CN", "CBA", "CA", "CB")


def why_unsupported(command: str) -> str | None:
    """For the commands of MIOpenDriver that are convolutions in a type that we lack."""
    is_known = command in COMMANDS or not re.fullmatch(ANY_COMMAND, command)
    return None if is_known else f"{command} is not supported; there are {', '.join(COMMANDS)}"


def _whole(least: int, most: int = (1 << 31) - 1) -> Any:
    def parse(text: str) -> int:
        if not (re.fullmatch(r"[-+]?[0-9]{1,20}", text) and least <= int(text) <= most):
            raise argparse.ArgumentTypeError(f"{text[:40]!r} is not a whole number from {least} to {most}")
        return int(text)

    return parse


def _refusal(harmless: str, reason: str) -> Any:
    def parse(text: str) -> str:
        if text != harmless:
            raise argparse.ArgumentTypeError(f"it is not supported, because {reason}")
        return text

    return parse


def add_flags(parser: Parser, command: str) -> None:
    fused = command.startswith("CBAInfer")
    parser.set_defaults(driver=command)
    parser.add_argument("--device", choices=("cpu", "cuda"), help="by default the GPU if there is one")
    parser.add_argument("--tf32", action="store_true", help="let a GPU round float32 operands to TF32")
    add = parser.add_argument_group("MIOpenDriver's flags").add_argument

    def number(*names: str, default: int, least: int = 0, most: int = (1 << 31) - 1, help: str, **more: Any) -> None:
        add(*names, type=_whole(least, most), default=default, metavar="N", help=f"{help} ({default})", **more)

    number("-n", "--batchsize", default=32 if fused else 100, least=1, help="batch")
    number("-c", "--in_channels", default=3, least=1, help="input channels, over all groups")
    number("-k", "--out_channels", default=32, least=1, help="output channels, over all groups")
    number("-g", "--group_count", default=1, least=-(1 << 31), help="groups")
    number("-_", "--spatial_dim", default=2, least=2, most=3, help="2-D or 3-D")
    for name, letters, default, least, text in _AXIS_FLAGS[: 5 if fused else 6]:
        for letter, (axis, word) in zip(letters, _AXES.items(), strict=True):
            usual = 1 if fused and letter == "!" else default
            number(f"-{letter}", f"--{name.format(axis)}", default=usual, least=least, help=f"{text} {word}")
    for letter, name in (("I", "in"), ("f", "fil"), ("O", "out")):
        add(f"-{letter}", f"--{name}_layout", type=str.upper, metavar="LAYOUT", help="NCHW, NHWC, NCDHW or NDHWC")
    add("-z", "--pad_mode", choices=("default", "same", "valid"), default="default", help="overrides the padding")
    number("-i", "--iter", default=1 if fused else 10, least=1, most=10**6, help="samples of which the median is shown")
    number("-V", "--verify", default=1, help="check against float64 again, after Find's own check")
    number("-t", "--time", default=0, help="accepted: times are always shown")
    number("-w", "--wall", default=0, most=2, help="also show the time of a call with its launch")
    if fused:
        number("-F", "-J", "--fusion_mode", default=0, most=6, help="0 CBNA, 1 CNA, 3 CN, 4 CBA, 5 CA, 6 CB")
        number("-m", "--activMode", default=3, most=10, help="MIOpen's number for the activation; 3 is ReLU")
        number("-M", "--bnMode", default=0, most=1, help="must be 1, spatial, if there is a BatchNorm")
        for letter, name, value in (("A", "alpha", 1.0), ("B", "beta", 0.0), ("G", "gamma", 1.0)):
            add(f"-{letter}", f"--{name}", type=float, default=value, metavar="X", help=f"for the activation ({value})")
    else:
        number("-F", "--forw", default=0, most=7, help="the sum of 1 forward, 2 backward-data, 4 -weights; 0 is all")
        add("-m", "--mode", choices=("conv", "trans"), default="conv", help="plain or transposed")
        number("-b", "--bias", default=0, help="add a bias in the forward pass")
        number("-P", "--printconv", default=1, help="accepted: the problem is always shown")
        number("-G", "--gpualloc", default=0, most=1, help="accepted: operands are always made on the device")
    add("-s", "--search", type=_whole(0, 1), nargs="?", const=1, default=0, metavar="N", help="1 tries every config")
    add("-S", "--solution", default="-1", metavar="SOLVER", help="a solver's name; 0 is immediate mode and -1 is Find")
    for names, why in (_REFUSED | (_REFUSED_IN_FUSION if fused else _REFUSED_IN_CONV)).items():
        add(*names, type=_refusal(*why), help=argparse.SUPPRESS)


def _activation(flags: Arguments) -> Ops:
    mode, alpha = flags.activMode, flags.alpha
    if mode == 2 and (alpha, flags.beta) != (1, 1):
        raise ValueError("-m 2 (TANH) is supported only unscaled: add -A 1 -B 1")
    if mode in (6, 10):
        raise ValueError(f"-m {mode} ({'POWER' if mode == 6 else 'CLAMP'}) is not supported")
    if mode >= 7 and not (0 if mode == 7 else -1e30) <= alpha <= 1e30:
        raise ValueError(f"-A {alpha} is out of range for -m {mode}")
    plain = {1: Op("sigmoid"), 2: Op("tanh"), 3: Op("relu"), 4: Op("softplus", (1.0, 20.0)), 5: Op("abs")}
    with_alpha = {7: Op("clamp", (0.0, alpha)), 8: Op("leaky_relu", (alpha,)), 9: Op("elu", (alpha,))}
    return ((plain | with_alpha)[mode],) if mode else ()


def _fused_epilogue(flags: Arguments) -> Ops:
    steps = _FUSION_MODES[flags.fusion_mode]
    if "C" not in steps:
        raise ValueError(f"-F {flags.fusion_mode} ({steps}) is not supported, because it has no convolution")
    if "N" in steps and flags.bnMode == 0:
        raise ValueError(
            f"-M 0 (BatchNorm per activation) is not supported: add -M 1 to -F {flags.fusion_mode} ({steps}), "
            "or use -F 4 for convolution, bias and activation"
        )
    ops = (BIAS,) * ("B" in steps) + (batch_norm(1e-5),) * ("N" in steps)
    return ops + (_activation(flags) if "A" in steps else ())


def _is_channels_last(flags: Arguments, name: str, rank: int) -> bool:
    if (layout := getattr(flags, name)) not in (None, *_LAYOUTS[rank]):
        raise ValueError(f"--{name} {layout} is not supported; in {rank}-D there are {' and '.join(_LAYOUTS[rank])}")
    return layout == _LAYOUTS[rank][1]


def problems(flags: Arguments) -> list[Problem]:
    """A problem for each direction that is asked for. Raises ValueError, naming the flag, if there is none."""
    fused, rank = flags.driver.startswith("CBAInfer"), flags.spatial_dim
    image, taps, padding, stride, dilation, extra = (
        tuple(getattr(flags, name.format(axis), 0) for axis in "dhw"[-rank:]) for name, *_ in _AXIS_FLAGS
    )
    transposed, groups = not fused and flags.mode == "trans", max(1, flags.group_count)
    c, k = flags.in_channels, flags.out_channels
    if c % groups or k % groups:
        raise ValueError(f"-g {groups} must divide both -c {c} and -k {k}")
    if flags.pad_mode != "default":
        if transposed or any(size > 1 and spread > 1 for size, spread in zip(taps, dilation, strict=True)):
            raise ValueError(f"-z {flags.pad_mode} is not supported on a transposed or dilated convolution")
        # Half of what would make the output the input over the stride, rounded down.
        same = (max(0, t - (size % step or step)) // 2 for size, t, step in zip(image, taps, stride, strict=True))
        padding = tuple(same) if flags.pad_mode == "same" else (0,) * rank
    geometry = Geometry(stride, padding, dilation, transposed, extra if transposed else (0,) * rank, groups)
    x, w = (flags.batchsize, c, *image), ((c, k // groups, *taps) if transposed else (k, c // groups, *taps))
    shapes = {"in_layout": x, "fil_layout": w, "out_layout": geometry.output_shape(x, w)}
    x_view, w_view, y_view = (View.dense(shape, _is_channels_last(flags, name, rank)) for name, shape in shapes.items())

    device, dtype = flags.device or ("cuda" if torch.cuda.is_available() else "cpu"), COMMANDS[flags.driver]
    tf32 = flags.tf32 and device == "cuda" and dtype == torch.float32
    mask, epilogue = (1, _fused_epilogue(flags)) if fused else (flags.forw or 7, (BIAS,) * bool(flags.bias))
    return [
        Problem(direction, device, dtype, x_view, w_view, y_view, geometry, () if bit else epilogue, tf32=tf32)
        for bit, direction in enumerate(DIRECTIONS)
        if mask >> bit & 1
    ]
