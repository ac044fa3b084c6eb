"""`fusions`: what each convolution is fused with, or why not."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import nn

from ..algorithms.passes.tail import IDENTITY
from ..nn import ConvBiasAct2d, ConvBNAct2d
from ..ops.modules import has_global_hooks, is_hooked
from . import known
from .fusing import Programs
from .graph import Kind
from .patching import CONVOLUTIONS, has_stock_forward, modules_of
from .patterns import Site
from .program import Program
from .tracing import TENSOR, trace
from .wrapping import FUSED, ROUTED, unwrapped


class Fusion(NamedTuple):
    """One convolution, or one BatchNorm that is fused without a convolution."""

    module: str  # its name in `named_modules()`
    operations: tuple[str, ...]  # what runs as one operator, such as ("conv", "batch_norm", "relu"); empty if unfused
    reason: str | None  # why it is not fused, or not fused further

    @property
    def fused(self) -> bool:
        return bool(self.operations)


class Fusions(tuple[Fusion, ...]):
    """Rows that print as a table."""

    def __str__(self) -> str:
        rows = [("module", "fused", "why not more")]
        rows += [(row.module or "(the model)", " + ".join(row.operations) or "no", row.reason or "") for row in self]
        first, second = (max(len(row[column]) for row in rows) for column in (0, 1))
        lines = [f"{module:{first}}  {operations:{second}}  {reason}".rstrip() for module, operations, reason in rows]
        return "\n".join([*lines, f"{sum(row.fused for row in self)} of {len(self)} fused"])

    __repr__ = __str__


Note = tuple[tuple[str, ...], str | None]


def fusions(model: nn.Module) -> Fusions:
    """What each convolution of `model` is fused with in its present state, or why not.

    A site whose latest call fell back, because of its tensors, is listed with that reason.
    """
    modules_of(model, "fusions")
    notes = dict(_built_by_hand(model))
    obstacles: dict[int, str] = {}
    for path, block in model.named_modules():  # outermost first, as a call meets them
        inside = [inner for inner in block.modules() if isinstance(inner, CONVOLUTIONS) or known.norm_class(inner)]
        if FUSED not in vars(block) or all(id(inner) in notes for inner in inside):
            continue
        program, modules, obstacle = _current(block)
        if obstacle is None and program.reason:
            obstacle = f"the forward of {path or 'the model'} ({type(block).__name__}) {program.reason}"
        obstacles |= dict.fromkeys(map(id, inside), obstacle or "its block's forward does not call it")
        if obstacle is None:
            notes = dict(_notes(program, modules)) | notes
    rows = []
    for path, module in model.named_modules():
        operations, reason = notes.get(id(module), ((), obstacles.get(id(module), "it is in no fused block")))
        if isinstance(module, CONVOLUTIONS) or operations or (reason and id(module) in notes):
            rows.append(Fusion(path, operations, reason))
    return Fusions(rows)


def _built_by_hand(model: nn.Module) -> Iterator[tuple[int, Note]]:
    for module in model.modules():
        if type(module) is ConvBiasAct2d:
            yield id(module), (("conv", *["bias"] * (module.bias is not None), str(module.activation)), None)
        elif type(module) is ConvBNAct2d and module.is_fused:
            yield id(module.conv), (("conv", "batch_norm", str(module.activation)), None)
        elif type(module) is ConvBNAct2d:
            yield id(module.conv), ((), "it or its BatchNorm is hooked or replaced")


def _current(block: nn.Module) -> tuple[Program, list[Any], str | None]:
    """The program that the block used last and could still use, or else the one for tensor arguments."""
    programs = vars(block)[FUSED]
    if not isinstance(programs, Programs):
        programs = Programs()
    obstacle = "there are global module hooks" if has_global_hooks() else programs.starved
    for _, program in programs.entries:
        if modules := program.graph.bind(block):
            return program, modules, obstacle
    forward = unwrapped(type(block).forward)
    parameters = list(inspect.signature(forward).parameters.values())[1:] if inspect.isfunction(forward) else []
    required = [one for one in parameters if one.default is one.empty and one.kind <= one.POSITIONAL_OR_KEYWORD]
    program = Program(*trace(block, forward, (TENSOR,) * max(1, len(required)), {}), block)
    return program, program.graph.bind(block) or [], obstacle


def _notes(program: Program, modules: list[Any]) -> Iterator[tuple[int, Note]]:
    for site in program.sites:
        if site.conv is not None and site.norm is not None:
            yield id(modules[site.norm]), ((), None)
        yield id(modules[site.nodes[0].target]), _site_note(site, modules)
    for node in program.graph.nodes:
        if node.kind is Kind.MODULE and isinstance(conv := modules[node.target], CONVOLUTIONS):
            yield id(conv), ((), _why_opaque(conv))


def _site_note(site: Site, modules: list[Any]) -> Note:
    if len(site.nodes) == 1 and site.norm is None:
        return (), site.stopped_by
    if site.fallback:
        return _site_note(site.ran, modules)[0] if site.ran else (), f"its latest call fell back: {site.fallback}"
    present = {
        "conv": site.conv is not None,
        "bias": site.conv is not None and modules[site.conv].bias is not None,
        "batch_norm": site.norm is not None,
        "drop_path": site.drop is not None,
        "residual": site.residual is not None,
        str(site.activation): site.activation is not IDENTITY,
        "max_pool": site.pool is not None and not site.pooled_apart,
    }
    reason = (
        "the max-pool is fused only on the GPU, in channels-last, up to 3x3" if site.pooled_apart else site.stopped_by
    )
    return tuple(name for name, there in present.items() if there), reason


def _why_opaque(conv: nn.Module) -> str:
    if is_hooked(conv):
        return "it has hooks, or a forward set on the instance"
    if getattr(conv, "transposed", False):
        return "it is transposed"
    if not has_stock_forward(conv):
        return f"{type(conv).__name__} has its own forward"
    if conv._modules:
        return "it is parametrized"
    return "it is not called on one tensor" if ROUTED in vars(conv) else "it was added after fuse(): call that again"
