"""Operators whose indices come from data."""

from __future__ import annotations

from typing import NamedTuple, cast

from ranvier import ops
from ranvier.formats.onnx import sizes
from ranvier.formats.onnx.operator import ANY_RANK, OnnxOperator, at_least, lowers
from ranvier.formats.recipes import indexing
from ranvier.formats.recipes.indexing import Combine, wrap_negative
from ranvier.graph import dims
from ranvier.graph.types import i64
from ranvier.ops.tensor import Tensor


class Selection(NamedTuple):
    """What a NonZero found: positions in the flattened mask, and the same as coordinates."""

    mask: Tensor
    numbers: Tensor
    coordinates: Tensor


@lowers("Gather")
def gather(op: OnnxOperator) -> Tensor:
    x, indices = op[0], op[1]
    axis = x.axis(op.integer("axis", 0))
    if indices.constant is not None and indices.rank == 0:
        index = int(indices.constant)
        return x.slice(axis, x.shape[axis] + index if index < 0 else index, 1).squeeze(axis)
    return x.gather(wrap_negative(indices, x.shape[axis]), axis)


@lowers("GatherElements")
def gather_elements(op: OnnxOperator) -> Tensor:
    x, axis = op[0], op[0].axis(op.integer("axis", 0))
    return indexing.gather_elements(x, wrap_negative(op[1], x.shape[axis]), axis)


@lowers("GatherND")
def gather_nd(op: OnnxOperator) -> Tensor:
    shared = op.integer("batch_dims", 0)
    if not shared and (rows := _selected_rows(op)):
        return rows[0].gather(rows[1], 0)
    return indexing.gather_nd(op[0], op[1], shared, wraps=True)


@lowers("ScatterElements", "Scatter")
def scatter_elements(op: OnnxOperator) -> Tensor:
    x, axis = op[0], op[0].axis(op.integer("axis", 0))
    indices = wrap_negative(op[1], x.shape[axis])
    return indexing.scatter_elements(x, indices, op[2], axis, _combine(op))


@lowers("ScatterND")
def scatter_nd(op: OnnxOperator) -> Tensor:
    if rows := _selected_rows(op):
        return rows[0].apply(ops.Scatter(_combine(op)), rows[1], op[2]).reshape(*op[0].shape)
    return indexing.scatter_nd(op[0], op[1], op[2], _combine(op), wraps=True)


def _selected_rows(op: OnnxOperator) -> tuple[Tensor, Tensor] | None:
    """If the indices spell `x[mask]`: `x` with the mask's axes as one, and the true positions."""
    x, transpose = op[0], op[1].value.produced_by(ops.Transpose)
    selection = op.scope.selections.get(transpose.inputs[0]) if transpose else None
    if selection is None or transpose is None or transpose.inputs[0] is selection.mask.value:
        return None
    shape = selection.mask.shape
    if not shape or x.shape[: len(shape)] != shape:
        return None
    return x.reshape(dims.product(shape), *x.shape[len(shape) :]), selection.numbers


def _combine(op: OnnxOperator) -> Combine:
    reduction = op.choice("reduction", "none", "add", "mul", "max", "min")
    return "replace" if reduction == "none" else cast(Combine, reduction)


@lowers("TensorScatter", ranks=[at_least(2), at_least(2)])
def update_cache(op: OnnxOperator) -> Tensor:
    cache, update, starts = op[0], op[1], op.optional(2)
    axis = cache.axis(op.integer("axis", -2))
    indices = indexing.positions(update, axis, i64)
    if starts is not None:
        indices = indices + starts.reshape(starts.type.size, *[1] * (cache.rank - 1))
    if op.choice("mode", "linear", "circular") == "circular":
        indices = indices.binary("floor_mod", cache.shape[axis])
    return indexing.scatter_elements(cache, indices.broadcast_to(*update.shape), update, axis)


@lowers("OneHot", ranks=[ANY_RANK, ANY_RANK, 1])
def one_hot(op: OnnxOperator) -> Tensor:
    depth = sizes.read_one(op[1])
    off, on = (op[2].slice(0, place, 1).reshape() for place in (0, 1))
    indices = wrap_negative(op[0].cast(i64), depth)
    return indexing.one_hot(indices, depth, on, off, op.integer("axis", -1))


@lowers("NonZero")
def nonzero(op: OnnxOperator) -> Tensor:
    # Exporters repeat this for each use of a mask. Sharing it shows that the counts are equal.
    x, selections = op[0], op.scope.selections
    if x.value not in selections or selections[x.value].mask.value is not x.value:
        numbers = indexing.true_positions(x.compare("!=", 0))
        coordinates = indexing.unravel(numbers, x.shape or (1,)).transpose(1, 0)
        selections[x.value] = selections[coordinates.value] = Selection(x, numbers, coordinates)
    return selections[x.value].coordinates


@lowers("Compress", ranks=[ANY_RANK, 1])
def compress(op: OnnxOperator) -> Tensor:
    x, axis = _along_axis(op)
    mask = op[1].slice(0, 0, dims.minimum(op[1].type.expect_axis(0), x.shape[axis]))
    return x.gather(indexing.true_positions(mask), axis)


@lowers("Unique")
def unique(op: OnnxOperator) -> list[Tensor]:
    x, axis = _along_axis(op)
    values, *others = indexing.unique(x.move_axis(axis, 0), ascending=op.flag("sorted", True))
    return [values.move_axis(0, axis), *(other.cast(i64) for other in others)]


def _along_axis(op: OnnxOperator) -> tuple[Tensor, int]:
    """The operand and its axis. With no axis, the operand is flattened."""
    x = op[0]
    if "axis" in op.attributes:
        return x, x.axis(op.integer("axis"))
    return x.reshape(x.type.size), 0


@lowers("ReverseSequence", ranks=[at_least(2), 1])
def reverse_sequence(op: OnnxOperator) -> Tensor:
    time_axis, batch_axis = op.integer("time_axis", 0), op.integer("batch_axis", 1)
    return indexing.reverse_sequence(op[0], op[1], time_axis, batch_axis)
