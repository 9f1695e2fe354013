"""Activations that only bound a value merge with each other and with `Requantize`."""

from __future__ import annotations

import math
from dataclasses import replace

from ranvier import ops
from ranvier.graph.ir import Node, Value
from ranvier.graph.types import boolean, integer_range, is_integer
from ranvier.ops.tensor import Tensor
from ranvier.rewrites.engine import Rewriter, rewrite
from ranvier.rewrites.matching import with_number


def known_range(value: Value) -> tuple[float, float]:
    """Bounds on a tensor's numbers, from its type and the node that made it."""
    if requantize := value.produced_by(ops.Requantize):
        low, high = requantize.op.range
        return min(low, high), high
    whole = integer_range(value.dtype) if is_integer(value.dtype) else (-math.inf, math.inf)
    clamp = value.produced_by(ops.Clamp)
    return _clamped(whole, clamp) if clamp else whole


def _clamped(bounds: tuple[float, float], clamp: Node[ops.Clamp]) -> tuple[float, float]:
    low, high = clamp.op.bounds(clamp.output.dtype)
    return min(max(bounds[0], low), high), min(max(bounds[1], low), high)


@rewrite(ops.Binary, only=("max", "min"))
def extreme_to_clamp(graph: Rewriter, node: Node[ops.Binary]) -> Tensor | None:
    """max(x, number) and min(x, number) are clamps."""
    found = with_number(node.output, node.op.function)
    if found is None or node.output.dtype == boolean or math.isnan(found[1]):
        return None
    x, bound = graph.tensor(found[0]), found[1]
    return x.clamp(low=bound) if node.op.function == "max" else x.clamp(high=bound)


@rewrite(ops.Clamp)
def merge_clamp(graph: Rewriter, node: Node[ops.Clamp]) -> Value | None:
    """A clamp goes if it cannot bite, and otherwise narrows a clamp or saturation before it."""
    (x,) = node.inputs
    clamps = filter(None, (node, x.produced_by(ops.Clamp)))
    if any(math.isnan(clamp.op.low) or math.isnan(clamp.op.high) for clamp in clamps):
        return None
    before = known_range(x)
    low, high = _clamped(before, node)
    if (low, high) == before:
        return x
    if inner := graph.private(x, ops.Clamp):
        return graph.add(ops.Clamp(low, high), *inner.inputs)
    if requantize := graph.private(x, ops.Requantize):
        with graph.at(requantize.origin):
            narrower = replace(requantize.op, bounds=(int(low), int(high)))
            return graph.add(narrower, *requantize.inputs)
    return None


@rewrite(ops.Cast)
def narrow_requantize(graph: Rewriter, node: Node[ops.Cast]) -> Value | None:
    """A `Requantize` whose bounds fit a narrower type can make that type itself."""
    requantize, dtype = graph.private(node.inputs[0], ops.Requantize), node.op.dtype
    if requantize is None or not is_integer(dtype):
        return None
    least, most = integer_range(dtype)
    fits = all(least <= n <= most for n in (*requantize.op.range, requantize.op.zero_point))
    if not fits or dtype.itemsize >= requantize.op.dtype.itemsize:
        return None
    with graph.at(requantize.origin):
        narrower = replace(requantize.op, dtype=dtype, bounds=requantize.op.range)
        return graph.add(narrower, *requantize.inputs)
