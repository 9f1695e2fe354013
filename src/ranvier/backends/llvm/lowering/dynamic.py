"""Rules for operands that are quantized as the model runs.

Less its zero point, a byte takes nine bits. But `(x - z) @ w` is `x @ w - z * sum(w)`, as long
as `z` is the same all along the depth, and fills a convolution's border.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from ranvier import ops
from ranvier.backends.llvm.codegen.dots import Dot
from ranvier.backends.llvm.codegen.target import Target
from ranvier.backends.llvm.machine_ops import Rebias
from ranvier.graph import dims
from ranvier.graph.dims import Shape
from ranvier.graph.ir import Node, Value
from ranvier.graph.types import DType, i8, i16, i32, integer_range, u8
from ranvier.ops.linear import NO_PADDING
from ranvier.ops.tensor import Tensor
from ranvier.rewrites.engine import Rewriter, Rule
from ranvier.rewrites.matching import at_rank

# A smaller product would spend more on the totals of its rows and columns than bytes save.
_LEAST_EXTENT = 16


def is_difference_of_bytes(value: Value) -> bool:
    """Whether two tensors of one 8-bit type were subtracted exactly, and then at most moved."""
    while value.producer and isinstance(value.producer.op, ops.Reshape | ops.Transpose):
        (value,) = value.producer.inputs
    node = value.producer
    if node is None or node.op != ops.Binary("sub") or value.dtype not in (i16, i32):
        return False
    a, b = map(_bytes_of, node.inputs)
    return a is not None and b is not None and a.dtype == b.dtype


def _bytes_of(value: Value) -> Value | None:
    """The bytes that the value is a cast of, reshapes apart."""
    while reshape := value.produced_by(ops.Reshape):
        (value,) = reshape.inputs
    cast = value.produced_by(ops.Cast)
    return cast.inputs[0] if cast and cast.inputs[0].dtype in (i8, u8) else None


def dynamic_rules(target: Target) -> tuple[Rule, ...]:
    dot = target.matrix_dots[0]
    if dot.inputs.itemsize > 1 or dot.weight_range is not None:
        return ()
    return (
        Rule("take_out_zero_point", (ops.MatMul, ops.Conv2d), partial(_take_out_zero_point, dot)),
        Rule("take_out_both_zero_points", (ops.MatMul,), partial(_take_out_both, dot)),
    )


def _take_out_zero_point(
    dot: Dot, graph: Rewriter, node: Node[ops.MatMul | ops.Conv2d]
) -> Tensor | None:
    op, (centred, weights) = node.op, map(graph.tensor, node.inputs)
    is_plain = weights.is_constant and weights.dtype.itemsize == 1 and not op.input_zero_point
    found = _bytes_and_zero(centred) if is_plain and node.output.dtype == i32 else None
    if found is None:
        return None
    x, zero = found
    along_depth = zero.shape[-3:] if isinstance(op, ops.Conv2d) else zero.shape[-1:]
    if any(extent != 1 for extent in along_depth):
        return None
    x, zero = _stored_as(x, dot.inputs), _stored_as(zero, dot.inputs)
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


def _bytes_and_zero(centred: Tensor) -> tuple[Tensor, Tensor] | None:
    """Bytes of the tensor's shape, and what was taken from them, at the same rank."""
    node, builder = centred.value.producer, centred.builder
    if node is None or not is_difference_of_bytes(centred.value):
        return None
    if isinstance(node.op, ops.Binary):
        x, zero = (Tensor(builder, _bytes_of(v) or v).reshape(*v.shape) for v in node.inputs)
        return (x, zero.reshape(*at_rank(zero.shape, x.rank))) if x.shape == centred.shape else None
    if (found := _bytes_and_zero(Tensor(builder, node.inputs[0]))) is None:
        return None
    x, zero = found
    if isinstance(node.op, ops.Transpose):
        return x.apply(node.op), zero.apply(node.op)
    # After a reshape, a zero point must still belong to whole rows, images or the like.
    if zero.shape in _leading_shapes(x):
        for shape in _leading_shapes(centred):
            if dims.product(shape) == zero.type.size:
                return x.apply(node.op), zero.reshape(*shape)
    return None


def _leading_shapes(x: Tensor) -> list[Shape]:
    return [x.shape[:axis] + (1,) * (x.rank - axis) for axis in range(x.rank)]


def _take_out_both(dot: Dot, graph: Rewriter, node: Node[ops.MatMul]) -> Tensor | None:
    """Weights that arrive at run time have no bias to make up for the zero points."""
    op, (a, b) = node.op, map(graph.tensor, node.inputs)
    if b.is_constant or not {a.dtype, b.dtype} <= {i8, u8} or node.output.dtype != i32:
        return None
    if min(map(dims.typical, (a.shape[-2], *b.shape[-2:]))) < _LEAST_EXTENT:
        return None
    offsets = _offset(a, dot.inputs), _offset(b, dot.weights)
    a_zero, b_zero = op.input_zero_point + offsets[0], op.weight_zero_point + offsets[1]
    if not a_zero and not b_zero:
        return None
    a, b = _stored_as(a, dot.inputs), _stored_as(b, dot.weights)
    sums = a.apply(ops.MatMul(), b)
    if a_zero:
        sums = sums + (b.cast(i32) - b_zero).reduce("add", [-2]) * -a_zero
    return sums + a.cast(i32).reduce("add", [-1]) * -b_zero if b_zero else sums


def _offset(x: Tensor, dtype: DType) -> int:
    return integer_range(dtype)[0] - integer_range(x.dtype)[0]


def _stored_as(x: Tensor, dtype: DType) -> Tensor:
    return x if x.dtype == dtype else x.apply(Rebias(dtype, _offset(x, dtype)))
