"""ONNX Runtime's operators on weights that are quantized in blocks."""

from __future__ import annotations

import numpy as np

from ranvier.formats.onnx.operator import OnnxOperator, at_least, lowers
from ranvier.formats.onnx.operators.casts import bits_of, unpacked
from ranvier.formats.onnx.operators.linear import multiply
from ranvier.formats.recipes.indexing import wrap_negative
from ranvier.formats.recipes.packed import PackedMatrix, gather_packed, unpack
from ranvier.graph import dims
from ranvier.graph.dims import Dim
from ranvier.graph.errors import UnsupportedError
from ranvier.graph.types import f32, i32, is_float, u8
from ranvier.ops.tensor import Tensor

_INT8_ACCURACY = 4
# With any other, ONNX Runtime computes in floats whatever the accuracy level.
_NARROWED_BLOCKS = (16, 32, 64, 128, 256)


def _bits(op: OnnxOperator) -> int:
    if (bits := op.integer("bits", 4)) not in (2, 4, 8):
        raise UnsupportedError(
            f"the weights have {bits} bits, but must have 2, 4 or 8",
            remedy="quantize the model again",
        )
    return bits


@lowers("com.microsoft.MatMulNBits", ranks=[at_least(1)])
def block_quantized_product(op: OnnxOperator) -> Tensor:
    x, bias, level = op[0], op.optional(5), op.integer("accuracy_level", 0)
    if op.flag("weight_prepacked"):
        raise UnsupportedError(
            "its weights were packed for a GPU", remedy="export the model for the CPU"
        )
    op.require(is_float(x.dtype), because=f"the input must be of floats, not {x.dtype}")
    op.require(op.integer("N") >= 0, because="N cannot be negative")
    because = "the input's features must be those of the weights"
    op.builder.facts.equal(x.shape[-1], op.integer("K"), because=because)
    if op[1].type.size == 0:
        # This is how a model leaves a projection out.
        op.no_effect("bits", "block_size", 2, 3, 4)
        sums = x.like(0, f32).broadcast_to(*x.shape[:-1], op.integer("N"))
    elif groups := op.optional(4):
        sums = _grouped_product(x, _matrix(op), groups)
    else:
        matrix = _matrix(op)
        is_integral = matrix.zero_points is None or matrix.zero_points.dtype == u8
        narrows = level == _INT8_ACCURACY and is_integral and matrix.block in _NARROWED_BLOCKS
        sums = matrix.multiply(x, narrows)
    return (sums + bias.cast(f32) if bias else sums).cast(x.dtype)


def _matrix(op: OnnxOperator) -> PackedMatrix:
    bits, block, columns = _bits(op), op.integer("block_size"), op.integer("N")
    op.require(block >= 1 and block * bits % 8 == 0, because="a block must be of whole bytes")
    blocks, zeros = dims.ceil_divide(op.integer("K"), block), op.optional(3)
    if zeros and zeros.dtype == u8:
        zeros = unpack(zeros.reshape(columns, dims.ceil_divide(blocks * bits, 8)), bits, blocks)
    elif zeros:
        zeros = zeros.reshape(columns, blocks).cast(f32)
    codes = op[1].reshape(columns, blocks, block * bits // 8)
    return PackedMatrix(codes, op[2].reshape(columns, blocks).cast(f32), zeros, bits, block)


def _grouped_product(x: Tensor, matrix: PackedMatrix, groups: Tensor) -> Tensor:
    """`groups` says which block's scale each feature takes."""
    depth, (columns, blocks) = x.shape[-1], matrix.scales.shape
    groups = groups.reshape(-1).slice(0, 0, depth)
    fields = unpack(matrix.codes, matrix.bits).reshape(columns, blocks * matrix.block)
    fields = fields.slice(1, 0, depth)
    if (numbers := groups.constant) is not None:
        order = np.argsort(numbers, kind="stable")
        if (numbers[order] == np.arange(len(order)) // matrix.block).all():
            if (numbers == numbers[order]).all():
                return matrix.multiply(x)
            # Sorted by group, the features lie in plain blocks.
            in_order = PackedMatrix.of_fields(fields.gather(order, 1), *matrix[1:])
            return in_order.multiply(x.gather(order, -1))
    zeros = matrix.zero_points
    centres = zeros.gather(groups, 1).cast(f32) if zeros else 1 << matrix.bits - 1
    weights = (fields.cast(f32) - centres) * matrix.scales.gather(groups, 1)
    return multiply(x.cast(f32), weights.transpose(1, 0))


@lowers("com.microsoft.GatherBlockQuantized", ranks=[at_least(1)])
def block_quantized_gather(op: OnnxOperator) -> Tensor:
    """Only what is picked is unpacked. A position out of range gives zeros."""
    table, scales, zeros = op[0], op[2], op.optional(3)
    axis = table.axis(op.integer("gather_axis", 0))
    blocked = table.axis(op.integer("quantize_axis", 1))
    op.require(scales.rank == table.rank, because="the scales must have the rank of the table")
    op.no_effect("bits")  # Only uint8 leaves the width open.
    bits = _bits(op) if table.dtype == u8 else 8
    op.require(bits == 8 or axis < table.rank - 1, because="the packed axis cannot be gathered")
    shape = (*table.shape[:-1], table.shape[-1] * (8 // bits))
    block: Dim = op.integer("block_size", 128) or shape[blocked]
    op.require(block >= 1, because="a block cannot be empty")
    block = dims.minimum(block, dims.maximum(shape[blocked], 1))
    because = "each block needs a scale"
    op.builder.facts.equal(
        scales.shape[blocked], dims.ceil_divide(shape[blocked], block), because=because
    )
    wanted = wrap_negative(op[1], shape[axis])
    is_inside = wanted.compare(">=", 0) & wanted.compare("<", shape[axis])
    indices = wanted.where(is_inside, 0).cast(i32)

    def picked(parameter: Tensor, bits: int = 8) -> Tensor:
        """A scale or a zero point for each element of the result."""
        rows = indices / block if axis == blocked else indices
        found = parameter.gather(rows * 0 if parameter.shape[axis] == 1 else rows, axis)
        found = unpack(found, bits, scales.shape[-1]) if bits < 8 else unpacked(found)
        if axis == blocked:
            return found.cast(f32)
        along = blocked + (indices.rank - 1) * (blocked > axis)
        return _repeated(found.cast(f32), along, block).slice(along, 0, shape[blocked])

    rows = gather_packed(unpacked(table), min(bits_of(table.dtype), 8), indices, axis)
    steps = unpack(rows, bits).cast(f32)
    centres = picked(zeros, bits) if zeros else (1 << bits - 1) * (table.dtype == u8)
    is_inside = is_inside.reshape(*indices.shape, *[1] * (table.rank - 1 - axis))
    return ((steps - centres) * picked(scales)).where(is_inside, 0).cast(scales.dtype)


def _repeated(x: Tensor, axis: int, times: Dim) -> Tensor:
    before, count, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    spread = x.unsqueeze(axis + 1).broadcast_to(*before, count, times, *after)
    return spread.reshape(*before, count * times, *after)
