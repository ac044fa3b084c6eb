from collections.abc import Callable, Sequence
from typing import Any

import torch

_Patches = Sequence[tuple[int, int, int, bool]]
_Setting = tuple[Callable[..., object], tuple[Any, ...], int]
_Step = tuple[Callable[..., list[Any]], Sequence[int], Sequence[int], Sequence[int]]

def signer(
    settings: Sequence[_Setting], precision: Callable[[], object] | None, plain: Sequence[type]
) -> Callable[..., bytes | None]: ...
def fingerprint(module: object, kept: list[object] | None) -> bytes | None: ...
def sequence(
    inputs: int, slots: int, steps: Sequence[_Step], results: Sequence[int]
) -> Callable[[list[Any]], list[Any]]: ...

class Program:
    def __init__(self, label: str, entry_points: Sequence[int], context: int) -> None: ...
    def add_launch(
        self,
        name: str,
        function: int,
        grid: Sequence[int],
        threads: int,
        shared_bytes: int,
        dependent: bool,
        params: bytes,
        patches: _Patches,
    ) -> None: ...
    def add_call(self, kernel: str, params: bytes, patches: _Patches) -> None: ...
    def run(self, queue: int, *buffers: torch.Tensor | None) -> None: ...
    def bind(
        self,
        inputs: int,
        empty: Callable[..., torch.Tensor],
        queue: Callable[[], int],
        layouts: Sequence[tuple[Any, ...]],
        outputs: int,
        raw: list[Callable[..., Any]],
    ) -> Callable[..., list[Any]]: ...
