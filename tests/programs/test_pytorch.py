"""A patched or fused model inside the rest of PyTorch."""

import copy
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torchvision.models.resnet import BasicBlock

import torch_convfind as cf
from torch_convfind.dispatch import deterministic

from ..harness import applies
from ..support import only_ours, torchrun

pytestmark = pytest.mark.usefixtures("fresh")
PROGRAMS = Path(__file__).parent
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
    """On a GPU, where they wait for the compiler, the operators run side by side."""
    names = [[f"conv{kind}{rank}d"] for kind in ("", "_transpose") for rank in (1, 2, 3)] if device == "cuda" else [[]]
    commands = [[sys.executable, PROGRAMS / "opinfo.py", device, *own] for own in names]
    with ThreadPoolExecutor(len(commands)) as pool:
        assert sum(map(int, pool.map(subprocess.check_output, commands))) > 1000


def test_ddp_and_fsdp2(device, fresh):
    torchrun(device, PROGRAMS / "distributed.py", device)
    assert list(fresh.rglob("*.json"))


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@BOTH
def test_a_gpu_other_than_the_current_one(rewrite):
    stock, x = network("cuda:1")
    ours = rewrite(copy.deepcopy(stock))
    with only_ours(*ALL), cf.tuning():
        got = gradients(ours, ours(x))
    assert torch.cuda.current_device() == 0
    assert_close(got, gradients(stock, stock(x)))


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


@BOTH
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("dynamo", [False, True])
def test_onnx_export_gives_standard_operators(rewrite, dynamo, tmp_path):
    import onnx.reference

    stock, x = network("cpu", torch.float32)
    stock.append(torch.nn.ConvTranspose2d(8, 2, 2)).eval()
    path = tmp_path / "model.onnx"
    torch.onnx.export(rewrite(copy.deepcopy(stock)), (x.detach(),), path, input_names=["x"], dynamo=dynamo)
    exported = onnx.load(path)
    kinds = [node.op_type for node in exported.graph.node]
    assert (kinds.count("Conv"), kinds.count("ConvTranspose")) == (3, 1)
    assert {node.domain for node in exported.graph.node} == {""}
    (output,) = onnx.reference.ReferenceEvaluator(exported).run(None, {"x": x.detach().numpy()})
    assert_close(torch.from_numpy(output), stock(x))


@BOTH
def test_per_sample_gradients(device, rewrite):
    stock, x = network(device)

    def per_sample(model):
        def loss(parameters, image):
            return torch.func.functional_call(model, parameters, image[None]).square().sum()

        return torch.func.vmap(torch.func.grad(loss), (None, 0))(dict(model.named_parameters()), x)

    assert_close(per_sample(rewrite(copy.deepcopy(stock.eval()))), per_sample(stock))


@BOTH
def test_tuning_in_inference_mode_serves_later_training(device, rewrite):
    stock, x = network(device)
    ours = rewrite(copy.deepcopy(stock.eval()))
    with torch.inference_mode(), only_ours("fwd"), cf.tuning():
        assert_close(ours(x.clone()), stock(x))
    with only_ours(*ALL):
        assert_close(gradients(ours, ours(x)), gradients(stock, stock(x)))


@BOTH
def test_a_whole_model_survives_torch_save(rewrite, tmp_path):
    stock, x = network("cpu")
    ours = rewrite(copy.deepcopy(stock.eval()))
    ours(x)
    torch.save(ours, tmp_path / "model.pt")
    loaded = torch.load(tmp_path / "model.pt", weights_only=False)
    with only_ours(*ALL):
        assert_close(gradients(loaded, loaded(x)), gradients(stock, stock(x)))
    assert cf.fusions(loaded) == cf.fusions(ours)


@BOTH
def test_deterministic_mode_gives_the_same_bits_whatever_was_tuned(device, rewrite, request):
    model, x = network(device, torch.float32)
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    runs = []
    for _ in range(2):
        torch.use_deterministic_algorithms(True)
        runs.append(gradients(model, rewrite(model)(x)))
        assert {row.solver for row in cf.report()} - {"aten"}
        for row in cf.report():
            ours = (name for name in deterministic.preferred(row.problem) if applies(name, row.problem))
            assert row.solver == next(ours, "aten"), row
        torch.use_deterministic_algorithms(False)
        with cf.tuning(), cf.using("direct", "aten"):
            gradients(model, model(x))
    assert_close(*runs, rtol=0, atol=0)


@pytest.mark.parametrize("rewrite", [cf.patch, cf.fuse])
@pytest.mark.parametrize(
    "other", ["meta", pytest.param("mps", marks=pytest.mark.skipif(not torch.mps.is_available(), reason="needs MPS"))]
)
def test_stock_serves_other_devices(rewrite, other):
    model, x = network(other, torch.float32)
    with cf.tuning(), cf.enable():
        grads = gradients(model, rewrite(model)(x))
    assert [(grad.shape, grad.device.type) for grad in grads] == [(p.shape, other) for p in model.parameters()]
    assert not cf.report()


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_opcheck(device, layout):
    x, w = (
        torch.randn(shape, device=device).contiguous(memory_format=layout).requires_grad_()
        for shape in ((2, 4, 6, 6), (6, 2, 3, 3))
    )
    arguments = (x, w, torch.randn(6, device=device, requires_grad=True), [2, 1], [1, 0], [1, 1], False, [0, 0], 2)
    assert set(torch.library.opcheck(torch.ops.torch_convfind.convolution.default, arguments).values()) == {"SUCCESS"}
