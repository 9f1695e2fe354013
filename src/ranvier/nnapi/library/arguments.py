"""What an execution's input or output is bound to, and NNAPI's rules for binding it."""

from __future__ import annotations

from typing import NamedTuple

from ranvier.formats.nnapi import operands
from ranvier.graph.errors import Error, InputError
from ranvier.graph.types import Array, boolean, u8
from ranvier.nnapi.library.edges import Edge
from ranvier.nnapi.library.memories import Memory, merged
from ranvier.nnapi.library.pointers import array_at, read_operand_type


class Argument(NamedTuple):
    """An address of zero omits it. An output's extents may be partly unknown."""

    edge: Edge
    extents: tuple[int, ...]
    address: int
    length: int
    memory: Memory | None

    def read(self) -> Array | None:
        """An input, as it is now."""
        edge, extents, address, _, memory = self
        if not address:
            return None
        if memory and not memory.is_initialized:
            raise Error("nothing has been written to an input's memory")
        if edge.dtype is boolean:
            # Any byte but zero is true.
            return array_at(address, extents, u8).astype(boolean)
        return array_at(address, extents, edge.dtype)

    def room(self) -> Array | None:
        """The bytes that an output may be written to."""
        return array_at(self.address, (self.length,), u8) if self.address else None

    def holds(self, shape: tuple[int, ...]) -> bool:
        """Whether an output has room for this shape, which must agree with the binding's."""
        if shape == self.extents and 0 not in shape and (shape or not self.edge.is_tensor):
            return True
        pairs = zip(self.extents, shape, strict=False)
        is_allowed = len(shape) == len(self.extents) and all(a in (0, b) for a, b in pairs)
        if self.extents and self.address and not is_allowed:
            raise Error(f"an output is {list(shape)}, but was bound as {list(self.extents)}")
        return not self.address or self.edge.size_of(shape) <= self.length


def in_buffer(
    edge: Edge, type: int, address: int, length: int, is_padded: bool, memory: Memory | None = None
) -> Argument:
    extents, needed = edge.operand.extents, edge.nbytes
    if type and (stated := read_operand_type(type)) != edge.declared:
        extents = _filled_in(edge, *stated)
        needed = edge.size_of(extents)
    if address and edge.is_input and not needed:
        raise InputError(f"the shape of {edge.operand} is not known", remedy="give its type")
    is_inexact = address and length != needed
    if is_inexact and (not needed <= length <= operands.MOST_BYTES or (needed and not is_padded)):
        raise InputError(f"it takes {needed:,} bytes, but is given {length:,}")
    return Argument(edge, extents, address, length, memory)


def in_memory(
    edge: Edge, type: int, memory: Memory, offset: int, length: int, is_padded: bool
) -> Argument:
    if not edge.is_input:
        memory.expect_writable()
    if memory.operand is None or edge not in memory.roles or offset or length:
        return in_buffer(edge, type, memory.region(offset, length), length, is_padded, memory)
    stated = _filled_in(edge, *read_operand_type(type)) if type else edge.operand.extents
    extents = merged(stated, memory.operand.extents)
    if edge.is_input and stated != extents:
        raise InputError(f"the shape of {edge.operand} is not known", remedy="give its type")
    return Argument(edge, extents, memory.address, memory.contents.size, memory)


def _filled_in(
    edge: Edge, type: int, extents: tuple[int, ...], scale: float, zero_point: int
) -> tuple[int, ...]:
    """The extents of a type that may add to the model's. The model's quantization stands."""
    operand = edge.operand
    if type != operand.type:
        raise InputError(f"the type's code is {type}, but the model has {operand}")
    operands.declare(operand.type, extents, scale, zero_point)
    if merged(operand.extents, extents) != extents:
        raise InputError(f"the dimensions {list(extents)} leave out some of those of {operand}")
    return extents
