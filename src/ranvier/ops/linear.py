"""Convolutions, pools and the matrix product.

Images are NHWC. Products yield wide sums: bias, rescaling and activation are nodes of their own.
Zero points are subtracted before multiplying, and padding adds real zeros.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from ranvier.graph.dims import Dim, Shape
from ranvier.graph.errors import ShapeError
from ranvier.graph.facts import Facts
from ranvier.graph.op import PYTHON_STEP, Op
from ranvier.graph.types import (
    Array,
    DType,
    TensorType,
    f32,
    f64,
    i32,
    i64,
    integer_range,
    is_float,
    is_integer,
)
from ranvier.ops.movement import concrete
from ranvier.ops.reduction import UFUNCS, identity, precise

Padding = tuple[tuple[Dim, Dim], tuple[Dim, Dim]]
NO_PADDING: Padding = ((0, 0), (0, 0))
_SAME_CHANNELS = "the input's channels must be those of the weights"
# A matrix product in floats does this many multiply-adds in the time of one of NumPy's elements.
_BLAS_SPEED_UP = 32


class Window(NamedTuple):
    """How a window slides. Each pair is (rows, columns); padding is (before, after) for each."""

    stride: tuple[int, int] = (1, 1)
    dilation: tuple[int, int] = (1, 1)
    padding: Padding = NO_PADDING

    def positions(self, facts: Facts, image: tuple[Dim, Dim], size: tuple[Dim, Dim]) -> list[Dim]:
        """The output's height and width."""
        facts.require(
            min(*self.stride, *self.dilation) >= 1, because="strides and dilations start at 1"
        )
        extents = []
        for axis, (before, after) in enumerate(self.padding):
            facts.require(before >= 0, after >= 0, because="padding cannot be negative")
            facts.require(size[axis] >= 1, because="a window cannot be empty")
            reach = (size[axis] - 1) * self.dilation[axis] + 1
            padded = before + image[axis] + after
            side = ("height", "width")[axis]
            because = f"a window of {reach} must fit the padded {side} of {padded}"
            facts.require(padded >= reach, because=because)
            extents.append((padded - reach) // self.stride[axis] + 1)
        return extents

    def taps(
        self, image: Array, size: tuple[int, int], fill: float
    ) -> Iterator[tuple[int, int, Array]]:
        """For each place in the window, the pixels that it sees, shaped like the output."""
        rows, columns = concrete(tuple(self.positions(Facts(), image.shape[1:3], size)))
        widths = np.array([(0, 0), *map(concrete, self.padding), (0, 0)])
        padded = np.pad(image, widths, constant_values=fill)
        for y, x in np.ndindex(size):
            seen = padded[:, y * self.dilation[0] :, x * self.dilation[1] :]
            seen = seen[:, :: self.stride[0], :: self.stride[1]]
            yield y, x, seen[:, :rows, :columns]

    def work(self, image: TensorType, size: Shape, per_tap: Dim) -> Dim:
        """What `taps` costs, if each is followed by this many steps."""
        padded = image
        for axis, (before, after) in enumerate(self.padding, 1):
            padded = padded.with_extent(axis, before + image.shape[axis] + after)
        return padded.size + size[0] * size[1] * (per_tap + PYTHON_STEP)


UNIT_WINDOW = Window()


@dataclass(frozen=True, kw_only=True)
class Product(Op):
    """A sum of products. The sums are int32 for integers, or int64 if `wide`; floats under 32
    bits sum as float32."""

    input_zero_point: int = 0
    weight_zero_point: int = 0
    wide: bool = False
    # Whether a device may take subnormal floats for zero, where they would be slow.
    may_flush: bool = False

    def sum_type(self, x: TensorType, weights: TensorType) -> DType:
        if is_float(x.dtype) and x.dtype == weights.dtype:
            return f64 if x.dtype == f64 else f32
        for operand, zero_point in ((x, self.input_zero_point), (weights, self.weight_zero_point)):
            if not is_integer(operand.dtype):
                raise ShapeError(f"cannot multiply {x} by {weights}")
            least, most = integer_range(operand.dtype)
            if not least <= zero_point <= most:
                raise ShapeError(f"the zero point {zero_point} does not fit {operand.dtype}")
        return i64 if self.wide else i32

    def reference(self, x: Array, weights: Array) -> Array:
        dtype = self.sum_type(TensorType(x.dtype, ()), TensorType(weights.dtype, ()))
        exact = f64 if _sums_in_floats(x.dtype, weights.dtype) else i64
        x = x.astype(exact) - self.input_zero_point
        sums = self.sums(x, weights.astype(exact) - self.weight_zero_point)
        return (sums if is_float(dtype) else sums.astype(i64)).astype(dtype)

    def sums(self, x: Array, weights: Array) -> Array:
        raise NotImplementedError


@dataclass(frozen=True)
class Conv2d(Product):
    """Weights are (output channels, height, width, input channels per group)."""

    window: Window = UNIT_WINDOW
    groups: int = 1

    def infer(self, facts: Facts, x: TensorType, weights: TensorType) -> TensorType:
        n, h, w, channels = x.expect_rank(4)
        outputs, kh, kw, depth = weights.expect_rank(4)
        facts.require(self.groups >= 1, because="there must be a group")
        facts.equal(channels, depth * self.groups, because=_SAME_CHANNELS)
        facts.equal(outputs % self.groups, 0, because="the groups must divide the output channels")
        positions = self.window.positions(facts, (h, w), (kh, kw))
        return TensorType(self.sum_type(x, weights), (n, *positions, outputs))

    def sums(self, x: Array, weights: Array) -> Array:
        outputs, kh, kw, depth = weights.shape
        grouped = weights.reshape(self.groups, outputs // self.groups, kh, kw, depth)
        total = np.zeros((), x.dtype)
        for row, column, seen in self.window.taps(x, (kh, kw), 0):
            pairs = zip(
                np.split(seen, self.groups, axis=-1), grouped[:, :, row, column], strict=True
            )
            # Unlike `dot`, `@` never skips a zero that should make an infinity NaN.
            pixels = math.prod(seen.shape[:3])
            products = [part.reshape(pixels, depth) @ group.T for part, group in pairs]
            total = total + np.concatenate(products, axis=-1).reshape(*seen.shape[:3], outputs)
        return total

    def multiply_accumulates(self, *operands: TensorType, result: TensorType) -> Dim:
        _, kh, kw, depth = operands[1].shape
        return result.size * kh * kw * depth

    def reference_work(self, *operands_and_results: TensorType) -> Dim:
        x, weights, result = operands_and_results
        per_tap = result.size * weights.shape[3] + self.groups * PYTHON_STEP
        return self.window.work(x, weights.shape[1:3], per_tap)


@dataclass(frozen=True)
class DepthwiseConv2d(Product):
    """Weights are (height, width, channels, multiplier); output channel `c * multiplier + m`."""

    window: Window = UNIT_WINDOW

    def infer(self, facts: Facts, x: TensorType, weights: TensorType) -> TensorType:
        n, h, w, have = x.expect_rank(4)
        kh, kw, want, multiplier = weights.expect_rank(4)
        channels = facts.equal(have, want, because=_SAME_CHANNELS)
        positions = self.window.positions(facts, (h, w), (kh, kw))
        return TensorType(self.sum_type(x, weights), (n, *positions, channels * multiplier))

    def sums(self, x: Array, weights: Array) -> Array:
        kh, kw, channels, multiplier = weights.shape
        total = np.zeros((), x.dtype)
        for row, column, seen in self.window.taps(x, (kh, kw), 0):
            total = total + seen[..., None] * weights[row, column]
        return total.reshape(*total.shape[:3], channels * multiplier)

    def multiply_accumulates(self, *operands: TensorType, result: TensorType) -> Dim:
        return result.size * operands[1].shape[0] * operands[1].shape[1]

    def reference_work(self, *operands_and_results: TensorType) -> Dim:
        x, weights, result = operands_and_results
        return self.window.work(x, weights.shape[:2], result.size)


@dataclass(frozen=True)
class MatMul(Product):
    """(..., rows, depth) times (..., depth, columns). The leading axes broadcast."""

    def infer(self, facts: Facts, a: TensorType, b: TensorType) -> TensorType:
        facts.require(a.rank >= 2, b.rank >= 2, because=f"cannot multiply {a} by {b} as matrices")
        facts.equal(
            a.shape[-1], b.shape[-2], because="the input's features must be those of the weights"
        )
        batch = facts.broadcast(a.shape[:-2], b.shape[:-2])
        return TensorType(self.sum_type(a, b), (*batch, a.shape[-2], b.shape[-1]))

    def sums(self, x: Array, weights: Array) -> Array:
        return np.asarray(x @ weights)

    def multiply_accumulates(self, *operands: TensorType, result: TensorType) -> Dim:
        return result.size * operands[0].shape[-1]

    def reference_work(self, *operands_and_results: TensorType) -> Dim:
        a, b, result = operands_and_results
        work = self.multiply_accumulates(a, b, result=result)
        return work // _BLAS_SPEED_UP if _sums_in_floats(a.dtype, b.dtype) else work


@dataclass(frozen=True)
class Pool2d(Op):
    """The largest value, or the sum, in each window. Padding counts for nothing."""

    combine: Literal["max", "add"]
    size: tuple[int, int]
    window: Window = UNIT_WINDOW

    def infer(self, facts: Facts, x: TensorType) -> TensorType:
        n, h, w, channels = x.expect_rank(4)
        facts.require(is_float(x.dtype) or is_integer(x.dtype), because=f"cannot pool {x.dtype}")
        return x.with_shape(n, *self.window.positions(facts, (h, w), self.size), channels)

    def reference(self, x: Array) -> Array:
        wide, start = precise(x), identity(self.combine, x.dtype)
        total = np.array(start, wide.dtype)
        for _, _, seen in self.window.taps(wide, self.size, start):
            total = UFUNCS[self.combine](total, seen)
        return total.astype(x.dtype)

    def reference_work(self, *operands_and_results: TensorType) -> Dim:
        x, result = operands_and_results
        return self.window.work(x, self.size, result.size)


def _sums_in_floats(a: DType, b: DType) -> bool:
    """float64 holds sums of products of narrow integers exactly, and has a fast matrix product."""
    return is_float(a) or a.itemsize + b.itemsize <= 3
