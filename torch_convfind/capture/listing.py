"""`fusions`: what each convolution was fused with when it last ran, or why not."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from torch import nn

from ..algorithms.passes.tail import IDENTITY
from ..graph.operators import Conv, Head, Node
from ..graph.parametric import Activate
from ..graph.partition import chains
from ..graph.pixels import PixelNorm
from ..graph.schedule import Apart
from ..graph.steps import Convolve
from ..nn import ConvBiasAct2d, ConvBNAct2d
from ..ops.region import Planned
from . import runs
from .from_fx import Placed
from .names import programs
from .patching import CONVOLUTIONS, modules_of
from .wrapping import FUSED, INTERCEPTED, ROUTED, is_diverted


class Fusion(NamedTuple):
    """One convolution, or a norm, gate, PReLU, Snake or dropout that runs in a kernel of ours."""

    module: str  # its name in `named_modules()`
    operations: tuple[str, ...]  # what runs as one operator, such as ("conv", "batch_norm", "relu"); empty if unfused
    reason: str | None  # why it is not fused, or not fused further

    @property
    def fused(self) -> bool:
        return bool(self.operations)


def _table(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(len(row[column]) for row in rows) for column in range(len(rows[0]))]
    return ["  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip() for row in rows]


class Fusions(tuple[Fusion, ...]):
    """Rows that print as a table."""

    plan: str = ""
    """Every step of the regions that last ran, forward and backward, with its solver."""

    def __str__(self) -> str:
        rows = [(row.module or "(the model)", " + ".join(row.operations) or "no", row.reason or "") for row in self]
        lines = _table([("module", "fused", "why not more"), *rows])
        return "\n".join([*lines, f"{sum(row.fused for row in self)} of {len(self)} fused"])

    __repr__ = __str__


class _Note(NamedTuple):
    operations: tuple[str, ...] = ()
    reason: str | None = None


_GATE = _Note(("squeeze_excite",))


def fusions(model: nn.Module) -> Fusions:
    """What each convolution of `model` was fused with when it last ran, or why not. Its `plan` lists the kernels."""
    modules_of(model, "fusions")
    names = {id(module): name for name, module in model.named_modules()}
    notes: dict[int, list[_Note]] = {}
    plans: dict[int, list[str]] = {}
    for block, run in latest_runs(model):
        inside = dict(block.named_modules())
        if run.reason:
            where = f"{names.get(id(block), 'an outer block') or 'the model'} ({type(block).__name__})"
            note = _Note((), f"{where} runs as plain Python: {run.reason}")
            for module in inside.values():
                plans.pop(id(module), None)
                if isinstance(module, CONVOLUTIONS) or id(module) in notes:
                    notes[id(module)] = [note]
        found: defaultdict[int, list[_Note]] = defaultdict(list)
        for placed in run.placed:
            keys = {number: id(inside.get(name)) for number, name in placed.modules.items()}
            for node, note in _notes(placed):
                found[keys[node.output]].append(note)
            if any(key in names for key in keys.values()):
                plans |= dict.fromkeys(keys.values(), _plan(placed, {n: names.get(key, "") for n, key in keys.items()}))
        notes |= found
    for module in model.modules():  # a gate's convolutions are inside its operator
        if _GATE in notes.get(id(module), ()):
            notes = {id(inner): [_GATE] for inner in module.modules() if isinstance(inner, CONVOLUTIONS)} | notes
    rows = []
    for name, module in model.named_modules():
        calls = notes.get(id(module)) or [_without_a_run(model, module)]
        best = max(calls, key=lambda note: len(note.operations))
        if (lesser := sum(len(note.operations) < len(best.operations) for note in calls)) and not best.reason:
            best = best._replace(reason=f"{lesser} of its {len(calls)} calls fused less")
        if isinstance(module, CONVOLUTIONS) or best.operations:
            rows.append(Fusion(name, *best))
    listed = Fusions(rows)
    listed.plan = "\n".join(line for lines in {id(lines): lines for lines in plans.values()}.values() for line in lines)
    return listed


def latest_runs(model: nn.Module) -> list[tuple[nn.Module, runs.Run]]:
    """The latest of each block in the model or round it, oldest first."""
    outer = [block for block in list(runs.blocks.values()) if any(inner is model for inner in block.modules())]
    records = {block: vars(block).get(FUSED) for block in (*outer, *model.modules())}
    found = [(block, record.run) for block, record in records.items() if isinstance(record, runs.Record) and record.run]
    return sorted(found, key=lambda pair: pair[1].time)


def _notes(placed: Placed) -> Iterator[tuple[Node, _Note]]:
    """For each convolution and norm."""
    parts = list(placed.region.ran())
    apart = [(node, part.reason) for part in parts if isinstance(part, Apart) for node in part.graph.nodes]
    for node, reason in apart:
        if isinstance(node.op, Head):
            yield node, _Note((), reason)
    stops = {number: f"{node.op} ran apart: {reason}" for node, reason in apart if reason for number in node.images}
    for part in parts:
        joined = _joined(part)
        for chain in () if isinstance(part, Apart) else chains(part.graph.nodes, {part.graph.output}):
            head, *rest = chain.nodes
            if not isinstance(head.op, Head):
                continue
            operations = [str(node.op) for node in (*chain.nodes, joined.get(chain.output)) if node]
            reason = stops.get(chain.output)
            if isinstance(head.op, Conv) and not operations[1:]:
                operations, reason = [], reason or placed.readers[chain.output]
            elif isinstance(head.op, Conv) and head.inputs[2] is not None:
                operations.insert(1, "bias")
            yield head, _Note(tuple(operations), reason)
            yield from ((node, _Note()) for node in rest if isinstance(node.op, Head))


def _joined(part: Planned) -> dict[int, Node]:
    """By their images, each PReLU, Snake and dropout whose pass also does the bias, norm or activation before it,
    and each pixel norm that is in its convolution's epilogue.
    """
    steps = (step for _, program in programs(part) for step in program.steps)
    tails = {step.origin: step.work.tail for step in steps if isinstance(step.work, Activate)}
    joining = {origin for origin, tail in tails.items() if tail.operands or tail.norm or tail.activation != IDENTITY}
    convolutions = (step for _, program in programs(part) for step in program.steps if isinstance(step.work, Convolve))
    finished = {step.origin for step in convolutions if step.work.problem.has("pixelwise")}  # type: ignore[attr-defined]
    norms = [node for node in part.graph.nodes if isinstance(node.op, PixelNorm) and node.images[0] in finished]
    return {node.images[0]: node for node in part.graph.nodes if node.output in joining or node in norms}


def _plan(placed: Placed, names: Mapping[int | None, str]) -> list[str]:
    lines = []
    for part in placed.region.ran():
        if isinstance(part, Apart):
            lines.append(f"one by one: {', '.join(str(node.op) for node in part.graph.nodes)}")
        for title, program in programs(part):
            steps = zip(program.steps, program.solvers, strict=True)
            rows = [("", names.get(step.origin, ""), str(step.work), solver) for step, solver in steps]
            lines += [f"region, {title}:", *_table(rows)]
    return lines


def _without_a_run(model: nn.Module, module: nn.Module) -> _Note:
    if type(module) is ConvBiasAct2d:
        return _Note(("conv", *["bias"] * (module.bias is not None), str(module.activation)))
    if not isinstance(module, CONVOLUTIONS):
        return _Note()
    outer = [block for block in model.modules() if block is not module and module in block.modules()]
    if outer and type(parent := outer[-1]) is ConvBNAct2d:
        fused = _Note(("conv", "batch_norm", str(parent.activation)))
        return fused if parent.is_fused else _Note((), "it or its BatchNorm is hooked or replaced")
    blocks = [block for block in outer if FUSED in vars(block)]
    if not blocks:
        return _Note((), "it is in no fused block")
    if not any(is_diverted(type(block).forward, FUSED) for block in blocks):
        return _Note((), "the model was loaded from a file, or its forward replaced: call fuse() again")
    if ROUTED not in vars(module) and INTERCEPTED not in vars(module):
        return _Note((), "it was added after fuse(): call that again")
    has_run = any(getattr(vars(block)[FUSED], "run", None) for block in blocks)
    return _Note((), "its block has not called it" if has_run else "nothing has run yet")
