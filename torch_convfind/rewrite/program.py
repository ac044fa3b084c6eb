"""Runs a traced block: each site as one fused operator, and every other call as it was recorded.

Under torch.compile, Dynamo traces `run`, to which the program is a constant.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..ops.call import Extras, Unfit
from ..ops.modules import is_hooked, run_modules
from ..ops.norm import BatchNorm
from . import known, turning
from .graph import Graph, Kind, ModuleAt, Node, leaves, mapped
from .patterns import Site, find_sites
from .turning import Turned, restored, settle
from .wrapping import FUSED, Method, diverted

Values = list[Any]
"""Each node's result, at its place."""
Enter = Callable[[Method, nn.Module, Any, bool], Any]
"""Runs a fused block's `forward` on one value, with `Program.run`'s `unseen`. That and the result may be `Turned`."""


class _Unseen(NamedTuple):
    """A nested program's result that comes straight from a site. Nothing else has seen it, and it may be unwritten."""

    value: Any


class _Operator(NamedTuple):
    """A site, with all that a call needs looked up."""

    site: Site
    source: int
    residual: int | None
    last: int
    frozen: bool
    extras: tuple[tuple[Extras, Extras], ...]  # by whether the input is turned, and whether it is unseen


class _Step(NamedTuple):
    node: Node  # of a site, the last
    dead: tuple[int, ...]  # each value is dropped after its last use, as a local variable would be
    block: Method | None = None  # the fused `forward` that it calls
    whole: _Operator | None = None
    before_add: _Operator | None = None
    passed_on: bool = False  # its result goes to a call that can take a turned value
    returned: bool = False
    takes: int | None = None  # the place of its input, if it is that value's sole reader


class Program:
    """`reason` says why the block could not be traced. Without a fused site it may as well run its own `forward`.

    Only an `eager` program lets neighbouring sites do each other's work.
    """

    def __init__(self, graph: Graph, reason: str | None, block: nn.Module, eager: bool = True) -> None:
        self.graph, self.reason, self._eager = graph, reason, eager
        modules = graph.bind(block) or []
        nodes = graph.nodes if modules else []
        self.sites = find_sites(graph, modules) if modules else []
        self.is_fused = any(site.is_fused for site in self.sites)
        self._unknown = [None] * sum(node.kind is not Kind.INPUT for node in nodes)
        norms = {node.target: known.norm_class(modules[node.target]) for node in nodes if node.kind is Kind.NORM}
        self._frozen = tuple(index for index, norm in norms.items() if norm and norm.frozen)
        self._blind = list(map(turning.is_blind, nodes))

        blocks = {node: forward for node in nodes if (forward := _block_called(node, modules))}
        self.calls_blocks = bool(blocks)
        site_of = {node: site for site in self.sites for node in site.nodes}
        takers = {*filter(turning.is_blind, nodes), *blocks, *site_of}
        taken, returned = {used for node in takers for used in node.inputs()}, set(leaves(graph.result, Node))
        uses = Counter([*returned, *(used for node in nodes for used in node.inputs())])
        self._steps: list[_Step] = []
        needed = set(returned)
        for node in reversed(nodes):
            site = site_of.get(node)
            if node.kind is Kind.INPUT or (site and site.last is not node):
                continue
            used = {site.source, site.residual or site.source, node} if site else {*node.inputs(), node}
            dead = tuple(one.place for one in used - needed)
            defers = self._steps[0].takes == node.place if self._steps else node is graph.result
            operators = self._operator(site, eager and defers), self._operator(site and site.before_add)
            is_sole = site.sole_reader if site else node in blocks and uses[node.args[0]] == 1
            takes = (site.source if site else node.args[0]).place if is_sole else None
            step = _Step(node, dead, blocks.get(node), *operators, node in taken, node in returned, takes)
            self._steps.insert(0, step)
            needed |= used

    def _operator(self, site: Site | None, defers: bool = False) -> _Operator | None:
        if site is None:
            return None
        places = site.source.place, site.residual.place if site.residual else None, site.last.place
        plain = site.extras()._replace(defers=defers)
        extras = [(one, one._replace(sole_reader=True)) for one in (plain, plain._replace(channels_last=True))]
        return _Operator(site, *places, site.norm in self._frozen, tuple(extras))

    def run(self, modules: list[Any], inputs: list[Any], enter: Enter, nested: bool, unseen: bool = False) -> Any:
        """If `nested`, the caller is another program, and a result that is one tensor may be `Turned` or `_Unseen`.

        `unseen` says that the one input was such a result, and that the caller shows it to nothing else.
        """
        values: Values = [*inputs, *self._unknown]
        latest = 0  # the place of the value that `unseen` is about
        for node, dead, block, whole, before_add, passed_on, returned, takes in self._steps:
            if unseen and takes != latest:
                settle(values[latest])
            unseen, latest = unseen and takes == latest, node.place
            if whole is not None:
                unseen = self._run_site(whole, before_add, modules, values, passed_on or (nested and returned), unseen)
            elif block is not None:
                values[latest] = enter(block, modules[node.target], values[node.args[0].place], unseen)
                if unseen := type(values[latest]) is _Unseen:
                    values[latest] = values[latest].value
            else:
                values[latest], unseen = self._call(node, modules, values), False
            for place in dead:
                values[place] = None
        result = self.graph.result
        if unseen:
            if nested and type(result) is Node and result.place == latest:
                return _Unseen(values[latest])
            settle(values[latest])
        if type(result) is Node:
            return values[result.place] if nested else restored(values[result.place])
        return mapped(_resolved(result, modules, values), restored)

    def _run_site(
        self,
        whole: _Operator,
        head: _Operator | None,
        modules: list[Any],
        values: Values,
        passed_on: bool,
        unseen: bool,
    ) -> bool:
        """The whole site fused; failing that, what comes before its add; and the remaining calls one by one.

        Returns whether the result is unseen.
        """
        site = whole.site
        reason = _run_fused(whole, modules, values, passed_on, site.fallback is None, unseen)
        ran = None
        if reason is not None:
            settle(values[whole.source])
            if head is not None and _run_fused(head, modules, values, True, True, False) is None:
                ran = head.site
            for step in range(0 if ran is None else len(ran.nodes), len(site.nodes)):
                values[site.nodes[step].place] = self._call(site.nodes[step], modules, values)
                if step:
                    values[site.nodes[step - 1].place] = None
        if not torch.compiler.is_dynamo_compiling():
            site.fallback, site.ran = reason, ran
        return self._eager and reason is None

    def _call(self, node: Node, modules: list[Any], values: Values) -> Any:
        function, (args, kwargs) = node.target, _resolved((node.args, node.kwargs), modules, values)
        if node.kind is Kind.MODULE or node.kind is Kind.CONV:
            function = modules[function]
        elif node.kind is Kind.NORM:
            args = (modules[function], *args)
            function = _frozen_forward if function in self._frozen else nn.BatchNorm2d.forward
        return turning.call(function, args, kwargs, self._blind[node.place])


