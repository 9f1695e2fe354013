"""The tensors that last from one run to the next.

Each has two buffers. A run reads the current one and writes the other, and one integer says for
all of them which is which. So a single store commits a run, and whatever stops it sooner, be it a
failure or Ctrl-C, leaves every tensor as it was. A tensor that only grows needs no second buffer:
a run writes past its length, and that length is state of the ordinary kind.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator, Mapping

import numpy as np

from ranvier.devices.protocol import Device
from ranvier.graph.errors import DeviceError, Error, InputError
from ranvier.graph.source import Port
from ranvier.graph.state import State as Declared
from ranvier.graph.types import Array
from ranvier.runtime import memory, residence
from ranvier.runtime.ports import input_array
from ranvier.runtime.residence import Memory


class Cell:
    """One state tensor. `bit` is its place in `State.sides`."""

    def __init__(self, declared: Declared, bit: int, home: Device | None) -> None:
        self.declared, self.initial, self.bit, self.home = declared, declared.initial, bit, home
        self.axis = declared.growth.axis if declared.growth else None
        # State may be large, so it gets memory only when it is first used.
        self.buffers: dict[bool, Memory] = {}

    def start(self) -> Array:
        if not self.declared.is_random:
            return self.initial
        entropy = np.frombuffer(os.urandom(self.initial.nbytes), self.initial.dtype)
        return entropy.reshape(self.initial.shape)

    def buffer(self, sides: int) -> Memory:
        """The one that is current while the state is on these sides."""
        side = bool(sides & self.bit)
        if side not in self.buffers:
            self.buffers[side] = self.filled(self.start())
        return self.buffers[side]

    def filled(self, contents: Array, capacity: int = 0) -> Memory:
        """New memory that starts with these contents."""
        if self.axis is not None and capacity > contents.shape[self.axis]:
            shape = (*contents.shape[: self.axis], capacity, *contents.shape[self.axis + 1 :])
            roomy = memory.zeros(shape, contents.dtype)
            roomy[tuple(map(slice, contents.shape))] = contents
            if self.home is None:
                return roomy
            contents = roomy
        buffer = residence.allocate(contents.shape, self.initial.dtype, self.home)
        residence.write(buffer, contents)
        return buffer

    def holds(self, array: Array) -> bool:
        """Whether the array has this cell's type and shape, however far it has grown."""
        extents = enumerate(zip(self.initial.shape, array.shape, strict=False))
        is_alike = (self.initial.dtype, self.initial.ndim) == (
            memory.native(array.dtype),
            array.ndim,
        )
        return is_alike and all(own == other or axis == self.axis for axis, (own, other) in extents)


class State(Mapping[str, Array]):
    """State tensors by name. Reading gives a copy, and assigning copies in.

    Runs that share it take turns, and reading or assigning waits for a run in progress.
    """

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.cells: dict[str, Cell] = {}
        # A bit for each cell, which says which of its buffers is current.
        self.sides = 0
        # Changes whenever a buffer is replaced, which calls bound to the old one must notice.
        self.version = 0

    def declare(self, declared: Declared, home: Device | None) -> Cell:
        """The cell of this name. If its type is no longer this one, it starts again."""
        with self.lock:
            cell = self.cells.get(declared.name)
            if not cell or not cell.holds(declared.initial):
                self.version += 1
                if cell and declared.growth:
                    length = self.cells[declared.growth.length]
                    self._commit({length: length.initial})
                bit = cell.bit if cell else 1 << len(self.cells)
                cell = self.cells[declared.name] = Cell(declared, bit, home)
            elif cell.home is not home:
                self.bring_to_host(cell)
            return cell

    def capacity(self, cell: Cell) -> int:
        assert cell.axis is not None
        return cell.buffer(self.sides).shape[cell.axis]

    def used(self, cell: Cell) -> int:
        assert cell.declared.growth is not None
        return int(residence.read(self.cells[cell.declared.growth.length].buffer(self.sides)))

    def enlarge(self, cell: Cell, capacity: int) -> None:
        larger = cell.filled(self._contents(cell), capacity)
        self.version += 1
        cell.buffers = {bool(self.sides & cell.bit): larger}

    def bring_to_host(self, cell: Cell) -> None:
        """Move a cell out of memory that only its device can address."""
        current = cell.buffers.get(bool(self.sides & cell.bit))
        if isinstance(current, np.ndarray):
            return
        self.version += 1
        kept: dict[bool, Memory] = {}
        try:
            if current is not None:
                kept[bool(self.sides & cell.bit)] = residence.read(current)
        except Error as error:
            for lost in self.cells.values():
                lost.home, lost.buffers = None, {}
            cause = f"the state was lost with its device, and has been reset: {error.cause}"
            raise DeviceError(cause, where=error.where, remedy="start the stream again") from error
        cell.home, cell.buffers = None, kept

    def update(self, values: Mapping[str, object]) -> None:
        """Assign all of these, such as a snapshot's, or none if any is wrong."""
        with self.lock:
            self._commit(dict(self._checked(name, value) for name, value in values.items()))

    def reset(self) -> None:
        with self.lock:
            self._commit({cell: cell.start() for cell in self.cells.values() if cell.buffers})

    def __getitem__(self, name: str) -> Array:
        with self.lock:
            return memory.copy(self._contents(self.cells[name]))

    def __setitem__(self, name: str, value: object) -> None:
        self.update({name: value})

    def __contains__(self, name: object) -> bool:
        return name in self.cells

    def __iter__(self) -> Iterator[str]:
        return iter(list(self.cells))

    def __len__(self) -> int:
        return len(self.cells)

    def _contents(self, cell: Cell) -> Array:
        contents = residence.read(cell.buffer(self.sides))
        if cell.axis is None:
            return contents
        return contents[(slice(None),) * cell.axis + (slice(self.used(cell)),)]

    def _checked(self, name: str, value: object) -> tuple[Cell, Array]:
        if name not in self.cells:
            raise InputError(
                f"there is no state named {name!r}", remedy=f"choose from {list(self.cells)}"
            )
        cell = self.cells[name]
        array = input_array(Port(name, cell.initial.dtype, cell.initial.shape), value, "state")
        if array is None or not cell.holds(array):
            raise InputError(
                f"state {name!r} cannot change its shape",
                remedy=f"give an array of shape {list(cell.initial.shape)}",
            )
        return cell, array

    def _commit(self, arrays: Mapping[Cell, Array]) -> None:
        sides = self.sides ^ sum(cell.bit for cell in arrays)
        for cell, array in arrays.items():
            if cell.axis is None:
                residence.write(cell.buffer(sides), array)
            else:
                self.version += 1
                cell.buffers[bool(sides & cell.bit)] = cell.filled(array)
        self.sides = sides
        for cell in arrays:
            if cell.axis is not None:
                cell.buffers.pop(not sides & cell.bit, None)
