"""The launcher over a mock driver, the compiler and its cache."""

import contextlib
import ctypes
import os
import struct
from dataclasses import replace

import pytest
import torch

import torch_convfind as cf
from torch_convfind.core.plan import Address, Call, Float64, Int64, Kernel, Launch, NativeCall, Plan
from torch_convfind.core.problem import Operand
from torch_convfind.core.view import View
from torch_convfind.runtime import compiler, executable
from torch_convfind.runtime.executable import Executable
from torch_convfind.runtime.params import pack
from torch_convfind.runtime.source import translation_unit

from .emulator import EmulatedGpu, machine

SCALE = """
template <class Config> struct Scale {
  struct Params { const float* from; float* to; float factor; };
  static DEVICE void run(const Params& p) { p.to[threadIdx.x] = p.factor * p.from[threadIdx.x]; }
};
"""
KERNEL = Kernel("scale", "", "Scale", {}, threads=4, code=SCALE)


def scale(source, target, factor):
    return Launch(KERNEL, (1,), {"from": source, "to": target, "factor": factor})


def on_mock(*steps, **scratch):
    outputs = {"y": Operand(View.dense((4,)), torch.float32)}
    return Executable(
        Plan(steps, scratch), ["x"], outputs, torch.device("cpu"), "my_solver on my problem", EmulatedGpu()
    )


def context():
    current = ctypes.c_void_p()
    machine().cuCtxGetCurrent(ctypes.byref(current))
    return current.value


def test_parameters_are_laid_out_as_in_c():
    packed = pack({"a": 1, "b": Address("x"), "c": (2.0, 3), "d": {"e": True, "f": Float64(5)}, "g": Int64(-6), "h": 7})
    assert packed.data() == struct.pack("@iPfiidqi4x", 1, 0, 2.0, 3, 1, 5.0, -6, 7)
    assert packed.holes == [(8, Address("x"))]


def test_a_plan_runs_in_order_on_each_calls_addresses():
    executable = on_mock(
        scale(Address("x", 16), Address("second"), 2.0),
        Call(lambda tensors: tensors["second"].view(torch.float32).add_(1)),
        scale(Address("second"), Address("y"), 10.0),
        first=100,
        second=16,
    )
    for start in (0.0, 100.0):
        x = torch.arange(start, start + 8)
        assert torch.equal(executable.run(x)[0], 10 * (2 * x[4:] + 1))
    assert machine().last_launch_stream() == EmulatedGpu().current_stream()


@pytest.mark.parametrize(("before", "after"), [(None, EmulatedGpu.context), (0xBEEF, 0xBEEF)])
def test_the_launcher_binds_its_context_and_puts_back_another(before, after):
    machine().cuCtxSetCurrent(ctypes.c_void_p(before))
    assert on_mock(scale(Address("x"), Address("y"), 3.0)).run(torch.ones(4))[0].tolist() == [3] * 4
    assert context() == after


def test_a_failed_launch_names_the_solver_the_problem_and_the_kernel():
    executable = on_mock(replace(scale(Address("x"), Address("y"), 1.0), shared_bytes=1 << 20))
    with pytest.raises(RuntimeError, match="my_solver on my problem: scale failed with CUDA_ERROR_INVALID_VALUE"):
        executable.run(torch.ones(4))


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (scale(Address("x"), Address("z"), 1.0), "'z', which is no operand"),
        (NativeCall("missing", {}), "no CPU kernel is named missing"),
        (NativeCall("direct_fwd_fp32", {"too_few": 1}), "differ in size"),
    ],
)
def test_a_malformed_plan_is_refused(step, message):
    with pytest.raises(ValueError, match=message):
        on_mock(step)


def test_the_compiler_checks_parameters_against_the_kernel():
    swapped = Launch(KERNEL, (1,), {"to": Address("y"), "from": Address("x"), "factor": 1.0})
    with pytest.raises(compiler.CompileError, match="disagree on"):
        compiler.run_nvrtc(translation_unit(swapped), 90)


