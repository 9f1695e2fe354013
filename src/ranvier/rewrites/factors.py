"""Follows the parts of axes through reshapes and transposes, however those split and join them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from ranvier import ops
from ranvier.graph import dims
from ranvier.graph.dims import Dim, Shape
from ranvier.graph.ir import Node
from ranvier.graph.op import Op
from ranvier.ops.tensor import Tensor
from ranvier.rewrites.axes import inverse, permuted


@dataclass(eq=False)
class Factor:
    """An index. A reshape that cuts through it gives it `parts`, the slower one first."""

    extent: Dim
    parts: tuple[Factor, ...] = ()


# The factors of each axis of a tensor. An extent of 1 has none.
Layout: TypeAlias = Sequence[Sequence[Factor]]


def new_axis(extent: Dim) -> list[Factor]:
    return [] if extent == 1 else [Factor(extent)]


def leaves(*axes: Iterable[Factor]) -> list[Factor]:
    """The factors as finely as they have been cut by now."""
    return [leaf for axis in axes for f in axis for leaf in (leaves(f.parts) if f.parts else [f])]


def extent_of(axis: Iterable[Factor]) -> Dim:
    return dims.product(factor.extent for factor in axis)


def reshaped(layout: Layout, shape: Shape) -> Layout | None:
    pending, result = leaves(*layout)[::-1], []
    for wanted in shape:
        axis = []
        while wanted != 1 and pending:
            factor = pending.pop()
            if _quotient(wanted, factor.extent) is None:
                if (rest := _quotient(factor.extent, wanted)) is None:
                    return None
                factor.parts = Factor(wanted), Factor(rest)
                factor, faster = factor.parts
                pending.append(faster)
            axis.append(factor)
            wanted = wanted // factor.extent
        result.append(axis)
    return result if tuple(map(extent_of, result)) == shape and not pending else None


def _quotient(a: Dim, b: Dim) -> Dim | None:
    quotient = a // b
    return quotient if quotient * b == a else None


def before(move: Node[Op], layout: Layout) -> Layout | None:
    """The layout of the operand of a reshape, a transpose or a broadcast."""
    shape = move.inputs[0].shape
    if isinstance(move.op, ops.Transpose):
        return permuted(layout, inverse(move.op.permutation))
    if isinstance(move.op, ops.BroadcastTo):
        return of_operand(shape, layout)
    return reshaped(layout, shape) if isinstance(move.op, ops.Reshape) else None


def of_operand(shape: Shape, layout: Layout) -> Layout | None:
    """The layout of what broadcasts to this one, unless only a run can tell where it repeats."""
    pairs = zip(shape, layout[len(layout) - len(shape) :], strict=True)
    found = [[] if extent == 1 else axis for extent, axis in pairs]
    return found if tuple(map(extent_of, found)) == shape else None


def arranged(x: Tensor, layout: Layout, wanted: Layout) -> Tensor:
    """The tensor with its factors in other axes. One of which it has none keeps an extent of 1."""
    own, axes = leaves(*layout), [leaves(axis) for axis in wanted]
    axes = [axis if any(factor in own for factor in axis) else [] for axis in axes]
    order = leaves(*axes)
    x = x.reshape(*(factor.extent for factor in own))
    x = x.transpose(*(own.index(factor) for factor in order if factor in own))
    x = x.reshape(*(factor.extent if factor in own else 1 for factor in order))
    return x.broadcast_to(*(factor.extent for factor in order)).reshape(*map(extent_of, axes))
