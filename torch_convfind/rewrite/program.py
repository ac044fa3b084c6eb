"""Runs a traced block: each site as one fused operator, and every other call as it was recorded."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..ops.modules import is_hooked, run_modules
from ..ops.norm import BatchNorm
from ..ops.routes import Unfit
from . import known, turning
from .graph import Graph, Kind, ModuleAt, Node, leaves, mapped
from .patterns import Site, find_sites
from .turning import Turned, restored
from .wrapping import FUSED, Method, diverted

Values = dict[Node, Any]
Enter = Callable[[Method, nn.Module, Any], Any]
"""Runs a fused block's `forward` on one value. That and the result may be `Turned`."""


class Program:
    """`reason` says why the block could not be traced. Without a fused site it may as well run its own `forward`."""

    def __init__(self, graph: Graph, reason: str | None, block: nn.Module) -> None:
        self.graph, self.reason = graph, reason
        modules = graph.bind(block) or []
        nodes = graph.nodes if modules else []
        self.sites = find_sites(graph, modules) if modules else []
        self.is_fused = any(site.is_fused for site in self.sites)
        self._inputs = [node for node in nodes if node.kind is Kind.INPUT]
        norms = {node.target: known.norm_class(modules[node.target]) for node in nodes if node.kind is Kind.NORM}
        self._frozen = {index for index, norm in norms.items() if norm and norm.frozen}

        # The calls that can take a turned value as it is, and the sites whose result goes to one, or out of the block.
        self._blind = set(filter(turning.is_blind, nodes))
        self._blocks = {node: forward for node in nodes if (forward := _block_called(node, modules))}
        self.calls_blocks = bool(self._blocks)
        takers = {*self._blind, *self._blocks, *(node for site in self.sites for node in site.nodes)}
        taken, returned = {used for node in takers for used in node.inputs()}, set(leaves(graph.result, Node))
        self._passed_on = {site for site in self.sites if site.last in taken}
        self._returned = {site for site in self.sites if site.last in returned}

        site_of = {node: site for site in self.sites for node in site.nodes}
        order = [
            site_of.get(node, node)
            for node in nodes
            if node.kind is not Kind.INPUT and (node not in site_of or site_of[node].last is node)
        ]
        # Each value is dropped after its last use, as a local variable would be.
        self._steps: list[tuple[Any, list[Node]]] = []
        needed = returned
        for step in reversed(order):
            used = (
                {step.source, step.residual or step.source, step.last}
                if isinstance(step, Site)
                else {*step.inputs(), step}
            )
            self._steps.insert(0, (step, list(used - needed)))
            needed = needed | used

    def run(self, modules: list[Any], inputs: list[Any], enter: Enter, nested: bool) -> Any:
        """If `nested`, the caller is another program, and a result that is one tensor may be `Turned`."""
        values: Values = dict(zip(self._inputs, inputs, strict=True))
        for step, dead in self._steps:
            if type(step) is Site:
                self._run_site(step, modules, values, step in self._passed_on or (nested and step in self._returned))
            elif step in self._blocks:
                values[step] = enter(self._blocks[step], modules[step.target], values[step.args[0]])
            else:
                values[step] = self._call(step, modules, values)
            for node in dead:
                del values[node]
        result = self.graph.result
        if type(result) is Node:
            return values[result] if nested else restored(values[result])
        return mapped(_resolved(result, modules, values), restored)

    def _run_site(self, site: Site, modules: list[Any], values: Values, passed_on: bool) -> None:
        """The whole site fused; failing that, what comes before its add; and the remaining calls one by one."""
        try:
            self._run_fused(site, modules, values, passed_on, may_turn=site.fallback is None)
            site.fallback = None
            return
        except Unfit as reason:
            site.fallback, site.ran = str(reason), None
        if head := site.before_add:
            with contextlib.suppress(Unfit):
                self._run_fused(head, modules, values, passed_on=True, may_turn=True)
                site.ran = head
        for place in range(len(site.ran.nodes) if site.ran else 0, len(site.nodes)):
            values[site.nodes[place]] = self._call(site.nodes[place], modules, values)
            if place:
                del values[site.nodes[place - 1]]

    def _run_fused(self, site: Site, modules: list[Any], values: Values, passed_on: bool, may_turn: bool) -> None:
        conv = None if site.conv is None else modules[site.conv]
        norm = None if site.norm is None else modules[site.norm]
        source, residual = values[site.source], site.residual and values[site.residual]
        if site.residual and residual is None:
            raise Unfit("the residual is None")
        turns = type(source) is Turned or (passed_on and type(source) is Tensor and source.is_contiguous())
        turns = turns and may_turn and _can_turn(conv, source, residual)
        convert, extras = (turning.turned, site.turned_extras) if turns else (restored, site.extras)
        x = convert(source)
        output, forked, site.pooled_apart = run_modules(
            x, conv, norm, site.norm in self._frozen, convert(residual), site.activation, extras
        )
        values[site.last] = Turned(output) if turns else output
        if site.forks:  # so its later users only read it
            values[site.source] = Turned(forked) if turns else forked

    def _call(self, node: Node, modules: list[Any], values: Values) -> Any:
        function = node.target
        if node.kind is Kind.MODULE or node.kind is Kind.CONV:
            function = modules[function]
        elif node.kind is Kind.NORM:
            alone = _frozen_forward if function in self._frozen else nn.BatchNorm2d.forward
            function = functools.partial(alone, modules[function])
        args, kwargs = _resolved((node.args, node.kwargs), modules, values)
        return turning.call(function, args, kwargs, node in self._blind)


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
        return values[item] if type(item) is Node else modules[item.index] if type(item) is ModuleAt else item

    return mapped(structure, resolve)
