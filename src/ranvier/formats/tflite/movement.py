"""Operators that rearrange elements, to places that do not depend on data."""

from __future__ import annotations

from ranvier.formats.recipes import movement, ranks, slicing
from ranvier.formats.recipes.quantization import activate
from ranvier.formats.tflite.operator import ANY, TfliteOperator, builtin
from ranvier.graph import dims
from ranvier.graph.types import i16, is_integer
from ranvier.ops.tensor import Tensor


@builtin("RESHAPE", options="Reshape", types=ANY, partwise=True)
def reshape(op: TfliteOperator) -> Tensor:
    x, operand = op.input(0), op.optional(1)
    if operand is not None and operand.rank == 1 and is_integer(operand.dtype):
        op.no_effect("new_shape")
        return movement.reshape(x, op.sizes(1, low=-1))
    # Old converters wrote a scalar's shape as [0].
    return x.reshape(*(() if op.options.new_shape == (0,) else op.options.new_shape))


@builtin("SQUEEZE", options="Squeeze", types=ANY, partwise=True)
def squeeze(op: TfliteOperator) -> ranks.Ranked:
    x = op.input(0)
    if op.options.squeeze_dims:
        return x.squeeze(*op.options.squeeze_dims)
    # The first plan takes an extent that the inputs decide to be 1 if the file has it so.
    declared = op.declared(0).shape
    keeps_unknowns = len(op.declared_result().shape) == sum(dim != 1 for dim in x.shape)
    if len(declared) == x.rank and not keeps_unknowns:
        ones = (axis for axis, extent in enumerate(declared) if extent == 1)
        x = x.squeeze(*(a for a in ones if x.builder.assume(dims.equals(x.shape[a], 1))))
    return ranks.squeeze(x)


@builtin("EXPAND_DIMS", types=ANY, partwise=True)
def expand_dims(op: TfliteOperator) -> Tensor:
    return op.input(0).unsqueeze(op.static_integer(1, "the axis"))


@builtin("TRANSPOSE", types=ANY, partwise=True)
def transpose(op: TfliteOperator) -> Tensor:
    return op.input(0).transpose(*op.static_integers(1, "the permutation"))


@builtin("BROADCAST_TO", types=ANY, partwise=True)
def broadcast_to(op: TfliteOperator) -> Tensor:
    return op.input(0).broadcast_to(*op.sizes(1, low=0))


@builtin("TILE", types=ANY, partwise=True)
def tile(op: TfliteOperator) -> Tensor:
    return movement.tile(op.input(0), op.sizes(1, low=0))


@builtin("REVERSE_V2", types=ANY, partwise=True)
def reverse(op: TfliteOperator) -> Tensor:
    x = op.input(0)
    for axis in {x.axis(axis) for axis in op.static_integers(1, "the axes")}:
        x = x.flip(axis)
    return x


@builtin("CONCATENATION", options="Concatenation", types=ANY, partwise=True)
def concatenation(op: TfliteOperator) -> Tensor:
    """LiteRT copies int16 as it is stored, whatever its scale."""
    output = op.output._replace(quantization=None) if op.output.dtype == i16 else op.output
    joined = movement.concatenate(op.inputs, op.options.axis, output)
    return activate(joined.quantized_as(op.output.quantization), op.activation)


@builtin("PACK", options="Pack", types=ANY, partwise=True, no_effect=["values_count"])
def pack(op: TfliteOperator) -> Tensor:
    return movement.stack(op.inputs, op.options.axis)


@builtin("UNPACK", options="Unpack", types=ANY, partwise=True, no_effect=["num"])
def unpack(op: TfliteOperator) -> list[Tensor]:
    x, axis = op.input(0), op.options.axis
    parts = movement.split_sizes(x, axis, [1] * len(op.info.outputs))
    return [part.squeeze(axis) for part in parts]


@builtin("SPLIT", options="Split", types=ANY, partwise=True, no_effect=["num_splits"])
def split(op: TfliteOperator) -> list[Tensor]:
    return movement.split(op.input(1), op.static_integer(0, "the axis"), len(op.info.outputs))


@builtin("SPLIT_V", options="SplitV", types=ANY, partwise=True, no_effect=["num_splits"])
def split_sizes(op: TfliteOperator) -> list[Tensor]:
    return movement.split_sizes(op.input(0), op.static_integer(2, "the axis"), op.sizes(1, low=-1))


@builtin("SLICE", types=ANY, partwise=True)
def slice_by_size(op: TfliteOperator) -> Tensor:
    return slicing.slice_by_size(op.input(0), op.sizes(1, low=0), op.sizes(2, low=-1))


@builtin("STRIDED_SLICE", options="StridedSlice", types=ANY, partwise=True)
def strided_slice(op: TfliteOperator) -> Tensor:
    options, strides = op.options, op.static_integers(3, "the strides")
    masks = slicing.Masks(
        begin=options.begin_mask,
        end=options.end_mask,
        ellipsis=options.ellipsis_mask,
        new_axis=options.new_axis_mask,
        shrink=options.shrink_axis_mask,
    )
    return slicing.strided_slice(
        op.input(0), op.sizes(1), op.sizes(2), strides, masks, ends_are_relative=options.offset
    )


@builtin("PAD", "PADV2", types=ANY, partwise=True)
def pad(op: TfliteOperator) -> Tensor:
    x = op.input(0).quantized_as(op.output.quantization)
    return movement.pad(x, op.pairs(1), op.optional(2))


@builtin("MIRROR_PAD", options="MirrorPad", types=ANY, partwise=True)
def mirror_pad(op: TfliteOperator) -> Tensor:
    return op.input(0).pad(op.pairs(1), mode="symmetric" if op.code("mode", 2) else "reflect")


@builtin("DILATE", types=ANY, partwise=True)
def dilate(op: TfliteOperator) -> Tensor:
    return movement.dilate(op.input(0), op.static_integers(1, "the dilations"), op.input(2))


@builtin("SPACE_TO_DEPTH", options="SpaceToDepth", types=ANY, partwise=True)
def space_to_depth(op: TfliteOperator) -> Tensor:
    return movement.space_to_depth(op.input(0), op.options.block_size)


@builtin("DEPTH_TO_SPACE", options="DepthToSpace", types=ANY, partwise=True)
def depth_to_space(op: TfliteOperator) -> Tensor:
    return movement.depth_to_space(op.input(0), op.options.block_size)


@builtin("SPACE_TO_BATCH_ND", types=ANY, partwise=True)
def space_to_batch(op: TfliteOperator) -> Tensor:
    x = op.input(0).quantized_as(op.output.quantization)
    return movement.space_to_batch(x, op.static_integers(1, "the block"), op.pairs(2))


@builtin("BATCH_TO_SPACE_ND", types=ANY, partwise=True)
def batch_to_space(op: TfliteOperator) -> Tensor:
    return movement.batch_to_space(op.input(0), op.static_integers(1, "the block"), op.pairs(2))
