"""Padding schemes for sliding windows."""

from __future__ import annotations

from ranvier.graph import dims
from ranvier.graph.dims import Dim
from ranvier.graph.errors import ShapeError
from ranvier.graph.limits import check_tensor_size
from ranvier.ops import Window
from ranvier.ops.tensor import Tensor


def same_padding(extent: Dim, size: Dim, stride: int, dilation: int = 1) -> tuple[Dim, Dim]:
    """What gives `ceil(extent / stride)` positions. An odd element goes after."""
    if stride < 1 or dilation < 1:
        raise ShapeError("strides and dilations start at 1")
    reach = (size - 1) * dilation + 1
    total = dims.maximum((dims.ceil_divide(extent, stride) - 1) * stride + reach - extent, 0)
    return total // 2, total - total // 2


def window(
    image: Tensor,
    size: tuple[Dim, Dim],
    stride: tuple[int, int],
    dilation: tuple[int, int] = (1, 1),
    *,
    same: bool,
) -> Window:
    """The window of SAME or VALID padding over an NHWC image."""
    if not same:
        return Window(stride, dilation)
    extents = image.type.expect_rank(4)[1:3]
    rows, columns = map(same_padding, extents, size, stride, dilation)
    return Window(stride, dilation, (rows, columns))


def check_padding(image: Tensor, window: Window) -> None:
    """Devices may store the padded image, so it is under the same limit as any tensor."""
    n, height, width, channels = image.type.expect_rank(4)
    rows, columns = map(sum, window.padding)
    padded = n, height + rows, width + columns, channels
    least = [dims.range_of(extent)[0] for extent in padded]
    check_tensor_size(least, image.dtype.itemsize, "a padded image")
