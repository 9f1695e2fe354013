"""Multiplies bytes where the input's zero point is known only as the model runs.

Less such a zero point, a byte takes nine bits. But `(x - z) @ w` is `x @ w - z * sum(w)`, as long
as `z` is the same all along the depth, and fills a convolution's border.
"""

from __future__ import annotations

from dataclasses import replace

from ranvier import ops
from ranvier.backends.llvm.codegen.target import Target
from ranvier.backends.llvm.machine_ops import Rebias
from ranvier.graph.ir import Node, Value
from ranvier.graph.types import i8, i32, integer_range, u8
from ranvier.ops.linear import NO_PADDING
from ranvier.ops.tensor import Tensor
from ranvier.rewrites.engine import Rewriter, Rule, rewrite


def subtracted_bytes(value: Value) -> tuple[Value, Value] | None:
    """Two tensors of one 8-bit type, if the value is their exact difference."""
    difference = value.produced_by(ops.Binary)
    if difference is None or difference.op.function != "sub" or value.dtype.itemsize < 2:
        return None
    casts = [cast for v in difference.inputs if (cast := v.produced_by(ops.Cast))]
    if len(casts) != 2 or value.dtype.kind != "i":
        return None
    a, b = (cast.inputs[0] for cast in casts)
    return (a, b) if a.dtype == b.dtype and a.dtype in (i8, u8) else None


def dynamic_rule(target: Target) -> Rule:
    dot = target.matrix_dots[0]

    @rewrite(ops.MatMul, ops.Conv2d)
    def take_out_zero_point(graph: Rewriter, node: Node[ops.MatMul | ops.Conv2d]) -> Tensor | None:
        op, (centred, weights) = node.op, map(graph.tensor, node.inputs)
        multiplies_bytes = dot.inputs.itemsize == 1 and dot.weight_range is None
        is_plain = weights.is_constant and weights.dtype.itemsize == 1 and not op.input_zero_point
        found = subtracted_bytes(centred.value)
        if not multiplies_bytes or not is_plain or node.output.dtype != i32 or not found:
            return None
        x, zero = map(graph.tensor, found)
        along_depth = zero.shape[-3:] if isinstance(op, ops.Conv2d) else zero.shape[-1:]
        if x.shape != centred.shape or any(extent != 1 for extent in along_depth):
            return None
        offset = integer_range(dot.inputs)[0] - integer_range(x.dtype)[0]
        x, zero = (v.apply(Rebias(dot.inputs, offset)) if offset else v for v in (x, zero))
        real = weights.cast(i32) - op.weight_zero_point
        if isinstance(op, ops.MatMul):
            totals = real.reduce("add", [-2], keep=weights.rank > 2)
        else:
            totals = real.reduce("add", [1, 2, 3], keep=False)
            if op.window.padding != NO_PADDING:
                if zero.type.size != 1:
                    return None
                x = x.pad([(0, 0), *op.window.padding, (0, 0)], zero.reshape())
                op = replace(op, window=op.window._replace(padding=NO_PADDING))
        # Negated, the zero point is stored. Casts alone would be redone for each vector of sums.
        return x.apply(op, weights) + -zero.cast(i32) * totals

    return take_out_zero_point
