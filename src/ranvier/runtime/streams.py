"""Fits an execution's state to a plan."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from ranvier.graph import dims
from ranvier.graph.errors import ShapeError
from ranvier.runtime import residence
from ranvier.runtime.plans.plan import Plan
from ranvier.runtime.plans.selection import Plans
from ranvier.runtime.state import Cell, State

_LEAST_CAPACITY = 64


def declare(state: State, plans: Plans, plan: Plan, sizes: Mapping[str, int]) -> list[Cell]:
    """The cells that carry the plan's state. A resized model's start from the initial values."""
    cells = []
    for declared, (read, written) in zip(plan.state, plan.state_slots, strict=True):
        type, initial, growth = plan.tensors[read].type, declared.initial, declared.growth
        shape = dims.evaluate((type.with_extent(growth.axis, 0) if growth else type).shape, sizes)
        try:
            initial = initial if shape is None else np.broadcast_to(initial, shape)
        except ValueError:
            cause = f"state {declared.name!r} is {list(initial.shape)}, not {list(shape or ())}"
            raise ShapeError(cause, where=plans.name) from None
        home = residence.home_of(plan, plans.devices, read, written)
        cells.append(state.declare(declared._replace(initial=initial), home))
        if not growth and (after := plan.tensors[written].shape_at(sizes)) is not None:
            expect_same_shape(cells[-1], after, plans.name)
    return cells


def make_room(
    state: State, plan: Plan, cells: Sequence[Cell], sizes: Mapping[str, int]
) -> dict[str, int]:
    """Let the cells that grow take one more run. Gives the value of each capacity's symbol."""
    groups: dict[str, list[Cell]] = {}
    wanted: dict[str, dict[str, int]] = {}
    for cell, declared, (read, _) in zip(cells, plan.state, plan.state_slots, strict=True):
        if growth := declared.growth:
            symbol = str(plan.tensors[read].type.shape[growth.axis])
            groups.setdefault(symbol, []).append(cell)
            if growth.length not in wanted.setdefault(symbol, {}):
                (added,) = dims.evaluate([growth.added], sizes) or (0,)
                wanted[symbol][growth.length] = state.used(cell) + added
    capacities = {}
    for symbol, group in groups.items():
        present, needed = [state.capacity(cell) for cell in group], max(wanted[symbol].values())
        capacity = max(present)
        if capacity < max(needed, 1):
            # Spare room in proportion keeps the cost of copying in step with the length.
            capacity = -(-(needed + needed // 2 + 1) // _LEAST_CAPACITY) * _LEAST_CAPACITY
        for cell, has in zip(group, present, strict=True):
            if has < capacity:
                state.enlarge(cell, capacity)
        capacities[symbol] = capacity
    return capacities


def longest_lengths(state: State, plan: Plan, sizes: Mapping[str, int]) -> dict[Cell, int]:
    """For each cell that holds a length, the most at which one more run still has room."""
    longest: dict[Cell, int] = {}
    for declared in plan.state:
        if growth := declared.growth:
            (added,) = dims.evaluate([growth.added], sizes) or (0,)
            length, most = state.cells[growth.length], state.capacity(state.cells[declared.name])
            longest[length] = min(longest.get(length, most), most - added)
    return longest


def expect_same_shape(cell: Cell, shape: tuple[int, ...], model: str) -> None:
    if shape != cell.initial.shape:
        cause = f"a state tensor would change from {list(cell.initial.shape)} to {list(shape)}"
        raise ShapeError(cause, where=model)
