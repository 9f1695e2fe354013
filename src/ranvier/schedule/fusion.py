"""Decides which values are stored, and which are computed inside the kernel that reads them.

- Data movement becomes a `View` of a stored value, and costs nothing.
- Elementwise nodes join the `Group` of the one stored value that they feed.
- One anchor (a product, a stencil, a reduction) may start a group, which is then its epilogue.
- The parts of a concatenation or a pad are written straight into their places.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Protocol

from ranvier import ops
from ranvier.graph import dims
from ranvier.graph.dims import Dim, Shape
from ranvier.graph.ir import Graph, Node, Value
from ranvier.graph.op import Op
from ranvier.ops.indexing import is_spread_by_rows
from ranvier.schedule.views import VIEW_OPS, View, Windows, view_through

ASSEMBLIES = (ops.Concat, ops.Pad, ops.UpdateSlice)
# Past this, a longer chain gains nothing and is slow to compile.
_MOST_FUSED_NODES = 48
# A group this small may compute a broadcast operand again for each element.
_SMALL_GROUP = 32


class Rules(Protocol):
    """What a back end's kernels can fuse and address."""

    def is_anchor(self, op: Op) -> bool:
        """Whether its kernel can run elementwise nodes on its results."""

    def reads_rows(self, op: Op) -> bool:
        """Whether this anchor takes any operands whose last axis is contiguous."""

    def is_free(self, op: Op) -> bool:
        """Whether this elementwise operator is better repeated by each reader than stored."""

    def may_fuse(self, anchor: Node[Op], node: Node[Op]) -> bool:
        """Whether the elementwise node may run in the anchor's kernel."""

    def may_write(self, part: View) -> bool:
        """Whether a kernel can write this part of a tensor and leave the rest alone."""


@dataclass(eq=False)
class Group:
    """What one loop computes for each element of `result`. Its nodes are listed last to first."""

    result: Value
    nodes: list[Node[Op]] = field(default_factory=list)
    anchor: Node[Op] | None = None
    takes_anchor: bool = True


