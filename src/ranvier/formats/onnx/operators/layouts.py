"""ONNX Runtime's layers for images in other layouts: channels last, and channels in blocks.

Each is the standard operator between two changes of layout, which the rewrites then cancel.
"""

from __future__ import annotations

from functools import cache
from typing import Any, cast

import numpy as np

from ranvier.formats.onnx.operator import OnnxOperator, at_least, lowers
from ranvier.formats.onnx.operators.windows import channels_first, channels_last
from ranvier.formats.recipes.movement import pad_axis
from ranvier.graph import dims
from ranvier.graph.errors import UnsupportedError
from ranvier.graph.types import f32
from ranvier.ops.tensor import Tensor

_DOMAIN = "com.microsoft."
_BLOCKED = "com.microsoft.nchwc."
_POOLS = "MaxPool", "AveragePool", "GlobalMaxPool", "GlobalAveragePool"
# As NumPy's releases name them. ONNX Runtime has blocks of 16 with these, and otherwise of 8.
_WIDE_VECTORS = {"AVX512F", "X86_V4", "ASIMD"}


@lowers(_DOMAIN + "NhwcConv", ranks=[at_least(3), at_least(3)])
def convolution(op: OnnxOperator) -> Tensor:
    x, weights = channels_first(op[0]), channels_first(op[1])
    return channels_last(op.lower_as("Conv", x, weights, op.optional(2)))


@lowers(_DOMAIN + "QLinearConv", ranks=[at_least(3)])
def quantized_convolution(op: OnnxOperator) -> Tensor:
    if not op.flag("channels_last"):
        return op.lower_as("QLinearConv", *op.operands)
    return channels_last(op.lower_as("QLinearConv", channels_first(op[0]), *op.operands[1:]))


@lowers(_DOMAIN + "NhwcMaxPool", ranks=[at_least(3)])
def max_pool(op: OnnxOperator) -> Tensor:
    return channels_last(op.lower_as("MaxPool", channels_first(op[0])))


@cache
def _block() -> int:
    """The channels in a block. A file does not say: it is meant for the machine that saved it."""
    # Only later releases of NumPy declare `mode` in their types.
    vectors = cast("Any", np.show_config)(mode="dicts")["SIMD Extensions"]
    return 16 if _WIDE_VECTORS & {*vectors.get("baseline", ()), *vectors.get("found", ())} else 8


def _blocks_in(channels: dims.Dim) -> dims.Dim:
    if isinstance(channels, int) and channels % _block():
        raise _from_another_machine()
    return channels // _block()


def _from_another_machine() -> UnsupportedError:
    return UnsupportedError(
        f"ONNX Runtime saved this model for a processor without blocks of {_block()} channels",
        remedy="use the original model, or save it at the level ORT_ENABLE_EXTENDED",
    )


def _unblocked(x: Tensor) -> Tensor:
    """A blocked image claims the shape NCHW, but is stored in the order N, C / c, H, W, c."""
    batch, channels, height, width = x.type.expect_rank(4)
    stored = x.reshape(batch, _blocks_in(channels), height, width, _block())
    return channels_first(stored.move_axis(1, 3).reshape(batch, height, width, channels))


def _blocked(x: Tensor) -> Tensor:
    batch, channels, height, width = x.shape
    split = channels_last(x).reshape(batch, height, width, _blocks_in(channels), _block())
    return split.move_axis(3, 1).reshape(*x.shape)


@lowers(_BLOCKED + "ReorderInput", ranks=[4])
def into_blocks(op: OnnxOperator) -> Tensor:
    x = channels_first(op[0]) if op.flag("channels_last") else op[0]
    spare = dims.ceil_divide(x.shape[1], _block()) * _block() - x.shape[1]
    return _blocked(pad_axis(x, 1, 0, spare))


@lowers(_BLOCKED + "ReorderOutput", ranks=[4])
def out_of_blocks(op: OnnxOperator) -> Tensor:
    channels, stored = op.integer("channels"), op[0].shape[1]
    if isinstance(stored, int) and stored - channels >= _block():
        raise _from_another_machine()
    x = _unblocked(op[0]).slice(1, 0, channels)
    return channels_last(x) if op.flag("channels_last") else x


@lowers(_BLOCKED + "Conv", ranks=[4, 4])
def blocked_convolution(op: OnnxOperator) -> Tensor:
    """Weights have a block of outputs last, and before it a block of inputs if they fill one."""
    outputs, inputs, height, width = op[1].shape
    is_narrow = isinstance(inputs, int) and inputs < _block()
    groups = (inputs, height, width, 1) if is_narrow else (_blocks_in(inputs), height, width, -1)
    stored = op[1].reshape(_blocks_in(outputs), *groups, _block())
    weights = stored.transpose(0, 5, 1, 4, 2, 3).reshape(*op[1].shape)
    # The first layer reads the picture as it is.
    x = op[0] if is_narrow and op.integer("group", 1) == 1 else _unblocked(op[0])
    addend = _unblocked(op[3]) if op.optional(3) else None
    return _blocked(op.lower_as(_DOMAIN + "FusedConv", x, weights, op.optional(2), addend))


@lowers(*(_BLOCKED + name for name in _POOLS), ranks=[4])
def blocked_pool(op: OnnxOperator) -> Tensor:
    return _blocked(op.lower_as(op.name.removeprefix(_BLOCKED), _unblocked(op[0])))


@lowers(_BLOCKED + "Upsample", ranks=[4])
def blocked_upsample(op: OnnxOperator) -> Tensor:
    scales = op.constant(op.several("scales", int), f32)
    rule = op.choice("coordinate_transformation_mode", "asymmetric", "half_pixel", "align_corners")
    # Nearest neighbours are repeated, whatever the rule.
    rule = rule if op.choice("mode", "nearest", "linear") == "linear" else "asymmetric"
    attributes = {"coordinate_transformation_mode": rule, "nearest_mode": "floor"}
    operands = (scales,) if op.opset < 11 else (None, scales)
    return _blocked(op.lower_as("Resize", _unblocked(op[0]), *operands, **attributes))
