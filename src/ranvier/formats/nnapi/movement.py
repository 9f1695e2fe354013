"""Operations that move elements, and those about shapes."""

from __future__ import annotations

from ranvier.formats.nnapi.codes import OperationType as Op
from ranvier.formats.nnapi.operator import NnapiOperator, operation
from ranvier.formats.nnapi.signature import (
    ELEMENT,
    FLAG,
    FLOATS,
    IMAGE,
    INT,
    INTEGERS,
    INTS,
    NUMBERS,
    REALS,
    SAME,
    TENSORS,
    UP_TO_4D,
    trailing,
)
from ranvier.formats.recipes import movement, ranks, slicing
from ranvier.graph import dims
from ranvier.graph.dims import Dim
from ranvier.graph.types import i32
from ranvier.ops.tensor import Tensor

_LAYOUT = {"nchw": FLAG}
_BY_BLOCK = trailing({"input": IMAGE, "block_size": INT}, _LAYOUT)
_BY_BLOCKS = {"input": IMAGE, "block_sizes": INTS}
_PADDED = {"input": UP_TO_4D, "paddings": INTS}
_MASKS = ("begin_mask", "end_mask", "shrink_axis_mask")


def _paddings(op: NnapiOperator, axes: int) -> list[tuple[Dim, Dim]]:
    paddings = op.input("paddings")
    because = "paddings has a width before and after each dimension"
    op.builder.facts.same_shape(paddings.shape, (axes, 2), because=because)
    widths = op.read(paddings, low=0)
    return list(zip(widths[::2], widths[1::2], strict=True))


@operation(Op.CONCATENATION, REALS, {"input": UP_TO_4D.repeated(), "axis": INT})
def concatenation(op: NnapiOperator) -> Tensor:
    parts = [part for part in op.every("input") if part is not None]
    output = op.output._replace(dtype=parts[0].dtype)
    return movement.concatenate(parts, parts[0].axis(op.integer("axis")), output)


@operation(
    Op.SPLIT, NUMBERS, {"input": SAME, "axis": INT, "splits": INT}, {"part": SAME.repeated()}
)
def split(op: NnapiOperator) -> list[Tensor]:
    count, outputs = op.integer("splits"), len(op.outputs)
    op.require(count == outputs, because=f"{count} splits cannot fill {outputs} outputs")
    return movement.split(op.input("input"), op.integer("axis"), count)


@operation(Op.RESHAPE, REALS, {"input": UP_TO_4D, "shape": INTS})
def reshape(op: NnapiOperator) -> Tensor:
    return movement.reshape(op.input("input"), op.sizes("shape", low=-1))


@operation(Op.SQUEEZE, REALS, {"input": UP_TO_4D, "axes": INTS.optional()})
def squeeze(op: NnapiOperator) -> ranks.Ranked:
    x = op.input("input")
    if op.has("axes"):
        return x.squeeze(*op.integers("axes"))
    return ranks.squeeze(x)


@operation(Op.EXPAND_DIMS, NUMBERS, {"input": SAME, "axis": INT})
def expand_dims(op: NnapiOperator) -> Tensor:
    return op.input("input").unsqueeze(op.integer("axis"))


@operation(Op.TRANSPOSE, REALS, {"input": UP_TO_4D, "permutation": INTS.optional()})
def transpose(op: NnapiOperator) -> Tensor:
    x = op.input("input")
    if op.has("permutation"):
        return x.transpose(*op.integers("permutation", x.rank))
    return x.transpose(*reversed(range(x.rank)))