class Fusion:
    def __init__(self, graph: Graph, rules: Rules) -> None:
        self.graph, self._rules = graph, rules
        self.views: dict[Value, View] = {}
        # Views that some reader needs as dense memory, with what they are copied from.
        self.copies: dict[Value, View] = {}
        # The group that computes each stored value, and the one that feeds each reduction.
        self.groups: dict[Value, Group] = {}
        self.prologues: dict[Node[Op], Group] = {}
        # Values that are written into a part of another, which nothing else reads.
        self.places: dict[Value, View] = {}
        self._outputs = set(graph.outputs)
        self._order = {node: position for position, node in enumerate(graph.nodes)}
        self._bound_at = {name: i for i, node in enumerate(graph.nodes) for name in node.binds}
        self._find_views()
        self._find_groups()

    def view(self, value: Value) -> View:
        return self.views.get(value) or View.whole(value)

    def stored(self, value: Value) -> Value | None:
        """The value in writable memory of its own that this one is the whole of, if any."""
        view = self.view(value)
        base = view.base
        if base is None or base.is_constant or base.produced_by(ops.Bitcast):
            return None
        return base if view.is_whole and view.offset == 0 else None

    def is_grouped(self, op: Op) -> bool:
        return isinstance(op, ops.Elementwise) or self._rules.is_anchor(op)

    def is_fused(self, node: Node[Op]) -> bool:
        """Whether the node is computed in the group of a later one."""
        return self.is_grouped(node.op) and node.output not in self.groups

    def destination(self, value: Value) -> View:
        return self.places.get(value) or View.whole(value)

    def parts(self, node: Node[Op]) -> list[tuple[Value, View]]:
        """The operands that an assembly writes, in order, and where."""
        whole, first = self.destination(node.output), node.inputs[0]
        match node.op:
            case ops.Pad(widths):
                return [(first, whole.sliced(tuple(before for before, _ in widths), first.shape))]
            case ops.UpdateSlice(starts):
                return [
                    (first, whole),
                    (node.inputs[1], whole.sliced(starts, node.inputs[1].shape)),
                ]
            case ops.Concat(axis):
                corner: list[Dim] = [0] * len(whole.shape)
                parts = []
                for part in node.inputs:
                    parts.append((part, whole.sliced(tuple(corner), part.shape)))
                    corner[axis] = corner[axis] + part.shape[axis]
                return parts
        raise AssertionError(node)

    def is_placed(self, value: Value) -> bool:
        """Whether the kernel that computes this part of an assembly has written it already."""
        return self._behind_reshapes(value) in self.places

    def _find_views(self) -> None:
        for node in self.graph.nodes:
            op = node.op
            if isinstance(op, ops.Bitcast):
                self._make_dense(node.inputs[0])
            elif isinstance(op, VIEW_OPS):
                if isinstance(op, ops.Gather) and self.view(node.inputs[1]).lookups:
                    self._make_dense(node.inputs[1])
                if is_spread_by_rows(node) and not self.view(node.inputs[0]).has_contiguous_rows:
                    self._make_dense(node.inputs[0])
                view = view_through(node, [self.view(value) for value in node.inputs])
                for remedy in (self._make_contiguous, self._make_dense):
                    if view is None:
                        remedy(node.inputs[0])
                        view = view_through(node, [self.view(value) for value in node.inputs])
                assert view is not None
                self.views[node.output] = view
            elif isinstance(op, ops.If):
                # The other operands are copied by the branches that read them.
                self._make_dense(node.inputs[0])
            elif self._rules.reads_rows(op):
                for value in node.inputs:
                    if not self.view(value).has_contiguous_rows:
                        self._make_contiguous(value)
            elif isinstance(op, ops.Table):
                self._make_dense(node.inputs[1])
            elif not isinstance(op, (ops.Elementwise, ops.Reduce, ops.ArgReduce, *ASSEMBLIES)):
                for value in node.inputs:
                    self._make_dense(value)

    def _make_dense(self, value: Value) -> None:
        if not self.view(value).is_dense:
            self.copies[value] = self.views.pop(value)

    def _make_contiguous(self, value: Value) -> None:
        """Copy the image rather than its windows, which would be several times the size."""
        node = value.producer
        if node is not None and isinstance(node.op, Windows):
            self._make_dense(node.inputs[0])
            self.views[value] = view_through(node, [self.view(node.inputs[0])]) or self.views[value]
        else:
            self._make_dense(value)

    def _find_groups(self) -> None:
        # The groups that would compute each value; None stands for a reader of memory.
        readers: dict[Value, set[Group | None]] = defaultdict(set)
        for value in self.graph.outputs:
            readers[value].add(None)
        for node in reversed(self.graph.nodes):
            joined: list[Group | None] = [None]
            if self.is_grouped(node.op):
                joined = self._join(node, readers[node.output])
            elif isinstance(node.op, ops.Concat | ops.Pad):
                self._place_parts(node)
            for position, value in enumerate(node.inputs):
                is_table = isinstance(node.op, ops.Table) and position == 1
                readers[value].update([None] if is_table else joined)

    def _join(self, node: Node[Op], readers: set[Group | None]) -> list[Group | None]:
        """Put the node in groups, and say which groups then read its operands."""
        groups = [group for group in readers if group and self._fits(node, group)]
        may_repeat = self._rules.is_free(node.op)
        if len(groups) < len(readers) or (len(groups) != 1 and not may_repeat):
            groups = [self.groups.setdefault(node.output, Group(node.output))]
        if isinstance(node.op, ops.Elementwise):
            for group in groups:
                group.nodes.append(node)
            return [*groups]
        groups[0].anchor, groups[0].takes_anchor = node, False
        if not isinstance(node.op, ops.Reduce | ops.ArgReduce):
            return [None]
        self.prologues[node] = Group(node.inputs[0], takes_anchor=False)
        return [self.prologues[node]]

    def _fits(self, node: Node[Op], group: Group) -> bool:
        rules = self._rules
        if rules.is_anchor(node.op):
            has_room = group.takes_anchor and node.output.shape == group.result.shape
            return has_room and all(rules.may_fuse(node, member) for member in group.nodes)
        if group.anchor and not rules.may_fuse(group.anchor, node):
            return False
        size = group.result.type.size
        converts = rules.is_free(node.op) or isinstance(node.op, ops.Cast)
        is_cheap = converts or dims.range_of(size)[1] <= _SMALL_GROUP
        return len(group.nodes) < _MOST_FUSED_NODES and (is_cheap or node.output.type.size == size)

    def _place_parts(self, assembly: Node[Op]) -> None:
        for part, place in self.parts(assembly):
            source = self._behind_reshapes(part)
            producer, shaped = source.producer, place.reshaped(source.shape)
            if producer not in self._order or shaped is None or not self._is_private(source):
                continue
            assert place.base is not None
            in_time = self._is_known(place.base.shape, producer)
            writes_views = self.is_grouped(producer.op) or isinstance(producer.op, ops.Concat)
            if in_time and writes_views and self._rules.may_write(shaped):
                self.places[source] = shaped

    def _behind_reshapes(self, value: Value) -> Value:
        while (reshape := value.produced_by(ops.Reshape)) and self._is_private(value):
            if reshape not in self._order or value in self.copies:
                break
            value = reshape.inputs[0]
        return value

    def _is_private(self, value: Value) -> bool:
        return len(self.graph.users[value]) == 1 and value not in self._outputs

    def _is_known(self, shape: Shape, at: Node[Op]) -> bool:
        """Whether the shape's symbols have their values by the time this node runs."""
        latest = max((self._bound_at.get(name, -1) for name in dims.symbols_of(shape)), default=-1)
        # The parts of a nested concatenation are written earlier still.
        return latest < (0 if isinstance(at.op, ops.Concat) else self._order[at])
