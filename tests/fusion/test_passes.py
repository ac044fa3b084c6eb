"""The streaming passes against float64: the CPU's, and the GPU's on a GPU or else in the emulator."""

import re
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import torch_convfind as cf
from torch_convfind.algorithms.passes import batchnorm, copy_weights
from torch_convfind.algorithms.passes.tail import Norm, Pool, Slope, Tail
from torch_convfind.core.device import H100
from torch_convfind.core.epilogue import ACTIVATIONS, Op
from torch_convfind.core.problem import Operand
from torch_convfind.core.view import View
from torch_convfind.graph import operators
from torch_convfind.graph.batching import CopyWeights
from torch_convfind.graph.forward import POINTWISE
from torch_convfind.graph.loading import loader_for
from torch_convfind.graph.steps import Pass, Value
from torch_convfind.ops.activations import parse_activation
from torch_convfind.ops.region import Fused, Region
from torch_convfind.runtime import compiler, source

from ..harness import load

BF16, FP16, FP32, FP64 = torch.bfloat16, torch.float16, torch.float32, torch.float64
NAMES = [name if name != "clamp" else "relu6" for name in ACTIVATIONS]
on_gpu = pytest.mark.gpu


def through_passes(x, *calls):
    """Each call is an operator, with its operands after the image."""
    tensors, nodes = [x], []
    for op, *operands in calls:
        numbers = [None if one is None else len(tensors) + place for place, one in enumerate(operands)]
        nodes.append(operators.Node(op, (nodes[-1].output if nodes else 0, *numbers), -1 - len(nodes)))
        tensors += operands
    region = Region(operators.Graph.of(nodes))
    out = region(*(tensors[number] for number in region.graph.inputs))
    assert isinstance(region.latest, Fused)
    return out


def check(device, shape, dtype=FP32, nhwc=True, activation="relu", norm="train", residual=False, **options):
    """Runs one tail forward and backward, and compares everything that it writes with stock operators in float64."""
    torch.manual_seed(0)
    view, op, pool = View.dense(shape, nhwc), parse_activation(activation), options.get("pool")
    out_dtype, norm_dtype = options.get("out_dtype", dtype), options.get("norm_dtype", torch.promote_types(dtype, FP32))
    per_channel = (shape[1], *[1] * (len(shape) - 2))

    def draw(size, dtype, mean=0.0):
        return (torch.randn(size, device=device) + mean).to(dtype)

    x = torch.empty_strided(*view, dtype=dtype, device=device).copy_(draw(shape, FP32, options.get("mean", 0.5)))
    leaves = {"x": x}
    if residual:
        leaves["residual"] = torch.empty_like(x, dtype=out_dtype).copy_(draw(shape, FP32))
    if not norm:
        leaves["bias"] = draw(shape[1], dtype)
    elif options.get("affine", True):
        leaves |= {"gamma": draw(shape[1], norm_dtype), "beta": draw(shape[1], norm_dtype)}
    factors = draw((shape[0], *[1] * (len(shape) - 1)), out_dtype) if options.get("factors") else None
    running = [draw(shape[1], norm_dtype), draw(shape[1], norm_dtype).abs() + 0.5]
    exact = {name: tensor.double().clone().requires_grad_() for name, tensor in leaves.items()}
    exact_running = [tensor.double().clone() for tensor in running]

    if norm:
        z = F.batch_norm(exact["x"], *exact_running, exact.get("gamma"), exact.get("beta"), norm == "train", 0.25, 1e-3)
    else:
        z = exact["x"] + exact["bias"].view(per_channel)
    z = (z if factors is None else z * factors) + exact.get("residual", 0)
    expected = ACTIVATIONS[op.kind](z, *op.args)
    expected = F.max_pool2d(expected, *pool) if pool else expected

    batches = torch.tensor(3, device=device)
    given = {name: tensor.requires_grad_() for name, tensor in leaves.items()}
    if norm:
        first = operators.BatchNorm(norm == "train", 0.25, 1e-3, frozen=out_dtype != dtype)
        calls = [(first, *running, given.get("gamma"), given.get("beta"), batches if norm == "train" else None)]
    else:  # a bias belongs to a convolution, and this one copies its input
        ones = torch.ones(shape[1], 1, 1, 1, dtype=dtype, device=device)
        calls = [(operators.Conv(POINTWISE._replace(groups=shape[1])), ones, given["bias"])]
    calls += [(operators.Scale(), factors)] if factors is not None else []
    calls += [(operators.Add(), given["residual"])] if residual else []
    calls += [(operators.Activation(op),)] if op.kind != "identity" else []
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False), cf.using("direct"):
        out = through_passes(x, *calls, *[(operators.MaxPool(pool),)] * bool(pool))

    # Where z is within rounding of a corner, either slope is right, so no gradient is sent there.
    grad = draw(out.shape, out_dtype)
    if not pool:
        grad *= (z.detach()[..., None] - z.new_tensor([0, 6, 3, -3])).abs().amin(-1) > 1e-3
    got = torch.autograd.grad(out, list(leaves.values()), grad, create_graph=options.get("create_graph", False))
    wanted = torch.autograd.grad(expected, list(exact.values()), grad.double())
    assert Value.of(out).is_like(pool.output_view(view) if pool else view, out_dtype)
    assert int(batches) == 3 + (norm == "train")
    names = ["out", *leaves, "running_mean", "running_var"]
    for name, ours, theirs in zip(names, (out, *got, *running), (expected, *wanted, *exact_running), strict=True):
        unit = max(torch.finfo(ours.dtype).eps, 1e-12 if dtype == FP64 else 3e-5) * options.get("slack", 1)
        if residual and name == "x":  # made from the residual's gradient, after that was rounded
            unit = max(unit, torch.finfo(out_dtype).eps)
        assert float((ours - theirs).detach().abs().max()) <= unit * float(theirs.detach().abs().max()), name


