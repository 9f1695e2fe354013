"""Finds the nodes after a product that do the same to every row of its sums."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ranvier import ops
from ranvier.graph.ir import Graph, Node, Value
from ranvier.graph.op import Op
from ranvier.graph.types import Array


class Follower(NamedTuple):
    node: Node[Op]
    # Its other operands, each with a number for every channel.
    constants: list[Array]


def follower(graph: Graph, value: Value, channels: int) -> Follower | None:
    """The value's only reader, if its other operands are constant per channel."""
    if len(graph.users[value]) != 1 or value in graph.outputs:
        return None
    (node,) = graph.users[value]
    if not isinstance(node.op, ops.Elementwise) or node.output.shape != value.shape:
        return None
    others = [_per_channel(other, channels) for other in node.inputs if other is not value]
    known = [other for other in others if other is not None]
    return Follower(node, known) if len(known) == len(others) else None


def _per_channel(value: Value, channels: int) -> Array | None:
    size = value.type.size
    if size != 1 and not size == value.shape[-1] == channels:
        return None
    data = value.constant
    return None if data is None else np.broadcast_to(data.reshape(-1), (channels,))
