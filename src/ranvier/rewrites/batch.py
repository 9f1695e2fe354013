"""Runs a batch one item at a time, where that provably gives the same results.

Every tensor is either shared, the same for all items, or has the items along exactly one axis.
That axis may have been merged with its neighbours: its extent is `outer * batch * inner`.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

from ranvier import ops
from ranvier.graph import dims
from ranvier.graph.dims import Dim, Expr
from ranvier.graph.ir import Graph, Node, Value
from ranvier.graph.op import Op
from ranvier.graph.origin import NO_ORIGIN
from ranvier.rewrites import simplify


class _Place(NamedTuple):
    """Where a tensor has its items. The axis is negative, as broadcasting counts from the end."""

    axis: int
    outer: Dim = 1


class _ItemsMix(Exception):
    """There is no reason to believe that the items stay apart."""


def per_item(graph: Graph) -> Graph | None:
    """The graph as one `Scan` over the first axis, whose body takes a batch of 1.

    None unless every input and output starts with the same symbol, and the items never mix.
    """
    edges = graph.inputs + graph.outputs
    if graph.state or not graph.inputs or not all(value.shape for value in edges):
        return None
    batch = edges[0].shape[0]
    if not isinstance(batch, Expr) or not batch.name or any(v.shape[0] != batch for v in edges):
        return None
    try:
        places = _Items(batch).follow(graph, [_Place(-len(v.shape)) for v in graph.inputs])
    except _ItemsMix:
        return None
    if None in places:
        return None
    body = _without_first_axis(replace(graph, requirements=()).substitute({batch.name: 1}))
    scan = ops.Scan(simplify(body), steps=batch, carried=0, sliced=len(graph.inputs))
    outputs = tuple(Value(value.type, value.name) for value in graph.outputs)
    return replace(graph, nodes=(Node(scan, graph.inputs, outputs, NO_ORIGIN),), outputs=outputs)


def keeps_items_apart(graph: Graph, batch: Expr, batched: Collection[int]) -> bool:
    """Whether the items of the inputs at these positions provably never meet, and come out whole.

    An output must have them in order along its first axis, or one each along another.
    """
    given = [_Place(-len(v.shape)) if i in batched else None for i, v in enumerate(graph.inputs)]
    try:
        places = _Items(batch).follow(graph, given)
    except _ItemsMix:
        return False
    return any(places) and all(
        place.outer == 1 and (place.axis == -len(value.shape) or value.shape[place.axis] == batch)
        for value, place in zip(graph.outputs, places, strict=True)
        if place
    )


def _without_first_axis(graph: Graph) -> Graph:
    """This takes over the graph's values, so it must be a private copy."""

    def item(value: Value) -> Value:
        return Value(value.type.with_shape(*value.shape[1:]), value.name)

    def reshapes(sources: Sequence[Value], results: Sequence[Value]) -> list[Node[Op]]:
        pairs = zip(sources, results, strict=True)
        return [Node(ops.Reshape(new.shape), (old,), (new,), NO_ORIGIN) for old, new in pairs]

    inputs, outputs = tuple(map(item, graph.inputs)), tuple(map(item, graph.outputs))
    nodes = (*reshapes(inputs, graph.inputs), *graph.nodes, *reshapes(graph.outputs, outputs))
    return Graph(inputs, nodes, outputs, declared=tuple(value.shape for value in inputs))


def _expect(holds: object) -> None:
    if not holds:
        raise _ItemsMix


