"""Convolutions, pools, the fully connected layer and resizing."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from ranvier import ops
from ranvier.formats.nnapi.codes import OperationType as Op
from ranvier.formats.nnapi.operator import NnapiOperator, operation
from ranvier.formats.nnapi.signature import (
    BIAS,
    FLAG,
    FLOATS,
    IMAGE,
    INT,
    INTS,
    PER_CHANNEL,
    QUANTIZED,
    REAL,
    REALS,
    SAME,
    Form,
    Kind,
    Types,
    trailing,
)
from ranvier.formats.recipes import linear, pooling, resize, windows
from ranvier.formats.recipes.indexing import vector
from ranvier.formats.recipes.quantization import Bounds
from ranvier.formats.recipes.transposed import convolve_transposed
from ranvier.formats.recipes.volume import Slide
from ranvier.graph import dims
from ranvier.graph.dims import Dim
from ranvier.graph.types import f32, i32
from ranvier.ops import Window
from ranvier.ops.tensor import Tensor

_SAME_PADDING, _VALID_PADDING = 1, 2
_FILTER = Kind(lambda own: (own, *PER_CHANNEL) if own in QUANTIZED else (own,)).of_rank(4)
_WEIGHTED: Form = {"input": IMAGE, "filter": _FILTER, "bias": BIAS}
_EXPLICIT: Form = {f"padding_{side}": INT for side in ("left", "right", "top", "bottom")}
_IMPLICIT: Form = {"padding_scheme": INT}
_STRIDE: Form = {"stride_width": INT, "stride_height": INT}
_ACTIVATION: Form = {"activation": INT}
_LAYOUT: Form = {"nchw": FLAG}
_DILATION: Form = {"dilation_width": INT, "dilation_height": INT}


def _padded(before: Form, after: Form, *optional: Form) -> list[Form]:
    """The forms of an operation with a window: either kind of padding, then the strides."""
    paddings = (_IMPLICIT, _EXPLICIT)
    return [f for p in paddings for f in trailing(before | p | _STRIDE | after, *optional)]


def _is_same(op: NnapiOperator) -> bool:
    scheme = op.integer("padding_scheme")
    op.require(
        scheme in (_SAME_PADDING, _VALID_PADDING), because=f"{scheme} is not a padding's code"
    )
    return scheme == _SAME_PADDING


def _pair(op: NnapiOperator, name: str, default: int | None = None) -> tuple[int, int]:
    """An operation gives widths first, but a window takes heights first."""
    return op.positive(f"{name}_height", default), op.positive(f"{name}_width", default)


def _explicit_padding(op: NnapiOperator) -> tuple[tuple[int, int], tuple[int, int]]:
    left, right, top, bottom = map(op.integer, _EXPLICIT)
    return (top, bottom), (left, right)


def _window(op: NnapiOperator, image: Tensor, size: tuple[Dim, Dim]) -> Window:
    stride, dilation = _pair(op, "stride"), _pair(op, "dilation", default=1)
    if op.has("padding_scheme"):
        return windows.window(image, size, stride, dilation, same=_is_same(op))
    return Window(stride, dilation, _explicit_padding(op))


def _filter(op: NnapiOperator, channel_axis: int = 0) -> tuple[Tensor, tuple[Dim, Dim]]:
    """The weights, and their height and width."""
    weights = op.tensor("filter")
    axis = weights.quantization and weights.quantization.axis
    because = f"the filter's scales must be along dimension {channel_axis}, not {axis}"
    op.require(axis in (None, channel_axis), because=because)
    return weights, (weights.shape[1], weights.shape[2])


@operation(Op.CONV_2D, REALS, _padded(_WEIGHTED, _ACTIVATION, _LAYOUT, _DILATION))
@operation(Op.GROUPED_CONV_2D, REALS, _padded(_WEIGHTED, {"groups": INT} | _ACTIVATION | _LAYOUT))
def conv_2d(op: NnapiOperator) -> Tensor:
    x, (weights, size) = op.image(), _filter(op)
    product = ops.Conv2d(_window(op, x, size), op.positive("groups", default=1))
    bias = op.tensor("bias")
    return op.in_layout(linear.layer(product, x, weights, bias, op.output, op.activation))


@operation(
    Op.DEPTHWISE_CONV_2D,
    REALS,
    _padded(_WEIGHTED, {"depth_multiplier": INT} | _ACTIVATION, _LAYOUT, _DILATION),
)
def depthwise_conv_2d(op: NnapiOperator) -> Tensor:
    x, (weights, size) = op.image(), _filter(op, channel_axis=3)
    outputs = x.shape[3] * op.positive("depth_multiplier")
    because = "the filter must be (1, height, width, the input's channels times the multiplier)"
    op.builder.facts.same_shape(weights.shape, (1, *size, outputs), because=because)
    window, bias = _window(op, x, size), op.tensor("bias")
    result = linear.depthwise_conv2d(x, weights, bias, window, op.output, op.activation)
    return op.in_layout(result)


@operation(
    Op.TRANSPOSE_CONV_2D,
    REALS,
    [
        _WEIGHTED | padding | _STRIDE | _ACTIVATION | _LAYOUT
        for padding in ({"output_shape": INTS} | _IMPLICIT, _EXPLICIT)
    ],
)
def transpose_conv_2d(op: NnapiOperator) -> Tensor:
    x, (weights, size), strides = op.image(), _filter(op), _pair(op, "stride")
    if op.has("padding_scheme"):
        shape = op.sizes("output_shape", count=4)
        extents = shape[2:] if op.flag("nchw") else shape[1:3]
        crops = [_crop(*axis, _is_same(op)) for axis in zip(extents, size, strides, strict=True)]
    else:
        crops = list(_explicit_padding(op))
        op.require(min(crops[0][0], crops[1][0]) >= 0, because="padding cannot be negative")
    slides = [Slide(stride, 1, *crop) for stride, crop in zip(strides, crops, strict=True)]
    bias = op.tensor("bias")
    product = linear.with_zero_points(ops.Conv2d(), x, weights, bias)
    sums = convolve_transposed(x, weights, slides, product)
    return op.in_layout(linear.finish(sums, x, weights, bias, op.output, op.activation))


def _crop(extent: Dim, size: Dim, stride: int, is_same: bool) -> tuple[Dim, Dim]:
    """The padding of the convolution that would undo this one. It may end short of the extent."""
    if not is_same:
        return 0, 0
    before, _ = windows.same_padding(extent, size, stride)
    return before, (dims.ceil_divide(extent, stride) - 1) * stride + size - extent - before


@operation(
    Op.FULLY_CONNECTED,
    REALS,
    {"input": SAME.of_rank(2, 4), "weights": SAME.of_rank(2), "bias": BIAS} | _ACTIVATION,
)
def fully_connected(op: NnapiOperator) -> Tensor:
    x, weights, bias = map(op.tensor, ("input", "weights", "bias"))
    return linear.fully_connected(x, weights, bias, op.output, op.activation)


def _pool(
    code: Op, types: Types, pool: Callable[[Tensor, tuple[int, int], Window, Bounds], Tensor]
) -> None:
    after = {"filter_width": INT, "filter_height": INT} | _ACTIVATION

    @operation(code, types, _padded({"input": IMAGE}, after, _LAYOUT))
    def lower(op: NnapiOperator) -> Tensor:
        x, size = op.image(), _pair(op, "filter")
        window = _window(op, x, size)
        for extent, sides in zip(size, window.padding, strict=True):
            for side in sides:
                op.require(side < extent, because="a window cannot lie wholly in the padding")
        return op.in_layout(pool(x, size, window, op.activation))


_pool(Op.AVERAGE_POOL_2D, REALS, pooling.average_pool)
_pool(Op.MAX_POOL_2D, REALS, pooling.max_pool)
_pool(Op.L2_POOL_2D, FLOATS, pooling.l2_pool)


def _resize(
    code: Op, method: Callable[[Tensor, tuple[Dim, Dim], bool, bool], Tensor], layout: Form
) -> None:
    """`layout` is the flag where that must be given, and otherwise empty."""
    targets = {"output_width": INT, "output_height": INT}, {"x_scale": REAL, "y_scale": REAL}
    flags = _LAYOUT, {"align_corners": FLAG}, {"half_pixel_centers": FLAG}
    required = ({"input": IMAGE} | target | layout for target in targets)
    forms = [form for start in required for form in trailing(start, *flags)]

    @operation(code, REALS, forms)
    def lower(op: NnapiOperator) -> Tensor:
        x, corners, halves = op.image(), *map(op.flag, ("align_corners", "half_pixel_centers"))
        op.require(not (corners and halves), because="align_corners excludes half_pixel_centers")
        size: tuple[Dim, Dim]
        if op.has("output_width"):
            size = _pair(op, "output")
        else:
            scales = np.array([op.real("y_scale"), op.real("x_scale")])
            scaled = vector(x.like(0, f32), x.shape[1:3]) * scales
            height, width = op.builder.read_sizes(scaled.cast(i32).value, low=1)
            size = height, width
        return op.in_layout(method(x, size, corners, halves))


_resize(Op.RESIZE_BILINEAR, resize.bilinear, layout={})
_resize(Op.RESIZE_NEAREST_NEIGHBOR, resize.nearest, layout=_LAYOUT)
