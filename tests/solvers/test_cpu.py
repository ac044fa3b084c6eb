"""The blocked CPU kernels, in each of their builds."""

import multiprocessing
import sys
import threading
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from torch_convfind.algorithms import registry
from torch_convfind.algorithms.cpu import blocked, direct, winograd
from torch_convfind.core.epilogue import ACTIVATIONS, Op, batch_norm
from torch_convfind.core.problem import DIRECTIONS, DTYPE_NAMES, Problem
from torch_convfind.core.view import View
from torch_convfind.runtime.driver import describe_device
from torch_convfind.search.check import seeded_inputs

from ..harness import EPILOGUES, applies, geometries, seeded, verify
from .test_direct import ARGUMENTS

CPU = torch.device("cpu")
SOLVERS = ["cpu_dense", "cpu_grouped", "cpu_depthwise", "winograd"]
EACH_SOLVER = pytest.mark.parametrize("solver", SOLVERS)
EACH_DIRECTION = pytest.mark.parametrize("direction", DIRECTIONS)
LAYOUTS = pytest.mark.parametrize("channels_last", [False, True], ids=["nchw", "nhwc"])


@pytest.fixture(params=[*DTYPE_NAMES.values(), "portable", "narrow", "wide"])
def dtype(request, monkeypatch):
    """Each dtype, then fp32 again in each build, whichever the shape would get."""
    if request.param == "wide" and not describe_device(CPU).avx512:
        pytest.skip("needs AVX-512")
    if lanes := {"portable": blocked.LANES, "narrow": blocked.LANES, "wide": blocked.WIDE_LANES}.get(request.param):
        monkeypatch.setattr(blocked, "widest", lambda problem, device: blocked.Shape(problem, lanes))
    if request.param == "portable":
        monkeypatch.setattr(blocked, "kernel_name", lambda kernel, shape: f"{kernel}_fp32_portable")
    return {name: dtype for dtype, name in DTYPE_NAMES.items()}.get(request.param, torch.float32)


