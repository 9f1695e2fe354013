"""Operators that move elements to places which do not depend on any data."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import numpy as np

from ranvier.graph import dims
from ranvier.graph.dims import Dim, Shape
from ranvier.graph.facts import Facts
from ranvier.graph.op import Op
from ranvier.graph.types import Array, DType, TensorType, boolean, show_shape

PadMode = Literal["constant", "reflect", "symmetric", "edge", "wrap"]


class Movement(Op):
    """An operator that computes nothing, so it moves symbolic sizes as well as numbers."""

    def symbolic(self, *contents: Array) -> Array | None:
        return np.asarray(self.reference(*contents), object)


def concrete(shape: Shape) -> tuple[int, ...]:
    """An attribute inside `reference`, where its symbols have been replaced."""
    known = dims.static_shape(shape)
    assert known is not None
    return known


@dataclass(frozen=True)
class Reshape(Movement):
    """The same elements, in row-major order, in another shape."""

    shape: Shape

    def infer(self, facts: Facts, x: TensorType) -> TensorType:
        result = x.with_shape(*self.shape)
        if x.size != result.size:
            change = f"{show_shape(x.shape)} to {show_shape(self.shape)}"
            facts.equal(x.size, result.size, because=f"reshaping {change} must keep the size")
        return result

    def reference(self, x: Array) -> Array:
        return x.reshape(concrete(self.shape))


@dataclass(frozen=True)
class Bitcast(Op):
    """The same bytes as another type. A narrower type adds a last axis; a wider one removes it."""

    dtype: DType

    def infer(self, facts: Facts, x: TensorType) -> TensorType:
        facts.require(self.dtype != boolean, because="bits cannot be read as booleans")
        old, new = x.dtype.itemsize, self.dtype.itemsize
        if old >= new:
            return TensorType(self.dtype, x.shape if old == new else (*x.shape, old // new))
        last = x.expect_axis(x.rank - 1)
        facts.equal(last, new // old, because="the last axis makes one element")
        return TensorType(self.dtype, x.shape[:-1])

    def reference(self, x: Array) -> Array:
        result = self.infer(Facts(), TensorType(x.dtype, x.shape))
        return x.ravel().view(self.dtype).reshape(concrete(result.shape))


@dataclass(frozen=True)
class Transpose(Movement):
    """Axis `i` of the result is axis `permutation[i]` of `x`."""

    permutation: tuple[int, ...]

    def infer(self, facts: Facts, x: TensorType) -> TensorType:
        facts.require(
            sorted(self.permutation) == list(range(x.rank)),
            because=f"{list(self.permutation)} is not a permutation of the axes of {x}",
        )
        return x.with_shape(*(x.shape[axis] for axis in self.permutation))

    def reference(self, x: Array) -> Array:
        return x.transpose(self.permutation)


@dataclass(frozen=True)
class BroadcastTo(Movement):
    """`x` repeated along its axes of extent 1, and along new leading axes."""

    shape: Shape

    def infer(self, facts: Facts, x: TensorType) -> TensorType:
        pairs = zip(reversed(x.shape), reversed(self.shape), strict=False)
        facts.require(
            x.rank <= len(self.shape),
            *(dims.one_or_equals(have, want) for have, want in pairs),
            because=f"{show_shape(x.shape)} must broadcast to {show_shape(self.shape)}",
        )
        return x.with_shape(*self.shape)

    def reference(self, x: Array) -> Array:
        return np.broadcast_to(x, concrete(self.shape))


@dataclass(frozen=True)
class Slice(Movement):
    """`result[i] = x[start + i * step]` along each axis. A negative step reverses."""

    starts: Shape
    sizes: Shape
    steps: tuple[int, ...]

    def infer(self, facts: Facts, x: TensorType) -> TensorType:
        extents = x.expect_rank(len(self.sizes))
        where = f"{show_shape(self.sizes)} at {show_shape(self.starts)}"
        because = f"a slice of {where} must lie inside {x}"
        axes = zip(extents, self.starts, self.sizes, self.steps, strict=True)
        for extent, start, size, step in axes:
            facts.require(step != 0, because="a slice's step cannot be zero")
            if size == 0 or (start, size, step) == (0, extent, 1):
                continue
            # An empty slice passes too, if it starts where it would have ended.
            last = start + (size - 1) * step
            low, high = (start, last) if step > 0 else (last, start)
            facts.require(low >= 0, high < extent, because=because)
        return x.with_shape(*self.sizes)

    def reference(self, x: Array) -> Array:
        starts, sizes = concrete(self.starts), concrete(self.sizes)
        for axis, step in enumerate(self.steps):
            x = x[(slice(None),) * axis + (slice(starts[axis], None, step),)]
        return x[(*map(slice, sizes), ...)]


@dataclass(frozen=True)
class Pad(Movement):
    """`widths` has (before, after) for each axis. Only the constant mode reads `fill`."""

    widths: tuple[tuple[Dim, Dim], ...]
    mode: PadMode = "constant"

    def infer(self, facts: Facts, x: TensorType, fill: TensorType) -> TensorType:
        fill.expect_rank(0)
        fill.expect_dtype(x.dtype)
        extents, shape = x.expect_rank(len(self.widths)), []
        for extent, (before, after) in zip(extents, self.widths, strict=True):
            facts.require(before >= 0, after >= 0, because="padding cannot be negative")
            if self.mode != "constant" and (before, after) != (0, 0):
                facts.require(extent >= 1, because=f"{self.mode} padding needs an element to copy")
            shape.append(before + extent + after)
        return x.with_shape(*shape)

    def reference(self, x: Array, fill: Array) -> Array:
        widths = [concrete(pair) for pair in self.widths]
        if self.mode != "constant" and widths:
            return np.asarray(np.pad(x, np.array(widths), self.mode))
        pairs = list(zip(x.shape, widths, strict=True))
        result = np.full([before + n + after for n, (before, after) in pairs], fill, x.dtype)
        result[tuple(slice(before, before + n) for n, (before, _) in pairs)] = x
        return result


@dataclass(frozen=True)
class Concat(Movement):
    """The parts one after another along an axis."""

    axis: int

    def infer(self, facts: Facts, *parts: TensorType) -> TensorType:
        facts.require(len(parts) > 0, because="there is nothing to concatenate")
        result, total = parts[0], parts[0].expect_axis(self.axis)
        for part in parts[1:]:
            part.expect_dtype(result.dtype)
            total = total + part.expect_axis(self.axis)
            shape = facts.same_shape(
                result.with_extent(self.axis, part.shape[self.axis]).shape,
                part.shape,
                because=f"concatenated tensors may differ only along axis {self.axis}",
            )
            result = result.with_shape(*shape)
        return result.with_extent(self.axis, total)

    def reference(self, *parts: Array) -> Array:
        return np.concatenate(parts, self.axis)


@dataclass(frozen=True)
class UpdateSlice(Movement):
    """`x` with `update` written over it at `starts`."""

    starts: Shape

    def infer(self, facts: Facts, x: TensorType, update: TensorType) -> TensorType:
        update.expect_dtype(x.dtype)
        Slice(self.starts, update.expect_rank(x.rank), (1,) * x.rank).infer(facts, x)
        return x

    def reference(self, x: Array, update: Array) -> Array:
        result = x.copy()
        spans = zip(concrete(self.starts), update.shape, strict=True)
        result[tuple(slice(start, start + size) for start, size in spans)] = update
        return result


@dataclass(frozen=True)
class Iota(Op):
    """0, 1, 2 and so on."""

    size: Dim
    dtype: DType

    def infer(self, facts: Facts) -> TensorType:
        return TensorType(self.dtype, (self.size,))

    def reference(self) -> Array:
        return np.arange(*concrete((self.size,))).astype(self.dtype)
