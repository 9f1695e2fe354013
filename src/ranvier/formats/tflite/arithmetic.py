"""Arithmetic, comparison and logic on tensors that broadcast."""

from __future__ import annotations

from functools import reduce

from ranvier.formats.recipes import arithmetic, fixed_point
from ranvier.formats.recipes.indexing import check
from ranvier.formats.recipes.quantization import activate, affine, centered, is_quantized
from ranvier.formats.recipes.tables import power_of_two
from ranvier.formats.tflite.frame import Complex
from ranvier.formats.tflite.operator import (
    ANY,
    INTEGERS,
    NUMBERS,
    QUANTIZED,
    TfliteOperator,
    builtin,
)
from ranvier.graph.types import f64, i16, integer_range, is_float
from ranvier.ops.elementwise import BinaryFunction, Relation
from ranvier.ops.tensor import Tensor

_PLAIN: dict[str, BinaryFunction] = {
    "MAXIMUM": "max",
    "MINIMUM": "min",
    "POW": "pow",
    "ATAN2": "atan2",
    "LOGICAL_AND": "and",
    "LOGICAL_OR": "or",
    "BITWISE_XOR": "xor",
    "STABLEHLO_ADD": "add",
    "STABLEHLO_MULTIPLY": "mul",
    "STABLEHLO_MAXIMUM": "max",
    "STABLEHLO_MINIMUM": "min",
    "STABLEHLO_AND": "and",
}
_RELATIONS: dict[str, Relation] = {
    "EQUAL": "==",
    "NOT_EQUAL": "!=",
    "LESS": "<",
    "LESS_EQUAL": "<=",
    "GREATER": ">",
    "GREATER_EQUAL": ">=",
}


def _operands(op: TfliteOperator) -> tuple[Tensor, Tensor]:
    a, b = op.input(0), op.input(1)
    b.type.expect_dtype(a.dtype)
    return a, b


@builtin("ADD", options="Add", types=NUMBERS, partwise=True)
@builtin("SUB", options="Sub", types=NUMBERS, partwise=True)
def add_or_subtract(op: TfliteOperator) -> Tensor:
    a, b = _operands(op)
    shifts = _whole_shifts(op, a, b)
    if shifts is None:
        combine = arithmetic.add if op.name == "ADD" else arithmetic.subtract
        return combine(a, b, op.output, op.activation)
    left, right = map(fixed_point.shift_right, (centered(a), centered(b)), shifts)
    total = (left + right if op.name == "ADD" else left - right).clamp(*integer_range(i16))
    return activate(total.cast(i16).quantized_as(op.output.quantization), op.activation)


def _whole_shifts(op: TfliteOperator, a: Tensor, b: Tensor) -> list[int] | None:
    """int16 operands whose scales are powers of two are only shifted, each rounding by itself."""
    if not op.options.pot_scale_int16 or a.dtype != i16 or not is_quantized(a):
        return None
    first, second, result = (power_of_two(affine(x)[0]) for x in (a, b, op.output))
    if first is None or second is None or result is None:
        return None
    shifts = [result - first, result - second]
    return shifts if min(shifts) == 0 and max(shifts) < 31 else None


@builtin("MUL", options="Mul", types=f"{NUMBERS}, uint32, complex64")
def multiply(op: TfliteOperator) -> Tensor | Complex:
    match op.held(0), op.held(1):
        case Complex(a, b), Complex(c, d):
            return Complex(a * c - b * d, a * d + b * c)
    x, y = _operands(op)
    if x.dtype == i16 and op.output.dtype.itemsize == 1:
        # Both are fractions of 15 bits, and the result one of 7, whatever their scales say.
        steps = fixed_point.shift_right(fixed_point.multiply(x, y), 8) + affine(op.output)[1]
        stored = steps.clamp(*integer_range(op.output.dtype)).cast(op.output.dtype)
        return activate(stored.quantized_as(op.output.quantization), op.activation)
    return arithmetic.multiply(x, y, op.output, op.activation)


