"""Computes only the last row of an output, and of whatever nothing else needs whole.

A language model gives logits for every position of a prompt, and only the last are read. No rule
on one node could move that slice far, because a residual connection gives a value two readers. So
this first goes backwards to find the values of which every reader wants the last row alone.
"""

from __future__ import annotations

from dataclasses import replace

from ranvier import ops
from ranvier.graph import dims
from ranvier.graph.builder import Builder
from ranvier.graph.ir import Graph, Node, Value
from ranvier.graph.op import Op
from ranvier.ops.tensor import Tensor

# The axis along which only the last row is wanted, counted from the end as broadcasting counts.
# None wants the whole value.
Rows = int | None


def last_row(graph: Graph, position: int, axis: int) -> Graph:
    """The graph in which the output at this position is its own last row along `axis`."""
    output = graph.outputs[position]
    axis = axis % len(output.shape) - len(output.shape)
    narrowed = _narrowed_nodes(graph, position, axis)
    builder = Builder()
    rows: dict[tuple[Value, Rows], Value] = {}

    def row(value: Value, along: Rows) -> Value:
        if along is not None and (value, along) not in rows:
            rows[value, along] = (
                Tensor(builder, value).slice(along, value.shape[along] - 1, 1).value
            )
        return rows.get((value, along), value)

    for node in graph.nodes:
        if node not in narrowed:
            builder.nodes.append(node)
            continue
        (along, operands), op = narrowed[node], node.op
        if isinstance(op, ops.Reshape):
            op = ops.Reshape(node.output.type.with_extent(len(op.shape) + along, 1).shape)
        with builder.at(node.origin):
            rows[node.output, along] = builder.add(op, *map(row, node.inputs, operands))
    outputs = list(graph.outputs)
    with builder.at(output.producer.origin if output.producer else builder.facts.origin):
        outputs[position] = row(output, axis)
    requirements = (*graph.requirements, *builder.facts.requirements.values())
    return replace(
        graph, nodes=tuple(builder.nodes), outputs=tuple(outputs), requirements=requirements
    )


def _narrowed_nodes(
    graph: Graph, position: int, axis: int
) -> dict[Node[Op], tuple[int, list[Rows]]]:
    """The nodes that need give only a last row: its axis, and what that takes of each operand."""
    wanted: dict[Value, Rows] = {}

    def want(value: Value, along: Rows) -> None:
        wanted[value] = along if wanted.get(value, along) == along else None

    for number, value in enumerate(graph.outputs):
        want(value, axis if number == position else None)
    narrowed = {}
    for node in reversed(graph.nodes):
        along = wanted.get(node.output) if len(node.outputs) == 1 else None
        operands = None if along is None else _operand_rows(node, along)
        if along is not None and operands is not None:
            narrowed[node] = along, operands
        for number, value in enumerate(node.inputs):
            want(value, operands[number] if operands else None)
    return narrowed


def _operand_rows(node: Node[Op], axis: int) -> list[Rows] | None:
    """What the result's last row takes of each operand. None if the rows may affect each other."""
    result = node.output.shape
    first_alone: list[Rows] = [axis, *(None for _ in node.inputs[1:])]
    match node.op:
        case ops.Table():
            return first_alone
        case ops.Elementwise():
            extents = [x.shape[axis] if len(x.shape) >= -axis else 1 for x in node.inputs]
            is_plain = all(extent in (1, result[axis]) for extent in extents)
            return [None if extent == 1 else axis for extent in extents] if is_plain else None
        # A product of two activations is attention, which must stay whole to be recognized.
        case ops.MatMul() if axis < -1 and len(node.inputs[1].shape) == 2:
            return first_alone
        case ops.BlockMatMul() | ops.Normalize() if axis < -1:
            return first_alone
        case ops.Reduce(axes=axes) if len(result) + axis not in axes:
            return first_alone
        case ops.Reshape():
            given, after = node.inputs[0].shape, dims.product(result[axis:][1:])
            for own in range(-len(given), 0):
                if given[own] == result[axis] and dims.product(given[own:][1:]) == after:
                    return [own]
    return None
