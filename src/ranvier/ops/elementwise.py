"""Operators that work on each element alone. Their operands broadcast by NumPy's rule.

Integer arithmetic wraps. Nothing traps: division by zero gives zero, and a shift's count is
taken modulo the width.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from ranvier.graph import dims
from ranvier.graph.dims import Dim
from ranvier.graph.errors import ShapeError
from ranvier.graph.facts import Facts
from ranvier.graph.op import Op
from ranvier.graph.types import (
    Array,
    DType,
    TensorType,
    boolean,
    f32,
    f64,
    integer_range,
    is_float,
    is_integer,
)

UnaryFunction = Literal[
    "abs", "neg", "sign", "not", "clz", "ceil", "floor", "round_even", "round_away",
    "sqrt", "exp", "expm1", "log", "tanh", "sigmoid", "erf", "sin", "cos",
]  # fmt: skip
BinaryFunction = Literal[
    "add", "sub", "mul", "div", "rem", "floor_div", "floor_mod", "max", "min", "pow", "atan2",
    "and", "or", "xor", "shift_left", "shift_right",
]  # fmt: skip
Relation = Literal["==", "!=", "<", "<=", ">", ">="]


class Elementwise(Op):
    """An operator that can fuse into any loop."""


def widened(x: Array) -> Array:
    """Floats narrower than float32 are computed as float32 and rounded once."""
    return x.astype(f32) if is_float(x.dtype) and x.dtype.itemsize < 4 else x


def _applied(function: Callable[..., Any], *operands: Array) -> Array:
    """In the first operand's type. Scalars get an axis, or NumPy 1 would promote them."""
    result = np.asarray(function(*(np.atleast_1d(widened(x)) for x in operands)))
    is_scalar = not any(x.ndim for x in operands)
    is_borrowed = any(np.may_share_memory(result, x) for x in operands)
    return (result.reshape(()) if is_scalar else result).astype(operands[0].dtype, copy=is_borrowed)


def round_away(x: Array) -> Array:
    whole = np.trunc(x)
    return np.where(np.abs(x - whole) >= 0.5, whole + np.sign(x), whole)


def _leading_zeros(x: Array) -> Array:
    bits = 8 * x.dtype.itemsize
    unsigned = x.astype(f"u{x.dtype.itemsize}")
    return np.asarray(bits - sum((unsigned >> bit != 0).astype(int) for bit in range(bits)))


def _divide(a: Array, b: Array) -> Any:
    return (a - np.fmod(a, b)) // b if is_integer(a.dtype) else a / b


def _power(a: Array, b: Array) -> Any:
    if not is_integer(a.dtype):
        return np.power(a.astype(f64), b.astype(f64))
    # A negative exponent truncates to zero, except on 1 and -1.
    return np.where((b < 0) & (np.abs(a) != 1), 0, np.power(a, np.where(b < 0, b & 1, b)))


def _shift_count(b: Array) -> Any:
    return b & (8 * b.dtype.itemsize - 1)


# Each function, with the kinds of element that it takes: boolean, integer or float.
_UNARY: dict[UnaryFunction, tuple[str, Callable[[Array], Any]]] = {
    "abs": ("if", np.abs),
    "neg": ("if", np.negative),
    "sign": ("if", np.sign),
    "not": ("bi", np.invert),
    "clz": ("i", _leading_zeros),
    "ceil": ("f", np.ceil),
    "floor": ("f", np.floor),
    "round_even": ("f", np.rint),
    "round_away": ("f", round_away),
    "sqrt": ("f", np.sqrt),
    "exp": ("f", lambda x: np.exp(x.astype(f64))),
    "expm1": ("f", lambda x: np.expm1(x.astype(f64))),
    "log": ("f", lambda x: np.log(x.astype(f64))),
    "tanh": ("f", lambda x: np.tanh(x.astype(f64))),
    "sigmoid": ("f", lambda x: 1 / (1 + np.exp(-x.astype(f64)))),
    "erf": ("f", np.vectorize(math.erf, otypes=[f64])),
    "sin": ("f", lambda x: np.sin(x.astype(f64))),
    "cos": ("f", lambda x: np.cos(x.astype(f64))),
}
_BINARY: dict[BinaryFunction, tuple[str, Callable[[Array, Array], Any]]] = {
    "add": ("if", np.add),
    "sub": ("if", np.subtract),
    "mul": ("if", np.multiply),
    "div": ("if", _divide),
    "rem": ("if", np.fmod),
    "floor_div": ("i", np.floor_divide),
    "floor_mod": ("if", np.mod),
    "max": ("bif", np.maximum),
    "min": ("bif", np.minimum),
    "pow": ("if", _power),
    "atan2": ("f", np.arctan2),
    "and": ("bi", np.bitwise_and),
    "or": ("bi", np.bitwise_or),
    "xor": ("bi", np.bitwise_xor),
    "shift_left": ("i", lambda a, b: a << _shift_count(b)),
    "shift_right": ("i", lambda a, b: a >> _shift_count(b)),
}
RELATIONS: dict[Relation, Callable[[Any, Any], Any]] = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
_ON_SIZES: dict[BinaryFunction, Callable[[Dim, Dim], Dim]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "floor_div": dims.floor_divide,
    "floor_mod": lambda a, b: a % b if b != 0 else 0,
    "max": dims.maximum,
    "min": dims.minimum,
}


def _expect_kind(function: str, kinds: str, dtype: DType) -> None:
    kind = "f" if is_float(dtype) else "i" if is_integer(dtype) else dtype.kind
    if kind not in kinds:
        raise ShapeError(f"{function} is not defined on {dtype}")


