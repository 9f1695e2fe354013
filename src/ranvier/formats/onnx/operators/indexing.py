"""Operators whose indices come from data."""

from __future__ import annotations

from typing import NamedTuple, cast

from ranvier import ops
from ranvier.formats.onnx import sizes
from ranvier.formats.onnx.call import Call, lowers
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
def gather(call: Call) -> Tensor:
    x, indices = call[0], call[1]
    axis = x.axis(call.integer("axis", 0))
    if indices.constant is not None and indices.rank == 0:
        index = int(indices.constant)
        return x.slice(axis, x.shape[axis] + index if index < 0 else index, 1).squeeze(axis)
    return x.gather(wrap_negative(indices, x.shape[axis]), axis)


@lowers("GatherElements")
def gather_elements(call: Call) -> Tensor:
    x, axis = call[0], call[0].axis(call.integer("axis", 0))
    return indexing.gather_elements(x, wrap_negative(call[1], x.shape[axis]), axis)


@lowers("GatherND")
def gather_nd(call: Call) -> Tensor:
    shared = call.integer("batch_dims", 0)
    if not shared and (rows := _selected_rows(call)):
        return rows[0].gather(rows[1], 0)
    return indexing.gather_nd(call[0], call[1], shared, wraps=True)


@lowers("ScatterElements", "Scatter")
def scatter_elements(call: Call) -> Tensor:
    x, axis = call[0], call[0].axis(call.integer("axis", 0))
    indices = wrap_negative(call[1], x.shape[axis])
    return indexing.scatter_elements(x, indices, call[2], axis, _combine(call))


@lowers("ScatterND")
def scatter_nd(call: Call) -> Tensor:
    if rows := _selected_rows(call):
        return rows[0].apply(ops.Scatter(_combine(call)), rows[1], call[2]).reshape(*call[0].shape)
    return indexing.scatter_nd(call[0], call[1], call[2], _combine(call), wraps=True)


def _selected_rows(call: Call) -> tuple[Tensor, Tensor] | None:
    """If the indices spell `x[mask]`: `x` with the mask's axes as one, and the true positions."""
    x, transpose = call[0], call[1].value.produced_by(ops.Transpose)
    selection = call.scope.selections.get(transpose.inputs[0]) if transpose else None
    if selection is None or transpose is None or transpose.inputs[0] is selection.mask.value:
        return None
    shape = selection.mask.shape
    if not shape or x.shape[: len(shape)] != shape:
        return None
    return x.reshape(dims.product(shape), *x.shape[len(shape) :]), selection.numbers


def _combine(call: Call) -> Combine:
    reduction = call.choice("reduction", "none", "add", "mul", "max", "min")
    return "replace" if reduction == "none" else cast(Combine, reduction)


@lowers("TensorScatter")
def update_cache(call: Call) -> Tensor:
    cache, update, starts = call[0], call[1], call.optional(2)
    axis = cache.axis(call.integer("axis", -2))
    indices = indexing.positions(update, axis, i64)
    if starts is not None:
        indices = indices + starts.reshape(starts.type.size, *[1] * (cache.rank - 1))
    if call.choice("mode", "linear", "circular") == "circular":
        indices = indices.binary("floor_mod", cache.shape[axis])
    return indexing.scatter_elements(cache, indices.broadcast_to(*update.shape), update, axis)


@lowers("OneHot")
def one_hot(call: Call) -> Tensor:
    depth = sizes.read_one(call[1])
    off, on = (call[2].slice(0, place, 1).reshape() for place in (0, 1))
    indices = wrap_negative(call[0].cast(i64), depth)
    return indexing.one_hot(indices, depth, on, off, call.integer("axis", -1))


@lowers("NonZero")
def nonzero(call: Call) -> Tensor:
    # Exporters repeat this for each use of a mask. Sharing it shows that the counts are equal.
    x, selections = call[0], call.scope.selections
    if x.value not in selections or selections[x.value].mask.value is not x.value:
        numbers = indexing.true_positions(x.compare("!=", 0))
        coordinates = indexing.unravel(numbers, x.shape or (1,)).transpose(1, 0)
        selections[x.value] = selections[coordinates.value] = Selection(x, numbers, coordinates)
    return selections[x.value].coordinates


@lowers("Compress")
def compress(call: Call) -> Tensor:
    x, axis = _along_axis(call)
    mask = call[1].slice(0, 0, dims.minimum(call[1].type.expect_axis(0), x.shape[axis]))
    return x.gather(indexing.true_positions(mask), axis)


@lowers("Unique")
def unique(call: Call) -> list[Tensor]:
    x, axis = _along_axis(call)
    values, *others = indexing.unique(x.move_axis(axis, 0), ascending=call.flag("sorted", True))
    return [values.move_axis(0, axis), *(other.cast(i64) for other in others)]


def _along_axis(call: Call) -> tuple[Tensor, int]:
    """The operand and its axis. With no axis, the operand is flattened."""
    x = call[0]
    if "axis" in call.attributes:
        return x, x.axis(call.integer("axis"))
    return x.reshape(x.type.size), 0


@lowers("ReverseSequence")
def reverse_sequence(call: Call) -> Tensor:
    time_axis, batch_axis = call.integer("time_axis", 0), call.integer("batch_axis", 1)
    return indexing.reverse_sequence(call[0], call[1], time_axis, batch_axis)