def test_only_numbers_and_identifiers_reach_kernel_source():
    for constants in ({"A": "1; }"}, {"A = 1; int B": 1}):
        with pytest.raises((TypeError, ValueError)):
            translation_unit(Launch(replace(KERNEL, constants=constants), (1,), {}))


def test_compiled_kernels_are_kept_on_disk_and_damage_is_mended(fresh, monkeypatch):
    source = translation_unit(scale(Address("x"), Address("y"), 1.0))
    uncached = compiler.cubin.__wrapped__
    binary = uncached(source, 90)
    assert binary.startswith(b"\x7fELF")
    with monkeypatch.context() as patch:
        patch.setattr(compiler, "run_nvrtc", None)
        assert uncached(source, 90) == binary
    (path,) = fresh.rglob("*.bin")
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.warns(cf.ConvfindWarning, match="damaged"):
        assert uncached(source, 90) == binary


@pytest.mark.filterwarnings("ignore:.*fork")
def test_cpu_kernels_give_the_same_bits_on_any_threads_and_in_a_forked_child():
    x, w, before = torch.randn(4, 5, 20, 20), torch.randn(6, 5, 3, 3), torch.get_num_threads()
    results = []
    with cf.using("direct"):
        try:
            for threads in (1, 3):
                torch.set_num_threads(threads)
                results.append(cf.conv2d(x, w).numpy().tobytes())
            if not (child := os.fork()):
                os._exit(cf.conv2d(x, w).numpy().tobytes() != results[0])
        finally:
            torch.set_num_threads(before)
    assert results[0] == results[1]
    assert os.waitpid(child, 0)[1] == 0


def allocate_by(monkeypatch, **functions):
    target = executable._target
    monkeypatch.setattr(executable, "_target", lambda *device: target(*device)._replace(**functions))


def test_small_buffers_that_python_never_sees_share_a_few_tensors(monkeypatch):
    made, empty = [], executable._allocator(torch.device("cpu"))
    allocate_by(monkeypatch, empty=lambda *layout: made.append(layout[0]) or empty(*layout))
    double = on_mock(scale(Address("x"), Address("t"), 4.0), scale(Address("t"), Address("y"), 0.5), t=200 << 10).entry
    steps = [(double, [slot], [slot + 1], [slot] * (slot != 4)) for slot in range(1, 13)]
    steps[6] = (lambda tensor: [tensor + 1], *steps[6][1:])
    middle, last = executable.sequence(1, 14, steps, [4, 13])([torch.arange(4.0)])
    assert (middle.tolist(), last.tolist()) == ([0, 8, 16, 24], [32 * (64 * n + 1) for n in range(4)])
    assert sorted(made) == [(4,)] * 3 + [(1 << 20,)] * 3


@pytest.mark.parametrize("fails", [False, True])
def test_large_buffers_that_only_kernels_see_are_bare_memory_and_all_given_back(monkeypatch, fails):
    live, sizes = {}, []

    def allocate(size, stream):
        sizes.append(size)
        memory = torch.empty(size, dtype=torch.uint8)
        live[memory.data_ptr()] = memory
        return memory.data_ptr()

    free = live.pop
    allocate_by(monkeypatch, raw=[allocate, free])
    double = on_mock(scale(Address("x"), Address("t"), 4.0), scale(Address("t"), Address("y"), 0.5), t=300 << 10).entry
    steps = [(double, [slot], [slot + 1], [slot]) for slot in (1, 2, 3)]
    if fails:
        steps[2] = (lambda: 1 / 0, [], [4], [])
    with pytest.raises(ZeroDivisionError) if fails else contextlib.nullcontext():
        assert executable.sequence(1, 5, steps, [4])([torch.arange(4.0)])[0].tolist() == [0, 8, 16, 24]
    assert (sizes, live) == ([300 << 10] * (3 - fails), {})
