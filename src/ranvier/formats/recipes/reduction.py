"""Sums, means and their kin along axes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

from ranvier import ops
from ranvier.formats.recipes import wide_integers
from ranvier.formats.recipes.control import scan
from ranvier.formats.recipes.elementary import widened
from ranvier.formats.recipes.movement import pad_axis
from ranvier.formats.recipes.quantization import (
    Encoding,
    affine,
    centered,
    is_quantized,
    multiply_shift,
    rescale,
    split_multiplier,
)
from ranvier.graph import dims
from ranvier.graph.builder import Builder
from ranvier.graph.dims import Dim
from ranvier.graph.errors import ShapeError, UndecidedError
from ranvier.graph.types import DType, f64, i32, i64, integer_range, is_float
from ranvier.ops.reduction import identity
from ranvier.ops.tensor import Tensor


def plain_mean(x: Tensor, axes: Sequence[int]) -> Tensor:
    """The mean of the stored numbers. Integers truncate, and the axes stay."""
    if not is_float(x.dtype):
        return wide_integers.mean(x, axes, _count(x, axes))
    return (widened(x).reduce("add", axes) / _count(x, axes)).cast(x.dtype)


def mean(x: Tensor, axes: Sequence[int], keep: bool, output: Encoding) -> Tensor:
    count = _count(x, axes)
    if not is_quantized(x):
        return plain_mean(x, axes).squeeze(*([] if keep else axes))
    multiplier, shift = split_multiplier(affine(x)[0] / affine(output)[0])
    # The division goes into the multiplier, which is first raised as far as it safely can be.
    divisor = x.like(count, i64)
    raised = (63 - divisor.unary("clz")).clamp(0, min(32, 62 - int(shift)))
    divided = (x.like(multiplier, i64) << raised) / divisor
    sums = _centered_sum(x, axes, keep)
    result = multiply_shift(sums, divided.cast(i32), raised.cast(i32) + shift, output)
    return _mended(result, x, axes, count)


def total(x: Tensor, axes: Sequence[int], keep: bool, output: Encoding) -> Tensor:
    if not is_quantized(x):
        return x.reduce("add", axes, keep)
    result = rescale(_centered_sum(x, axes, keep), affine(x)[0] / affine(output)[0], output)
    return _mended(result, x, axes, 1)


def _mended(result: Tensor, x: Tensor, axes: Sequence[int], divisor: Dim) -> Tensor:
    """The result of a 32-bit sum, with the true one in its place wherever that sum wrapped."""
    (scale, zero_point), (new_scale, new_zero_point) = affine(x), affine(result)
    least, most = integer_range(x.dtype)
    farthest = max(most - zero_point, zero_point - least)
    if x.builder.assume(_count(x, axes) <= integer_range(i32)[1] // farthest):
        return result
    sums = centered(x).cast(i64).reduce("add", axes).reshape(*result.shape)
    steps = (sums.cast(f64) * (scale / new_scale) / divisor).unary("round_away") + new_zero_point
    fits = sums.compare("==", sums.cast(i32).cast(i64))
    return result.where(fits, steps.cast(result.dtype)).quantized_as(result.quantization)


def product(x: Tensor, axes: Sequence[int], keep: bool, output: Encoding) -> Tensor:
    """Quantized factors are rescaled one by one, each by its share of the output's scale."""
    if not is_quantized(x):
        return x.reduce("mul", axes, keep)
    count, reduced = _count(x, axes), sorted({x.axis(axis) for axis in axes})
    if not isinstance(count, int):
        raise UndecidedError(f"a quantized product needs a fixed number of factors, not {count}")
    if count == 0:
        raise ShapeError("a quantized product needs at least one factor")
    real = affine(x)[0] / affine(output)[0] ** (1 / count)
    kept = [axis for axis in range(x.rank) if axis not in reduced]
    shape = [1 if axis in reduced else x.shape[axis] for axis in (range(x.rank) if keep else kept)]
    factors = centered(x).transpose(*reduced, *kept).reshape(count, *shape)

    def step(builder: Builder, tensors: list[Tensor]) -> list[Tensor]:
        so_far, factor = tensors
        return [rescale(so_far.cast(i64) * factor.cast(i64), real)]

    result = factors.slice(0, 0, 1).squeeze(0)
    if count > 1:
        (result,) = scan(step, count - 1, [result], [factors.slice(0, 1, count - 1)])
    return rescale(result.cast(i64), real, output)


def arg_extreme(combine: Literal["max", "min"], x: Tensor, axis: int, dtype: DType = i32) -> Tensor:
    """The position of the first extreme. The axis is dropped."""
    return x.apply(ops.ArgReduce(combine, x.axis(axis))).squeeze(axis).cast(dtype)


def accumulate(
    combine: Literal["add", "mul"], x: Tensor, axis: int, *, exclusive: bool, reverse: bool
) -> Tensor:
    """Running sums or products. An `exclusive` one leaves out its own element."""
    axis = x.axis(axis)
    terms = x.flip(axis) if reverse else x
    if exclusive:
        terms = pad_axis(terms, axis, 1, 0, identity(combine, x.dtype))
        terms = terms.slice(axis, 0, x.shape[axis])
    totals = terms.apply(ops.Accumulate(combine, axis))
    return totals.flip(axis) if reverse else totals


def _count(x: Tensor, axes: Sequence[int]) -> Dim:
    return dims.product(x.shape[axis] for axis in {x.axis(axis) for axis in axes})


def _centered_sum(x: Tensor, axes: Sequence[int], keep: bool) -> Tensor:
    sums, offset = x.cast(i32).reduce("add", axes, keep), affine(x)[1] * _count(x, axes)
    return sums if offset == 0 else sums - x.like(offset, i64).cast(i32)
