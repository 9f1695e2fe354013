"""Finds how a launch walks its tensors, so that a pipeline can run it a few rows at a time."""

from __future__ import annotations

from ranvier import ops
from ranvier.backends.llvm.machine_ops import Gemm
from ranvier.graph import dims
from ranvier.graph.dims import Dim
from ranvier.graph.ir import Node
from ranvier.graph.op import Op
from ranvier.schedule.fusion import Fusion
from ranvier.schedule.statements import Band
from ranvier.schedule.views import View, Windows, dense_strides

# Those of the input and the result.
Slots = tuple[int, int]


def image_band(fusion: Fusion, layer: Node[Op], result: View, slots: Slots) -> Band | None:
    """None unless the layer reads rows of one stored image and writes rows of another."""
    x = layer.inputs[0]
    reshape = x.produced_by(ops.Reshape)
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
        work=width if isinstance(layer.op, Gemm) else 1,
        input_slot=slots[0],
        stride=window.stride[0],
        reach=(windows.op.size[0] - 1) * window.dilation[0] + 1,
        output_slot=slots[1],
        pitch=result.strides[1] * itemsize,
        length=width * channels * itemsize,
    )


def stack_band(x: View, result: View, slots: Slots, work: Dim) -> Band | None:
    """A launch that takes a stack of matrices one by one. Only a whole input has a slot."""
    if result.base is None or not _is_whole(result):
        return None
    nbytes = dims.product(result.shape[-2:]) * result.base.dtype.itemsize
    return Band(
        rows=dims.product(result.shape[:-2]),
        work=work,
        input_slot=slots[0] if _is_whole(x) else 0,
        stride=1,
        reach=1,
        output_slot=slots[1],
        pitch=nbytes,
        length=nbytes,
        stacked=True,
    )


def _is_whole(view: View) -> bool:
    base = view.base
    return base is not None and view.is_dense and base.type.size == dims.product(view.shape)


def _is_image(view: View) -> bool:
    """Whether the view is a stored image, or a rectangle in one."""
    if view.base is None or not view.is_plain or len(view.shape) != 4:
        return False
    return view.base.shape[0] == 1 and view.strides == dense_strides(view.base.shape)
