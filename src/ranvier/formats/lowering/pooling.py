"""Pools over NHWC images. A quantized result keeps the input's encoding."""

from __future__ import annotations

from ranvier import ops
from ranvier.formats.lowering.quantization import UNBOUNDED, Bounds, activate
from ranvier.graph.types import f32, i32, is_float
from ranvier.ops import Window
from ranvier.ops.linear import NO_PADDING
from ranvier.ops.tensor import Tensor


def max_pool(
    x: Tensor, size: tuple[int, int], window: Window, activation: Bounds = UNBOUNDED
) -> Tensor:
    if _covers(x, size, window):
        pooled = x.reduce("max", (1, 2))
    else:
        pooled = x.apply(ops.Pool2d("max", size, window))
    return activate(pooled.quantized_as(x.quantization), activation)


def average_pool(
    x: Tensor, size: tuple[int, int], window: Window, activation: Bounds = UNBOUNDED
) -> Tensor:
    """Padding is not counted. Integers round halves away from zero."""
    wide = x.cast(i32 if not is_float(x.dtype) else f32 if x.dtype.itemsize < 4 else x.dtype)
    if _covers(x, size, window):
        total = wide.reduce("add", (1, 2))
    else:
        total = wide.apply(ops.Pool2d("add", size, window))
    count = _counts(x, total, size, window)
    if not is_float(x.dtype):
        total = total + total.unary("sign") * (count >> 1)
    mean = total / count.cast(total.dtype)
    return activate(mean.cast(x.dtype).quantized_as(x.quantization), activation)


def l2_pool(
    x: Tensor, size: tuple[int, int], window: Window, activation: Bounds = UNBOUNDED
) -> Tensor:
    wide = x.cast(f32)
    root = average_pool(wide * wide, size, window).unary("sqrt")
    return activate(root, activation).cast(x.dtype)


def _covers(x: Tensor, size: tuple[int, int], window: Window) -> bool:
    plain = window.padding == NO_PADDING and window.dilation == (1, 1)
    return plain and x.type.expect_rank(4)[1:3] == size and min(*window.stride, *size) >= 1


def _counts(x: Tensor, pooled: Tensor, size: tuple[int, int], window: Window) -> Tensor:
    """How many pixels of the image each window sees, as int32 that broadcast over the result."""

    def along(axis: int) -> Tensor:
        before, after = window.padding[axis]
        if before == after == 0:
            return x.like(size[axis], i32)
        starts = x.iota(pooled.shape[axis + 1]) * window.stride[axis] - before
        step = window.dilation[axis]
        # The taps that lie before the image, and those that lie before its end.
        outside = ((step - 1 - starts) / step).clamp(0, size[axis])
        reached = ((-starts + (x.shape[axis + 1] + step - 1)) / step).clamp(0, size[axis])
        return (reached - outside).reshape(starts.shape[0], *(1,) * (2 - axis))

    return along(0) * along(1)
