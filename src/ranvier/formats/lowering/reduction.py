"""Sums, means and their kin along axes."""

from __future__ import annotations

from collections.abc import Sequence

from ranvier.formats.lowering.quantization import (
    Encoding,
    affine,
    is_quantized,
    multiply_shift,
    split_multiplier,
)
from ranvier.graph import dims
from ranvier.graph.dims import Dim
from ranvier.graph.types import f32, i32, i64, is_float
from ranvier.ops.tensor import Tensor


def mean(x: Tensor, axes: Sequence[int], keep: bool, output: Encoding) -> Tensor:
    """Plain integers truncate."""
    count = _count(x, axes)
    if not is_quantized(x):
        wide = i64 if not is_float(x.dtype) else f32 if x.dtype.itemsize < 4 else x.dtype
        return (x.cast(wide).reduce("add", axes, keep) / count).cast(x.dtype)
    multiplier, shift = split_multiplier(affine(x)[0] / affine(output)[0])
    # The division goes into the multiplier, which is first raised as far as it safely can be.
    divisor = x.like(count, i64)
    raised = (63 - divisor.unary("clz")).clamp(0, min(32, 62 - int(shift)))
    divided = (x.like(multiplier, i64) << raised) / divisor
    total = _centered_sum(x, axes, keep)
    return multiply_shift(total, divided.cast(i32), raised.cast(i32) + shift, output)


def _count(x: Tensor, axes: Sequence[int]) -> Dim:
    return dims.product(x.shape[axis] for axis in {x.axis(axis) for axis in axes})


def _centered_sum(x: Tensor, axes: Sequence[int], keep: bool) -> Tensor:
    total, offset = x.cast(i32).reduce("add", axes, keep), affine(x)[1] * _count(x, axes)
    return total if offset == 0 else total - x.like(offset, i64).cast(i32)
