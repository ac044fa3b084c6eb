"""Finds the runs of calls in a graph that one fused operator can replace."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from torch import nn
from torch.nn import functional as F

from ..algorithms.passes.tail import IDENTITY, Pool
from ..core.epilogue import Op
from ..ops.activations import parse_activation
from ..ops.call import Extras
from ..ops.modules import is_hooked
from . import known
from .graph import Graph, Kind, Node, leaves


@dataclass(eq=False)
class Site:
    """A convolution, a BatchNorm or both, then any of drop-path, add, activation and max-pool, in that order.

    Each call but the last feeds only the next. The site runs where its last call stood.
    """

    nodes: list[Node]
    conv: int | None = None  # numbers a module
    norm: int | None = None
    drop: Node | None = None
    residual: Node | None = None
    activation: Op = IDENTITY
    pool: Pool | None = None
    forks: bool = False  # later users of the input add their gradient in this convolution's backward-data
    sole_reader: bool = False  # any other user of the input reads that fork
    feeds_convolutions: bool = False  # and nothing else, so under autocast nothing sees the output's own type
    stopped_by: str | None = None  # why it reaches no further, where it might have
    fallback: str | None = None  # why its latest call was not wholly fused
    ran: Site | None = None  # the part that then was
    pooled_apart: bool = False  # its latest call left the pool to stock PyTorch

    @property
    def source(self) -> Node:
        return self.nodes[0].args[0]

    @property
    def last(self) -> Node:
        return self.nodes[-1]

    @property
    def is_fused(self) -> bool:
        return len(self.nodes) > 1 or self.norm is not None or self.forks

    def extras(self) -> Extras:
        node = self.drop
        drop = None if node is None else lambda ones: node.target(ones, *node.args[1:])
        return Extras(drop, self.pool, self.forks, feeds_convolutions=self.feeds_convolutions)

    @property
    def before_add(self) -> Site | None:
        """What can still be fused when the residual broadcasts, or has another type or layout."""
        if self.residual is None or self.norm is None:
            return None
        length = sum(part is not None for part in (self.conv, self.norm, self.drop))
        return Site(self.nodes[:length], self.conv, self.norm, self.drop, forks=self.forks)


def find_sites(graph: Graph, modules: list[nn.Module]) -> list[Site]:
    """A site for each stock convolution, and for each BatchNorm that follows none."""
    matcher = _Matcher(graph, modules)
    sites = [
        matcher.start(node) for node in graph.nodes if node.kind in (Kind.CONV, Kind.NORM) and node not in matcher.taken
    ]
    # Where two sites meet in an add, it goes to the one with a drop-path, or else to the later.
    for site in sorted(sites, key=lambda site: (site.drop is None, -matcher.place[site.last])):
        matcher.finish(site)
    matcher.fork(sites)
    return sites


def _activation(node: Node) -> Op | None:
    build = known.ACTIVATIONS.get(node.target) if node.kind is Kind.FUNCTION else None
    if build is None or not node.args or len(list(node.inputs())) != 1:
        return None
    try:
        return parse_activation(build(*node.args[1:], **node.kwargs))
    except (TypeError, ValueError, AssertionError):  # left for the call itself to reject
        return None


def _in_place(activation: Node) -> bool:
    name = getattr(activation.target, "__name__", None) or activation.target.name
    return name.endswith("_") or any(value is True for value in (*activation.args, *activation.kwargs.values()))


def _is_add(node: Node) -> bool:
    plain = node.kind is Kind.FUNCTION and not node.kwargs and [type(value) for value in node.args] == [Node, Node]
    return plain and node.target in known.ADDS | known.ADDS_IN_PLACE


def _pool(node: Node) -> Pool | None:
    def square(kernel_size: Any, stride: Any = None, padding: Any = 0, dilation: Any = 1, **flags: Any) -> Pool | None:
        sizes = [
            size if type(size) in (tuple, list) else [size] for size in (kernel_size, stride or kernel_size, padding)
        ]
        simple = dilation in (1, (1, 1)) and not any(flags.values())
        if simple and all(len(set(size)) == 1 and len(size) <= 2 and type(size[0]) is int for size in sizes):
            return Pool(*(size[0] for size in sizes))
        return None

    if node.target is not F.max_pool2d or len(list(node.inputs())) != 1 or not node.args:
        return None
    try:
        return square(*node.args[1:], **node.kwargs)
    except TypeError:
        return None


class _Matcher:
    def __init__(self, graph: Graph, modules: list[nn.Module]) -> None:
        self.graph, self.modules = graph, modules
        self.place = {node: place for place, node in enumerate(graph.nodes)}
        self.taken: set[Node] = set()
        self.users: dict[Node, list[Node | None]] = defaultdict(list)  # None stands for the block's caller
        for node in graph.nodes:
            for used in node.inputs():
                self.users[used].append(node)
        for used in leaves(graph.result, Node):
            self.users[used].append(None)

    def start(self, first: Node) -> Site:
        site = Site([first], conv=first.target) if first.kind is Kind.CONV else Site([first], norm=first.target)
        self.taken.add(first)
        if site.norm is None and (node := self._next(site)) and node.kind is Kind.NORM:
            site.norm = self._take(site, node).target
        if site.norm is not None and (node := self._next(site)) and node.kind is Kind.DROP:
            site.drop = self._take(site, node) if len(list(node.inputs())) == 1 else None
        return site

    def finish(self, site: Site) -> None:
        if (node := self._next(site)) and _is_add(node) and (node.target in known.ADDS or node.args[0] is site.last):
            site.residual = node.args[1] if node.args[0] is site.last else node.args[0]
            self._take(site, node)
        if (node := self._next(site)) and (activation := _activation(node)):
            site.activation = activation
            self._take(site, node)
        if site.norm is not None and not (site.residual or site.drop) and (node := self._next(site)) and _pool(node):
            site.pool = _pool(self._take(site, node))
        site.feeds_convolutions = all(user and user.kind is Kind.CONV for user in self.users[site.last])
        if site.activation is IDENTITY and not site.pool:
            site.stopped_by = self._obstacle(site)

    def fork(self, sites: list[Site]) -> None:
        runs_at = self.place | {node: self.place[site.last] for site in sites for node in site.nodes}
        for site in sites:
            users = self.users[site.source]
            if site.conv is not None and all(user and self._only_reads(user, site.source) for user in users):
                site.forks = any(user and runs_at[user] > self.place[site.last] for user in users)
                earlier = [user for user in users if user and runs_at[user] <= self.place[site.last]]
                site.sole_reader = earlier == site.nodes[:1]

    @staticmethod
    def _only_reads(user: Node, value: Node) -> bool:
        if _is_add(user):
            return user.target in known.ADDS or user.args[0] is not value
        return user.kind is Kind.CONV or (user.kind is Kind.FUNCTION and user.target in known.POOLS)

    def _take(self, site: Site, node: Node) -> Node:
        site.nodes.append(node)
        self.taken.add(node)
        return node

    def _next(self, site: Site) -> Node | None:
        """The only user of the site's result, if the site can wait until that runs."""
        user, *others = self.users[site.last] or [None]
        return user if user and not others and user not in self.taken and self._can_wait(site, user) else None

    def _can_wait(self, site: Site, until: Node) -> bool:
        between = self.graph.nodes[self.place[site.last] + 1 : self.place[until]]
        return all(self._is_harmless(node, site) for node in between)

    def _is_harmless(self, node: Node, site: Site) -> bool:
        """Whether `node` surely draws no random number and changes nothing that the site reads."""
        if node.kind is Kind.NORM:
            return site.norm is None or self.modules[node.target] is not self.modules[site.norm]
        if _activation(node):
            operand = node.args[0]
            return not _in_place(node) or (operand.kind in (Kind.CONV, Kind.NORM) and len(self.users[operand]) == 1)
        return node.kind is Kind.CONV or (node.kind is Kind.FUNCTION and node.target in known.POOLS)

    def _obstacle(self, site: Site) -> str | None:
        user, *others = self.users[site.last] or [None]
        if others:
            return "its result is used twice"
        if user is None:
            return None if len(site.nodes) > 1 else "its block returns its result"
        if user.kind is Kind.MODULE:
            module, path = self.modules[user.target], self.graph.modules[user.target].path
            return f"{path} has hooks" if is_hooked(module) else f"followed by {path}, a {type(module).__name__}"
        if user not in self.taken and not self._can_wait(site, user):
            return "a call that may have side effects comes before the next step"
        if len(site.nodes) > 1:
            return None
        if user.kind is Kind.CONV:
            return f"followed by {self.graph.modules[user.target].path}, a convolution"
        if user in self.taken:
            return "its result is another convolution's residual"
        return f"followed by {getattr(user.target, '__name__', None) or getattr(user.target, 'name', 'a call')}"
