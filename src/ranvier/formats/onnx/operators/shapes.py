"""Operators that make tensors from sizes, or give the same elements another shape."""

from __future__ import annotations

import numpy as np

from ranvier import ops
from ranvier.formats.onnx import sizes
from ranvier.formats.onnx.operator import Item, OnnxOperator, lowers
from ranvier.formats.recipes import ranks
from ranvier.formats.recipes.elementary import widened
from ranvier.formats.recipes.indexing import check
from ranvier.graph import dims
from ranvier.graph.builder import Builder
from ranvier.graph.deferred import Deferred
from ranvier.graph.dims import Dim, Expr
from ranvier.graph.errors import ModelError, ShapeError, UnsupportedError
from ranvier.graph.limits import MAX_EXTENT
from ranvier.graph.types import boolean, f32, f64, i64, is_float, is_integer, u64
from ranvier.ops.tensor import Tensor

_LARGEST_EXACT_FLOAT32 = 1 << 24


@lowers("Constant")
def constant(op: OnnxOperator) -> Tensor:
    if len(op.attributes) != 1:
        raise ModelError(f"a constant has one value, not {len(op.attributes)}")
    ((name, value),) = op.attributes.items()
    if name.startswith("value_string"):
        raise UnsupportedError("tensors of type string are not supported")
    if name.startswith(("value_float", "value_int")):
        return op.constant(value, f32 if "float" in name else i64)
    return op.constant(value if isinstance(value, Deferred) else op.attribute(name, np.ndarray))


@lowers("Identity")
def identity(op: OnnxOperator) -> Item:
    return op.operand(0)


@lowers("Dropout", no_effect=["ratio", "seed", 1])
def dropout(op: OnnxOperator) -> list[Tensor]:
    x, trains = op[0], op.optional(2) and op.static(2, "the training mode").any()
    if trains and (op.optional(1) is None or op.static(1, "the ratio").any()):
        raise UnsupportedError(
            "Dropout in training mode is not supported", remedy="export the model for inference"
        )
    kept = op.constant(1, boolean if op.opset >= 10 else x.dtype)
    return [x, kept.broadcast_to(*x.shape)] if op.wants(1) else [x]


@lowers("Shape")
def shape(op: OnnxOperator) -> Tensor:
    x = op[0]
    start, end = op.integer("start", 0), op.integer("end", x.rank)
    return sizes.tensor(op.builder, x.shape[start:end])


@lowers("Size")
def size(op: OnnxOperator) -> Tensor:
    return op[0].like(op[0].type.size, i64)


@lowers("ConstantOfShape")
def filled(op: OnnxOperator) -> Tensor:
    value = op.constant(op.attribute("value", np.ndarray, np.zeros(1, f32)))
    return value.reshape().broadcast_to(*sizes.read(op[0], 0))


@lowers("EyeLike")
def eye(op: OnnxOperator) -> Tensor:
    x = op[0]
    rows, columns = (x.iota(extent, i64) for extent in x.type.expect_rank(2))
    diagonal = (columns - rows.unsqueeze(1)).compare("==", op.integer("k", 0))
    return diagonal.cast(op.dtype("dtype", x.dtype))


@lowers("Range", no_effect=["stash_type"])
def progression(op: OnnxOperator) -> Tensor:
    start, limit, step = (widened(op[position].reshape()) for position in range(3))
    match _whole_number(start), _whole_number(limit), _whole_number(step):
        case _, _, 0:
            raise ShapeError("a range's step cannot be zero")
        case (int() | Expr()) as first, (int() | Expr()) as last, int(stride):
            count = dims.ceil_divide(last - first if stride > 0 else first - last, abs(stride))
            if not sizes.is_natural(op.builder, count):
                count = dims.maximum(count, 0)
        case _ if is_integer(start.dtype):
            count = sizes.read_one(_whole_steps(*(x.cast(i64) for x in (start, limit, step))))
        case _:
            exact = (limit.cast(f64) - start.cast(f64)) / step.cast(f64)
            count = sizes.read_one(exact.unary("ceil").clamp(0))
    # Counting in a float is exact only so far, so the positions are integers.
    positions = start.iota(count) if is_float(start.dtype) else start.iota(count, start.dtype)
    steps = positions.cast(start.dtype)
    steps = steps if step.constant == 1 else steps * step
    return (steps if start.constant == 0 else steps + start).cast(op[0].dtype)


def _whole_steps(start: Tensor, limit: Tensor, step: Tensor) -> Tensor:
    """The length of a range. Unsigned, the distance between any two int64 fits."""
    check(step.compare("!=", 0), "a range's step cannot be zero")
    rises = step.compare(">", 0)
    low, high = start.where(rises, limit), limit.where(rises, start)
    stride = step.cast(u64).where(rises, 0 - step.cast(u64)).clamp(1)
    count = (high.cast(u64) - low.cast(u64) - 1) / stride + 1
    return count.where(high.compare(">", low), 0).clamp(0, MAX_EXTENT + 1).cast(i64)


def _whole_number(x: Tensor) -> Dim | None:
    """The scalar, if it is known. A float counts where it holds an integer or an extent exactly."""
    if x.constant is not None:
        return int(x.constant) if float(x.constant).is_integer() else None
    cast = x.value.produced_by(ops.Cast) if is_float(x.dtype) else None
    known = sizes.known(Tensor(x.builder, cast.inputs[0]) if cast else x)
    if known and cast and not x.builder.assume(known[0] <= _LARGEST_EXACT_FLOAT32):
        return None
    return known[0] if known else None