@operation(Op.CHANNEL_SHUFFLE, REALS, {"input": UP_TO_4D, "groups": INT, "axis": INT})
def channel_shuffle(op: NnapiOperator) -> Tensor:
    x, groups = op.input("input"), op.positive("groups")
    axis = x.axis(op.integer("axis"))
    channels = x.shape[axis]
    op.require(dims.equals(channels % groups, 0), because=f"{groups} groups must divide {channels}")
    grouped = x.reshape(*x.shape[:axis], groups, channels // groups, *x.shape[axis + 1 :])
    return grouped.move_axis(axis, axis + 1).reshape(*x.shape)


@operation(Op.DEPTH_TO_SPACE, REALS, _BY_BLOCK)
def depth_to_space(op: NnapiOperator) -> Tensor:
    return op.in_layout(movement.depth_to_space(op.image(), op.positive("block_size")))


@operation(Op.SPACE_TO_DEPTH, REALS, _BY_BLOCK)
def space_to_depth(op: NnapiOperator) -> Tensor:
    return op.in_layout(movement.space_to_depth(op.image(), op.positive("block_size")))


@operation(Op.BATCH_TO_SPACE_ND, REALS, trailing(_BY_BLOCKS, _LAYOUT))
def batch_to_space(op: NnapiOperator) -> Tensor:
    blocks = op.sizes("block_sizes", count=2)
    return op.in_layout(movement.batch_to_space(op.image(), blocks, [(0, 0), (0, 0)]))


@operation(Op.SPACE_TO_BATCH_ND, REALS, trailing(_BY_BLOCKS | {"paddings": INTS}, _LAYOUT))
def space_to_batch(op: NnapiOperator) -> Tensor:
    blocks = op.sizes("block_sizes", count=2)
    return op.in_layout(movement.space_to_batch(op.image(), blocks, _paddings(op, axes=2)))


@operation(Op.PAD, REALS, _PADDED)
@operation(Op.PAD_V2, REALS, _PADDED | {"value": ELEMENT})
def pad(op: NnapiOperator) -> Tensor:
    x = op.input("input")
    fill = op.input("value").cast(x.dtype) if op.has("value") else None
    return movement.pad(x, _paddings(op, x.rank), fill)


@operation(Op.TILE, NUMBERS, {"input": SAME, "multiples": INTS})
def tile(op: NnapiOperator) -> Tensor:
    x = op.input("input")
    return movement.tile(x, op.sizes("multiples", x.rank))


@operation(Op.SLICE, NUMBERS, {"input": SAME, "begin": INTS, "size": INTS})
def slice_by_size(op: NnapiOperator) -> Tensor:
    x = op.input("input")
    sizes = op.sizes("size", x.rank)
    if -1 in sizes:
        return slicing.slice_by_size(x, op.sizes("begin", x.rank), sizes)
    # A start often differs on every run. It decides no shape here, so it needs no compilation.
    begins = op.builder.read_sizes(op.vector("begin", x.rank).value, low=0)
    return slicing.slice_by_size(x, begins, sizes)


@operation(
    Op.STRIDED_SLICE,
    REALS,
    {"input": UP_TO_4D, "begin": INTS, "end": INTS, "strides": INTS} | dict.fromkeys(_MASKS, INT),
)
def strided_slice(op: NnapiOperator) -> Tensor:
    x = op.input("input")
    begins, ends = op.sizes("begin", x.rank), op.sizes("end", x.rank)
    from_start, to_end, shrunk = (
        {axis for axis in range(x.rank) if op.integer(mask) >> axis & 1} for mask in _MASKS
    )
    for axis, stride in enumerate(op.integers("strides", x.rank)):
        op.require(stride != 0, because="a stride cannot be zero")
        op.require(
            stride > 0 or axis not in shrunk, because="an axis that goes needs a positive stride"
        )
        begin = None if axis in from_start else begins[axis]
        x = slicing.slice_range(x, axis, begin, None if axis in to_end else ends[axis], stride)
    return x.squeeze(*shrunk)


@operation(Op.GATHER, NUMBERS, {"input": SAME, "axis": INT, "indices": INTS})
def gather(op: NnapiOperator) -> Tensor:
    return op.input("input").gather(op.input("indices"), op.integer("axis"))


@operation(Op.FILL, FLOATS + INTEGERS, {"shape": INTS, "value": ELEMENT})
def fill(op: NnapiOperator) -> Tensor:
    return op.input("value").broadcast_to(*op.sizes("shape"))


@operation(Op.RANK, TENSORS, {"input": SAME}, {"rank": INT})
def rank(op: NnapiOperator) -> Tensor:
    x = op.input("input")
    return x.like(x.rank, i32)