def _dividing(op: TfliteOperator) -> tuple[Tensor, Tensor]:
    a, b = _operands(op)
    if not is_float(b.dtype):
        zero = affine(b)[1] if op.name == "DIV" and is_quantized(b) else 0
        check(b.compare("!=", zero), "an integer is divided by zero")
    return a, b


@builtin("DIV", options="Div", types=NUMBERS)
def divide(op: TfliteOperator) -> Tensor:
    return arithmetic.divide(*_dividing(op), op.output, op.activation)


@builtin("FLOOR_DIV", types=NUMBERS)
def floor_divide(op: TfliteOperator) -> Tensor:
    a, b = _dividing(op)
    if not is_float(a.dtype):
        return a.binary("floor_div", b)
    # A float32 quotient can round up to the next whole number.
    return (a.cast(f64) / b.cast(f64)).unary("floor").cast(a.dtype)


@builtin("FLOOR_MOD", types=NUMBERS)
def floor_modulo(op: TfliteOperator) -> Tensor:
    a, b = _dividing(op)
    return a.binary("floor_mod", b)


@builtin("SQUARED_DIFFERENCE", types="float32, int8, int32")
def squared_difference(op: TfliteOperator) -> Tensor:
    return arithmetic.squared_difference(*_operands(op), op.output)


@builtin("PRELU", types=QUANTIZED)
def prelu(op: TfliteOperator) -> Tensor:
    return arithmetic.prelu(op.input(0), op.input(1), op.output)


@builtin("MAXIMUM", "MINIMUM", "STABLEHLO_MAXIMUM", "STABLEHLO_MINIMUM", types=NUMBERS)
@builtin("STABLEHLO_ADD", "STABLEHLO_MULTIPLY", types=NUMBERS)
@builtin("BITWISE_XOR", "STABLEHLO_AND", types=INTEGERS)
@builtin("LOGICAL_AND", "LOGICAL_OR", types="bool")
@builtin("POW", types="float32, int32")
@builtin("ATAN2", types="float32, float64")
def on_stored_numbers(op: TfliteOperator) -> Tensor:
    a, b = _operands(op)
    if op.name == "POW" and not is_float(b.dtype):
        check(b.compare(">=", 0), "an integer is raised to a negative power")
    return a.binary(_PLAIN[op.name], b)


@builtin("RIGHT_SHIFT", types=INTEGERS)
def right_shift(op: TfliteOperator) -> Tensor:
    a, b = _operands(op)
    return a >> b.clamp(0, 8 * a.dtype.itemsize - 1)


@builtin("STABLEHLO_SHIFT_LEFT", types=INTEGERS)
def left_shift(op: TfliteOperator) -> Tensor:
    a, b = _operands(op)
    return (a << b).where(b.compare(">=", 0) & b.compare("<", 8 * a.dtype.itemsize), 0)


@builtin("ADD_N", types="float32, int32")
def add_n(op: TfliteOperator) -> Tensor:
    return reduce(Tensor.__add__, op.inputs)


@builtin(*_RELATIONS, types=f"{NUMBERS}, bool")
def compare(op: TfliteOperator) -> Tensor:
    (a, b), relation = _operands(op), _RELATIONS[op.name]
    if a.dtype == i16 and relation not in ("==", "!="):
        # LiteRT orders int16 as it is stored, whatever its scale.
        return a.compare(relation, b)
    return arithmetic.compare(relation, a, b)


@builtin("SELECT", "SELECT_V2", types=ANY, partwise=True)
def select(op: TfliteOperator) -> Tensor:
    condition, chosen = op.input(0), op.input(1)
    if op.name == "SELECT" and condition.rank == 1 and chosen.rank > 1:
        # The first version reads a vector as a choice of rows.
        condition = condition.reshape(condition.shape[0], *(1,) * (chosen.rank - 1))
    return chosen.where(condition, op.input(2))
