"""Finds how a group walks its tensors, so that a pipeline can run it a few rows at a time."""

from __future__ import annotations

from ranvier import ops
from ranvier.graph import dims
from ranvier.graph.dims import Dim
from ranvier.graph.ir import Value
from ranvier.schedule.backend import Operands
from ranvier.schedule.statements import Band
from ranvier.schedule.views import View, Windows, dense_strides


def image_band(operands: Operands, x: Value, result: View, work: Dim, tile: int) -> Band | None:
    """None unless a layer reads rows of one stored image as `x`, and writes rows of another."""
    fusion, reshape = operands.fusion, x.produced_by(ops.Reshape)
    windows = (reshape.inputs[0] if reshape else x).produced_by(Windows)
    if not windows or x in fusion.copies or result.base is None:
        return None
    if not _is_image(fusion.view(windows.inputs[0])) or not _is_image(result):
        return None
    _, height, width, channels = result.shape
    if height == 1 or (result.strides[2] != channels and width != 1):
        return None
    window, itemsize = windows.op.window, result.base.dtype.itemsize
    return Band(
        rows=height,
        work=work,
        tile=tile,
        source=operands.start(fusion.view(x)),
        stride=window.stride[0],
        reach=(windows.op.size[0] - 1) * window.dilation[0] + 1,
        result=operands.start(result),
        pitch=result.strides[1] * itemsize,
        length=width * channels * itemsize,
    )


def stack_band(operands: Operands, x: View, result: View, work: Dim) -> Band | None:
    """For a task that takes a stack of matrices one by one."""
    if result.base is None or not result.is_whole:
        return None
    nbytes = dims.product(result.shape[-2:]) * result.base.dtype.itemsize
    return Band(
        rows=dims.product(result.shape[:-2]),
        work=work,
        tile=1,
        source=operands.start(x) if x.is_whole else None,
        stride=1,
        reach=1,
        result=operands.start(result),
        pitch=nbytes,
        length=nbytes,
        stacked=True,
    )


def _is_image(view: View) -> bool:
    """Whether the view is a stored image, or a rectangle in one."""
    if view.base is None or not view.is_plain or len(view.shape) != 4:
        return False
    return view.base.shape[0] == 1 and view.strides == dense_strides(view.base.shape)
