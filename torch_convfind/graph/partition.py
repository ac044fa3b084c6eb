"""Divides operators into chains, which share kernels, and chains into regions, which share an autograd node."""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from .operators import (
    Activation,
    Add,
    BatchNorm,
    Concat,
    Conv,
    Graph,
    GroupNorm,
    Head,
    Link,
    MaxPool,
    Node,
    Scale,
    Slice,
    Upsample,
)

_ORDER = (Conv, BatchNorm, GroupNorm, Scale, Add, Activation, MaxPool)
REGION_BYTES = 25 << 20
"""Of parameters. DDP can start on a bucket of this size only once the region that holds it has finished."""


@dataclass
class Chain:
    """Some of `_ORDER`, or one other operator. Each alone reads what the one before it makes."""

    nodes: list[Node]

    def find(self, kind: type) -> Node | None:
        return next((node for node in self.nodes if isinstance(node.op, kind)), None)

    def takes(self, node: Node) -> bool:
        kind, last = type(node.op), type(self.nodes[-1].op)
        if self.is_late:
            return False
        if last is Activation and isinstance(node.op, Add):
            return not (node.op.has_factors or self.find(Add) or self.find(Scale))
        if kind not in _ORDER or last not in _ORDER or _ORDER.index(kind) <= _ORDER.index(last):
            return False
        if kind is GroupNorm:
            return not self.find(BatchNorm)
        if kind in (Scale, MaxPool) and not self.find(BatchNorm):
            return False
        return kind is not MaxPool or not (self.find(Scale) or self.find(Add))

    @property
    def is_late(self) -> bool:
        """Whether the residual follows the activation."""
        return [type(node.op) for node in self.nodes[-2:]] == [Activation, Add]

    @property
    def collective(self) -> Node | None:
        return next((node for node in self.nodes if node.ranks), None)

    @property
    def output(self) -> int:
        return self.nodes[-1].output

    @property
    def residual(self) -> int | None:
        if isinstance(self.nodes[0].op, Add):
            return self.nodes[0].images[1]
        made = {node.output for node in self.nodes}
        return next(number for number in add.images if number not in made) if (add := self.find(Add)) else None


def chains(
    nodes: Sequence[Node], visible: Collection[int], apart: Collection[Node] = (), links: Collection[Node] | None = None
) -> list[Chain]:
    """In the order of their last nodes. A `visible` value ends its chain, and the nodes that run `apart` join none.

    Every `Head` may start one, and so may the `links`: by default, any.
    """
    readers = Counter(number for node in nodes for number in node.inputs)
    by_output: dict[int, Chain] = {}
    for node in nodes:
        if node.ranks:  # a chain runs at its last node
            visible = {*visible, *(number for number, chain in by_output.items() if chain.collective)}
        if node in apart:
            continue
        private = (number for number in node.images if readers[number] == 1 and number not in visible)
        takers = [by_output[number] for number in private if number in by_output and by_output[number].takes(node)]
        if takers:
            chain = min(takers, key=lambda chain: not isinstance(chain.nodes[0].op, Head))
            del by_output[chain.output]
            chain.nodes.append(node)
            by_output[node.output] = chain
        elif isinstance(node.op, Head) or links is None or node in links:
            by_output[node.output] = Chain([node])
    return list(by_output.values())


def _links(nodes: Sequence[Node], visible: Collection[int], apart: Collection[Node]) -> set[Node]:
    """Those that lead to a chain, and would not be a region by themselves."""
    chained = {node for chain in chains(nodes, visible, apart, ()) for node in chain.nodes}
    readers, made = defaultdict[int | None, list[bool]](list), {node.output for node in nodes}
    links = set[Node]()
    for node in reversed(nodes):
        if isinstance(node.op, Slice):
            leads = node.output not in visible and all(readers[node.output])
        elif isinstance(node.op, Upsample) and node.op.align_corners is not None:  # torch's kernel is slow
            leads = not made.isdisjoint(node.images)
        elif isinstance(node.op, Add):  # an operand from elsewhere may be in any layout
            leads = any(readers[node.output]) and made.issuperset(node.images)
        else:
            leads = any(readers[node.output]) and (node.output not in visible or not made.isdisjoint(node.images))
        if leads and isinstance(node.op, Link) and node not in apart:
            links.add(node)
        for number in node.images:
            readers[number].append(node in links or node in chained)
    return links


@dataclass(eq=False)
class _Group:
    place: int  # of its last node
    nodes: set[Node] = field(default_factory=set)
    wanted: set[int] = field(default_factory=set)  # outputs of chains that have not been placed yet
    parameter_bytes: int = 0

    def is_full(self, bytes_left: int) -> bool:
        """A cut where one value crosses it, as between residual blocks, costs least. A small rest is not worth one."""
        is_large = self.parameter_bytes >= REGION_BYTES * (1 if len(self.wanted) == 1 else 2)
        return is_large and 2 * bytes_left >= REGION_BYTES


def partition(
    nodes: Sequence[Node], visible: Collection[int], apart: Collection[Node] = (), sizes: Mapping[int, int] = {}
) -> list[Graph | Node]:
    """Regions, and the nodes that are in none, in an order in which they can run. `sizes` are parameters' bytes.

    A region has one output, on which all of it depends. So a value that others can see gets its whole gradient, heads
    can be differentiated one by one, and a branch that is not used gets no gradient at all.
    """
    visible = {*visible, *(number for node in nodes for number in node.parameters)}
    found = chains(nodes, visible, apart, _links(nodes, visible, apart))
    chained, outputs = {node for chain in found for node in chain.nodes}, {chain.output for chain in found}
    visible.update(number for node in nodes if node not in chained for number in node.images)
    readers: dict[int, set[_Group]] = {}
    roots: dict[int, _Group] = {}
    size = {node: sum(sizes.get(number, 0) for number in node.parameters) for node in chained}
    left = sum(size.values())
    places = {node: place for place, node in enumerate(nodes)}  # where each collective runs, once it is in a group
    following = dict[Node | None, Node](itertools.pairwise(node for node in nodes if node.ranks))
    for chain in reversed(found):
        groups, op = readers.get(chain.output, set()), chain.nodes[0].op
        is_cut = len(groups) != 1 or (not isinstance(op, Concat) and next(iter(groups)).is_full(left))
        if later := following.get(chain.collective):
            is_cut |= any(group.place > places[later] for group in groups)
        for reader in groups:
            reader.wanted.discard(chain.output)
        if not isinstance(op, Slice) and (chain.output in visible or is_cut):
            groups = {roots.setdefault(chain.output, _Group(places[chain.nodes[-1]]))}
        for group, node in itertools.product(groups, chain.nodes):
            group.nodes.add(node)
            places[node] = group.place
            group.parameter_bytes, left = group.parameter_bytes + size[node], left - size[node]
            for number in outputs.intersection(node.images):
                readers.setdefault(number, set()).add(group)
                group.wanted.add(number)
    return [
        Graph.of([member for member in nodes if member in roots[node.output].nodes]) if node in chained else node
        for node in nodes
        if node.output in roots or node not in chained
    ]
