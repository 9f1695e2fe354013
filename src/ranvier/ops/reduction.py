"""Operators that combine or rank the elements along axes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import numpy as np

from ranvier.graph import dims
from ranvier.graph.dims import Dim
from ranvier.graph.facts import Facts
from ranvier.graph.op import Op
from ranvier.graph.types import Array, DType, TensorType, boolean, f64, i32, integer_range, is_float
from ranvier.ops.elementwise import widened
from ranvier.ops.movement import concrete

Combiner = Literal["add", "mul", "max", "min"]
UFUNCS: dict[Combiner, np.ufunc] = {
    "add": np.add,
    "mul": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
}


def identity(combine: Combiner, dtype: DType) -> float:
    """The result of combining no elements."""
    if combine in ("add", "mul"):
        return int(combine == "mul")
    least, most = (-np.inf, np.inf) if is_float(dtype) else integer_range(dtype)
    return least if combine == "max" else 1 if dtype == boolean else most


def precise(x: Array) -> Array:
    """Floats as float64, so that the reference does not depend on the order of a sum."""
    return x.astype(f64) if is_float(x.dtype) else x


def _expect_float_rows(facts: Facts, x: TensorType) -> TensorType:
    x.expect_axis(x.rank - 1)
    facts.require(is_float(x.dtype), because=f"the operand must be a float, not {x.dtype}")
    return x


@dataclass(frozen=True)
class Reduce(Op):
    """The axes stay, with extent 1. On booleans, `max` is "any" and `min` is "all"."""

    combine: Combiner
    axes: tuple[int, ...]

    def infer(self, facts: Facts, x: TensorType) -> TensorType:
        facts.require(len(set(self.axes)) == len(self.axes), because="an axis is listed twice")
        ordered = self.combine in ("max", "min")
        facts.require(ordered or x.dtype != boolean, because=f"cannot {self.combine} booleans")
        for axis in self.axes:
            x.expect_axis(axis)
            x = x.with_extent(axis, 1)
        return x

    def reference(self, x: Array) -> Array:
        wide, start, combine = precise(x), identity(self.combine, x.dtype), UFUNCS[self.combine]
        total = combine.reduce(wide, self.axes, wide.dtype, keepdims=True, initial=start)
        return np.asarray(total).astype(x.dtype)

    def symbolic(self, *contents: Array) -> Array | None:
        if self.combine not in ("add", "mul"):
            return None
        total = UFUNCS[self.combine].reduce(contents[0], self.axes, keepdims=True)
        return np.asarray(total, object)


@dataclass(frozen=True)
class ArgReduce(Op):
    """The int32 position of the first extreme; a NaN beats any number. The axis stays."""

    combine: Literal["max", "min"]
    axis: int

    def infer(self, facts: Facts, x: TensorType) -> TensorType:
        facts.require(x.expect_axis(self.axis) >= 1, because="an empty axis has no extreme")
        return x.with_extent(self.axis, 1).with_dtype(i32)

    def reference(self, x: Array) -> Array:
        find = np.argmax if self.combine == "max" else np.argmin
        return np.asarray(find(widened(x), self.axis, keepdims=True), i32)


@dataclass(frozen=True)
class Accumulate(Op):
    """The running total along an axis, each element included in its own."""

    combine: Combiner
    axis: int

    def infer(self, facts: Facts, x: TensorType) -> TensorType:
        x.expect_axis(self.axis)
        return x

    def reference(self, x: Array) -> Array:
        wide = widened(x)
        return UFUNCS[self.combine].accumulate(wide, self.axis, wide.dtype).astype(x.dtype)


@dataclass(frozen=True)
class TopK(Op):
    """The `k` largest along the last axis, largest first, and their int32 positions.

    Of equal elements the earlier comes first. A NaN beats any number.
    """

    k: Dim

    def infer(self, facts: Facts, x: TensorType) -> tuple[TensorType, TensorType]:
        extent = x.expect_axis(x.rank - 1)
        because = f"cannot take the top {self.k} of {extent}"
        facts.require(dims.at_least(extent, self.k), because=because)
        values = x.with_extent(x.rank - 1, self.k)
        return values, values.with_dtype(i32)

    def reference(self, x: Array) -> tuple[Array, Array]:
        (k,) = concrete((self.k,))
        backwards = np.argsort(widened(x)[..., ::-1], axis=-1, kind="stable")
        order = (x.shape[-1] - 1 - backwards)[..., ::-1][..., :k]
        return np.take_along_axis(x, order, -1), order.astype(i32)


@dataclass(frozen=True)
class Softmax(Op):
    """Float softmax along the last axis."""

    def infer(self, facts: Facts, x: TensorType) -> TensorType:
        return _expect_float_rows(facts, x)

    def reference(self, x: Array) -> Array:
        wide = precise(x)
        powers = np.exp(wide - wide.max(-1, keepdims=True, initial=-np.inf))
        return np.asarray(powers / powers.sum(-1, keepdims=True)).astype(x.dtype)


@dataclass(frozen=True)
class LogSoftmax(Op):
    """The logarithm of `Softmax`, which stays accurate where that is nearly 0 or 1."""

    def infer(self, facts: Facts, x: TensorType) -> TensorType:
        return _expect_float_rows(facts, x)

    def reference(self, x: Array) -> Array:
        shifted = precise(x) - precise(x).max(-1, keepdims=True, initial=-np.inf)
        ties = (shifted == 0).sum(-1, keepdims=True) - 1
        others = np.where(shifted == 0, 0, np.exp(shifted)).sum(-1, keepdims=True)
        return np.asarray(shifted - np.log1p(others + ties)).astype(x.dtype)


@dataclass(frozen=True)
class Normalize(Op):
    """`(x - mean) / sqrt(variance + epsilon)` along the last axis.

    Unless it `centres`, the mean is taken as zero, which leaves `x` over its root mean square.
    """

    epsilon: float
    centres: bool = True

    def infer(self, facts: Facts, x: TensorType) -> TensorType:
        return _expect_float_rows(facts, x)

    def reference(self, x: Array) -> Array:
        wide, count = precise(x), x.shape[-1]
        centred = wide - wide.sum(-1, keepdims=True) / count if self.centres else wide
        variance = (centred * centred).sum(-1, keepdims=True) / count
        return np.asarray(centred / np.sqrt(variance + self.epsilon)).astype(x.dtype)
