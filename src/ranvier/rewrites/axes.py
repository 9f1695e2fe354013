"""Arithmetic on shapes and permutations."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, TypeVar

from ranvier.graph import dims
from ranvier.graph.dims import Dim, Shape

Item = TypeVar("Item")
Permutation = tuple[int, ...]


def permuted(items: Sequence[Item], order: Sequence[int]) -> tuple[Item, ...]:
    return tuple(items[axis] for axis in order)


def inverse(order: Sequence[int]) -> Permutation:
    return tuple(sorted(range(len(order)), key=order.__getitem__))


def keeps_memory_order(shape: Shape, order: Sequence[int]) -> bool:
    """Whether transposing a tensor of this shape moves only extents of 1."""
    moved = [axis for axis in order if shape[axis] != 1]
    return moved == sorted(moved)


def essential_transpose(shape: Shape, order: Sequence[int]) -> tuple[Shape, Permutation]:
    """The same movement of memory, without extents of 1 and with neighbours joined."""
    solid = [axis for axis, extent in enumerate(shape) if extent != 1]
    runs: list[list[int]] = []
    for position in (solid.index(axis) for axis in order if axis in solid):
        if runs and runs[-1][-1] == position - 1:
            runs[-1].append(position)
        else:
            runs.append([position])
    sources = sorted(runs)
    extents = tuple(dims.product(shape[solid[position]] for position in run) for run in sources)
    return extents, tuple(map(sources.index, runs))


class Group(NamedTuple):
    """Axes before and after a reshape that hold the same elements."""

    old: tuple[int, ...]
    new: tuple[int, ...]


def reshape_groups(old: Shape, new: Shape) -> list[Group] | None:
    """A reshape as the most independent parts, which leave out extents of 1.

    None if the sizes agree only at run time.
    """
    if 0 in old or 0 in new:
        return None
    old_axes, old_sizes = _running_sizes(old)
    new_axes, new_sizes = _running_sizes(new)
    if old_sizes[-1:] != new_sizes[-1:]:
        return None
    groups, old_start, new_start = [], 0, 0
    for old_end, size in enumerate(old_sizes, 1):
        if size in new_sizes:
            new_end = new_sizes.index(size) + 1
            groups.append(Group(old_axes[old_start:old_end], new_axes[new_start:new_end]))
            old_start, new_start = old_end, new_end
    return groups


def _running_sizes(shape: Shape) -> tuple[tuple[int, ...], list[Dim]]:
    axes = tuple(axis for axis, extent in enumerate(shape) if extent != 1)
    sizes: list[Dim] = []
    for axis in axes:
        sizes.append(sizes[-1] * shape[axis] if sizes else shape[axis])
    return axes, sizes
