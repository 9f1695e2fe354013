"""Integer tensors that a graph counts out, whose elements are linear in their own indices."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ranvier import ops
from ranvier.graph import dims
from ranvier.graph.dims import Dim, Shape
from ranvier.graph.ir import Node, Value
from ranvier.graph.op import Op
from ranvier.graph.types import i32, i64
from ranvier.rewrites.axes import permuted
from ranvier.rewrites.engine import Rewriter, rewrite

# Each step may have two operands, so this also bounds the work.
_REACH = 10


class Progression(NamedTuple):
    """Element `i` is `start + i . steps`. The step along an extent of 1 is zero."""

    start: Dim
    steps: Shape

    def plus(self, other: Progression, factor: int = 1) -> Progression:
        pairs = zip(self.steps, other.steps, strict=True)
        return Progression(
            self.start + other.start * factor, tuple(a + b * factor for a, b in pairs)
        )

    def times(self, factor: Dim) -> Progression:
        return Progression(self.start * factor, tuple(step * factor for step in self.steps))


def progression(value: Value, shape: Shape, reach: int = _REACH) -> Progression | None:
    """The value, broadcast to this shape."""
    own = _own(value, reach) if reach and value.dtype in (i32, i64) else None
    if own is None:
        return None
    added = len(shape) - len(value.shape)
    triples = zip(own.steps, value.shape, shape[added:], strict=True)
    if any(step != 0 and have not in (1, want) for step, have, want in triples):
        return None
    steps = (0 if extent == 1 else s for s, extent in zip(own.steps, value.shape, strict=True))
    return Progression(own.start, (*[0] * added, *steps))


def _own(value: Value, reach: int) -> Progression | None:
    node = value.producer
    if value.is_constant or node is None:
        return _of_constant(value)
    match node.op:
        case ops.Iota():
            return Progression(0, (1,))
        case ops.Sizes(contents=(size,)):
            return Progression(size, (0,) * len(value.shape))
        case ops.BroadcastTo() | ops.Cast():
            return progression(node.inputs[0], value.shape, reach - 1)
        case ops.Binary("add" | "sub" | "mul" as function):
            a = progression(node.inputs[0], value.shape, reach - 1)
            b = a and progression(node.inputs[1], value.shape, reach - 1)
            return _combined(function, a, b) if a and b else None
        case ops.Reshape() | ops.Transpose() | ops.Slice():
            x = progression(node.inputs[0], node.inputs[0].shape, reach - 1)
            return x and _moved(x, node)
    return None


def _of_constant(value: Value) -> Progression | None:
    if sum(extent != 1 for extent in value.shape) > 1 or value.type.size == 0:
        return None
    if (data := value.constant) is None:
        return None
    steps = np.unique(np.diff(data.ravel())).tolist() or [0]
    return Progression(data.item(0), (*steps,) * data.ndim) if len(steps) == 1 else None


def _combined(function: str, a: Progression, b: Progression) -> Progression | None:
    if function != "mul":
        return a.plus(b, 1 if function == "add" else -1)
    scalings = (x.times(y.start) for x, y in ((a, b), (b, a)) if all(s == 0 for s in y.steps))
    return next(scalings, None)


def _moved(x: Progression, node: Node[Op]) -> Progression | None:
    old, new = node.inputs[0].shape, node.output.shape
    if isinstance(node.op, ops.Transpose):
        return Progression(x.start, permuted(x.steps, node.op.permutation))
    if isinstance(node.op, ops.Slice):
        start = sum((step * at for step, at in zip(x.steps, node.op.starts, strict=True)), x.start)
        return Progression(start, tuple(a * b for a, b in zip(x.steps, node.op.steps, strict=True)))
    if x.steps == _counting(old):
        return Progression(x.start, _counting(new))
    if [extent for extent in old if extent != 1] != [extent for extent in new if extent != 1]:
        return None
    steps = iter(step for step, extent in zip(x.steps, old, strict=True) if extent != 1)
    return Progression(x.start, tuple(0 if extent == 1 else next(steps) for extent in new))


def _counting(shape: Shape) -> Shape:
    """The steps of 0, 1, 2 and so on, in this shape."""
    return tuple(0 if n == 1 else dims.product(shape[i + 1 :]) for i, n in enumerate(shape))


@rewrite(ops.Scatter)
def drop_scatter_over_every_row(graph: Rewriter, node: Node[ops.Scatter]) -> Value | None:
    """PyTorch exports `x[:] = y` so."""
    x, indices, updates = node.inputs
    if node.op.combine != "replace" or updates.type != x.type:
        return None
    in_order = Progression(0, _counting(indices.shape))
    return updates if progression(indices, indices.shape) == in_order else None