@pytest.mark.parametrize("nhwc", [True, False])
@pytest.mark.parametrize("activation", NAMES)
def test_every_activation_on_the_cpu(activation, nhwc):
    for norm in ("train", "eval", None):
        for residual in (False, True):
            # Stock's gradient of hardsigmoid multiplies by a float's 1 / 6, even in float64.
            for dtype in (FP32,) if activation == "hardsigmoid" else (FP32, FP64):
                check("cpu", (3, 5, 9, 7), dtype, nhwc, activation, norm, residual)


@on_gpu
@pytest.mark.parametrize("activation", NAMES)
def test_every_activation_on_the_gpu(activation):
    check("cuda", (8, 24, 9, 7), BF16, True, activation, "train", residual=True)
    check("cuda", (8, 12, 9, 7), FP32, True, activation, None)


CASES = {
    "relu": {"shape": (5, 72, 13, 11), "dtype": BF16},
    "mask": {"shape": (3, 328, 5, 7), "dtype": BF16, "residual": True, "factors": True},
    "planar": {"shape": (9, 3, 24, 22), "dtype": FP16, "nhwc": False, "activation": "silu", "residual": True},
    "bias": {"shape": (2, 7, 30, 9), "dtype": FP32, "norm": None, "activation": "gelu"},
}
MORE_CASES = {
    "identity": {"shape": (4, 24, 28, 28), "dtype": BF16, "activation": None, "residual": True},
    "eval": {"shape": (4, 64, 9, 9), "dtype": BF16, "norm": "eval", "residual": True, "activation": "leaky_relu"},
    "eval without parameters": {"shape": (4, 16, 9, 9), "norm": "eval", "affine": False},
    "not affine": {"shape": (4, 18, 9, 9), "dtype": FP16, "affine": False, "activation": "relu6"},
    "narrow parameters": {"shape": (4, 16, 9, 9), "dtype": BF16, "norm_dtype": BF16},
    "narrow parameters in eval": {"shape": (4, 16, 9, 9), "dtype": FP16, "norm_dtype": FP16, "norm": "eval"},
    "odd planar": {"shape": (70, 5, 7, 7), "dtype": BF16, "nhwc": False, "residual": True, "factors": True},
    "one channel": {"shape": (4, 1, 32, 32)},
    "one pixel": {"shape": (300, 520, 1, 1), "dtype": BF16},
    "1-D without space": {"shape": (37, 10)},
    "3-D": {"shape": (2, 8, 5, 6, 7), "dtype": FP64, "residual": True},
    "large mean": {"shape": (16, 8, 32, 32), "mean": 100.0, "slack": 4},
    "double backward's formula": {"shape": (4, 16, 5, 5), "residual": True, "factors": True, "create_graph": True},
}


@pytest.mark.parametrize("case", [*CASES.values(), *MORE_CASES.values()], ids=[*CASES, *MORE_CASES])
def test_cpu_passes(case):
    check("cpu", **case)


@pytest.mark.parametrize("shape", [(3, 47, 7, 7), (140, 323, 14, 14), (2, 3, 23, 23)], ids=str)
def test_small_planes_share_a_task_on_the_cpu(shape):
    check("cpu", shape, nhwc=False, residual=True, factors=True)


