from collections.abc import Sequence

import torch

_Patches = Sequence[tuple[int, int, int, bool]]

def signature(*tensors: torch.Tensor | None) -> bytes | None: ...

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
    def extend(self, other: Program, places: Sequence[tuple[int, int]]) -> None: ...
    def run(self, queue: int, *buffers: torch.Tensor | None) -> None: ...
