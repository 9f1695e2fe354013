"""A flatbuffer reader that trusts no offset.

Fields are addressed by slot: their position in the schema's table, where a union takes two, its
tag and then its table. Arrays are views of the file.
"""

from __future__ import annotations

import struct
from typing import Any

import numpy as np

from ranvier.graph.errors import ModelError
from ranvier.graph.types import (
    Array,
    DType,
    boolean,
    f32,
    f64,
    i8,
    i16,
    i32,
    i64,
    u8,
    u16,
    u32,
    u64,
)

_SCALARS = {
    dtype: struct.Struct("<" + code)
    for dtype, code in zip(
        (boolean, i8, u8, i16, u16, i32, u32, i64, u64, f32, f64), "?bBhHiIqQfd", strict=True
    )
}
_OFFSET, _SIGNED_OFFSET, _SHORT = _SCALARS[u32], _SCALARS[i32], _SCALARS[u16]
_NOTHING = memoryview(b"")
_MOST_SLOTS = 64
# Offsets may share a target, so a small file could describe a vast tree. Decoding stops when it
# has covered the file this many times.
_MOST_PASSES = 16


class Buffer:
    """The bytes of one flatbuffer. `name` is what errors call it."""

    def __init__(self, data: Any, name: str) -> None:
        self.data = memoryview(data).cast("B").toreadonly()
        self.name = name
        self._allowance = _MOST_PASSES * len(self.data)
        self._layouts: dict[int, tuple[int, ...]] = {}

    @property
    def identifier(self) -> bytes:
        return bytes(self.data[4:8])

    def root(self) -> Table:
        return Table(self, self.follow(0))

    def damaged(self, cause: str) -> ModelError:
        return ModelError(f"the file is truncated or damaged: {cause}", where=self.name)

    def span(self, start: int, size: int) -> memoryview:
        if start < 0 or start + size > len(self.data):
            raise self._outside(start, size)
        return self.data[start : start + size]

    def unpack(self, scalar: struct.Struct, position: int) -> Any:
        if position < 0 or position + scalar.size > len(self.data):
            raise self._outside(position, scalar.size)
        return scalar.unpack_from(self.data, position)[0]

    def follow(self, position: int) -> int:
        """Where the offset stored at this position points."""
        target: int = position + self.unpack(_OFFSET, position)
        return target

    def vector(self, position: int, itemsize: int) -> memoryview:
        return self.span(position + _OFFSET.size, self.unpack(_OFFSET, position) * itemsize)

    def text(self, position: int) -> str:
        characters = self.vector(position, 1)
        self.charge(len(characters))
        return str(characters, "utf-8", "replace")

    def layout(self, table: int) -> tuple[int, ...]:
        """The offset of each of the table's fields, or zero for one that is absent."""
        position = table - self.unpack(_SIGNED_OFFSET, table)
        if position not in self._layouts:
            # The offsets follow two sizes: that of this list and that of the table.
            slots = min(max(self.unpack(_SHORT, position) // 2 - 2, 0), _MOST_SLOTS)
            offsets = self.span(position + 4, 2 * slots)
            self._layouts[position] = struct.unpack(f"<{slots}H", offsets)
        return self._layouts[position]

    def charge(self, size: int) -> None:
        """Count bytes that are being turned into Python objects."""
        self._allowance -= size
        if self._allowance < 0:
            raise self.damaged("its tables refer to the same bytes again and again")

    def _outside(self, start: int, size: int) -> ModelError:
        return self.damaged(
            f"it refers to {size:,} bytes at offset {start:,}, but is {len(self.data):,} bytes long"
        )


class Table:
    """One table. An absent field reads as its default, as empty, or as None for a table.

    Every call decodes afresh and counts against the buffer's allowance, so keep what you read.
    """

    __slots__ = ("_offsets", "_position", "buffer")

    def __init__(self, buffer: Buffer, position: int) -> None:
        self.buffer, self._position = buffer, position
        self._offsets = buffer.layout(position)

    def afresh(self) -> Table:
        """The same table with an allowance of its own, for reading it again later."""
        return Table(Buffer(self.buffer.data, self.buffer.name), self._position)

    def has(self, slot: int) -> bool:
        return slot < len(self._offsets) and self._offsets[slot] != 0

    def slots(self) -> list[int]:
        """Those of the fields that are present."""
        return [slot for slot, offset in enumerate(self._offsets) if offset]

    def scalar(self, slot: int, dtype: DType, default: float = 0) -> Any:
        if not self.has(slot):
            return default
        return self.buffer.unpack(_SCALARS[dtype], self._position + self._offsets[slot])

    def start(self, slot: int) -> int:
        """Where in the buffer a vector's elements begin."""
        return self._target(slot) + _OFFSET.size if self.has(slot) else 0

    def bytes(self, slot: int, itemsize: int = 1) -> memoryview:
        """The bytes of a vector, without a copy."""
        return self.buffer.vector(self._target(slot), itemsize) if self.has(slot) else _NOTHING

    def array(self, slot: int, dtype: DType) -> Array:
        """A vector of scalars, without a copy."""
        return np.frombuffer(self.bytes(slot, dtype.itemsize), dtype)

    def numbers(self, slot: int, dtype: DType) -> tuple[Any, ...]:
        """A vector of scalars, as Python numbers."""
        if not self.has(slot):
            return ()
        data = self.buffer.vector(self._target(slot), dtype.itemsize)
        self.buffer.charge(len(data))
        return struct.unpack(f"<{len(data) // dtype.itemsize}{_SCALARS[dtype].format[1]}", data)

    def text(self, slot: int) -> str:
        return self.buffer.text(self._target(slot)) if self.has(slot) else ""

    def texts(self, slot: int) -> list[str]:
        return [self.buffer.text(position) for position in self._targets(slot)]

    def table(self, slot: int) -> Table | None:
        return Table(self.buffer, self._target(slot)) if self.has(slot) else None

    def tables(self, slot: int) -> list[Table]:
        return [Table(self.buffer, position) for position in self._targets(slot)]

    def _target(self, slot: int) -> int:
        return self.buffer.follow(self._position + self._offsets[slot])

    def _targets(self, slot: int) -> list[int]:
        offsets = self.numbers(slot, u32)
        if not offsets:
            return []
        # A table costs more to decode than the few bytes that it may take.
        self.buffer.charge(4 * _OFFSET.size * len(offsets))
        first = self._target(slot) + _OFFSET.size
        return [first + _OFFSET.size * i + offset for i, offset in enumerate(offsets)]
