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
from ranvier.formats.tosa.module import Block, Listed, Name, Operation, Type, invalid
from ranvier.formats.tosa.operators.layout import pad
from ranvier.formats.tosa.operators.signatures import STORED, pairs
from ranvier.formats.tosa.operators.table import TosaOperator, operator
from ranvier.graph.types import i32, i64, is_float, is_integer
from ranvier.ops.tensor import Tensor

PAD_BY_TENSOR = "pad (before 1.0)"
TRANSPOSE_BY_TENSOR = "transpose (before 1.0)"

# Some releases of MLIR print this in place of -1.
_DYNAMIC = -(1 << 63)
BROADCASTING = (
    "add", "arithmetic_right_shift", "bitwise_and", "bitwise_or", "bitwise_xor", "equal", "greater",
    "greater_equal", "intdiv", "logical_and", "logical_left_shift", "logical_or",
    "logical_right_shift", "logical_xor", "maximum", "minimum", "mul", "pow", "select", "sub",
)  # fmt: skip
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


def broadcast_operands(operation: Operation) -> tuple[Name, ...]:
    """All but the shift of a product."""
    return operation.operands[:2] if operation.kind == "mul" else operation.operands


def broadcasts_ranks(block: Block) -> bool:
    """Whether operands of different ranks are what shows the block to be from before 1.0.

    Since 1.0 that is a mistake. So it counts only with a result that has the greater rank, and in
    a block with none of the shape operands that came with 1.0.
    """
    found = False
    for operation in block.walk():
        if any(name.type.element == "shape" for name in operation.results):
            return False
        if operation.kind in BROADCASTING and operation.results:
            operands = broadcast_operands(operation)
            ranks = {len(x.type.shape) for x in operands if x.type.shape is not None}
            found |= len(ranks) > 1 and len(operation.results[0].type.shape or ()) == max(ranks)
    return found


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
        return _without(operation, "value", values=given["value"])
    if not count or len(operation.results) != 1:
        return None
    if kind in _ZERO_POINTS and count == _ZERO_POINTS[kind][0]:
        return _with_zero_points(operation, _ZERO_POINTS[kind][1])
    if kind in _SHAPES and count == 1 and _SHAPES[kind][0] in given:
        return _moved(operation, **dict.fromkeys(_SHAPES[kind], "shape"))
    if kind == "mul" and count == 2:
        return _moved(replace(operation, attributes={"shift": 0} | given), shift="i8")
    if kind == "clamp" and "min_val" not in given and given.keys() & {"min_int", "min_fp"}:
        suffix = "fp" if is_float(dtype_of(operation.operands[0].type.element)) else "int"
        bounds = {f"{end}_val": given.get(f"{end}_{suffix}") for end in ("min", "max")}
        return _without(operation, "min_int", "max_int", "min_fp", "max_fp", **bounds)
    if kind == "rescale" and count in (1, 3) and "input_zp" in given:
        return _rescale(operation)
    if kind == "pad" and count in (2, 3):
        return _pad(operation)
    if kind == "transpose" and count == 2:
        return replace(operation, kind=TRANSPOSE_BY_TENSOR)
    return operation if isinstance(given.get("kernel"), Listed) else None


def _without(operation: Operation, *names: str, **added: Any) -> Operation:
    """Attributes that have been turned into something else go, and lowering refuses the rest."""
    kept = {name: value for name, value in operation.attributes.items() if name not in names}
    return replace(operation, attributes=added | kept)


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


def _moved(operation: Operation, **elements: str) -> Operation:
    """The operation with these attributes as further operands, of these element types."""
    given = operation.attributes
    operands = (_constant(given.get(name), e, name, operation) for name, e in elements.items())
    return _extended(_without(operation, *elements), *operands)


def _with_zero_points(operation: Operation, owners: dict[str, int]) -> Operation:
    given = operation.attributes
    if isinstance(info := given.get("quantization_info"), dict):
        operation = _without(operation, "quantization_info", **info)
    if "input1_zp" in given:
        operation = _without(operation, "input1_zp", input_zp=given["input1_zp"])
    if operation.kind == "transpose_conv2d" and given.get("dilation") == [1, 1]:
        operation = _without(operation, "dilation")
    elements = {name: operation.operands[owner].type.element for name, owner in owners.items()}
    return _moved(_without(operation, **dict.fromkeys(owners, 0)), **elements)


def _rescale(operation: Operation) -> Operation:
    given = operation.attributes
    if len(operation.operands) == 1:
        element = "i16" if given.get("scale32") is False else "i32"
        operation = _moved(operation, multiplier=element, shift="i8")
    # A 16-bit multiplier always rounded once, whatever the attribute said.
    is_double = given.get("double_round") is True and given.get("scale32") is True
    mode = "DOUBLE_ROUND" if is_double else "SINGLE_ROUND"
    return _moved(
        _without(operation, "double_round", rounding_mode=mode),
        input_zp=operation.operands[0].type.element,
        output_zp=operation.results[0].type.element,
    )


def _pad(operation: Operation) -> Operation | None:
    _, padding, *fill = operation.operands
    if fill and padding.type.element == "shape" and fill[0].type.shape != ():
        return None
    if fill:  # The zero point was only the default for this operand.
        operation = _without(operation, "quantization_info", "input_zp")
    else:
        operation = _with_zero_points(operation, {"input_zp": 0})
    return replace(operation, kind=PAD_BY_TENSOR)


@operator(PAD_BY_TENSOR, "T:r I:* T:* -> T:r", pairs(STORED, "i32 i64 shape"))
def _pad_by_tensor(op: TosaOperator, x: Tensor, padding: Tensor, fill: Tensor) -> Tensor:
    op.equal(padding.type.size, 2 * x.rank, because="each axis has two widths of padding")
    return pad(op, x, padding, fill)


@operator(TRANSPOSE_BY_TENSOR, "T:r I:1 -> T:r", pairs(STORED, "i32 i64"))
def _transpose_by_tensor(op: TosaOperator, x: Tensor, order: Tensor) -> Tensor:
    op.equal(order.shape[0], x.rank, because="a permutation lists each axis")
    order.type.expect_dtype(i32, i64)
    return x.apply(ops.Transpose(tuple(op.builder.static(order.value, "a permutation").tolist())))