def _joined(facts: Facts, a: TensorType, b: TensorType) -> TensorType:
    if a.dtype != b.dtype:
        raise ShapeError(f"the operands must have one element type, but are {a} and {b}")
    return TensorType(a.dtype, facts.broadcast(a.shape, b.shape))


def _each(function: Callable[..., Any], *contents: Array) -> Array:
    return np.asarray(np.frompyfunc(function, len(contents), 1)(*contents), object)


@dataclass(frozen=True)
class Unary(Elementwise):
    """A function of each element. `not` inverts bits, and `clz` counts leading zeros."""

    function: UnaryFunction

    def infer(self, facts: Facts, x: TensorType) -> TensorType:
        _expect_kind(self.function, _UNARY[self.function][0], x.dtype)
        return x

    def reference(self, x: Array) -> Array:
        return _applied(_UNARY[self.function][1], x)

    def symbolic(self, *contents: Array) -> Array | None:
        return _each(operator.neg, *contents) if self.function == "neg" else None


@dataclass(frozen=True)
class Binary(Elementwise):
    """Integer `div` and `rem` truncate. `max` and `min` pass NaN on."""

    function: BinaryFunction

    def infer(self, facts: Facts, a: TensorType, b: TensorType) -> TensorType:
        _expect_kind(self.function, _BINARY[self.function][0], a.dtype)
        return _joined(facts, a, b)

    def reference(self, a: Array, b: Array) -> Array:
        return _applied(_BINARY[self.function][1], a, b)

    def symbolic(self, *contents: Array) -> Array | None:
        function = self.function
        if all(dims.range_of(dim)[0] >= 0 for array in contents for dim in array.flat):
            function = "floor_div" if function == "div" else function
            function = "floor_mod" if function == "rem" else function
        return _each(_ON_SIZES[function], *contents) if function in _ON_SIZES else None


@dataclass(frozen=True)
class Compare(Elementwise):
    """Booleans. A NaN is unequal to everything."""

    relation: Relation

    def infer(self, facts: Facts, a: TensorType, b: TensorType) -> TensorType:
        return _joined(facts, a, b).with_dtype(boolean)

    def reference(self, a: Array, b: Array) -> Array:
        return np.asarray(RELATIONS[self.relation](widened(a), widened(b)))

    def symbolic(self, *contents: Array) -> Array | None:
        def decide(a: Dim, b: Dim) -> bool | None:
            low, high = dims.range_of(a - b)
            differences = (low, high, min(max(0, low), high))
            answers = {RELATIONS[self.relation](difference, 0) for difference in differences}
            return answers.pop() if len(answers) == 1 else None

        answers = _each(decide, *contents)
        return None if None in answers.flat else answers


@dataclass(frozen=True)
class Select(Elementwise):
    """`a` where the boolean condition holds, and `b` elsewhere."""

    def infer(
        self, facts: Facts, condition: TensorType, a: TensorType, b: TensorType
    ) -> TensorType:
        condition.expect_dtype(boolean)
        return _joined(facts, condition.with_dtype(a.dtype), _joined(facts, a, b))

    def reference(self, condition: Array, a: Array, b: Array) -> Array:
        return np.where(condition, a, b)

    def symbolic(self, *contents: Array) -> Array | None:
        return self.reference(contents[0].astype(bool), *contents[1:])


@dataclass(frozen=True)
class Clamp(Elementwise):
    """Either bound may be infinite. NaN passes through."""

    low: float
    high: float

    def infer(self, facts: Facts, x: TensorType) -> TensorType:
        _expect_kind("clamp", "if", x.dtype)
        return x

    def bounds(self, dtype: DType) -> tuple[float, float]:
        """The bounds as values of the type."""
        if not is_integer(dtype):
            return self.low, self.high
        least, most = integer_range(dtype)
        return int(min(max(self.low, least), most)), int(min(max(self.high, least), most))

    def reference(self, x: Array) -> Array:
        low, high = self.bounds(x.dtype)
        return _applied(lambda wide: np.minimum(np.maximum(wide, low), high), x)


@dataclass(frozen=True)
class Cast(Elementwise):
    """Integers wrap. A float becomes an integer by truncating and saturating; NaN becomes 0."""

    dtype: DType

    def infer(self, facts: Facts, x: TensorType) -> TensorType:
        _expect_kind("cast", "bif", x.dtype)
        return x.with_dtype(self.dtype)

    def reference(self, x: Array) -> Array:
        if not (is_float(x.dtype) and is_integer(self.dtype)):
            return widened(x).astype(self.dtype)
        low, high = integer_range(self.dtype)
        real = np.nan_to_num(x.astype(f64))
        inside = np.where((real > low) & (real < high), real, 0).astype(self.dtype)
        limits = np.array([low, high], self.dtype)
        return np.where(real <= low, limits[0], np.where(real >= high, limits[1], inside))

    def symbolic(self, *contents: Array) -> Array | None:
        return contents[0] if self.dtype.kind == "i" and self.dtype.itemsize >= 4 else None


@dataclass(frozen=True)
class Table(Elementwise):
    """`table[x - least]`, where the table has an entry for every value of an 8- or 16-bit `x`."""

    def infer(self, facts: Facts, x: TensorType, table: TensorType) -> TensorType:
        facts.require(is_integer(x.dtype) and x.dtype.itemsize <= 2, because=f"cannot look up {x}")
        (entries,) = table.expect_rank(1)
        facts.equal(entries, 1 << 8 * x.dtype.itemsize, because="a table has an entry per value")
        return x.with_dtype(table.dtype)

    def reference(self, x: Array, table: Array) -> Array:
        return np.asarray(table[x.astype(np.intp) - integer_range(x.dtype)[0]])
