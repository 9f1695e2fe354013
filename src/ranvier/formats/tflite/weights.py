"""How a file says that a layer's weights are quantized: by channel, in blocks, or by name."""

from __future__ import annotations

import math

from ranvier.formats.recipes.blockwise import BlockedMatrix, Blocks
from ranvier.formats.recipes.packed import stays_packed
from ranvier.formats.recipes.quantization import channel_parameters
from ranvier.formats.tflite.operator import TfliteOperator, details_of
from ranvier.formats.tflite.reader import OMITTED, PACKED_TYPES
from ranvier.graph.errors import ModelError, UnsupportedError
from ranvier.graph.types import f32
from ranvier.ops.tensor import Tensor

_FOUR_AND_TWO_BITS = "cint2_fp32_int4_e8m0_drq"


def weights_of(op: TfliteOperator, position: int, output_axis: int) -> Tensor:
    """Only a scale for each output can be taken out of a sum of integers."""
    weights = op.input(position)
    axis = weights.quantization.axis if weights.quantization else None
    if axis is not None and axis != weights.axis(output_axis):
        raise UnsupportedError(
            f"the weights have their scales along axis {axis}, which is not that of the outputs",
            remedy=f"quantize them per tensor, or along axis {weights.axis(output_axis)}",
        )
    return weights


def bits_of(op: TfliteOperator, position: int) -> int:
    """How wide an operand of bytes is in the file."""
    declared = op.declared(position).type
    return PACKED_TYPES[declared][0] if declared in PACKED_TYPES else 8


def in_blocks(op: TfliteOperator, position: int) -> BlockedMatrix | None:
    """An operand that is a matrix quantized in blocks."""
    blocks = _blocks_of(op, position)
    return blocks and BlockedMatrix(op.input(position), bits_of(op, position), blocks)


def in_rows(op: TfliteOperator, position: int) -> BlockedMatrix | None:
    """An operand that is a packed constant matrix, with a scale for each row or for all."""
    matrix, bits = op.input(position), bits_of(op, position)
    quantization = matrix.quantization
    if matrix.rank != 2 or not stays_packed(matrix, bits) or not quantization or quantization.axis:
        return None
    scales, zero_points = (matrix.like(x, f32) for x in channel_parameters(matrix, 2))
    given = zero_points if any(quantization.zero_points) else None
    return BlockedMatrix(matrix, bits, Blocks.by_row(matrix, scales, given))


def _blocks_of(op: TfliteOperator, position: int) -> Blocks | None:
    declared = op.declared(position).blocks
    if declared is None:
        return None
    op.no_effect(details_of(position))
    matrix = op.input(position)
    rows, columns = matrix.type.expect_rank(2)
    shape = declared.shape or (1, declared.size)
    if len(shape) != 2 or min(shape) < 1:
        raise ModelError(f"{matrix.type} cannot be quantized in blocks of {list(shape)}")
    scales, zero_points = _parameter(op, declared.scales), None
    if declared.shape:
        if declared.zero_points != OMITTED:
            zero_points = _parameter(op, declared.zero_points)
        return Blocks.of(matrix, shape, scales, zero_points)
    # The older form has whole blocks, and a flat or shaped table with an entry for each.
    op.builder.facts.equal(columns % declared.size, 0, because="blocks must divide the rows")
    grid = rows, columns // declared.size
    # Its writers leave out the zero points' index, which then reads as 0.
    if declared.zero_points > 0:
        zero_points = _parameter(op, declared.zero_points).reshape(*grid)
    return Blocks.of(matrix, shape, scales.reshape(*grid), zero_points)


def _parameter(op: TfliteOperator, index: int) -> Tensor:
    found = op.frame.read(index) if 0 <= index < len(op.frame.graph.tensors) else None
    if not isinstance(found, Tensor):
        raise ModelError(f"tensor {index} cannot be the scales or zero points of blocks")
    return found


def activation_dilation(op: TfliteOperator) -> float:
    """The one parameter of the one `quant_spec` that there is."""
    from ranvier.formats.tflite.flexbuffer import read_map

    spec = read_map(op.options.quant_spec)
    if spec.get("spec") != _FOUR_AND_TWO_BITS or spec.keys() - {"spec", "act_dilation"}:
        raise UnsupportedError(
            f"its quant_spec is {str(spec)[:200]}, but Ranvier knows only {_FOUR_AND_TWO_BITS}",
            remedy="try a newer Ranvier, or quantize the model with another recipe",
        )
    dilation = spec.get("act_dilation")
    if not isinstance(dilation, int | float) or not 0 <= dilation < math.inf:
        raise ModelError("its quant_spec needs an act_dilation that is finite and not negative")
    if op.declared(1).type != "int2" or op.declared(0).type != "float32":
        raise ModelError(f"{_FOUR_AND_TWO_BITS} needs a float32 input and int2 weights")
    return dilation
