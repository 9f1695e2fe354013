"""Gathers, scatters and their relatives, over the core's one-axis `Gather` and `Scatter`.

A negative index is out of range here. Formats that count from the end ask for `wraps`, or call
`wrap_negative` first.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from ranvier import ops
from ranvier.formats.recipes.control import scan
from ranvier.formats.recipes.elementary import is_nan, widened
from ranvier.graph import dims
from ranvier.graph.builder import Builder
from ranvier.graph.dims import Dim, Shape
from ranvier.graph.errors import ShapeError, UndecidedError
from ranvier.graph.types import DType, i32, i64, integer_range, is_float, is_integer
from ranvier.ops.tensor import Operand, Tensor

Combine = Literal["replace", "add", "mul", "max", "min"]


def check(holds: Tensor, message: str) -> None:
    """Fail with a `DataError` when the model runs, unless every element is true."""
    if holds.constant is None or not holds.constant.all():
        holds.apply_many(ops.Check(message))


def positions(x: Tensor, axis: int, dtype: DType = i32) -> Tensor:
    """Each element's position along the axis, shaped to broadcast against `x`."""
    axis = x.axis(axis)
    return x.iota(x.shape[axis], dtype).reshape(x.shape[axis], *[1] * (x.rank - 1 - axis))


def vector(like: Tensor, contents: Sequence[Dim]) -> Tensor:
    """Dimensions as a vector in the graph, and of the type, of `like`."""
    return Tensor(like.builder, like.builder.sizes(contents)).cast(like.dtype)


def strides(shape: Shape) -> list[Dim]:
    return [dims.product(shape[axis + 1 :]) for axis in range(len(shape))]


def wrap_negative(indices: Tensor, extent: Dim | Shape) -> Tensor:
    """Count negative indices from the end. A tuple gives an extent per place on the last axis."""
    indices = _as_indices(indices)
    source = _source(indices).constant
    if source is not None and (source >= 0).all():
        return indices
    offset = vector(indices, extent) if isinstance(extent, tuple) else extent
    return (indices + offset).where(indices.compare("<", 0), indices)


def gather_nd(
    x: Tensor, coordinates: Tensor, batch_dims: int = 0, *, wraps: bool = False
) -> Tensor:
    """The slices of `x` at the coordinates that lie along the last axis of `coordinates`."""
    end = batch_dims + coordinate_count(x, coordinates, batch_dims)
    extents = x.shape[batch_dims:end]
    rows = x.reshape(*x.shape[:batch_dims], dims.product(extents), *x.shape[end:])
    return rows.gather(_row_numbers(coordinates, extents, wraps), batch_dims, batch_dims)


def scatter_nd(
    x: Tensor,
    coordinates: Tensor,
    updates: Tensor,
    combine: Combine = "replace",
    *,
    wraps: bool = False,
) -> Tensor:
    """`x` with the updates combined, in order, into the slices that `gather_nd` would read."""
    end = coordinate_count(x, coordinates)
    extents, row = x.shape[:end], x.shape[end:]
    x.builder.facts.same_shape(
        (*coordinates.shape[:-1], *row), updates.shape, because="each index needs one update"
    )
    numbers = _flat(_row_numbers(coordinates, extents, wraps))
    rows = x.reshape(dims.product(extents), *row)
    result = rows.apply(ops.Scatter(combine), numbers, updates.reshape(*numbers.shape, *row))
    return result.reshape(*x.shape).quantized_as(x.quantization)


def coordinate_count(x: Tensor, coordinates: Tensor, batch_dims: int = 0) -> int:
    """How many axes of `x` each coordinate tuple covers."""
    count = coordinates.shape[coordinates.axis(-1)]
    if not isinstance(count, int):
        raise UndecidedError(
            f"the last extent of the indices must be known before the model runs, but is {count}"
        )
    if not 0 <= batch_dims < coordinates.rank or batch_dims + count > x.rank:
        raise ShapeError(f"cannot index {x.type} by {coordinates.type}")
    return count


