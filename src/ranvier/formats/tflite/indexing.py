"""Operators whose indices come from data."""

from __future__ import annotations

from ranvier import ops
from ranvier.formats.recipes import indexing, movement
from ranvier.formats.recipes.packed import gather_packed
from ranvier.formats.tflite.operator import ANY, NUMBERS, TfliteOperator, builtin
from ranvier.formats.tflite.weights import bits_of
from ranvier.graph import dims
from ranvier.graph.types import boolean
from ranvier.ops.tensor import Tensor


@builtin("GATHER", options="Gather", types=ANY, partwise=True)
def gather(op: TfliteOperator) -> Tensor:
    indices, shared = op.input(1), op.options.batch_dims
    shared += indices.rank if shared < 0 else 0
    table, axis = op.input(0), op.options.axis
    if shared:
        return table.gather(indices, axis, shared)
    if (matrix := op.frame.dequantized.get(table.value)) and table.axis(axis) == 0:
        return matrix.look_up(indices).cast(table.dtype)
    return gather_packed(table, bits_of(op, 0), indices, axis)


@builtin("GATHER_ND", types=ANY, partwise=True)
def gather_nd(op: TfliteOperator) -> Tensor:
    return indexing.gather_nd(op.input(0), op.input(1))


@builtin("SCATTER_ND", types=ANY, partwise=True)
def scatter_nd(op: TfliteOperator) -> Tensor:
    updates = op.input(1)
    zeros = updates.like(0).broadcast_to(*op.sizes(2, low=0))
    combine: indexing.Combine = "max" if zeros.dtype == boolean else "add"
    return indexing.scatter_nd(zeros, op.input(0), updates, combine)


@builtin("SPARSE_TO_DENSE", options="SparseToDense", types=NUMBERS, no_effect=["validate_indices"])
def sparse_to_dense(op: TfliteOperator) -> Tensor:
    indices, background = op.input(0), op.input(3).reshape().broadcast_to(*op.sizes(1, low=0))
    coordinates = indices if indices.rank == 2 else indices.reshape(indices.type.size, 1)
    values = op.input(2).broadcast_to(coordinates.shape[0])
    return indexing.scatter_nd(background, coordinates, values)


@builtin("DYNAMIC_UPDATE_SLICE", types=ANY, partwise=True)
def dynamic_update_slice(op: TfliteOperator) -> Tensor:
    """A start is moved as far as it must be for the update to fit."""
    x, update = op.input(0), op.input(1)
    axes = zip(op.sizes(2, count=x.rank), x.shape, update.type.expect_rank(x.rank), strict=True)
    starts = (dims.maximum(dims.minimum(start, whole - part), 0) for start, whole, part in axes)
    return x.apply(ops.UpdateSlice(tuple(starts)), update)


@builtin("ONE_HOT", options="OneHot", types=ANY)
def one_hot(op: TfliteOperator) -> Tensor:
    (depth,), on, off = op.sizes(1, count=1, low=0), op.input(2).reshape(), op.input(3).reshape()
    return indexing.one_hot(op.input(0), depth, on, off, op.options.axis)


@builtin("WHERE", types=ANY)
def where(op: TfliteOperator) -> Tensor:
    return indexing.nonzero(op.input(0))


@builtin("REVERSE_SEQUENCE", options="ReverseSequence", types=ANY, partwise=True)
def reverse_sequence(op: TfliteOperator) -> Tensor:
    options = op.options
    return indexing.reverse_sequence(op.input(0), op.input(1), options.seq_dim, options.batch_dim)


@builtin("MATRIX_DIAG", types=ANY, partwise=True)
def matrix_diagonal(op: TfliteOperator) -> Tensor:
    rows = op.input(0).unsqueeze(-1)
    numbers = indexing.positions(op.input(0), -1)
    return rows.where(numbers.unsqueeze(-1).compare("==", numbers), 0)


@builtin("MATRIX_SET_DIAG", types=ANY, partwise=True)
def set_matrix_diagonal(op: TfliteOperator) -> Tensor:
    x, diagonal = op.input(0), op.input(1)
    rows, columns = indexing.positions(x, -2), indexing.positions(x, -1)
    missing = x.shape[-2] - diagonal.type.expect_rank(x.rank - 1)[-1]
    by_row = movement.pad_axis(diagonal, -1, 0, missing).unsqueeze(-1)
    return by_row.where(rows.compare("==", columns), x)
