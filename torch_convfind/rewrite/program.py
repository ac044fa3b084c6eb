"""Runs a traced block: each site as one fused operator, and every other call as it was recorded."""

from __future__ import annotations

import contextlib
import functools
from typing import Any

from torch import Tensor, nn

from ..ops.modules import run_modules
from ..ops.norm import BatchNorm
from ..ops.routes import Unfit
from . import known
from .graph import Graph, Kind, ModuleAt, Node, leaves, mapped
from .patterns import Site, find_sites


class Program:
    """`reason` says why the block could not be traced. Without a fused site it runs its own `forward`."""

    def __init__(self, graph: Graph, reason: str | None, block: nn.Module) -> None:
        self.graph, self.reason = graph, reason
        modules = graph.bind(block)
        self.sites = find_sites(graph, modules) if modules else []
        self.is_fused = any(site.is_fused for site in self.sites)
        self._inputs = [node for node in graph.nodes if node.kind is Kind.INPUT]
        norms = [node.target for node in graph.nodes if node.kind is Kind.NORM]
        self._frozen = {index for index in norms if modules and known.norm_class(modules[index]).frozen}  # type: ignore[union-attr]

        site_of = {node: site for site in self.sites if site.is_fused for node in site.nodes}
        order = [
            site_of.get(node, node)
            for node in graph.nodes
            if node.kind is not Kind.INPUT and (node not in site_of or site_of[node].last is node)
        ]
        # Each value is dropped after its last use, as a local variable would be.
        self._steps: list[tuple[Site | Node, list[Node]]] = []
        needed = set(leaves(graph.result, Node))
        for step in reversed(order):
            used = (
                {step.source, step.residual or step.source, step.last}
                if isinstance(step, Site)
                else {*step.inputs(), step}
            )
            self._steps.insert(0, (step, list(used - needed)))
            needed |= used

    def run(self, modules: list[Any], tensors: list[Tensor]) -> Any:
        values: dict[Node, Any] = dict(zip(self._inputs, tensors, strict=True))
        for step, dead in self._steps:
            if type(step) is Site:
                self._run_site(step, modules, values)
            else:
                values[step] = self._call(step, modules, values)  # type: ignore[index,arg-type]
            for node in dead:
                del values[node]
        return _resolved(self.graph.result, modules, values)

    def _run_site(self, site: Site, modules: list[Any], values: dict[Node, Any]) -> None:
        """The whole site fused; failing that, what comes before its add; and the remaining calls one by one."""
        try:
            self._run_fused(site, modules, values)
            site.fallback = None
            return
        except Unfit as reason:
            site.fallback, site.ran = str(reason), None
        if head := site.before_add:
            with contextlib.suppress(Unfit):
                self._run_fused(head, modules, values)
                site.ran = head
        for place in range(len(site.ran.nodes) if site.ran else 0, len(site.nodes)):
            values[site.nodes[place]] = self._call(site.nodes[place], modules, values)
            if place:
                del values[site.nodes[place - 1]]

    def _run_fused(self, site: Site, modules: list[Any], values: dict[Node, Any]) -> None:
        conv = None if site.conv is None else modules[site.conv]
        norm = None if site.norm is None else modules[site.norm]
        source, residual = site.source, site.residual and values[site.residual]
        if site.residual and residual is None:
            raise Unfit("the residual is None")
        values[site.last], values[source], site.pooled_apart = run_modules(
            values[source], conv, norm, site.norm in self._frozen, residual, site.activation, site.extras
        )

    def _call(self, node: Node, modules: list[Any], values: dict[Node, Any]) -> Any:
        function = node.target
        if node.kind is Kind.MODULE or node.kind is Kind.CONV:
            function = modules[function]
        elif node.kind is Kind.NORM:
            alone = _frozen_forward if function in self._frozen else nn.BatchNorm2d.forward
            function = functools.partial(alone, modules[function])
        kwargs = node.kwargs and _resolved(node.kwargs, modules, values)
        return function(*_resolved(node.args, modules, values), **kwargs)


def _frozen_forward(module: Any, x: Tensor) -> Tensor:
    return BatchNorm.of(module, frozen=True).stock(x)


def _resolved(structure: Any, modules: list[Any], values: dict[Node, Any]) -> Any:
    def resolve(item: Any) -> Any:
        return values[item] if type(item) is Node else modules[item.index] if type(item) is ModuleAt else item

    return mapped(structure, resolve)