@lowers("Reshape")
def reshape(op: OnnxOperator) -> Tensor:
    x, builder = op[0], op.builder
    wanted = sizes.read(op[1], -1)
    if wanted.count(-1) > 1:
        raise ShapeError("a new shape may have only one -1")
    extents: list[Dim] = []
    inferred: list[Dim] = []
    allows_zero = op.flag("allowzero")
    for axis, dim in enumerate(wanted):
        copies = not allows_zero and axis < x.rank
        if isinstance(dim, Expr) and _may_be_special(builder, dim, x.shape[axis] if copies else 0):
            is_inferred = sizes.is_below_zero(dim)
            is_zero = 1 - is_inferred - dims.minimum(dims.maximum(dim, 0), 1)
            copied = is_zero * x.shape[axis] if copies else 0
            extents.append(sizes.named(builder, dim + 2 * is_inferred + copied))
            inferred.append(is_inferred)
        else:
            extents.append(x.shape[axis] if dim == 0 and copies else 1 if dim == -1 else dim)
            inferred.append(int(dim == -1))
    rest = dims.floor_divide(x.type.size, dims.product(extents)) if set(inferred) - {0} else 0
    for axis, is_inferred in enumerate(inferred):
        if is_inferred == 1:
            extents[axis] = rest
        elif is_inferred != 0 and -1 not in wanted:
            extents[axis] = sizes.named(builder, extents[axis] + is_inferred * (rest - 1))
    return x.reshape(*extents)


def _may_be_special(builder: Builder, dim: Expr, copied: Dim) -> bool:
    """Whether a size that came from data may be the -1, or the 0 that copies, of a new shape.

    Spelling those cases out would hide that extents are equal. So an extent of another tensor is
    taken as it stands, as exporters mean it, and inputs that make a 0 copy get their own plan.
    """
    if not sizes.is_natural(builder, dim) and not builder.assume(dim >= 0):
        return True
    if dim != copied:
        builder.assume(dim >= dims.minimum(copied, 1))
    return False


@lowers("Flatten")
def flatten(op: OnnxOperator) -> Tensor:
    x, axis = op[0], op.integer("axis", 1)
    axis = axis if axis == x.rank else x.axis(axis)
    return x.reshape(dims.product(x.shape[:axis]), dims.product(x.shape[axis:]))


@lowers("Squeeze")
def squeeze(op: OnnxOperator) -> ranks.Ranked:
    x, axes = op[0], op.axes(1)
    return x.squeeze(*axes) if axes else ranks.squeeze(x)


@lowers("Unsqueeze")
def unsqueeze(op: OnnxOperator) -> Tensor:
    x, axes = op[0], op.axes(1)
    rank = x.rank + len(axes)
    new = {axis % rank for axis in axes if -rank <= axis < rank}
    if len(new) != len(axes):
        raise ShapeError(f"cannot add the axes {axes} to {x.type}")
    old = iter(x.shape)
    return x.reshape(*(1 if axis in new else next(old) for axis in range(rank)))


@lowers("Transpose")
def transpose(op: OnnxOperator) -> Tensor:
    return op[0].transpose(*op.several("perm", int, range(op[0].rank)[::-1]))


@lowers("Expand")
def expand(op: OnnxOperator) -> Tensor:
    x = op[0]
    return x.broadcast_to(*op.builder.facts.broadcast(x.shape, tuple(sizes.read(op[1], 0))))


@lowers("Tile")
def tile(op: OnnxOperator) -> Tensor:
    x, repeats = op[0], sizes.read(op[1], 0)
    if len(repeats) != x.rank:
        raise ShapeError(f"there are {len(repeats)} repeats for the {x.rank} axes of {x.type}")
    for axis, (extent, count) in enumerate(zip(x.shape, repeats, strict=True)):
        if count != 1:
            before, after = x.shape[:axis], x.shape[axis + 1 :]
            copies = x.unsqueeze(axis).broadcast_to(*before, count, extent, *after)
            x = copies.reshape(*before, count * extent, *after)
    return x


def _block_size(op: OnnxOperator) -> int:
    if (block := op.integer("blocksize")) < 1:
        raise ModelError(f"a block's size starts at 1, but is {block}")
    return block


@lowers("DepthToSpace")
def depth_to_space(op: OnnxOperator) -> Tensor:
    x, block = op[0], _block_size(op)
    n, channels, h, w = x.type.expect_rank(4)
    depth, pixels = channels // block**2, x.move_axis(1, -1)
    if op.choice("mode", "DCR", "CRD") == "DCR":
        blocks = pixels.reshape(n, h, w, block, block, depth).transpose(0, 1, 3, 2, 4, 5)
    else:
        blocks = pixels.reshape(n, h, w, depth, block, block).transpose(0, 1, 4, 2, 5, 3)
    return blocks.reshape(n, h * block, w * block, depth).move_axis(-1, 1)


@lowers("SpaceToDepth")
def space_to_depth(op: OnnxOperator) -> Tensor:
    x, block = op[0], _block_size(op)
    n, channels, h, w = x.type.expect_rank(4)
    blocks = x.move_axis(1, -1).reshape(n, h // block, block, w // block, block, channels)
    inner = (2, 4, 5) if op.choice("mode", "DCR", "CRD") == "DCR" else (5, 2, 4)
    pixels = blocks.transpose(0, 1, 3, *inner)
    return pixels.reshape(n, h // block, w // block, channels * block**2).move_axis(-1, 1)
