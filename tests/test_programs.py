"""A patched or fused model inside the rest of PyTorch."""

import copy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torchvision.models.resnet import BasicBlock

import torch_convfind as cf

from .support import only_ours

pytestmark = pytest.mark.usefixtures("fresh")
PROGRAMS = Path(__file__).parent / "programs"
BOTH = pytest.mark.parametrize("rewrite", [cf.patch, cf.fuse])
ALL = ("fwd", "bwd_data", "bwd_weights")


def network(device, dtype=torch.float64):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3), torch.nn.GELU(), BasicBlock(8, 8)).to(device, dtype)
    return model, torch.randn(2, 3, 8, 8, device=device, dtype=dtype, requires_grad=True)


def gradients(model, output):
    model.zero_grad()
    output.square().sum().backward()
    return [parameter.grad for parameter in model.parameters()]


def test_pytorchs_own_samples_and_error_inputs(device):
    assert int(subprocess.check_output([sys.executable, PROGRAMS / "opinfo.py", device])) > 1000


def test_ddp_and_fsdp2(device, fresh):
    ranks = "2" if device == "cpu" else "gpu"
    launch = [
        "torch.distributed.run",
        "--nproc-per-node",
        ranks,
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
        "--local-addr=127.0.0.1",
    ]
    subprocess.run([sys.executable, "-m", *launch, PROGRAMS / "distributed.py", device], check=True, timeout=300)
    assert list(fresh.rglob("*.json"))


@BOTH
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_while_the_solver_changes(device, rewrite, reentrant):
    stock, x = network(device)
    ours = rewrite(copy.deepcopy(stock))
    output = checkpoint(ours, x, use_reentrant=reentrant)
    with only_ours(*ALL):
        got = gradients(ours, output)
    assert_close(got, gradients(stock, stock(x)))


@BOTH
def test_saved_tensors_may_come_back_in_another_layout(device, rewrite):
    stock, x = network(device)
    ours = rewrite(copy.deepcopy(stock).to(memory_format=torch.channels_last))
    with only_ours(*ALL):
        with torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach().contiguous(), lambda t: t):
            output = ours(x)
        got = gradients(ours, output)
    assert_close(got, gradients(stock, stock(x)))


@BOTH
def test_an_overflow_reaches_grad_scaler(device, rewrite):
    model, x = network(device, torch.float32)
    before = copy.deepcopy(list(rewrite(model).parameters()))
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.amp.GradScaler(device, init_scale=2.0**24)
    with only_ours(*ALL):
        with torch.autocast(device, torch.float16):
            loss = model(x).float().square().sum()
        scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    assert scaler.get_scale() == 2.0**23
    assert_close(list(model.parameters()), before)


def test_compile_with_dynamic_shapes():
    stock, _ = network("cpu")
    ours = cf.patch(copy.deepcopy(stock))
    compiled = torch.compile(ours, fullgraph=True, dynamic=True, backend="aot_eager")
    for shape, stance in (((2, 3, 9, 10), "default"), ((5, 3, 12, 7), "fail_on_recompile")):
        x = torch.randn(shape, dtype=torch.float64)
        with only_ours(*ALL), torch.compiler.set_stance(stance):
            got = gradients(ours, compiled(x))
        assert_close(got, gradients(stock, stock(x)))


@BOTH
@pytest.mark.parametrize("strict", [False, True])
def test_export_gives_standard_operators(rewrite, strict):
    stock, x = network("cpu")
    program = torch.export.export(rewrite(copy.deepcopy(stock)).eval(), (x,), strict=strict)
    targets = [str(node.target) for node in program.graph.nodes if node.op == "call_function"]
    assert targets.count("aten.conv2d.default") == 3
    assert not any("convfind" in target for target in targets)
    assert_close(program.module()(x), stock.eval()(x))


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_opcheck(device, layout):
    x, w = (
        torch.randn(shape, device=device).contiguous(memory_format=layout).requires_grad_()
        for shape in ((2, 4, 6, 6), (6, 2, 3, 3))
    )
    arguments = (x, w, torch.randn(6, device=device, requires_grad=True), [2, 1], [1, 0], [1, 1], False, [0, 0], 2)
    assert set(torch.library.opcheck(torch.ops.torch_convfind.convolution.default, arguments).values()) == {"SUCCESS"}