def _run_fused(
    operator: _Operator, modules: list[Any], values: Values, passed_on: bool, may_turn: bool, unseen: bool
) -> str | None:
    """Returns why it could not, if so."""
    site, source_at, residual_at, result_at, frozen, kinds = operator
    conv = None if site.conv is None else modules[site.conv]
    norm = None if site.norm is None else modules[site.norm]
    source, residual = values[source_at], None if residual_at is None else values[residual_at]
    if residual_at is not None and residual is None:
        return "the residual is None"
    turns = type(source) is Turned or (passed_on and type(source) is Tensor and source.is_contiguous())
    turns = turns and may_turn and _can_turn(conv, source, residual)
    if turns:
        source, residual = turning.turned(source), turning.turned(residual)
    elif type(source) is Turned or type(residual) is Turned:
        source, residual = restored(source), restored(residual)
    extras = kinds[int(turns)][int(unseen)]  # in torch 2.11, Dynamo takes no bool as an index
    try:
        output, forked, pooled_apart = run_modules(source, conv, norm, frozen, residual, site.activation, extras)
    except Unfit as unfit:
        return unfit.args[0]
    if not torch.compiler.is_dynamo_compiling():
        site.pooled_apart = pooled_apart
    values[result_at] = Turned(output) if turns else output
    if site.forks:  # so its later users only read it
        values[source_at] = Turned(forked) if turns else forked
    return None


def _can_turn(conv: Any, source: Any, residual: Any) -> bool:
    """Whether stock's output would be contiguous, and there is something to gain."""
    if residual is not None and not turning.plainly_contiguous(residual):
        return False
    if conv is None:
        return turning.is_turned(source)
    weight = conv._parameters.get("weight")
    if type(weight) is nn.Parameter and weight.layout is torch.strided:  # the usual case, at less cost
        return turning.may_turn(source) and turning.has_contiguous_strides(weight)
    return turning.may_turn(source) and turning.plainly_contiguous(conv.weight)


def _block_called(node: Node, modules: list[Any]) -> Method | None:
    """If this call does nothing but run a fused block's `forward` on one value, that method."""
    if node.kind is not Kind.MODULE or node.kwargs or [type(argument) for argument in node.args] != [Node]:
        return None
    module = modules[node.target]
    plain = FUSED in vars(module) and not is_hooked(module) and type(module).__call__ is nn.Module.__call__
    return diverted(type(module).forward, FUSED) if plain and node.target > 0 else None


def _frozen_forward(module: Any, x: Tensor) -> Tensor:
    return BatchNorm.of(module, frozen=True).stock(x)


def _resolved(structure: Any, modules: list[Any], values: Values) -> Any:
    def resolve(item: Any) -> Any:
        return values[item.place] if type(item) is Node else modules[item.index] if type(item) is ModuleAt else item

    return mapped(structure, resolve)