class _Items:
    """Follows the items of a batch through a graph."""

    def __init__(self, batch: Expr) -> None:
        self.batch, self.name = batch, str(batch)

    def follow(self, graph: Graph, given: Sequence[_Place | None]) -> list[_Place | None]:
        """Where the outputs have their items, given where the inputs do. None means shared."""
        places = dict(zip(graph.inputs, given, strict=True))
        for value, place in places.items():
            _expect(self._axis(value) == (place and place.axis))
        for node in graph.nodes:
            _expect(not node.op.binds)
            operands = [places.get(value) for value in node.inputs]
            places.update(zip(node.outputs, self._results(node, operands), strict=True))
        return [places.get(value) for value in graph.outputs]

    def _axis(self, value: Value) -> int | None:
        """The one axis whose extent is in proportion to the batch."""
        axes = [a for a in range(-len(value.shape), 0) if self._involves(value.shape[a])]
        if not axes:
            return None
        extent = value.shape[axes[0]]
        _expect(len(axes) == 1 and extent == self.batch * dims.substitute(extent, {self.name: 1}))
        return axes[0]

    def _involves(self, *extents: Dim) -> bool:
        return self.name in dims.symbols_of(extents)

    def _results(self, node: Node[Op], operands: list[_Place | None]) -> list[_Place | None]:
        axes = [self._axis(value) for value in node.outputs]
        batched = [place for place in operands if place]
        if not batched:
            # Copies of a shared tensor, such as a cell's first state, are one for each item.
            _expect(isinstance(node.op, ops.BroadcastTo) or self.name not in node.symbols)
            return [None if axis is None else _Place(axis) for axis in axes]
        if isinstance(node.op, ops.Scan):
            return self._scan_results(node.op, operands)
        outer = batched[0].outer
        _expect(all(place.outer == outer for place in batched) and None not in axes)
        if isinstance(node.op, ops.Reshape):
            outer = self._reshaped_outer(node.inputs[0], batched[0], node.output)
        else:
            _expect(self._keeps_apart(node, [place and place.axis for place in operands]))
        return [_Place(axis, outer) for axis in axes if axis is not None]

    def _reshaped_outer(self, x: Value, place: _Place, result: Value) -> Dim:
        """A reshape keeps how many times the batch repeats in memory."""
        axis = self._axis(result)
        assert axis is not None
        repeats = dims.product(x.shape[: place.axis]) * place.outer
        before = dims.product(result.shape[:axis])
        outer = dims.floor_divide(repeats, before)
        inner = dims.floor_divide(result.shape[axis], outer * self.batch)
        _expect(outer * before == repeats and outer * self.batch * inner == result.shape[axis])
        return outer

    def _scan_results(self, scan: ops.Scan, operands: list[_Place | None]) -> list[_Place | None]:
        conditions = (requirement.condition for requirement in scan.body.requirements)
        _expect(not self._involves(scan.steps, *(d for c in conditions for d in (c.left, c.right))))
        results = self.follow(scan.body, operands)
        _expect(results[: scan.carried] == operands[: scan.carried])
        return results

    def _keeps_apart(self, node: Node[Op], axes: list[int | None]) -> bool:
        """Whether each item of the results depends on that item of the operands alone."""
        first, *others = axes
        if first is None:
            return self._takes_shared_first(node, axes)
        x = node.inputs[0]
        axis = first + len(x.shape)
        others_shared = all(other is None for other in others)
        all_alike = all(other == first for other in others)
        match node.op:
            case ops.Table() | ops.Transpose() | ops.Check():
                return others_shared
            case ops.Elementwise():
                return _broadcast_alike(node.inputs, axes)
            case ops.MatMul():
                rows_apart = first == -2 and others_shared
                return rows_apart or (first < -2 and _broadcast_alike(node.inputs, axes))
            case ops.BlockMatMul():
                return first != -1 and others_shared
            case ops.Conv2d() | ops.DepthwiseConv2d() | ops.Pool2d():
                return axis == 0 and others_shared and self.name not in node.op.symbols
            case ops.Softmax() | ops.LogSoftmax() | ops.Normalize() | ops.TopK() | ops.Fourier():
                return first != -1 and all_alike and self.name not in node.op.symbols
            case ops.Attention():
                return axis == 0 and _broadcast_alike(node.inputs, axes)
            case ops.Reduce(axes=reduced):
                return axis not in reduced
            case ops.ArgReduce(axis=along) | ops.Accumulate(axis=along) | ops.Concat(axis=along):
                return axis != along and all_alike
            case ops.Gather(axis=along, batch_dims=paired):
                if axis < paired:
                    return others == [axis - len(node.inputs[1].shape)]
                return axis != along and others_shared
            case ops.BroadcastTo(shape=shape):
                return shape[first] == x.shape[first]
            case ops.Slice(starts=starts, sizes=sizes, steps=steps):
                whole = (starts[axis], sizes[axis], steps[axis]) == (0, x.shape[axis], 1)
                return whole and not self._involves(*starts)
            case ops.UpdateSlice(starts=starts):
                whole = all_alike and node.inputs[1].shape[axis] == x.shape[axis]
                return whole and not self._involves(*starts)
            case ops.Pad(widths=widths):
                return widths[axis] == (0, 0) and self.name not in node.op.symbols
        return False

    def _takes_shared_first(self, node: Node[Op], axes: list[int | None]) -> bool:
        match node.op:
            case ops.Table():
                return False
            case ops.Elementwise():
                return _broadcast_alike(node.inputs, axes)
            case ops.MatMul():
                return axes[1] == -1 or (axes[1] != -2 and _broadcast_alike(node.inputs, axes))
            case ops.Gather(batch_dims=0):
                return True
        return False


def _broadcast_alike(operands: Sequence[Value], axes: Sequence[int | None]) -> bool:
    """Whether the items line up, and every shared operand is the same for all of them."""
    pairs = list(zip(operands, axes, strict=True))
    axis, extent = next((axis, value.shape[axis]) for value, axis in pairs if axis is not None)
    for value, own in pairs:
        here = value.shape[axis] if len(value.shape) >= -axis else 1
        if (own, here) not in ((axis, extent), (None, 1)):
            return False
    return True
