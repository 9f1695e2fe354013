"""Pools, reductions and Fourier transforms."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Literal

import numpy as np

from ranvier import ops
from ranvier.formats.recipes.pooling import average_pool, max_pool, pixel_counts, pool2d
from ranvier.formats.recipes.volume import Slide, window
from ranvier.formats.tosa.module import invalid
from ranvier.formats.tosa.operators.numbers import (
    check_accumulator,
    extreme,
    ignores_nans,
    is_number,
    shifted,
    widened,
    zero_point,
)
from ranvier.formats.tosa.operators.signatures import FLOAT8S, FLOATS, INTEGERS, NUMBERS, pairs
from ranvier.formats.tosa.operators.table import TosaOperator, operator, placeholder
from ranvier.formats.tosa.operators.windows import positions, slides
from ranvier.graph import dims
from ranvier.graph.dims import Dim
from ranvier.graph.errors import UnsupportedError
from ranvier.graph.types import i32, i64, integer_range, is_float, u8
from ranvier.ops import Rounding
from ranvier.ops.reduction import Combiner
from ranvier.ops.tensor import Tensor

_POOLED = f"i8 i16 {FLOAT8S} {FLOATS}"
_REDUCTION = "T:r -> T:r"
_LARGEST_POWER_OF_TWO = 1 << 30


def _pool_window(op: TosaOperator, x: Tensor) -> tuple[tuple[int, int], ops.Window]:
    rows, columns = op.integers("kernel", 2, least=1)
    padding = op.integers("pad", 4, least=0)
    if max(padding[:2]) >= rows or max(padding[2:]) >= columns:
        raise invalid(f"the padding {list(padding)} must be less than the kernel {[rows, columns]}")
    return (rows, columns), window(*slides(op, x, (rows, columns), is_dilated=False))


@operator("max_pool2d", "T:4 -> T:4", _POOLED)
def max_pool2d(op: TosaOperator, x: Tensor) -> Tensor:
    return _largest(op, x, *_pool_window(op, x))


@operator("avg_pool2d", "T:4 T:1 T:1 -> T:4", _POOLED)
def avg_pool2d(op: TosaOperator, x: Tensor, input_zero: Tensor, output_zero: Tensor) -> Tensor:
    return _mean(op, x, input_zero, output_zero, *_pool_window(op, x))


@operator("max_pool2d_adaptive", "T:4 shape:2 shape:2 shape:4 -> T:4", draft=_POOLED)
def max_pool2d_adaptive(op: TosaOperator, x: Tensor, *moves: Tensor) -> Tensor:
    return _adaptive(op, partial(_largest, op, x), x, *moves)


@operator("avg_pool2d_adaptive", "T:4 T:1 T:1 shape:2 shape:2 shape:4 -> T:4", draft=_POOLED)
def avg_pool2d_adaptive(op: TosaOperator, x: Tensor, *others: Tensor) -> Tensor:
    input_zero, output_zero, *moves = others
    return _adaptive(op, partial(_mean, op, x, input_zero, output_zero), x, *moves)


def _adaptive(op: TosaOperator, pool: Callable[..., Tensor], x: Tensor, *moves: Tensor) -> Tensor:
    """A pool whose kernel, strides and padding are operands."""
    size, strides, padding = map(op.sizes, moves)
    extents = positions(op, x, size, padding, strides, (1, 1))
    smaller = (size[side // 2] - width >= 1 for side, width in enumerate(padding))
    op.require(*smaller, because="the padding must be less than the kernel")
    known = dims.static_shape((*size, *strides, *padding))
    if known is None:
        cause = "the window of this pool is computed while the model runs"
        op.cannot_run(UnsupportedError(cause, remedy="give the inputs fixed shapes"))
        return placeholder(op.builder, op.result_element, (x.shape[0], *extents, x.shape[3]))
    return pool(known[:2], window(*map(Slide, known[2:4], (1, 1), known[4::2], known[5::2])))


def _largest(op: TosaOperator, x: Tensor, size: tuple[int, int], moves: ops.Window) -> Tensor:
    return extreme(op, x, lambda image: max_pool(image, size, moves))


def _mean(
    op: TosaOperator,
    x: Tensor,
    input_zero: Tensor,
    output_zero: Tensor,
    size: tuple[int, int],
    moves: ops.Window,
) -> Tensor:
    check_accumulator(op, for_16_bits="i32")
    before = zero_point(op, input_zero, 1, "input")
    after = zero_point(op, output_zero, 2, "output")
    if is_float(x.dtype):
        return average_pool(x, size, moves)

    sums = pool2d(x.cast(i32), "add", size, moves)
    counts = pixel_counts(x, sums, size, moves)
    sums = shifted(sums, counts * before if before != 0 else 0, -1)
    # The division is a multiplication by a reciprocal of 31 bits.
    bits = 32 - (counts - 1).unary("clz")
    multiplier = ((x.like((1 << 30) + 1, i64) << bits.cast(i64)) / counts.cast(i64)).cast(i32)
    mean = sums.apply(ops.Requantize(Rounding.SINGLE, i32), multiplier, bits + 30)
    return shifted(mean, after, +1).clamp(*integer_range(x.dtype)).cast(x.dtype)


def _reduce(combine: Combiner, op: TosaOperator, x: Tensor) -> Tensor:
    return x.reduce(combine, [op.axis(x)])


operator("reduce_all", _REDUCTION, "i1")(partial(_reduce, "min"))
operator("reduce_any", _REDUCTION, "i1")(partial(_reduce, "max"))
operator("reduce_product", _REDUCTION, FLOATS)(partial(_reduce, "mul"))
operator("reduce_sum", _REDUCTION, NUMBERS)(partial(_reduce, "add"))


@operator("reduce_max", _REDUCTION, f"{INTEGERS} {FLOATS}")
def reduce_max(op: TosaOperator, x: Tensor) -> Tensor:
    return extreme(op, x, partial(_reduce, "max", op))


@operator("reduce_min", _REDUCTION, f"{INTEGERS} {FLOATS}")
def reduce_min(op: TosaOperator, x: Tensor) -> Tensor:
    return -reduce_max(op, -x) if ignores_nans(op, x) else _reduce("min", op, x)


def _position(end: Literal["min", "max"], op: TosaOperator, x: Tensor) -> Tensor:
    axis = op.axis(x)
    if is_float(op.result_dtype):
        raise invalid(f"positions cannot be {op.result_element}")
    if ignores_nans(op, x):
        # Replacing a NaN is not enough: it would tie with a later infinity, and win.
        x = widened(x)
        numbers = x.where(is_number(x), -np.inf if end == "max" else np.inf)
        x, end = x.compare("==", numbers.reduce(end, [axis])).cast(u8), "max"
    return x.apply(ops.ArgReduce(end, axis)).squeeze(axis).cast(op.result_dtype)


_POSITIONS, _WIDE_POSITIONS = pairs(_POOLED, "i32 i64"), pairs("i32 i64", "i32 i64")
operator("argmax", "T:r -> O:r-1", _POSITIONS, draft=_WIDE_POSITIONS)(partial(_position, "max"))
operator("argmin", "T:r -> O:r-1", draft=f"{_POSITIONS} {_WIDE_POSITIONS}")(
    partial(_position, "min")
)


def _expect_powers_of_two(op: TosaOperator, x: Tensor) -> None:
    for extent in x.shape[1:]:
        divides = extent != 0 and dims.equals(_LARGEST_POWER_OF_TWO % extent, 0)
        op.require(divides, because=f"a transform's extent of {extent} must be a power of two")


def _transform_columns(real: Tensor, imaginary: Tensor) -> list[Tensor]:
    parts = real.transpose(0, 2, 1).apply_many(ops.Fourier(), imaginary.transpose(0, 2, 1))
    return [part.transpose(0, 2, 1) for part in parts]


@operator("fft2d", "T:3 T:3 -> T:3 T:3", "f32", no_effect=["local_bound"])
def fft2d(op: TosaOperator, real: Tensor, imaginary: Tensor) -> list[Tensor]:
    order = -1 if op.flag("inverse") else 1
    first, second = (real, imaginary)[::order]
    rows = first.apply_many(ops.Fourier(), second)
    _expect_powers_of_two(op, rows[0])
    return _transform_columns(*rows)[::order]


@operator("rfft2d", "T:3 -> T:3 T:3", "f32", no_effect=["local_bound"])
def rfft2d(op: TosaOperator, real: Tensor) -> list[Tensor]:
    _expect_powers_of_two(op, real)
    rows = real.apply_many(ops.Fourier(), real.like(0).broadcast_to(*real.shape))
    _, height, width = real.shape
    halves = (part.slice(2, 0, width // 2 + 1) for part in rows)
    cosines, sines = _transform_columns(*halves)

    # A frequency that is its own mirror image has no imaginary part, not even a rounding error.
    def is_mirrored(count: Dim, extent: Dim) -> Tensor:
        return (real.iota(count) * 2).binary("rem", extent).compare("==", 0)

    is_real = is_mirrored(height, height).unsqueeze(1) & is_mirrored(width // 2 + 1, width)
    return [cosines, sines.where(~is_real, 0)]
