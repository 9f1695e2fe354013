"""Operations that move elements, and those about shapes."""

from __future__ import annotations

from ranvier.formats.nnapi.call import Call
from ranvier.formats.nnapi.codes import OperationType as Op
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
    operation,
    trailing,
)
from ranvier.formats.recipes import movement, slicing
from ranvier.graph import dims
from ranvier.graph.dims import Dim
from ranvier.graph.types import i32
from ranvier.ops.tensor import Tensor

_LAYOUT = {"nchw": FLAG}
_BY_BLOCK = trailing({"input": IMAGE, "block_size": INT}, _LAYOUT)
_BY_BLOCKS = {"input": IMAGE, "block_sizes": INTS}
_PADDED = {"input": UP_TO_4D, "paddings": INTS}
_MASKS = ("begin_mask", "end_mask", "shrink_axis_mask")


def _paddings(call: Call, axes: int) -> list[tuple[Dim, Dim]]:
    paddings = call.stored("paddings")
    because = "paddings has a width before and after each dimension"
    call.builder.facts.same_shape(paddings.shape, (axes, 2), because=because)
    widths = call.read(paddings, low=0)
    return list(zip(widths[::2], widths[1::2], strict=True))


@operation(Op.CONCATENATION, REALS, {"input": UP_TO_4D.repeated(), "axis": INT})
def concatenation(call: Call) -> Tensor:
    parts = [part for part in call.every("input") if part is not None]
    output = call.output._replace(dtype=parts[0].dtype)
    return movement.concatenate(parts, parts[0].axis(call.integer("axis")), output)


@operation(
    Op.SPLIT, NUMBERS, {"input": SAME, "axis": INT, "splits": INT}, {"part": SAME.repeated()}
)
def split(call: Call) -> list[Tensor]:
    count, outputs = call.integer("splits"), len(call.outputs)
    call.require(count == outputs, f"{count} splits cannot fill {outputs} outputs")
    return movement.split(call.stored("input"), call.integer("axis"), count)


@operation(Op.RESHAPE, REALS, {"input": UP_TO_4D, "shape": INTS})
def reshape(call: Call) -> Tensor:
    return movement.reshape(call.stored("input"), call.sizes("shape", low=-1))


@operation(Op.SQUEEZE, REALS, {"input": UP_TO_4D, "axes": INTS.optional()})
def squeeze(call: Call) -> Tensor:
    x = call.stored("input")
    if call.has("axes"):
        return x.squeeze(*call.integers("axes"))
    return x.reshape(*(extent for extent in x.shape if not dims.equals(extent, 1)))


@operation(Op.EXPAND_DIMS, NUMBERS, {"input": SAME, "axis": INT})
def expand_dims(call: Call) -> Tensor:
    return call.stored("input").unsqueeze(call.integer("axis"))


@operation(Op.TRANSPOSE, REALS, {"input": UP_TO_4D, "permutation": INTS.optional()})
def transpose(call: Call) -> Tensor:
    x = call.stored("input")
    if call.has("permutation"):
        return x.transpose(*call.integers("permutation", x.rank))
    return x.transpose(*reversed(range(x.rank)))


@operation(Op.CHANNEL_SHUFFLE, REALS, {"input": UP_TO_4D, "groups": INT, "axis": INT})
def channel_shuffle(call: Call) -> Tensor:
    x, groups = call.stored("input"), call.positive("groups")
    axis = x.axis(call.integer("axis"))
    channels = x.shape[axis]
    call.require(dims.equals(channels % groups, 0), f"{groups} groups must divide {channels}")
    grouped = x.reshape(*x.shape[:axis], groups, channels // groups, *x.shape[axis + 1 :])
    return grouped.move_axis(axis, axis + 1).reshape(*x.shape)


@operation(Op.DEPTH_TO_SPACE, REALS, _BY_BLOCK)
def depth_to_space(call: Call) -> Tensor:
    return call.in_layout(movement.depth_to_space(call.image(), call.positive("block_size")))


@operation(Op.SPACE_TO_DEPTH, REALS, _BY_BLOCK)
def space_to_depth(call: Call) -> Tensor:
    return call.in_layout(movement.space_to_depth(call.image(), call.positive("block_size")))


@operation(Op.BATCH_TO_SPACE_ND, REALS, trailing(_BY_BLOCKS, _LAYOUT))
def batch_to_space(call: Call) -> Tensor:
    blocks = call.sizes("block_sizes", count=2)
    return call.in_layout(movement.batch_to_space(call.image(), blocks, [(0, 0), (0, 0)]))


@operation(Op.SPACE_TO_BATCH_ND, REALS, trailing(_BY_BLOCKS | {"paddings": INTS}, _LAYOUT))
def space_to_batch(call: Call) -> Tensor:
    blocks = call.sizes("block_sizes", count=2)
    return call.in_layout(movement.space_to_batch(call.image(), blocks, _paddings(call, axes=2)))


@operation(Op.PAD, REALS, _PADDED)
@operation(Op.PAD_V2, REALS, _PADDED | {"value": ELEMENT})
def pad(call: Call) -> Tensor:
    x = call.stored("input")
    fill = call.stored("value").cast(x.dtype) if call.has("value") else None
    return movement.pad(x, _paddings(call, x.rank), fill)


@operation(Op.TILE, NUMBERS, {"input": SAME, "multiples": INTS})
def tile(call: Call) -> Tensor:
    x = call.stored("input")
    return movement.tile(x, call.sizes("multiples", x.rank))


@operation(Op.SLICE, NUMBERS, {"input": SAME, "begin": INTS, "size": INTS})
def slice_by_size(call: Call) -> Tensor:
    x = call.stored("input")
    sizes = call.sizes("size", x.rank)
    if -1 in sizes:
        return slicing.slice_by_size(x, call.sizes("begin", x.rank), sizes)
    # A start often differs on every run. It decides no shape here, so it needs no compilation.
    begins = call.builder.read_sizes(call.vector("begin", x.rank).value, low=0)
    return slicing.slice_by_size(x, begins, sizes)


@operation(
    Op.STRIDED_SLICE,
    REALS,
    {"input": UP_TO_4D, "begin": INTS, "end": INTS, "strides": INTS} | dict.fromkeys(_MASKS, INT),
)
def strided_slice(call: Call) -> Tensor:
    x = call.stored("input")
    begins, ends = call.sizes("begin", x.rank), call.sizes("end", x.rank)
    from_start, to_end, shrunk = (
        {axis for axis in range(x.rank) if call.integer(mask) >> axis & 1} for mask in _MASKS
    )
    for axis, stride in enumerate(call.integers("strides", x.rank)):
        call.require(stride != 0, "a stride cannot be zero")
        call.require(stride > 0 or axis not in shrunk, "an axis that goes needs a positive stride")
        begin = None if axis in from_start else begins[axis]
        x = slicing.slice_range(x, axis, begin, None if axis in to_end else ends[axis], stride)
    return x.squeeze(*shrunk)


@operation(Op.GATHER, NUMBERS, {"input": SAME, "axis": INT, "indices": INTS})
def gather(call: Call) -> Tensor:
    return call.stored("input").gather(call.stored("indices"), call.integer("axis"))


@operation(Op.FILL, FLOATS + INTEGERS, {"shape": INTS, "value": ELEMENT})
def fill(call: Call) -> Tensor:
    return call.stored("value").broadcast_to(*call.sizes("shape"))


@operation(Op.RANK, TENSORS, {"input": SAME}, {"rank": INT})
def rank(call: Call) -> Tensor:
    x = call.stored("input")
    return x.like(x.rank, i32)
