"""Finds the updates that can write into their operand's memory, because nothing reads it later."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import permutations
from typing import NamedTuple

from ranvier import ops
from ranvier.graph.dims import Expr
from ranvier.graph.ir import Node, Value
from ranvier.graph.op import Op
from ranvier.schedule.fusion import Fusion
from ranvier.schedule.views import VIEW_OPS


class Aliases(NamedTuple):
    # Temporaries that are stored where their updated value will be.
    successors: dict[Value, Value]
    # The positions of an input and of the output that it becomes, which may be the same memory.
    in_place: tuple[tuple[int, int], ...]


def find_aliases(fusion: Fusion) -> Aliases:
    graph, last_reads = fusion.graph, _last_reads(fusion)
    successors: dict[Value, Value] = {}
    for position, node in enumerate(graph.nodes):
        is_update = isinstance(node.op, ops.UpdateSlice | ops.Scatter) or may_add_nothing(
            fusion, node
        )
        old = fusion.stored(node.inputs[0]) if is_update else None
        if old is not None and last_reads[old] == (position, 0):
            successors[old] = node.output
        for operand, result in _passed_on(node):
            old = fusion.stored(node.inputs[operand])
            is_last = old is not None and last_reads[old] == (position, operand)
            is_once = sum(old in fusion.view(value).bases for value in node.inputs) == 1
            if old and is_last and is_once and old not in graph.inputs:
                successors[old] = result
    outputs = {fusion.stored(value): position for position, value in enumerate(graph.outputs)}
    in_place = []
    for position, first in enumerate(graph.inputs):
        last = successors.pop(first, None)
        while last in successors:
            last = successors[last]
        if last is not None and last in outputs:
            in_place.append((position, outputs[last]))
    return Aliases(successors, tuple(in_place))


def _passed_on(node: Node[Op]) -> Iterator[tuple[int, Value]]:
    """Operands of an `If` that one branch gives as a result, and the other does not read."""
    if not isinstance(node.op, ops.If) or node.op.varying:
        return
    for passing, other in permutations(node.op.subgraphs):
        for result, value in zip(node.outputs, passing.outputs, strict=True):
            if value in passing.inputs and passing.outputs.count(value) == 1:
                twin = other.inputs[position := passing.inputs.index(value)]
                if not other.users.get(twin) and twin not in other.outputs:
                    yield position + 1, result
                    return


def may_add_nothing(fusion: Fusion, node: Node[Op]) -> bool:
    """Whether the node lengthens an input, unless that is long enough, as a cache may be."""
    if not isinstance(node.op, ops.Pad) or node.output in fusion.places:
        return False
    (x, _), widths = node.inputs, node.op.widths
    is_open = any(isinstance(after, Expr) for _, after in widths)
    return is_open and x in fusion.graph.inputs and all(before == 0 for before, _ in widths)


def _last_reads(fusion: Fusion) -> dict[Value, tuple[int, int]]:
    """When each value is last read: the position of a node, and of its operand."""
    graph = fusion.graph
    reads = dict.fromkeys(graph.outputs, (len(graph.nodes), 0))
    for position, node in reversed([*enumerate(graph.nodes)]):
        # A view or a fused node reads its operands only when its own result is read.
        waits = isinstance(node.op, VIEW_OPS) or fusion.is_fused(node)
        later = reads.get(node.output, (0, 0)) if waits else (0, 0)
        for operand, value in enumerate(node.inputs):
            reads[value] = max(reads.get(value, (0, 0)), (position, operand), later)
    return reads