@pytest.fixture(autouse=True)
def _small_tasks(monkeypatch):
    """Adds last configs that cut even a test's problem into many boxes, slices, blocks and parts."""

    def extend(owner, extra):
        configs = owner.configs
        monkeypatch.setattr(owner, "configs", lambda *args: [*configs(*args), *extra])

    for solver in (direct.CpuDense, direct.CpuGrouped):
        extend(solver, [{"pixels": 12, "channels": 16, "depth": 8}])
    extend(direct.CpuDepthwise, [{"pixels": 12, "channels": 16, "in_place": in_place} for in_place in (0, 1)])
    small = {"tiles": 2, "sources": 8, "targets": 16}
    extend(winograd, [{"tile": 4, "stored": 0, **small}, {"tile": 2, "stored": 1, **small}])
    parts = blocked.Shape.parts
    monkeypatch.setattr(blocked.Shape, "parts", lambda *args, least_pixels: parts(*args, least_pixels // 16))


@st.composite
def problems(draw, solver, **fixed):
    image, taps, options = draw(geometries(image=20))
    groups, c, k = 1, draw(st.integers(2, 40)), draw(st.integers(1, 40))
    if solver == "cpu_depthwise":
        groups, c, k = draw(st.integers(1, 40) | st.sampled_from([16, 24, 48])), 1, 1
    elif solver == "cpu_grouped" or (solver == "winograd" and draw(st.booleans())):
        groups, c, k = draw(st.integers(2, 6)), *draw(st.permutations([draw(st.integers(n, 17)) for n in (1, 2)]))
    if solver == "winograd":
        image, taps, options = [size + 2 for size in image], (3, 3), {"padding": [p % 4 for p in options["padding"]]}
    elif draw(st.integers(0, 4)) == 0:
        taps, options = (1, 1), {"stride": draw(st.integers(1, 2))}
    options |= {"groups": groups, "device": "cpu", "channels_last": draw(st.booleans()), **fixed}
    problem = Problem.create((draw(st.integers(1, 3)), c * groups, *image), (k * groups, c, *taps), **options)
    name = draw(st.sampled_from(list(problem.inputs)[:2]))
    view = View.dense(problem.views[name].shape, draw(st.booleans()))
    strides = tuple(stride * draw(st.sampled_from([1, 1, 1, 1, 2, 0])) for stride in view.strides)
    return replace(problem, **{name: View(view.shape, strides)}, aligned=draw(st.booleans()))


def typical(solver, batch=3, side=15, **options):
    depthwise = (48, 48) if options.get("channels_last") else (44, 44)  # whole vectors are used in place
    channels, groups = {"cpu_grouped": (48, 4), "cpu_depthwise": depthwise}.get(solver, (44, 1))
    weight = (channels, channels // groups, 3, 3)
    return Problem.create((batch, channels, side, side), weight, padding=1, groups=groups, device="cpu", **options)


def loaded(solver, problem, index=0):
    executable = list(registry.candidates(solver, problem, describe_device(CPU)))[index].load(CPU)
    inputs = list(seeded_inputs(problem, CPU).values())
    return lambda: executable.run(*inputs)


@EACH_SOLVER
@EACH_DIRECTION
@seeded(4, 4)
@given(data=st.data())
def test_any_geometry_and_layout(solver, direction, dtype, data):
    problem = data.draw(problems(solver, direction=direction, dtype=dtype))
    for pick in (0, -1, -2):
        verify(solver, problem, pick)
    # Once more without guard bands, behind which AddressSanitizer would not see a read past an operand's end.
    tight = [torch.zeros(view.span, dtype=dtype).as_strided(*view) for view, dtype in problem.inputs.values()]
    assert not next(registry.candidates(solver, problem, describe_device(CPU))).load(CPU).run(*tight)[0].any()


@EACH_SOLVER
@EACH_DIRECTION
@LAYOUTS
def test_every_config(solver, direction, channels_last):
    verify(solver, typical(solver, direction=direction, channels_last=channels_last))


@EACH_SOLVER
@pytest.mark.parametrize("index", range(len(EPILOGUES)))
def test_epilogue(solver, dtype, index):
    options = {"channels_last": index % 2 == 0, "transposed": index == 3, "epilogue": EPILOGUES[index]}
    verify(solver, typical(solver, batch=2, side=9, dtype=dtype, **options), -1)


@pytest.mark.parametrize("epilogue", EPILOGUES)
def test_depthwise_epilogue_in_place(epilogue, dtype):
    verify("cpu_depthwise", typical("cpu_depthwise", 2, 9, dtype=dtype, channels_last=True, epilogue=epilogue), 0)


@EACH_DIRECTION
@pytest.mark.parametrize(("taps", "stride", "dilation"), [(17, 1, 1), (9, 2, 3), (8, 4, 6), (16, 2, 1)])
def test_depthwise_filter_rows_of_several_strips(direction, taps, stride, dilation):
    options = {"stride": stride, "dilation": dilation, "padding": (1, 11), "groups": 16, "channels_last": True}
    problem = Problem.create((2, 16, 9, 61), (16, 1, 2, taps), direction=direction, device="cpu", **options)
    for pick in (0, 1, -1):
        verify("cpu_depthwise", problem, pick)


@EACH_DIRECTION
def test_depthwise_images_large_enough_to_be_prefetched(direction):
    options = {"stride": 2, "padding": 1, "groups": 32, "channels_last": True, "direction": direction}
    verify("cpu_depthwise", Problem.create((2, 32, 171, 171), (32, 1, 3, 3), device="cpu", **options), 0)


@pytest.mark.parametrize("kind", ACTIVATIONS)
def test_activation(kind, dtype):
    ops = ["bias", batch_norm(1e-3, fp32=dtype != torch.float64), "residual", Op(kind, ARGUMENTS.get(kind, ()))]
    verify("cpu_dense", Problem.create((2, 9, 7, 6), (11, 9, 1, 2), device="cpu", dtype=dtype, epilogue=ops), 0)


@EACH_DIRECTION
def test_one_dimension_and_transposed(direction):
    options = {"stride": 3, "padding": 2, "output_padding": 1, "transposed": True, "direction": direction}
    verify("cpu_dense", Problem.create((2, 10, 700), (10, 12, 7), device="cpu", **options))


@pytest.mark.parametrize(
    ("channels", "groups", "options", "lanes"),
    [
        (64, 1, {}, 16),
        (24, 1, {}, 8),
        (64, 1, {"dtype": torch.float64}, 8),
        (64, 4, {}, 16),
        (64, 8, {}, 8),
        (120, 120, {}, 16),
        (120, 120, {"channels_last": True}, 8),
    ],
)
def test_avx512_is_used_where_its_lanes_have_work(channels, groups, options, lanes):
    weight = (channels, channels // groups, 3, 3)
    problem = Problem.create((1, channels, 8, 8), weight, groups=groups, device="cpu", **options)
    assert blocked.widest(problem, replace(describe_device(CPU), avx512=True)).lanes == lanes
    assert blocked.widest(problem, replace(describe_device(CPU), avx512=False)).lanes == 8


def test_a_filter_that_no_cache_holds_is_declined():
    problem = Problem.create((1, 8, 5000, 5000), (8, 8, 3, 3), dilation=2000, device="cpu")
    assert not applies("cpu_dense", problem)


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@EACH_SOLVER
@EACH_DIRECTION
@LAYOUTS
def test_the_bits_do_not_depend_on_the_thread_count(solver, direction, channels_last, threads):
    epilogue = ["statistics"] * (direction == "fwd")
    problem = typical(solver, 4, 30, direction=direction, channels_last=channels_last, epilogue=epilogue)
    results = []
    for count in (1, 2, 5):
        threads(count)
        results.append([*loaded(solver, problem)(), *loaded(solver, problem, -1)()])
    assert all(map(torch.equal, results[0] * 2, results[1] + results[2]))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_gets_the_same_result(threads):
    threads(2)
    run = loaded("cpu_dense", typical("cpu_dense", 4, 30))
    expected = run()[0].numpy()  # starts the pool, which the child will lack

    def child():
        assert (run()[0].numpy() == expected).all()

    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(60)
    assert process.exitcode == 0


def test_the_gil_is_released():
    """With switching by time all but off, the main thread runs again only once the worker lets go of the GIL."""
    problem = typical("cpu_dense", 4, 60)
    executable = next(registry.candidates("cpu_dense", problem, describe_device(CPU))).load(CPU)
    buffers = [*seeded_inputs(problem, CPU).values(), torch.empty(problem.y.shape), torch.empty(1 << 20)]
    calls, seen = [], []

    def work():
        while len(calls) < 500 and not seen:
            calls.append(executable._stages[0].run(1, *buffers))  # without torch's allocations, which release it too

    worker, interval = threading.Thread(target=work), sys.getswitchinterval()
    sys.setswitchinterval(1000)
    try:
        worker.start()
        seen.append(len(calls))
        worker.join()
    finally:
        sys.setswitchinterval(interval)
    assert seen[0] < 500
