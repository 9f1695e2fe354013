"""The elementwise operators as vector code.

A value may be carried in a wider type than its own, provided that it is exact there: narrow
integers stay in the lanes that computed them, and narrow floats are float32 until stored.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ranvier import ops
from ranvier.backends.llvm.codegen import elementary, narrow_floats
from ranvier.backends.llvm.codegen.kernel import floor_divide, truncating_divide
from ranvier.backends.llvm.codegen.values import Vec
from ranvier.backends.llvm.machine_ops import Rebias, ShrinkingRequantize
from ranvier.backends.llvm.sloped import Sloped, sloped
from ranvier.backends.llvm.weighted_sum import WeightedSum, weighted_sum
from ranvier.graph.op import Op
from ranvier.graph.types import (
    DType,
    boolean,
    f32,
    f64,
    i32,
    i64,
    integer_range,
    is_float,
    is_integer,
    u32,
)
from ranvier.ops import Rounding


class Element(NamedTuple):
    """A vector in its carrier type, the type that it stands for, and its value if constant."""

    carried: Vec
    dtype: DType
    constant: float | None = None

    @property
    def exact(self) -> Vec:
        """In its own type, so that integer arithmetic wraps where it should."""
        return self.carried.cast(self.dtype) if is_integer(self.dtype) else self.carried


def apply(op: Op, operands: Sequence[Element], dtype: DType) -> Vec:
    """The operator's result, of type `dtype`, in some carrier."""
    x = operands[0]
    match op:
        case ops.Unary(function):
            result = _UNARY[function](x.exact)
        case ops.Binary(function):
            result = _binary(function, x, operands[1])
        case ops.Compare(relation):
            a, b = (v.exact.cast(i32) if v.dtype == boolean else v.exact for v in operands)
            return a.compare(relation, b)
        case ops.Select():
            return x.carried.select(operands[1].exact, operands[2].exact)
        case ops.Clamp():
            low, high = op.bounds(x.dtype)
            result = x.carried.maximum(low) if low > -np.inf else x.carried
            result = result.minimum(high) if high < np.inf else result
        case ops.Cast():
            result = _cast(x, dtype)
        case Rebias(_, offset):
            wider = x.carried.is_signed and x.carried.dtype.itemsize > dtype.itemsize
            return (x.carried if wider else x.carried.cast(dtype)) + offset
        case WeightedSum():
            return weighted_sum(op, x.carried, operands[1].carried)
        case Sloped():
            return sloped(op, x.exact)
        case ops.Requantize():
            return _requantize(op, *operands)
        case _:
            raise AssertionError(op)
    return narrow_floats.rounded(result, dtype) if narrow_floats.is_narrow(dtype) else result


def combine(function: str, a: Vec, b: Vec) -> Vec:
    """One step of a reduction. As in NumPy, a sum of booleans is true if either is."""
    function = "or" if function == "add" and a.dtype == boolean else function
    return _binary(function, Element(a, a.dtype), Element(b, b.dtype))


def _round_away(x: Vec) -> Vec:
    just_under_half = float(np.nextafter(0.5, 0, dtype=x.dtype))
    return x.k.target.round(x + x.like(just_under_half).generic("copysign", x), "trunc")


def _sign(x: Vec) -> Vec:
    return (x > 0).select(1, (x < 0).select(-1, x))


def _integer_power(base: Vec, exponent: Vec) -> Vec:
    k = base.k
    result, square = k.variable(base.like(1)), k.variable(base)
    rest = k.variable((exponent < 0).select(exponent & 1, exponent))
    with k.forever() as leave_if:
        leave_if(~k.target.any(rest.value > 0))
        is_odd = (rest.value & 1).compare("==", 1)
        result.value = is_odd.select(result.value * square.value, result.value)
        square.value, rest.value = square.value * square.value, rest.value >> 1
    return ((exponent < 0) & abs(base).compare("!=", 1)).select(0, result.value)


def _remainder(a: Vec, b: Vec) -> Vec:
    if a.is_float:
        return elementary.remainder(a, b)
    return b.compare("==", 0).select(0, a - truncating_divide(a, b) * b)


def _floor_modulo(a: Vec, b: Vec) -> Vec:
    rest = _remainder(a, b)
    return (rest.compare("!=", 0) & ((rest < 0) ^ (b < 0))).select(rest + b, rest)


