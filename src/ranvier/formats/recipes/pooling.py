"""Pools over NHWC images. A quantized result keeps the input's encoding."""

from __future__ import annotations

from typing import Literal

from ranvier import ops
from ranvier.formats.recipes.elementary import widened
from ranvier.formats.recipes.quantization import UNBOUNDED, Bounds, activate
from ranvier.formats.recipes.windows import check_padding
from ranvier.graph import dims
from ranvier.graph.dims import Dim
from ranvier.graph.types import f32, i32, is_float
from ranvier.ops import Window
from ranvier.ops.linear import NO_PADDING
from ranvier.ops.tensor import Tensor


def max_pool(
    x: Tensor, size: tuple[int, int], window: Window, activation: Bounds = UNBOUNDED
) -> Tensor:
    pooled = _pool(x, "max", *_trimmed(x, size, window))
    return activate(pooled.quantized_as(x.quantization), activation)


def average_pool(
    x: Tensor, size: tuple[int, int], window: Window, activation: Bounds = UNBOUNDED
) -> Tensor:
    """Padding is not counted. Integers round halves away from zero."""
    wide = widened(x) if is_float(x.dtype) else x.cast(i32)
    size, window = _trimmed(x, size, window)
    total = _pool(wide, "add", size, window)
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


def _pool(
    x: Tensor, combine: Literal["max", "add"], size: tuple[int, int], window: Window
) -> Tensor:
    if window.padding == NO_PADDING and window.dilation == (1, 1) and x.shape[1:3] == size:
        return x.reduce(combine, (1, 2))
    check_padding(x, window)
    return x.apply(ops.Pool2d(combine, size, window))


def _trimmed(x: Tensor, size: tuple[int, int], window: Window) -> tuple[tuple[int, int], Window]:
    """The same pool, less the rows and columns of its window that only ever see padding."""
    _, height, width, _ = x.type.expect_rank(4)
    positions = window.positions(x.builder.facts, (height, width), size)

    def along(axis: int) -> tuple[int, tuple[Dim, Dim]]:
        known = dims.static_shape((x.shape[axis + 1], positions[axis], *window.padding[axis]))
        if known is None or window.dilation[axis] != 1:
            return size[axis], window.padding[axis]
        extent, count, before, after = known
        leading = max(before - (count - 1) * window.stride[axis], 0)
        trailing = max(size[axis] - before - extent, 0)
        if leading + trailing >= size[axis]:
            return size[axis], window.padding[axis]
        return size[axis] - leading - trailing, (before - leading, after - trailing)

    (rows, row_padding), (columns, column_padding) = along(0), along(1)
    return (rows, columns), window._replace(padding=(row_padding, column_padding))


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
