"""Constants, and the operators on shapes. A shape is a vector of int64 with symbolic contents."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from operator import add, mul, sub

import numpy as np

from ranvier.formats.tosa.elements import can_run, without_repeats
from ranvier.formats.tosa.module import Elided, invalid
from ranvier.formats.tosa.operators.numbers import scalar
from ranvier.formats.tosa.operators.signatures import DRAFT_STORED, STORED
from ranvier.formats.tosa.operators.table import TosaOperator, operator, placeholder
from ranvier.graph import dims
from ranvier.graph.dims import Dim
from ranvier.graph.errors import UnsupportedError
from ranvier.graph.types import is_float, show_shape
from ranvier.ops.tensor import Tensor

_UNARY = "shape:r -> shape:r"
_BINARY = "shape:r shape:r -> shape:r"
_ARITHMETIC: dict[str, Callable[[Dim, Dim], Dim]] = {
    "add_shape": add,
    "sub_shape": sub,
    "mul_shape": mul,
    "max_shape": dims.maximum,
    "min_shape": dims.minimum,
}
_DIVISIONS: dict[str, Callable[[Dim, Dim], Dim]] = {
    "div_floor_shape": dims.floor_divide,
    "div_ceil_shape": dims.ceil_divide,
    "mod_shape": lambda a, b: a % b,
}
_LARGEST_SIZE = (1 << 62) - 1


@operator("const", "-> T:*", f"{STORED} i4 i48", draft=DRAFT_STORED)
@operator("const_shape", "-> shape:*")
def constant(op: TosaOperator) -> Tensor:
    values, dtype = op.attributes.get("values"), op.result_dtype
    if isinstance(values, Elided):
        if values.resource and can_run(values.type.element):
            cause = f"the contents of the constant {values.resource!r} were left out of the file"
            remedy = "print the model without eliding large constants"
        else:
            cause, remedy = f"this {values.type} is in a form that cannot run", "write it densely"
        op.cannot_run(UnsupportedError(cause, remedy=remedy))
        return placeholder(op.builder, op.result_element, values.type.fixed_shape or ())
    if not isinstance(values, np.ndarray):
        raise invalid("the constant has no contents")
    # A quantized constant is written as signless integers.
    is_quantized = op.operation.results[0].type.quantization is not None
    if values.dtype != dtype and (is_float(values.dtype) or not is_quantized):
        raise invalid(f"the constant holds {values.dtype}, but its type is {op.result_element}")
    # A splat takes no room in the file, so the builder decides whether it is worth writing out.
    stored = without_repeats(values)
    return Tensor(op.builder, op.builder.constant(stored, dtype)).broadcast_to(*values.shape)


def _arithmetic(
    function: Callable[[Dim, Dim], Dim], op: TosaOperator, a: Tensor, b: Tensor
) -> Tensor:
    sizes = list(map(function, op.sizes(a), op.sizes(b)))
    fit = (abs(size) <= _LARGEST_SIZE for size in sizes if isinstance(size, int))
    op.require(*fit, because="the sizes overflow")
    return op.shape(sizes)


def _division(
    function: Callable[[Dim, Dim], Dim], op: TosaOperator, a: Tensor, b: Tensor
) -> Tensor:
    op.require(*(size >= 0 for size in op.sizes(a)), because="a dividend cannot be negative")
    op.require(*(size >= 1 for size in op.sizes(b)), because="a divisor must be positive")
    return _arithmetic(function, op, a, b)


for _kind, _function in _ARITHMETIC.items():
    operator(_kind, _BINARY)(partial(_arithmetic, _function))
for _kind, _function in _DIVISIONS.items():
    operator(_kind, _BINARY)(partial(_division, _function))


@operator("dim", "T:* -> shape:1", STORED, draft=DRAFT_STORED)
def dim(op: TosaOperator, x: Tensor) -> Tensor:
    return op.shape([x.shape[op.axis(x)]])


@operator("concat_shape", "shape:*... -> shape:*")
def concat_shape(op: TosaOperator, *shapes: Tensor) -> Tensor:
    parts = [op.sizes(shape) for shape in shapes]
    op.require(all(parts), because="an empty shape cannot be concatenated")
    return op.shape([size for part in parts for size in part])


@operator("slice_shape", "shape:* i32:1 i32:1 -> shape:*")
def slice_shape(op: TosaOperator, shape: Tensor, start: Tensor, size: Tensor) -> Tensor:
    first, count = (op.sizes(scalar(op, x, "a slice's bound"))[0] for x in (start, size))
    declared = op.operation.results[0].type.fixed_shape
    assert declared is not None
    count = op.equal(count, declared[0], because="the size must be the result's length")
    op.require(count >= 1, because="a slice cannot be empty")
    return shape.slice(0, first, count)


@operator("exp2_shape", _UNARY)
def exp2_shape(op: TosaOperator, shape: Tensor) -> Tensor:
    for size in op.sizes(shape):
        op.require(size >= 0, size <= 62, because=f"the exponent {size} must be 0 to 62")
    return shape.like(1) << shape


def _logarithm(rounds_up: bool, op: TosaOperator, shape: Tensor) -> Tensor:
    sizes = op.sizes(shape)
    op.require(*(size >= 1 for size in sizes), because="a logarithm needs a positive size")
    return 64 - (shape - 1).unary("clz") if rounds_up else 63 - shape.unary("clz")


operator("log2_ceil_shape", _UNARY)(partial(_logarithm, True))
operator("log2_floor_shape", _UNARY)(partial(_logarithm, False))


@operator("assert_equal_shape", "shape:r shape:r ->")
def assert_equal_shape(op: TosaOperator, a: Tensor, b: Tensor) -> tuple[()]:
    these, those = op.sizes(a), op.sizes(b)
    if op.flag("allow_broadcast"):
        op.builder.facts.broadcast(these, those)
    else:
        because = f"the shapes {show_shape(these)} and {show_shape(those)} must be equal"
        for this, that in zip(these, those, strict=True):
            op.equal(this, that, because=because)
    return ()
