"""Unrolls the loops whose sizes change from pass to pass, for an exported model has no heap."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import replace

from ranvier import ops
from ranvier.graph import dims
from ranvier.graph.builder import Builder
from ranvier.graph.dims import Dim
from ranvier.graph.ir import Graph, Node, Value
from ranvier.graph.op import Op
from ranvier.ops.passes import course_of

# Each size takes kernels of its own, so the time to compile grows with the passes.
_MOST_UNROLLED = 256


def unrolled(graph: Graph) -> Graph:
    """A loop stays if its sizes are fixed, or if its passes are unknown or too many."""
    if _has_fixed_sizes(graph.nodes):
        return graph
    unroller = _Unroller()
    inputs = [unroller.builder.input(value.type, value.name) for value in graph.inputs]
    outputs = unroller.inline(graph, inputs, {})
    return replace(unroller.builder.finish(outputs, graph.state), declared=graph.declared)


def _has_fixed_sizes(nodes: Iterable[Node[Op]]) -> bool:
    everywhere = Graph((), tuple(nodes), ()).walk()
    return all(value.type.is_static for node in everywhere for value in node.outputs)


class _Unroller:
    def __init__(self) -> None:
        self.builder, self._numbers = Builder(), itertools.count()

    def inline(self, graph: Graph, inputs: Sequence[Value], sizes: dict[str, Dim]) -> list[Value]:
        """`sizes` has what the graph's symbols stand for here, and gains those that it binds."""
        copies = dict(zip(graph.inputs, inputs, strict=True))
        for node in graph.nodes:
            with self.builder.at(node.origin):
                results = self._copy(node, [copies.get(x, x) for x in node.inputs], sizes)
            copies.update(zip(node.outputs, results, strict=True))
        for condition, because, origin in graph.requirements:
            with self.builder.at(origin):
                self.builder.facts.require(condition.given(sizes), because=because)
        return [copies.get(value, value) for value in graph.outputs]

    def _copy(self, node: Node[Op], inputs: list[Value], sizes: dict[str, Dim]) -> Sequence[Value]:
        if isinstance(node.op, ops.ReadSizes):
            sizes.update(zip(map(str, node.op.targets), self._read(node.op, *inputs), strict=True))
            return ()
        op = node.op.substitute(sizes)
        if isinstance(op, ops.While) and not _has_fixed_sizes([node]):
            course = course_of(op, inputs)
            if course and course.passes <= _MOST_UNROLLED:
                return self._repeat(op, course.passes, inputs, sizes)
        return self.builder.add_many(op, *inputs)

    def _read(self, op: ops.ReadSizes, value: Value) -> Sequence[Dim]:
        if value.constant is not None:
            return list(map(int, value.constant.ravel()))
        # Each pass reads sizes of its own.
        targets = tuple(dims.symbol(f"{t}.{next(self._numbers)}", *t.range) for t in op.targets)
        self.builder.add_many(ops.ReadSizes(targets), value)
        return targets

    def _repeat(
        self, loop: ops.While, passes: int, operands: list[Value], sizes: dict[str, Dim]
    ) -> list[Value]:
        def bind(carried: Sequence[Value]) -> None:
            for type, value in zip(loop.results, carried, strict=True):
                extents = zip(type.shape, value.shape, strict=True)
                sizes.update((str(dim), extent) for dim, extent in extents if dim in loop.varying)

        carried, fixed = operands[: len(loop.results)], operands[len(loop.results) :]
        bind(carried)
        for _ in range(passes):
            carried = self.inline(loop.body, carried + fixed, dict(sizes))
            bind(carried)
        return carried
