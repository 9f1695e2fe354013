"""Counts the multiply-accumulates of core operators, through their branches and loops."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from ranvier.graph import dims
from ranvier.graph.dims import Dim
from ranvier.graph.errors import Error
from ranvier.graph.evaluate import evaluate
from ranvier.graph.ir import Graph, Node, Value
from ranvier.graph.op import Context, Op
from ranvier.ops import If, Scan, While

_MOST_PASSES = 10_000


def total(terms: Iterable[Dim]) -> Dim:
    result: Dim = 0
    for term in terms:
        result = result + term
    return result


def multiply_accumulates(nodes: Iterable[Node[Op]]) -> Dim:
    """Of two branches the larger counts. A loop whose passes are not known counts once."""
    return total(map(_of_node, nodes))


def _of_node(node: Node[Op]) -> Dim:
    inside = [multiply_accumulates(graph.nodes) for graph in node.op.subgraphs]
    match node.op:
        case If():
            return dims.maximum(*inside)
        case Scan(steps=steps):
            return total(inside) * steps
        case While() as loop if total(inside) != 0:
            return total(inside) * _passes(loop, node.inputs)
    return node.multiply_accumulates


def _passes(loop: While, operands: Sequence[Value]) -> int:
    """Runs just the loop's counters, if constants alone decide them."""
    condition = _giving(loop.condition, loop.condition.outputs)
    deciding = _inputs_read(condition)
    while True:
        carried = sorted(position for position in deciding if position < len(loop.body.outputs))
        body = _giving(loop.body, [loop.body.outputs[position] for position in carried])
        if _inputs_read(body) <= deciding:
            break
        deciding |= _inputs_read(body)
    arrays: list[Any] = [operand.constant for operand in operands]
    is_plain = not any(node.symbols or node.op.subgraphs for node in condition.nodes + body.nodes)
    if not is_plain or any(arrays[position] is None for position in deciding):
        return 1
    try:
        for passes in range(_MOST_PASSES + 1):
            if not evaluate(condition, arrays, Context())[0].item():
                return passes
            for position, array in zip(carried, evaluate(body, arrays, Context()), strict=True):
                arrays[position] = array
    except Error:
        pass  # A run will fail in the same way, and say why.
    return 1


def _giving(graph: Graph, outputs: Sequence[Value]) -> Graph:
    return Graph(graph.inputs, graph.nodes, tuple(outputs)).without_dead_code()


def _inputs_read(graph: Graph) -> set[int]:
    read = {*graph.outputs, *(value for node in graph.nodes for value in node.inputs)}
    return {position for position, value in enumerate(graph.inputs) if value in read}
