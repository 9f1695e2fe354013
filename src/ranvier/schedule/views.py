"""Tensors that are only another way to address a stored one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ranvier import ops
from ranvier.graph import dims
from ranvier.graph.dims import Dim, Shape
from ranvier.graph.facts import Facts
from ranvier.graph.ir import Node, Value
from ranvier.graph.op import Op
from ranvier.graph.origin import Origin
from ranvier.graph.types import DType, TensorType

# Gives the extra offset and the new strides for old strides, or None if there are none.
Restride = Callable[[Shape], tuple[Dim, Shape] | None]


class MachineOp(Op):
    """An operator without a reference, so that nothing tries to fold it."""

    is_pure = False


@dataclass(frozen=True)
class Windows(MachineOp):
    """An NHWC image as (batch, rows, columns, window rows, window columns, channels): a view."""

    size: tuple[int, int]
    window: ops.Window

    def infer(self, facts: Facts, x: TensorType) -> TensorType:
        n, h, w, channels = x.shape
        positions = self.window.positions(facts, (h, w), self.size)
        return x.with_shape(n, *positions, *self.size, channels)


class Lookup(NamedTuple):
    """A term of an address that comes from data: `index * stride`."""

    indices: View
    dtype: DType
    stride: Dim
    # None if the indices are known to be in range.
    extent: Dim | None
    origin: Origin


class View(NamedTuple):
    """Element `i` is `base[offset + i . strides + lookups]`, where the base is stored densely.

    Without a base, the element is the address itself, which is all that an `Iota` needs.
    """

    base: Value | None
    shape: Shape
    strides: Shape
    offset: Dim = 0
    lookups: tuple[Lookup, ...] = ()

    @classmethod
    def whole(cls, value: Value) -> View:
        return cls(value, value.shape, dense_strides(value.shape))

    @property
    def is_plain(self) -> bool:
        return self.base is not None and not self.lookups

    @property
    def is_dense(self) -> bool:
        return self.is_plain and self.strides == dense_strides(self.shape)

    @property
    def is_whole(self) -> bool:
        """Whether it is all of its base, in order."""
        base = self.base
        return base is not None and self.is_dense and base.type.size == dims.product(self.shape)

    @property
    def has_contiguous_rows(self) -> bool:
        return self.is_plain and (not self.shape or self.shape[-1] == 1 or self.strides[-1] == 1)

    @property
    def bases(self) -> list[Value]:
        own = [] if self.base is None else [self.base]
        return own + [base for lookup in self.lookups for base in lookup.indices.bases]

    def restrided(self, shape: Shape, restride: Restride) -> View | None:
        moved = restride(self.strides)
        indices = [lookup.indices.restrided(shape, restride) for lookup in self.lookups]
        lookups = tuple(
            old._replace(indices=new) for old, new in zip(self.lookups, indices, strict=True) if new
        )
        if moved is None or len(lookups) < len(indices):
            return None
        strides = tuple(0 if extent == 1 else s for extent, s in zip(shape, moved[1], strict=True))
        return View(self.base, shape, strides, self.offset + moved[0], lookups)

    def mapped(self, shape: Shape, restride: Restride) -> View:
        view = self.restrided(shape, restride)
        assert view is not None
        return view

    def broadcast_to(self, shape: Shape) -> View:
        if shape == self.shape:
            return self
        added = len(shape) - len(self.shape)
        # An extent that may turn out to be 1 must then stand still.
        moves = [
            1 if have == want else dims.minimum(have - 1, 1)
            for have, want in zip(self.shape, shape[added:], strict=True)
        ]
        return self.mapped(shape, lambda old: (0, (0,) * added + _scaled(old, moves)))

    def sliced(self, starts: Shape, sizes: Shape, steps: Shape | None = None) -> View:
        steps = steps or (1,) * len(sizes)
        return self.mapped(sizes, lambda old: (dot(old, starts), _scaled(old, steps)))

    def reshaped(self, shape: Shape) -> View | None:
        """None if the elements would have to move."""
        return self.restrided(shape, lambda old: _reshape(self.shape, old, shape))

    def gathered(self, op: ops.Gather, shape: Shape, lookup: Lookup) -> View:
        """The lookup has the operator's own indices, and no stride yet."""
        axis, shared, indices = op.axis, op.batch_dims, lookup.indices
        picked = len(indices.shape) - shared
        after = (0,) * (len(shape) - axis - picked)
        index = indices.mapped(
            shape, lambda s: (0, s[:shared] + (0,) * (axis - shared) + s[shared:] + after)
        )

        def pick(view: View) -> View:
            lookups = [inner._replace(indices=pick(inner.indices)) for inner in view.lookups]
            if view.strides[axis] != 0 or view is self:
                lookups.append(lookup._replace(indices=index, stride=view.strides[axis]))
            strides = view.strides[:axis] + (0,) * picked + view.strides[axis + 1 :]
            return View(view.base, shape, strides, view.offset, tuple(lookups))

        return pick(self)


