"""Lets benchmarks' processes tune and compile side by side, which mostly waits for the processor, and measure alone.

The locks are files, so separate commands take turns too.
"""

from __future__ import annotations

import argparse
import contextlib
import fcntl
import itertools
import multiprocessing
import os
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from typing import IO, Any
from unittest import mock

import torch

import torch_convfind as cf
from torch_convfind.search import rank

_MOST_TUNING = 5  # models whose activations fit on a large card together
_held: dict[str, IO[str]] = {}
_waits: list[Callable[[], object]] = []  # for when the compiler is done


def _open(name: str) -> IO[str]:
    return (Path(tempfile.gettempdir()) / f"convfind-benchmarks-{os.getuid()}-{name}.lock").open("a")


def _release(name: str) -> None:
    try:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
    finally:
        if file := _held.pop(name, None):
            file.close()


def _take(name: str, shared: bool = False) -> None:
    if name not in _held:
        _held[name] = _open(name)
    fcntl.flock(_held[name], fcntl.LOCK_SH if shared else fcntl.LOCK_EX)


@contextlib.contextmanager
def _holding(name: str, shared: bool = False) -> Iterator[None]:
    _take(name, shared)
    try:
        yield
    finally:
        _release(name)


@contextlib.contextmanager
def card(shared: bool = False) -> Iterator[None]:
    """For timing on the GPU, or if `shared` for work that would disturb it. Processes are served as they come."""
    if "card" in _held:
        yield
        return
    with _holding("queue"):
        _take("card", shared)
    try:
        yield
    finally:
        _release("card")


@contextlib.contextmanager
def _room_to_tune() -> Iterator[None]:
    with _holding("waiting to tune"):
        for number in itertools.cycle(range(_MOST_TUNING)):
            place = _open(f"place {number}")
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(place, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            place.close()
            time.sleep(0.02)
    with place:
        yield
        torch.cuda.empty_cache()


@contextlib.contextmanager
def _taking_turns() -> Iterator[None]:
    """Find has the card to itself while it times."""
    turns = {name: card(name == "_check")(getattr(rank, name)) for name in ("probe", "_check", "_time")}
    with _room_to_tune(), _holding("tuning", shared=True), mock.patch.multiple(rank, **turns):
        yield


@contextlib.contextmanager
def _undisturbed() -> Iterator[None]:
    """cuDNN and Inductor time kernels during a first step, and a model that is being tuned runs between its Finds."""
    with _holding("tuning"), card():
        yield
        torch.cuda.empty_cache()


@contextlib.contextmanager
def tuning(**options: Any) -> Iterator[None]:
    with _taking_turns(), cf.tuning(**options):
        yield


def _compile_then_wait(graph: torch.fx.GraphModule, inputs: list[Any]) -> Any:
    from torch._inductor.compile_fx import compile_fx

    with torch._functorch.config.patch(force_non_lazy_backward_lowering=True):
        compiled = compile_fx(graph, inputs)
    while _waits:
        _waits.pop()()
    return compiled


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """In `first_step`, it compiles both passes of its first graph before it waits for its turn."""
    return torch.compile(function, backend=_compile_then_wait, dynamic=False)


@contextlib.contextmanager
def _timing_compiler(spans: list[float]) -> Iterator[None]:
    """Adds this thread's seconds for each frame that Dynamo compiles. A model whose graph breaks has many."""
    from torch._dynamo.callback import callback_handler as handler

    begin = handler.register_start_callback(lambda _: spans.append(-time.thread_time()))
    end = handler.register_end_callback(lambda _: spans.append(spans.pop() + time.thread_time()))
    try:
        yield
    finally:
        handler.remove_start_callback(begin)
        handler.remove_end_callback(end)


def first_step(step: Callable[[], Any], way: str, **options: Any) -> float:
    """Tunes or compiles, as the name of the way says, without disturbing what other processes time.

    Returns this thread's seconds in compiling stock. With any number of cores, the compiler takes at least as long.
    """
    is_stock, spans = way.endswith("stock"), list[float]()
    with contextlib.ExitStack() as turn, _timing_compiler(spans) if is_stock else cf.tuning(**options):
        _waits.append(lambda: turn.enter_context(_undisturbed() if is_stock else _taking_turns()))
        while _waits and not way.startswith("compiled"):
            _waits.pop()()
        step()
    return round(sum(spans), 1)


@contextlib.contextmanager
def alone() -> Iterator[None]:
    """Waits until no other job is preparing or measuring, since a step may be bound by the host."""
    _release("machine")
    with _holding("machine"), card():
        yield
        torch.cuda.empty_cache()


def _job(function: Callable[..., Any], arguments: Sequence[Any], threads: int) -> Any:
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", str(threads))  # or each starts a compiler for every core
    with _holding("machine", shared=True):
        return function(*arguments)


def add_jobs_option(parser: argparse.ArgumentParser) -> None:
    cores = len(os.sched_getaffinity(0))
    parser.add_argument("--jobs", type=int, default=min(cores, 16), help="processes at a time, each with its model")


def side_by_side(function: Callable[..., Any], jobs: Sequence[Sequence[Any]], most: int) -> Iterator[Any]:
    """The result of each job in order, or None once its error is printed. Each has a new process, `most` at a time."""
    threads = max(1, 2 * len(os.sched_getaffinity(0)) // max(1, min(most, len(jobs))))

    def apart(arguments: Sequence[Any]) -> Any:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            try:
                return pool.submit(_job, function, arguments, threads).result()
            except Exception:
                traceback.print_exc()
                return None

    with ThreadPoolExecutor(most) as starters:
        yield from starters.map(apart, jobs)
