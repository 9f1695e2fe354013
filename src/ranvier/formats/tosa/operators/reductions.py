"""Pools, reductions and Fourier transforms."""

from __future__ import annotations

from functools import partial

import numpy as np

from ranvier import ops
from ranvier.formats.recipes.pooling import average_pool, max_pool
from ranvier.formats.recipes.volume import window
from ranvier.formats.tosa.operators.numbers import (
    check_accumulator,
    extreme,
    ignores_nans,
    is_number,
    shifted,
    widened,
    zero_point,
)
from ranvier.formats.tosa.operators.table import (
    FLOAT8S,
    FLOATS,
    INTEGERS,
    NUMBERS,
    Site,
    invalid,
    operator,
    pairs,
)
from ranvier.formats.tosa.operators.windows import slides
from ranvier.graph import dims
from ranvier.graph.dims import Dim
from ranvier.graph.types import i32, i64, integer_range, is_float, u8
from ranvier.ops import Rounding
from ranvier.ops.reduction import Combiner
from ranvier.ops.tensor import Tensor

_POOLED = f"i8 i16 {FLOAT8S} {FLOATS}"
_REDUCTION = "T:r -> T:r"
_LARGEST_POWER_OF_TWO = 1 << 30


def _pool_window(site: Site, x: Tensor) -> tuple[tuple[int, int], ops.Window]:
    rows, columns = site.integers("kernel", 2, least=1)
    padding = site.integers("pad", 4, least=0)
    if max(padding[:2]) >= rows or max(padding[2:]) >= columns:
        raise invalid(f"the padding {list(padding)} must be less than the kernel {[rows, columns]}")
    return (rows, columns), window(*slides(site, x, (rows, columns), is_dilated=False))


@operator("max_pool2d", "T:4 -> T:4", _POOLED)
def max_pool2d(site: Site, x: Tensor) -> Tensor:
    size, moves = _pool_window(site, x)
    return extreme(site, x, lambda image: max_pool(image, size, moves))


@operator("avg_pool2d", "T:4 T:1 T:1 -> T:4", _POOLED)
def avg_pool2d(site: Site, x: Tensor, input_zero: Tensor, output_zero: Tensor) -> Tensor:
    size, moves = _pool_window(site, x)
    check_accumulator(site, for_16_bits="i32")
    before = zero_point(site, input_zero, 1, "input")
    after = zero_point(site, output_zero, 2, "output")
    if is_float(x.dtype):
        return average_pool(x, size, moves)

    sums = x.cast(i32).apply(ops.Pool2d("add", size, moves))
    counts = x.like(1, i32)
    for axis, (top, bottom) in enumerate(moves.padding, 1):
        seen = x.like(size[axis - 1], i32)
        if top or bottom:
            starts = x.iota(sums.shape[axis]) * moves.stride[axis - 1] - top
            seen = (starts + seen).binary("min", x.shape[axis]) - starts.clamp(0)
            seen = seen.reshape(sums.shape[axis], *(1,) * (3 - axis))
        counts = counts * seen
    sums = shifted(sums, counts * before if before != 0 else 0, -1)
    # The division is a multiplication by a reciprocal of 31 bits.
    bits = 32 - (counts - 1).unary("clz")
    multiplier = ((x.like((1 << 30) + 1, i64) << bits.cast(i64)) / counts.cast(i64)).cast(i32)
    mean = sums.apply(ops.Requantize(Rounding.SINGLE, i32), multiplier, bits + 30)
    return shifted(mean, after, +1).clamp(*integer_range(x.dtype)).cast(x.dtype)


def _reduce(combine: Combiner, site: Site, x: Tensor) -> Tensor:
    return x.reduce(combine, [site.axis(x)])


operator("reduce_all", _REDUCTION, "i1")(partial(_reduce, "min"))
operator("reduce_any", _REDUCTION, "i1")(partial(_reduce, "max"))
operator("reduce_product", _REDUCTION, FLOATS)(partial(_reduce, "mul"))
operator("reduce_sum", _REDUCTION, NUMBERS)(partial(_reduce, "add"))


@operator("reduce_max", _REDUCTION, f"{INTEGERS} {FLOATS}")
def reduce_max(site: Site, x: Tensor) -> Tensor:
    return extreme(site, x, partial(_reduce, "max", site))


@operator("reduce_min", _REDUCTION, f"{INTEGERS} {FLOATS}")
def reduce_min(site: Site, x: Tensor) -> Tensor:
    return -reduce_max(site, -x) if ignores_nans(site, x) else _reduce("min", site, x)


@operator("argmax", "T:r -> O:r-1", pairs(_POOLED, "i32 i64"))
def argmax(site: Site, x: Tensor) -> Tensor:
    axis = site.axis(x)
    if ignores_nans(site, x):
        # Replacing a NaN is not enough: it would tie with a later minus infinity, and win.
        x = widened(x)
        x = x.compare("==", x.where(is_number(x), -np.inf).reduce("max", [axis])).cast(u8)
    if is_float(site.result_dtype):
        raise invalid(f"positions cannot be {site.result_element}")
    return x.apply(ops.ArgReduce("max", axis)).squeeze(axis).cast(site.result_dtype)


def _expect_powers_of_two(site: Site, x: Tensor) -> None:
    for extent in x.shape[1:]:
        divides = extent != 0 and dims.equals(_LARGEST_POWER_OF_TWO % extent, 0)
        site.require(divides, because=f"a transform's extent of {extent} must be a power of two")


def _transform_columns(real: Tensor, imaginary: Tensor) -> list[Tensor]:
    parts = real.transpose(0, 2, 1).apply_many(ops.Fourier(), imaginary.transpose(0, 2, 1))
    return [part.transpose(0, 2, 1) for part in parts]


@operator("fft2d", "T:3 T:3 -> T:3 T:3", "f32")
def fft2d(site: Site, real: Tensor, imaginary: Tensor) -> list[Tensor]:
    order = -1 if site.flag("inverse") else 1
    first, second = (real, imaginary)[::order]
    rows = first.apply_many(ops.Fourier(), second)
    _expect_powers_of_two(site, rows[0])
    return _transform_columns(*rows)[::order]


@operator("rfft2d", "T:3 -> T:3 T:3", "f32")
def rfft2d(site: Site, real: Tensor) -> list[Tensor]:
    _expect_powers_of_two(site, real)
    rows = real.apply_many(ops.Fourier(), real.like(0).broadcast_to(*real.shape))
    _, height, width = real.shape
    halves = (part.slice(2, 0, width // 2 + 1) for part in rows)
    cosines, sines = _transform_columns(*halves)

    # A frequency that is its own mirror image has no imaginary part, not even a rounding error.
    def is_mirrored(count: Dim, extent: Dim) -> Tensor:
        return (real.iota(count) * 2).binary("rem", extent).compare("==", 0)

    is_real = is_mirrored(height, height).unsqueeze(1) & is_mirrored(width // 2 + 1, width)
    return [cosines, sines.where(~is_real, 0)]