_UNARY: dict[str, Callable[[Vec], Vec]] = {
    "abs": abs,
    "neg": Vec.__neg__,
    "sign": _sign,
    "not": Vec.__invert__,
    "clz": lambda x: x.generic("ctlz", x.k.constant(False, boolean)),
    "ceil": lambda x: x.k.target.round(x, "ceil"),
    "floor": lambda x: x.k.target.round(x, "floor"),
    "round_even": lambda x: x.k.target.round(x, "roundeven"),
    "round_away": _round_away,
    "sqrt": lambda x: x.generic("sqrt"),
    "exp": elementary.exp,
    "expm1": elementary.expm1,
    "log": elementary.log,
    "tanh": elementary.tanh,
    "sigmoid": elementary.sigmoid,
    "erf": elementary.erf,
    "sin": elementary.sin,
    "cos": elementary.cos,
}
_BINARY: dict[str, Callable[[Vec, Vec], Vec]] = {
    "add": Vec.__add__,
    "sub": Vec.__sub__,
    "mul": Vec.__mul__,
    "div": lambda a, b: a / b if a.is_float else truncating_divide(a, b),
    "rem": _remainder,
    "floor_div": floor_divide,
    "floor_mod": _floor_modulo,
    "max": Vec.maximum,
    "min": Vec.minimum,
    "pow": lambda a, b: elementary.power(a, b) if a.is_float else _integer_power(a, b),
    "atan2": elementary.atan2,
    "and": Vec.__and__,
    "or": Vec.__or__,
    "xor": Vec.__xor__,
    "shift_left": lambda a, b: a << (b & a.bits - 1),
    "shift_right": lambda a, b: a >> (b & a.bits - 1),
}


def _binary(function: str, left: Element, right: Element) -> Vec:
    lanes = max(left.carried.lanes, right.carried.lanes)
    a, b = left.exact.splat(lanes), right.exact.splat(lanes)
    result = _BINARY[function](a, b)
    may_be_nan = a.is_float and (right.constant is None or np.isnan(right.constant))
    if function in ("max", "min") and may_be_nan:
        return b.is_nan().select(b, result)
    return result


def _cast(x: Element, dtype: DType) -> Vec:
    value = x.carried
    if is_float(dtype):
        return value.cast(f32 if narrow_floats.is_narrow(dtype) else dtype)
    if not value.is_float or dtype == boolean:
        return value.cast(dtype)
    low, high = integer_range(dtype)
    # A NaN fails the comparison, and so becomes zero.
    value = value.is_nan().select(0, value).maximum(low) if low else (value > 0).select(value, 0)
    if dtype.itemsize < 4:
        # The second clamp lets LLVM narrow with saturating packs, which take the place of it.
        return value.minimum(high).cast(i32).clamp(low, high)
    if dtype.itemsize == 4 or value.lanes == 1:
        return _truncated(value, dtype)
    # Few processors convert vectors to 64 bits, and few numbers need them.
    k, is_large = value.k, abs(value) >= 2.0**31
    whole = k.variable(is_large.select(0, value).cast(i32).cast(dtype))
    with k.when(k.target.any(is_large)):
        whole.value = _truncated(value, dtype)
    return whole.value


def _truncated(x: Vec, dtype: DType) -> Vec:
    """For a number that is not below the type's range."""
    _, high = integer_range(dtype)
    # The largest integer is not a float, so what is past it is chosen afterwards.
    below = float(np.nextafter(float(high + 1), 0, dtype=x.dtype))
    return (x > below).select(high, x.minimum(below).cast(dtype))


def _requantize(op: ops.Requantize, x: Element, multiplier: Element, shift: Element) -> Vec:
    lanes = max(operand.carried.lanes for operand in (x, multiplier, shift))
    value, factor = x.exact.splat(lanes), multiplier.exact.splat(lanes)
    low, high = (bound - op.zero_point for bound in op.range)
    target, count = value.k.target, shift.exact.clamp(0, 62)
    if op.rounding is Rounding.REAL:
        real = value.cast(f64) * factor
        scaled = _round_away(real.is_nan().select(0, real).clamp(low, high))
        return scaled.cast(i64 if op.dtype == i32 else i32).cast(i32) + op.zero_point
    if isinstance(op, ShrinkingRequantize):
        twice = op.rounding is not Rounding.SINGLE
        high_half, count = target.multiply_high(value, factor, rounded=twice), shift.exact - 31
        # Ties go away from zero the second time, which matters only if negatives survive.
        high_half = high_half + (high_half >> 31) if twice and low < 0 else high_half
        scaled = target.shift_rounding(high_half, count)
    elif value.dtype == i32 and (op.rounding is Rounding.DOUBLE or shift.constant == 31):
        raised = value << (31 - count).maximum(0)
        scaled = target.multiply_high(raised, factor, rounded=True)
        if multiplier.constant is None or multiplier.constant < 0:
            least, most = integer_range(i32)
            scaled = scaled.compare("==", least).select(most, scaled)
        if shift.constant is None or shift.constant > 31:
            count = (count - 31).maximum(0).cast(u32)
            size = (abs(scaled).cast(u32) + (count.like(1) << count >> 1) >> count).cast(i32)
            scaled = (scaled < 0).select(-size, size)
    else:
        count = count.cast(i64).splat(lanes)
        nudge = count.like(1) << count >> 1
        if op.rounding is Rounding.TOSA_DOUBLE:
            away = (value >= 0).select(nudge + (1 << 30), nudge - (1 << 30))
            nudge = (count > 31).select(away, nudge)
        scaled = value.cast(i64) * factor.cast(i64) + nudge >> count
    least, most = integer_range(scaled.dtype)
    return scaled.clamp(max(low, least), min(high, most)).cast(i32) + op.zero_point
