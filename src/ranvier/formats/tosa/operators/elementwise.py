"""Operators that work on each element alone."""

from __future__ import annotations

import math
from functools import partial

import numpy as np

from ranvier import ops
from ranvier.formats.tosa.module import invalid
from ranvier.formats.tosa.operators.numbers import (
    expect_among,
    ignores_nans,
    is_number,
    scalar,
    shifted,
    widened,
    zero_point,
)
from ranvier.formats.tosa.operators.signatures import (
    DRAFT_STORED,
    FLOATS,
    INTEGERS,
    NUMBERS,
    STORED,
)
from ranvier.formats.tosa.operators.table import TosaOperator, operator
from ranvier.graph.types import i32, i64, integer_range, is_float
from ranvier.ops.elementwise import BinaryFunction, Relation, UnaryFunction
from ranvier.ops.tensor import Tensor

_UNARY = "T:r -> T:r"
_BINARY = "T:r T:r -> T:r"

_UNARY_FUNCTIONS: dict[str, tuple[UnaryFunction, str]] = {
    "abs": ("abs", NUMBERS),
    "bitwise_not": ("not", INTEGERS),
    "ceil": ("ceil", FLOATS),
    "clz": ("clz", "i32 i64"),
    "cos": ("cos", FLOATS),
    "erf": ("erf", FLOATS),
    "exp": ("exp", FLOATS),
    "floor": ("floor", FLOATS),
    "log": ("log", FLOATS),
    "logical_not": ("not", "i1"),
    "sigmoid": ("sigmoid", FLOATS),
    "sin": ("sin", FLOATS),
    "tanh": ("tanh", FLOATS),
}
_BINARY_FUNCTIONS: dict[str, tuple[BinaryFunction, str]] = {
    "add": ("add", NUMBERS),
    "bitwise_and": ("and", INTEGERS),
    "bitwise_or": ("or", INTEGERS),
    "bitwise_xor": ("xor", INTEGERS),
    "intdiv": ("div", "i32 i64"),
    "logical_and": ("and", "i1"),
    "logical_left_shift": ("shift_left", INTEGERS),
    "logical_or": ("or", "i1"),
    "logical_xor": ("xor", "i1"),
    "pow": ("pow", FLOATS),
    "sub": ("sub", NUMBERS),
}
_RELATIONS: dict[str, Relation] = {"equal": "==", "greater": ">", "greater_equal": ">="}


def _unary(function: UnaryFunction, op: TosaOperator, x: Tensor) -> Tensor:
    return x.unary(function)


def _binary(function: BinaryFunction, op: TosaOperator, a: Tensor, b: Tensor) -> Tensor:
    return a.binary(function, b)


def _compare(relation: Relation, op: TosaOperator, a: Tensor, b: Tensor) -> Tensor:
    return a.compare(relation, b)


def _extreme(function: BinaryFunction, op: TosaOperator, a: Tensor, b: Tensor) -> Tensor:
    if ignores_nans(op, a):
        a, b = a.where(is_number(a), b), b.where(is_number(b), a)
    return a.binary(function, b)


for _kind, (_function, _types) in _UNARY_FUNCTIONS.items():
    operator(_kind, _UNARY, _types)(partial(_unary, _function))
for _kind, (_combiner, _types) in _BINARY_FUNCTIONS.items():
    operator(_kind, _BINARY, _types)(partial(_binary, _combiner))
for _kind, _relation in _RELATIONS.items():
    operator(_kind, "T:r T:r -> i1:r", NUMBERS)(partial(_compare, _relation))
operator("maximum", _BINARY, NUMBERS)(partial(_extreme, "max"))
operator("minimum", _BINARY, NUMBERS)(partial(_extreme, "min"))


@operator("identity", _UNARY, f"{STORED} i4 i48", draft=DRAFT_STORED)
@operator("tensor.cast", _UNARY, f"{STORED} i4 i48", draft=DRAFT_STORED)
def identity(op: TosaOperator, x: Tensor) -> Tensor:
    return x


@operator("reciprocal", _UNARY, FLOATS)
def reciprocal(op: TosaOperator, x: Tensor) -> Tensor:
    return 1 / x


