"""Turns operators as MLIR wrote them before TOSA 1.0 into today's.

Zero points, shapes and multipliers were attributes and are now operands; a permutation went the
other way.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from ranvier import ops
from ranvier.formats.tosa.elements import bits_of, dtype_of, sign_extended
from ranvier.formats.tosa.operators.layout import pad
from ranvier.formats.tosa.operators.table import STORED, Site, invalid, operator, pairs
from ranvier.formats.tosa.program import Block, Name, Operation, Type
from ranvier.graph.types import i32, i64, is_float, is_integer
from ranvier.ops.tensor import Tensor

PAD_BY_TENSOR = "pad (before 1.0)"
TRANSPOSE_BY_TENSOR = "transpose (before 1.0)"

# Some releases of MLIR print this in place of -1.
_DYNAMIC = -(1 << 63)
_RENAMED = {"div": "intdiv", "int_div": "intdiv", "reduce_prod": "reduce_product"}
_CONVOLUTIONS = ("conv2d", "conv3d", "depthwise_conv2d", "transpose_conv2d", "fully_connected")
# How many operands each operator had, and its zero points with the operands that they belong to.
_ZERO_POINTS = {
    **dict.fromkeys(_CONVOLUTIONS, (3, {"input_zp": 0, "weight_zp": 1})),
    "matmul": (2, {"a_zp": 0, "b_zp": 1}),
    "avg_pool2d": (1, {"input_zp": 0, "output_zp": 0}),
    "negate": (1, {"input_zp": 0, "output_zp": 0}),
}
_SHAPES = {
    "reshape": ("new_shape",),
    "slice": ("start", "size"),
    "tile": ("multiples",),
    "resize": ("scale", "offset", "border"),
}


def upgraded(block: Block) -> Block:
    """The block in TOSA 1.0's form: the very same object, if it has that already."""
    operations, is_old = [], False
    for operation in block.operations:
        regions = tuple(map(upgraded, operation.regions))
        if regions != operation.regions:
            newer: Operation | None = replace(operation, regions=regions)
        else:
            newer = _upgrade(operation)
        is_old = is_old or newer is not None
        operations.append(newer or operation)
    return Block(block.parameters, tuple(operations), block.results) if is_old else block


def _upgrade(operation: Operation) -> Operation | None:
    """The operation in TOSA 1.0's form, or None if it has that already."""
    kind, count, given = operation.kind, len(operation.operands), operation.attributes
    if kind in _RENAMED:
        return replace(operation, kind=_RENAMED[kind])
    if kind in ("const", "const_shape") and "value" in given:
        return replace(operation, attributes={"values": given["value"]})
    if not count or len(operation.results) != 1:
        return None
    if kind in _ZERO_POINTS and count == _ZERO_POINTS[kind][0]:
        owners = _ZERO_POINTS[kind][1].items()
        return _extended(operation, *(_zero_point(operation, *owner) for owner in owners))
    if kind in _SHAPES and count == 1 and _SHAPES[kind][0] in given:
        return _extended(operation, *(_operand(operation, name, "shape") for name in _SHAPES[kind]))
    if kind == "mul" and count == 2:
        return _extended(operation, _operand(operation, "shift", "i8", default=0))
    if kind == "clamp" and "min_val" not in given and given.keys() & {"min_int", "min_fp"}:
        suffix = "fp" if is_float(dtype_of(operation.operands[0].type.element)) else "int"
        bounds = {f"{end}_val": given.get(f"{end}_{suffix}") for end in ("min", "max")}
        return replace(operation, attributes=given | bounds)
    if kind == "rescale" and count in (1, 3) and "input_zp" in given:
        return _rescale(operation)
    if kind == "pad" and count in (2, 3):
        return _pad(operation)
    if kind == "transpose" and count == 2:
        return replace(operation, kind=TRANSPOSE_BY_TENSOR)
    return operation if operation.spellings.get("kernel", "").startswith("[") else None


def _extended(operation: Operation, *operands: Name) -> Operation:
    return replace(operation, operands=operation.operands + operands)


def _constant(values: Any, element: str, name: str, operation: Operation) -> Name:
    if isinstance(values, np.ndarray) and is_integer(values.dtype):
        values = values.ravel().tolist()
    values = values if isinstance(values, list) else [values]
    limit = 1 << min(bits_of(element), 63)
    if not all(type(value) is int and -limit <= value < limit for value in values):
        raise invalid(f"{name} must be integers of type {element}", where=operation.origin)
    array = np.array([-1 if value == _DYNAMIC else value for value in values], i64)
    dtype = dtype_of(element)
    contents = array.astype(dtype) if is_float(dtype) else sign_extended(array, element)
    return Name(name, Type(element, contents.shape), contents)


def _operand(operation: Operation, name: str, element: str, default: int | None = None) -> Name:
    return _constant(operation.attributes.get(name, default), element, name, operation)


def _zero_point(operation: Operation, name: str, owner: int) -> Name:
    info = operation.attributes.get("quantization_info")
    fields = info if isinstance(info, dict) else operation.attributes
    value = fields.get(name, fields.get(name.replace("input", "input1"), 0))
    return _constant(value, operation.operands[owner].type.element, name, operation)


def _rescale(operation: Operation) -> Operation:
    given = operation.attributes
    if len(operation.operands) == 1:
        element = "i16" if given.get("scale32") is False else "i32"
        factors = _operand(operation, "multiplier", element), _operand(operation, "shift", "i8")
        operation = _extended(operation, *factors)
    # A 16-bit multiplier always rounded once, whatever the attribute said.
    is_double = given.get("double_round") is True and given.get("scale32") is True
    mode = {"rounding_mode": "DOUBLE_ROUND" if is_double else "SINGLE_ROUND"}
    return _extended(
        replace(operation, attributes=mode | given),
        _operand(operation, "input_zp", operation.operands[0].type.element),
        _operand(operation, "output_zp", operation.results[0].type.element),
    )


def _pad(operation: Operation) -> Operation | None:
    _, padding, *fill = operation.operands
    if fill and padding.type.element == "shape" and fill[0].type.shape != ():
        return None
    if not fill:
        operation = _extended(operation, _zero_point(operation, "input_zp", 0))
    return replace(operation, kind=PAD_BY_TENSOR)


@operator(PAD_BY_TENSOR, "T:r I:* T:* -> T:r", pairs(STORED, "i32 i64 shape"))
def _pad_by_tensor(site: Site, x: Tensor, padding: Tensor, fill: Tensor) -> Tensor:
    site.equal(padding.type.size, 2 * x.rank, because="each axis has two widths of padding")
    return pad(site, x, padding, fill)


@operator(TRANSPOSE_BY_TENSOR, "T:r I:1 -> T:r", pairs(STORED, "i32 i64"))
def _transpose_by_tensor(site: Site, x: Tensor, order: Tensor) -> Tensor:
    site.equal(order.shape[0], x.rank, because="a permutation lists each axis")
    order.type.expect_dtype(i32, i64)
    return x.apply(ops.Transpose(tuple(site.builder.static(order.value, "a permutation").tolist())))
