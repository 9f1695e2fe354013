"""Slices as TensorFlow and Python describe them. Their bounds may be known only at run time."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ranvier import ops
from ranvier.graph import dims
from ranvier.graph.dims import Dim
from ranvier.graph.errors import ShapeError
from ranvier.graph.limits import MAX_EXTENT
from ranvier.ops.tensor import Tensor


class Masks(NamedTuple):
    """Each has a bit for each entry of a strided slice."""

    begin: int = 0
    end: int = 0
    ellipsis: int = 0
    new_axis: int = 0
    shrink: int = 0


class _Span(NamedTuple):
    start: Dim
    size: Dim
    step: int = 1


NO_MASKS = Masks()


def slice_by_size(x: Tensor, begins: Sequence[Dim], sizes: Sequence[Dim]) -> Tensor:
    """A size of -1 reaches the end."""
    if not len(begins) == len(sizes) == x.rank:
        raise ShapeError(f"a slice of {x.type} needs {x.rank} starts and {x.rank} sizes")
    x.builder.facts.require(*(size >= -1 for size in sizes), because="a size cannot be negative")
    spans = [
        _Span(begin, size + _is_negative(size) * (extent - begin + 1))
        for begin, size, extent in zip(begins, sizes, x.shape, strict=True)
    ]
    return _cut(x, spans)


def slice_range(x: Tensor, axis: int, begin: Dim | None, end: Dim | None, step: int = 1) -> Tensor:
    """`x[begin:end:step]` along one axis, by Python's rules."""
    return x.slice(axis, *_span(x.shape[x.axis(axis)], begin, end, step))


def strided_slice(
    x: Tensor,
    begins: Sequence[Dim],
    ends: Sequence[Dim],
    strides: Sequence[int],
    masks: Masks = NO_MASKS,
    *,
    ends_are_relative: bool = False,
) -> Tensor:
    count = len(begins)
    if not count == len(ends) == len(strides):
        raise ShapeError("a strided slice needs as many starts as ends and strides")
    flags = [Masks(*(mask >> entry & 1 for mask in masks)) for entry in range(count)]
    left_out = x.rank - sum(not (flag.ellipsis or flag.new_axis) for flag in flags)
    if left_out < 0 or sum(flag.ellipsis for flag in flags) > 1:
        raise ShapeError(f"a strided slice of {count} entries does not fit {x.type}")
    spans: list[_Span] = []
    shape: list[Dim] = []

    def take_whole(axes: int) -> None:
        extents = x.shape[len(spans) : len(spans) + axes]
        spans.extend(_Span(0, extent) for extent in extents)
        shape.extend(extents)

    for begin, end, stride, flag in zip(begins, ends, strides, flags, strict=True):
        if flag.ellipsis:
            take_whole(left_out)
        elif flag.new_axis:
            shape.append(1)
        elif flag.shrink:
            spans.append(_Span(0 if flag.begin else _from_front(begin, x.shape[len(spans)]), 1))
        else:
            if ends_are_relative:
                end = end + _from_front(begin, x.shape[len(spans)])
            first, last = None if flag.begin else begin, None if flag.end else end
            spans.append(_span(x.shape[len(spans)], first, last, stride))
            shape.append(spans[-1].size)
    take_whole(x.rank)
    return _cut(x, spans).reshape(*shape)


def _span(extent: Dim, begin: Dim | None, end: Dim | None, step: int) -> _Span:
    if step == 0:
        raise ShapeError("a slice's stride cannot be zero")
    low, high = (0, extent) if step > 0 else (-1, extent - 1)

    def bound(index: Dim | None, default: Dim) -> Dim:
        if index is None:
            return default
        if isinstance(index, int) and abs(index) >= MAX_EXTENT:
            return high if index > 0 else low
        return dims.minimum(dims.maximum(_from_front(index, extent), low), high)

    start, stop = bound(begin, low if step > 0 else high), bound(end, high if step > 0 else low)
    distance = dims.maximum(stop - start if step > 0 else start - stop, 0)
    return _Span(start, dims.ceil_divide(distance, abs(step)), step)


def _is_negative(index: Dim) -> Dim:
    """1 or 0."""
    return dims.minimum(dims.maximum(-index, 0), 1)


def _from_front(index: Dim, extent: Dim) -> Dim:
    return index + _is_negative(index) * extent


def _cut(x: Tensor, spans: Sequence[_Span]) -> Tensor:
    if all(span == (0, extent, 1) for span, extent in zip(spans, x.shape, strict=True)):
        return x
    starts, sizes, steps = zip(*spans, strict=True)
    return x.apply(ops.Slice(starts, sizes, steps)).quantized_as(x.quantization)
