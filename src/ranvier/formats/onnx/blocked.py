"""Keeps weights packed where a model dequantizes them only to multiply by them or look rows up.

Each such float matrix is remembered with its integers and the axis along which its blocks run. If
all of its readers use those, the floats go as dead code before anything has worked them out.
"""

from __future__ import annotations

from ranvier.formats.onnx.operator import OnnxOperator
from ranvier.formats.recipes.blockwise import BlockedMatrix, Blocks
from ranvier.formats.recipes.indexing import wrap_negative
from ranvier.graph import dims
from ranvier.graph.types import f32, i8, is_float, u8
from ranvier.ops.tensor import Tensor


def remember(
    op: OnnxOperator, result: Tensor, steps: Tensor, bits: int, zero: Tensor | None
) -> None:
    """Note what a DequantizeLinear made its result of."""
    scale, block = op[1], op.integer("block_size", 0)
    is_constant = all(x.is_constant for x in (steps, scale, zero) if x)
    if steps.rank != 2 or not is_constant or steps.dtype not in (i8, u8) or steps.type.size == 0:
        return
    # Bytes with a scale for each channel are a QDQ model's, or else fastest as plain floats.
    if (bits == 8 and not block) or (zero and zero.type.size != scale.type.size):
        return
    for along in (0, 1):
        rows = steps.move_axis(along, 1)
        if scale.type.size == 1:
            blocks = Blocks.by_row(rows, scale.cast(f32), zero)
        elif (along == steps.axis(op.integer("axis", 1))) != bool(block):
            continue
        elif not block:
            blocks = Blocks.by_row(rows, scale.cast(f32), zero)
        elif scale.shape == _grid(steps, along, block):
            zeros = zero and zero.reshape(*scale.shape).move_axis(along, 1)
            blocks = Blocks.of(rows, (1, block), scale.move_axis(along, 1).cast(f32), zeros)
        else:
            continue
        op.scope.blocked[result.value, along] = BlockedMatrix(rows, bits, blocks)


def _grid(steps: Tensor, axis: int, block: int) -> dims.Shape:
    return steps.type.with_extent(axis, dims.ceil_divide(steps.shape[axis], block)).shape


def packed_product(op: OnnxOperator, x: Tensor, depth_axis: int) -> Tensor | None:
    """`x` times the second operand, if that is packed in blocks along this axis."""
    matrix = op.scope.blocked.get((op[1].value, depth_axis))
    if matrix is None or not is_float(x.dtype):
        return None
    because = "the input's features must be those of the weights"
    op.builder.facts.equal(x.shape[-1], matrix.steps.shape[1], because=because)
    return matrix.multiply(x)


def lower_on_blocks(op: OnnxOperator) -> list[Tensor] | None:
    """The results of a Gather or a Transpose whose first operand is packed."""
    first, blocked = op.given[0] if op.given else None, op.scope.blocked
    if not isinstance(first, Tensor) or op.name not in ("Gather", "Transpose"):
        return None
    known = {along: matrix for along in (0, 1) if (matrix := blocked.get((first.value, along)))}
    if known and op.name == "Transpose":
        (result,) = op.tensors()
        is_turned = op.several("perm", int, [1, 0]) == [1, 0]
        blocked.update({(result.value, along ^ is_turned): known[along] for along in known})
        return [result]
    if not known or 1 - (axis := first.axis(op.integer("axis", 0))) not in known:
        return None
    found = known[1 - axis].look_up(wrap_negative(op[1], op[0].shape[axis]))
    return [(found.move_axis(-1, 0) if axis else found).cast(first.dtype)]
