"""The tensors that last from one run to the next."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Mapping

from ranvier.graph.errors import InputError
from ranvier.graph.source import Port
from ranvier.graph.types import Array
from ranvier.runtime import memory
from ranvier.runtime.ports import input_array


class Cell:
    """A run reads one buffer and writes the other, so a failed run changes nothing."""

    def __init__(self, initial: Array, allocate: memory.Allocate) -> None:
        self.initial, self.side, self._allocate = initial, 0, allocate
        # State may be large, so it gets memory only when it is first used.
        self._buffers: list[Array] = []

    @property
    def current(self) -> Array:
        return self._buffer(self.side)

    @property
    def spare(self) -> Array:
        return self._buffer(1 - self.side)

    def holds(self, array: Array) -> bool:
        """Whether the array has this cell's type and shape."""
        return (self.initial.dtype, self.initial.shape) == (array.dtype, array.shape)

    def reset(self) -> None:
        if self._buffers:
            self.current[...] = self.initial

    def _buffer(self, side: int) -> Array:
        if not self._buffers:
            shape, dtype = self.initial.shape, self.initial.dtype
            self._buffers = [memory.empty(shape, dtype, self._allocate) for _ in range(2)]
            self.reset()
        return self._buffers[side]


class State(Mapping[str, Array]):
    """State tensors by name. Reading gives a copy, and assigning copies in.

    Runs that share it take turns, and reading or assigning waits for a run in progress.
    """

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.cells: dict[str, Cell] = {}
        # Changes whenever a cell is replaced, which calls bound to the old one must notice.
        self.version = 0
        # Changes then too, and whenever any cell changes sides.
        self.turns = 0

    def declare(self, name: str, initial: Array, allocate: memory.Allocate) -> Cell:
        """The cell of this name. If its type is no longer this one, it starts again."""
        with self.lock:
            cell = self.cells.get(name)
            if not cell or not cell.holds(initial):
                cell = self.cells[name] = Cell(initial, allocate)
                self.version += 1
                self.turns += 1
            return cell

    def reset(self) -> None:
        with self.lock:
            for cell in self.cells.values():
                cell.reset()

    def __getitem__(self, name: str) -> Array:
        with self.lock:
            return memory.copy(self.cells[name].current)

    def __setitem__(self, name: str, value: object) -> None:
        with self.lock:
            if name not in self.cells:
                raise InputError(
                    f"there is no state named {name!r}", remedy=f"choose from {list(self.cells)}"
                )
            current = self.cells[name].current
            array = input_array(Port(name, current.dtype, current.shape), value, "state")
            if array is None or array.shape != current.shape:
                raise InputError(
                    f"state {name!r} cannot change its shape",
                    remedy=f"give an array of shape {list(current.shape)}",
                )
            current[...] = array

    def __contains__(self, name: object) -> bool:
        return name in self.cells

    def __iter__(self) -> Iterator[str]:
        return iter(list(self.cells))

    def __len__(self) -> int:
        return len(self.cells)
