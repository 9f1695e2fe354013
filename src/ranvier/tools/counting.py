"""Counts the multiply-accumulates of core operators, through their branches and loops."""

from __future__ import annotations

from collections.abc import Iterable

from ranvier.graph import dims
from ranvier.graph.dims import Dim
from ranvier.graph.ir import Node
from ranvier.graph.op import Op
from ranvier.ops import If
from ranvier.ops.passes import passes_of


def total(terms: Iterable[Dim]) -> Dim:
    result: Dim = 0
    for term in terms:
        result = result + term
    return result


def multiply_accumulates(nodes: Iterable[Node[Op]]) -> Dim:
    """Of two branches the larger counts. A loop whose passes are not known counts once."""
    return total(map(_of_node, nodes))


def _of_node(node: Node[Op]) -> Dim:
    if not node.op.subgraphs:
        return node.multiply_accumulates
    inside = [multiply_accumulates(graph.nodes) for graph in node.op.subgraphs]
    if isinstance(node.op, If):
        return dims.maximum(*inside)
    return total(inside) * passes_of(node) if total(inside) != 0 else 0