@pytest.mark.parametrize(
    "case",
    [
        *(pytest.param(case, id=name) for name, case in CASES.items()),
        pytest.param({"shape": (2, 16, 11, 14), "dtype": BF16, "pool": Pool(3, 2, 1)}, id="pool"),
        pytest.param({"shape": (2, 6, 7, 8), "pool": Pool(2, 1, 1), "norm": "eval"}, id="dense pool"),
        *(pytest.param(case, id=name, marks=on_gpu) for name, case in MORE_CASES.items()),
        *(
            pytest.param(case, marks=on_gpu)
            for case in [
                {"shape": (32, 64, 112, 112), "dtype": BF16, "pool": Pool(3, 2, 1)},
                {"shape": (3, 6, 9, 9), "dtype": FP32, "pool": Pool(2, 2, 0), "activation": "silu", "norm": "eval"},
                {"shape": (3, 8, 10, 12), "dtype": FP32, "pool": Pool(3, 2, 0)},
                {"shape": (3, 8, 10, 11), "dtype": BF16, "pool": Pool(2, 3, 1)},
                {"shape": (3, 5, 9, 9), "dtype": FP64, "pool": Pool(3, 3, 1)},
                {"shape": (4, 32, 9, 9), "dtype": BF16, "out_dtype": FP32, "norm": "eval", "residual": True},
                {"shape": (4, 32, 9, 9), "dtype": BF16, "out_dtype": FP32, "norm": "eval", "pool": Pool(3, 2, 1)},
                {"shape": (32, 256, 56, 56), "dtype": BF16, "residual": True},
                {"shape": (32, 144, 56, 56), "dtype": BF16, "activation": "relu6"},
                {"shape": (32, 64, 56, 56), "dtype": FP32, "nhwc": False, "mean": 100.0, "slack": 4},
            ]
        ),
    ],
)
def test_gpu_passes(kernels, case):
    check(kernels, **case)


@pytest.mark.parametrize(("old", "new"), [(FP32, BF16), (BF16, FP32), (FP16, FP16)])
def test_weights_are_converted_and_turned_as_torch_does(old, new):
    shapes = [
        (3, 8, 3, 3),
        (2, 3, 7, 7),
        (2, 520, 3, 3),
        (2, 168, 3, 3, 3),
        (2, 467, 9),
        (1, 16, 25, 25),
        (5, 1664, 1, 1),
    ]
    layouts = [(False, True), (True, False), (False, False)]
    views = [[View.dense(shape, last) for last in pair] for shape in shapes for pair in layouts]
    work = CopyWeights(tuple(copy_weights.Pair(Operand(a, old), Operand(b, new)) for a, b in views))
    executable, where = load(work.plan(H100), work.inputs, work.outputs(H100))
    weights = [torch.empty_strided(*view, dtype=old, device=where).normal_() for view, _ in views]
    for weight, copy, (_, view) in zip(weights, executable.run(*weights), views, strict=True):
        assert torch.equal(copy, weight.to(new)) and copy.stride() == view.strides, view


def test_a_nan_survives_relu_and_the_pool(kernels):
    x = torch.randn(2, 11, 14, 16, device=kernels).bfloat16().permute(0, 3, 1, 2)
    x[1, 3, 4, 4] = torch.nan
    tail = Tail(View(tuple(x.shape), x.stride()), BF16, BF16, activation=Op("relu"), pool=Pool(3, 2, 1))
    (out,) = loader_for(Pass(tail), x.device).load().run(x, *[None] * (len(Pass.inputs) - 1))
    torch.testing.assert_close(out, F.max_pool2d(x.relu(), 3, 2, 1), equal_nan=True)
    assert out.isnan().any()


@pytest.mark.parametrize(
    "changes",
    [
        {"slope": Slope.FROM_MASK, "operands": frozenset({"gamma", "beta", "residual", "factors"})},
        {"pool": Pool(3, 2, 1)},
        {"activation": Op("silu"), "view": View.dense((128, 64, 56, 56))},
    ],
)
def test_kernels_compile_for_hopper_without_spills(changes):
    view, norm = View.dense((128, 64, 56, 56), channels_last=True), Norm(1e-5, FP32, True, 0.1)
    tail = replace(
        Tail(view, BF16, BF16, frozenset({"gamma", "beta"}), Op("relu"), norm, slope=Slope.FROM_INPUTS), **changes
    )
    pair = copy_weights.Pair(Operand(View.dense((64, 64, 3, 3)), FP32), Operand(View.dense((64, 64, 3, 3), True), BF16))
    turn = copy_weights.copy_weights([pair, pair], "ab", "cd")
    for launch in (batchnorm.forward(tail, H100)[0] + batchnorm.backward(tail, H100, True)[0] + turn).launches:
        log = compiler.run_nvrtc(source.translation_unit(launch), H100.arch, "--no-cache").log
        assert re.search(r" 0 bytes spill stores", log), log