@operator("rsqrt", _UNARY, FLOATS)
def rsqrt(op: TosaOperator, x: Tensor) -> Tensor:
    return (1 / widened(x).unary("sqrt")).cast(x.dtype)


@operator("negate", "T:r T:1 T:1 -> T:r", f"{INTEGERS} {FLOATS}")
def negate(op: TosaOperator, x: Tensor, input_zero: Tensor, output_zero: Tensor) -> Tensor:
    before = zero_point(op, input_zero, 1, "input")
    after = zero_point(op, output_zero, 2, "output")
    if is_float(x.dtype) or x.dtype.itemsize >= 4:
        return -x
    negated = shifted(-shifted(x.cast(i32), before, -1), after, +1)
    return negated.clamp(*integer_range(x.dtype)).cast(x.dtype)


@operator("clamp", _UNARY, f"i8 i16 i64 {FLOATS}")
def clamp(op: TosaOperator, x: Tensor) -> Tensor:
    low, high = op.number("min_val"), op.number("max_val")
    if x.dtype.kind == "u" and not op.rules.is_legacy:
        # The bounds of an unsigned quantized type are written as signless integers.
        low, high = (bound + (bound < 0) * (1 << 8 * x.dtype.itemsize) for bound in (low, high))
    if math.isnan(low) or math.isnan(high) or high < low:
        raise invalid(f"the bounds must be numbers in order, but are {low} and {high}")
    if is_float(x.dtype):
        with np.errstate(over="ignore"):
            low, high = (float(np.array(float(bound)).astype(x.dtype)) for bound in (low, high))
    elif float in (type(low), type(high)):
        raise invalid(f"the bounds of integers must be integers, but are {low} and {high}")
    return (x.where(is_number(x), low) if ignores_nans(op, x) else x).clamp(low, high)


@operator("mul", "T:r T:r i8:1 -> O:r", "i8,i32 i16,i32 i32,i32 i64,i64 f16,f16 bf16,bf16 f32,f32")
def mul(op: TosaOperator, a: Tensor, b: Tensor, shift: Tensor) -> Tensor:
    shift = scalar(op, shift, "the shift")
    if a.dtype != i32:
        expect_among(shift, (0,), f"the shift of a product of {a.dtype}")
    if a.dtype != i32 or shift.constant == 0:
        return a.cast(op.result_dtype) * b.cast(op.result_dtype)
    product, count = a.cast(i64) * b.cast(i64), shift.cast(i64)
    rounded = (product >> count - 1) + 1 >> 1
    if not shift.is_constant:
        rounded = rounded.where(count.compare(">", 0), product)
    return rounded.cast(i32)


@operator("arithmetic_right_shift", _BINARY, INTEGERS)
def arithmetic_right_shift(op: TosaOperator, x: Tensor, count: Tensor) -> Tensor:
    if not op.flag("round"):
        return x >> count
    last_bit_out = (x >> count - 1) & 1
    return (x >> count) + last_bit_out.where(count.compare(">", 0), 0)


@operator("logical_right_shift", _BINARY, INTEGERS)
def logical_right_shift(op: TosaOperator, x: Tensor, count: Tensor) -> Tensor:
    if is_float(x.dtype):
        raise invalid(f"cannot shift {x.dtype}")
    unsigned = np.dtype(f"u{x.dtype.itemsize}")
    return (x.cast(unsigned) >> count.cast(unsigned)).cast(x.dtype)


@operator("select", "i1:r T:r T:r -> T:r", f"i1 {INTEGERS} {FLOATS}")
def select(op: TosaOperator, condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return a.where(condition, b)


@operator("table", "T:r T:1 -> O:r", "i8,i8 i16,i32")
def table(op: TosaOperator, x: Tensor, entries: Tensor) -> Tensor:
    if x.dtype.itemsize == 1:
        return x.apply(ops.Table(), entries)
    op.equal(entries.shape[0], 513, because="a table for 16 bits has 513 entries")
    wide, entries = x.cast(i32), entries.cast(i32)
    index = (wide >> 7) + 256
    base = entries.gather(index, 0)
    slope = entries.gather(index + 1, 0) - base
    return (base << 7) + slope * (wide & 0x7F)