def gather_elements(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    """`numpy.take_along_axis`, where the indices may be smaller than `x` along any axis."""
    return _flat(x).gather(_element_numbers(x, indices, axis), 0)


def scatter_elements(
    x: Tensor, indices: Tensor, updates: Tensor, axis: int, combine: Combine = "replace"
) -> Tensor:
    """`x` with the updates combined, in order, into the places `gather_elements` would read."""
    x.builder.facts.same_shape(indices.shape, updates.shape, because="each index needs one update")
    numbers = _flat(_element_numbers(x, indices, axis))
    result = _flat(x).apply(ops.Scatter(combine), numbers, _flat(updates))
    return result.reshape(*x.shape).quantized_as(x.quantization)


def one_hot(indices: Tensor, depth: Dim, on: Tensor, off: Operand, axis: int = -1) -> Tensor:
    """A new axis of `depth`, with `on` at each index. An index out of range gives all `off`."""
    indices = _as_indices(indices).unsqueeze(axis)
    trailing = indices.rank - 1 - indices.axis(axis)
    classes = indices.iota(depth, indices.dtype).reshape(depth, *[1] * trailing)
    return on.where(indices.compare("==", classes), off).quantized_as(on.quantization)


def true_positions(mask: Tensor) -> Tensor:
    """Where the flattened boolean tensor is true, as int32. Their number is a new symbol."""
    return _flat(mask).apply(ops.NonZero(mask.builder.fresh()))


def nonzero(x: Tensor) -> Tensor:
    """The int64 coordinates (count, rank) of the elements that are not zero, in order."""
    return unravel(true_positions(x.compare("!=", 0)), x.shape)


def unravel(numbers: Tensor, shape: Shape) -> Tensor:
    """The int64 coordinates, along a new last axis, of positions in the flattened shape."""
    coordinates = []
    # Dividing by one number at a time lets a constant become a multiplication.
    for extent in reversed(shape[1:]):
        outer = numbers / dims.maximum(extent, 1)
        coordinates.append(numbers - outer * extent)
        numbers = outer
    first, *others = (each.cast(i64).unsqueeze(-1) for each in (numbers, *reversed(coordinates)))
    return first.concat(others, -1) if others else first.slice(-1, 0, len(shape))


def ascending_order(x: Tensor, count: Dim | None = None) -> Tensor:
    """The positions of the smallest elements along the last axis; of equals, the earlier first.

    A NaN comes after every number.
    """
    reversed_ranks = ~(_ranks(x) if is_float(x.dtype) else x)
    return reversed_ranks.apply_many(ops.TopK(x.shape[-1] if count is None else count))[1]


def _ranks(x: Tensor) -> Tensor:
    """Integers in the order of these floats. There is no float past infinity to stand for NaN."""
    x = widened(x)
    bits = x.apply(ops.Bitcast(i64 if x.dtype.itemsize == 8 else i32))
    most = integer_range(bits.dtype)[1]
    ranks = bits.where(bits.compare(">=", 0), -(bits & most))
    return ranks.where(~is_nan(x), most)


class Unique(NamedTuple):
    """`values` are `x[first]`, and `x` is `values[inverse]`. All but the values are int32."""

    values: Tensor
    first: Tensor
    inverse: Tensor
    counts: Tensor


def unique(x: Tensor, *, ascending: bool = False) -> Unique:
    """The distinct slices along the first axis, in order of appearance unless `ascending`."""
    count = x.type.expect_axis(0)
    rows = x.reshape(count, dims.product(x.shape[1:]))
    order, places = _lexical_order(rows), x.iota(count)
    ranked = rows.gather(order, 0)
    previous = ranked.gather((places - 1).binary("max", 0), 0)
    differs = ranked.compare("!=", previous).reduce("max", [1], keep=False)
    starts_run = differs | places.compare("==", 0)
    first = order.gather(true_positions(starts_run), 0)
    runs = starts_run.cast(i32).apply(ops.Accumulate("add", 0)) - 1
    inverse = places.apply(ops.Scatter(), order, runs)
    if not ascending:
        by_appearance, numbers = ascending_order(first), x.iota(first.shape[0])
        first = first.gather(by_appearance, 0)
        inverse = numbers.apply(ops.Scatter(), by_appearance, numbers).gather(inverse, 0)
    ones = places.like(1).broadcast_to(count)
    counts = first.like(0).broadcast_to(*first.shape).apply(ops.Scatter("add"), inverse, ones)
    return Unique(x.gather(first, 0), first, inverse, counts)


def segment_reduce(
    x: Tensor, segments: Tensor, count: Dim, combine: Combine, initial: Operand
) -> Tensor:
    """Combine the slices of `x` into `count` rows that start as `initial`.

    `segments` has the leading shape of `x`. A slice with a negative segment is dropped.
    """
    x.builder.facts.same_shape(
        segments.shape, x.shape[: segments.rank], because="each slice needs one segment"
    )
    numbers, row = _flat(_as_indices(segments)), x.shape[segments.rank :]
    # Row 0 collects what is dropped.
    totals = x.like(initial).broadcast_to(count + 1, *row)
    shifted = numbers.binary("max", -1) + 1
    totals = totals.apply(ops.Scatter(combine), shifted, x.reshape(*numbers.shape, *row))
    return totals.slice(0, 1, count)


def reverse_sequence(x: Tensor, lengths: Tensor, time_axis: int, batch_axis: int) -> Tensor:
    """Reverse the first `lengths[b]` steps of each item `b` of the batch."""
    time_axis, batch_axis = x.axis(time_axis), x.axis(batch_axis)
    if time_axis == batch_axis:
        raise ShapeError("the time axis and the batch axis must differ")
    others = (axis for axis in range(x.rank) if axis not in (batch_axis, time_axis))
    order = [batch_axis, time_axis, *others]
    lengths = _as_indices(lengths).unsqueeze(1)
    steps = x.shape[time_axis]
    fits = lengths.compare(">=", 0) & lengths.compare("<=", steps)
    check(fits, "a sequence's length is out of range")
    now = x.iota(steps, lengths.dtype)
    sources = (lengths - 1 - now).where(now.compare("<", lengths), now)
    return x.transpose(*order).gather(sources, 1, 1).transpose(*np.argsort(order).tolist())


def _as_indices(indices: Tensor) -> Tensor:
    """The indices as int32 or int64, which can hold any extent."""
    if not is_integer(indices.dtype):
        raise ShapeError(f"indices cannot be {indices.dtype}")
    return indices if indices.dtype in (i32, i64) else indices.cast(i64)


def _flat(x: Tensor) -> Tensor:
    return x.reshape(x.type.size)


def _source(x: Tensor) -> Tensor:
    """What the tensor's elements are copies of."""
    node = x.value.producer
    while node and isinstance(node.op, ops.Reshape | ops.BroadcastTo | ops.Transpose):
        x = Tensor(x.builder, node.inputs[0])
        node = x.value.producer
    return x


def _is_inside(indices: Tensor, extent: Dim) -> bool:
    """Whether the indices are known to be in range, as those that exporters spell out are."""
    source = _source(indices)
    if source.constant is not None and source.constant.size:
        least, count = int(source.constant.min()), int(source.constant.max()) + 1
        return least >= 0 and dims.at_least(extent, count) is True
    is_count = source.value.produced_by(ops.Iota) is not None
    return is_count and dims.at_least(extent, source.shape[0]) is True


def _component(coordinates: Tensor, place: int) -> Tensor:
    """One coordinate of each tuple, without reading the others if they were only just joined."""
    joined = coordinates.value.produced_by(ops.Concat)
    is_joined = joined is not None and joined.op.axis == coordinates.rank - 1
    if not joined or not is_joined or any(part.shape[-1] != 1 for part in joined.inputs):
        return coordinates.slice(-1, place, 1).squeeze(-1)
    part = Tensor(coordinates.builder, joined.inputs[place])
    source = _source(part)
    return source.reshape() if source.type.size == 1 else part.squeeze(-1)


def _numbers(components: Sequence[Tensor], extents: Shape, wraps: bool) -> Tensor:
    """Positions in the flattened axes. A coordinate past its own axis might still land inside
    them, so it gives -1, which the core refuses."""
    numbers, inside = components[0].like(0), None
    for component, extent, stride in zip(components, extents, strides(extents), strict=True):
        if wraps and not _is_inside(component, extent):
            component = wrap_negative(component, extent)
        if len(extents) > 1 and not _is_inside(component, extent):
            fits = component.compare(">=", 0) & component.compare("<", extent)
            inside = inside & fits if inside else fits
        numbers = numbers + component * stride
    return numbers.where(inside, -1) if inside else numbers


def _row_numbers(coordinates: Tensor, extents: Shape, wraps: bool) -> Tensor:
    coordinates = _as_indices(coordinates)
    components = [_component(coordinates, place) for place in range(len(extents))]
    numbers = _numbers(components, extents, wraps) if components else coordinates.like(0)
    return numbers.broadcast_to(*coordinates.shape[:-1])


def _element_numbers(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    axis, indices = x.axis(axis), _as_indices(indices)
    indices.type.expect_rank(x.rank)
    components = [positions(indices, other, indices.dtype) for other in range(x.rank)]
    components[axis] = indices
    for other in set(range(x.rank)) - {axis}:
        x.builder.facts.require(
            dims.at_least(x.shape[other], indices.shape[other]),
            because=f"indices of type {indices.type} must fit inside {x.type}",
        )
    return _numbers(components, x.shape, wraps=False)


def _lexical_order(rows: Tensor) -> Tensor:
    """The order of a matrix's rows: a stable sort by each column, from the last to the first."""
    count, width = rows.shape
    if width == 1:
        return ascending_order(rows.reshape(count))

    def refine(_: Builder, tensors: list[Tensor]) -> list[Tensor]:
        order, column = tensors
        return [order.gather(ascending_order(column.gather(order, 0)), 0)]

    (order,) = scan(refine, width, [rows.iota(count)], [rows.transpose(1, 0)], backwards=True)
    return order