VIEW_OPS = (
    ops.Reshape,
    ops.Transpose,
    ops.Slice,
    ops.BroadcastTo,
    ops.Gather,
    ops.Iota,
    ops.Bitcast,
    Windows,
)


def view_through(node: Node[Op], inputs: Sequence[View]) -> View | None:
    """The node's result as a view, or None if its first operand must be made dense first."""
    op, shape = node.op, node.output.shape
    if isinstance(op, ops.Iota):
        return View(None, shape, dense_strides(shape))
    x = inputs[0]
    match op:
        case ops.Reshape() if x.is_dense:
            return x._replace(shape=shape, strides=dense_strides(shape))
        case ops.Reshape():
            return x.reshaped(shape)
        case ops.Transpose(permutation):
            return x.mapped(shape, lambda old: (0, tuple(old[axis] for axis in permutation)))
        case ops.Slice(starts, _, steps):
            return x.sliced(starts, shape, steps)
        case ops.BroadcastTo():
            return x.broadcast_to(shape)
        case ops.Gather(axis):
            # Deeper nests would repeat their indices' loads without end.
            if len(x.bases) + len(inputs[1].bases) > 6 and x.lookups:
                return None
            extent, indices = x.shape[axis], node.inputs[1]
            checked = None if _are_within(indices, extent) else extent
            return x.gathered(op, shape, Lookup(inputs[1], indices.dtype, 0, checked, node.origin))
        case Windows(_, window):
            steps = (*window.stride, *window.dilation)
            return x.mapped(shape, lambda s: (0, (s[0], *_scaled(s[1:3] * 2, steps), s[3])))
    raise AssertionError(op)


def dense_strides(shape: Shape) -> Shape:
    """Row-major strides, with zero for an extent of 1 so that equal layouts compare equal."""
    strides: list[Dim] = []
    step: Dim = 1
    for extent in reversed(shape):
        strides.append(0 if extent == 1 else step)
        step = step * extent
    return tuple(reversed(strides))


def dot(a: Sequence[Dim], b: Sequence[Dim]) -> Dim:
    total: Dim = 0
    for x, y in zip(a, b, strict=True):
        if x != 0 and y != 0:
            total = total + x * y
    return total


def coalesce(shape: Shape, layouts: Sequence[Shape], axes: Sequence[int]) -> dict[int, Dim]:
    """Merge those of the axes that every layout steps through as one, and drop extents of 1.

    The result maps the innermost axis of each merged run, which has its strides, to its extent.
    """
    merged: dict[int, Dim] = {}
    outer = None
    for axis in axes:
        extent = shape[axis]
        if extent == 1:
            continue
        if outer is not None and all(s[outer] == s[axis] * extent for s in layouts):
            extent = merged.pop(outer) * extent
        merged[axis], outer = extent, axis
    return merged


def _are_within(indices: Value, extent: Dim) -> bool:
    known = indices.constant
    if known is None or not isinstance(extent, int):
        return False
    return bool(((known >= 0) & (known < extent)).all())


def _scaled(strides: Shape, factors: Sequence[Dim]) -> Shape:
    return tuple(stride * factor for stride, factor in zip(strides, factors, strict=True))


def _reshape(old: Shape, strides: Shape, new: Shape) -> tuple[Dim, Shape] | None:
    """Strides for the new shape, if it only splits the runs that the old strides merge into."""
    runs = list(coalesce(old, [strides], range(len(old))).items())
    result: list[Dim] = []
    covered: Dim = 1
    for extent in reversed(new):
        if extent == 1:
            result.append(0)
            continue
        if not runs:
            return None
        axis, length = runs[-1]
        result.append(strides[axis] * covered)
        covered = covered * extent
        if covered == length:
            runs.pop()
            covered = 1
    return None if runs else (0, tuple(reversed(result)))
