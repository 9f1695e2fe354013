"""Memories: pools mapped from a descriptor, and tensors made for stated roles."""

from __future__ import annotations

import errno
import mmap
from collections.abc import Sequence
from typing import NoReturn

import numpy as np

from ranvier.formats.nnapi.network import Operand
from ranvier.graph.errors import InputError, ResultCode
from ranvier.graph.types import Array, u8
from ranvier.native.arrays import address
from ranvier.nnapi.library.edges import Edge
from ranvier.nnapi.library.pointers import Handle


class Memory(Handle):
    """A pool, unless it has `roles`. It then holds one tensor, which is `operand`."""

    def __init__(
        self, contents: Array, operand: Operand | None = None, roles: Sequence[Edge] = ()
    ) -> None:
        self.contents, self.operand, self.roles = contents, operand, roles
        self.address, self.is_initialized = address(contents), not roles

    def region(self, offset: int, length: int) -> int:
        """The address of these bytes of a pool."""
        if self.roles:
            raise InputError("a memory with roles can only be bound, whole, in one of them")
        if not (offset or length) or offset + length > self.contents.size:
            raise InputError(
                f"{length:,} bytes at {offset:,} are no region of a pool of {self.contents.size:,}"
            )
        return self.address + offset

    def expect_writable(self) -> None:
        if not self.contents.flags.writeable:
            raise InputError("the memory is read-only", remedy="map it with PROT_WRITE")

    def copy_to(self, other: Memory) -> None:
        if other is self:
            return
        other.is_initialized = not other.roles
        other.expect_writable()
        if not self.is_initialized:
            raise InputError("nothing has been written to the source")
        if self.operand and other.operand and not self.operand.admits(other.operand):
            raise InputError(f"the source is {self.operand}, but the target is {other.operand}")
        if (have := self.contents.size) != (room := other.contents.size):
            raise InputError(f"the source has {have:,} bytes, but the target has {room:,}")
        other.contents[...] = self.contents
        other.is_initialized = True


def from_descriptor(size: int, protection: int, descriptor: int, offset: int) -> Memory:
    if not size or descriptor < 0 or protection & ~(mmap.PROT_READ | mmap.PROT_WRITE):
        raise InputError("a pool needs a size, a descriptor, and only PROT_READ and PROT_WRITE")
    skipped = offset % mmap.ALLOCATIONGRANULARITY
    try:
        protection |= mmap.PROT_READ
        mapping = mmap.mmap(descriptor, skipped + size, prot=protection, offset=offset - skipped)
    except (OSError, ValueError, OverflowError) as error:
        is_closed = getattr(error, "errno", None) == errno.EBADF
        code = ResultCode.BAD_DATA if is_closed else ResultCode.UNMAPPABLE
        raise InputError(f"the descriptor cannot be mapped: {error}", code=code) from None
    return Memory(np.frombuffer(mapping, u8)[skipped:])


def from_hardware_buffer(buffer: int) -> NoReturn:
    raise InputError(
        "only Android has hardware buffers",
        remedy="use ANeuralNetworksMemory_createFromFd",
        code=ResultCode.UNMAPPABLE,
    )


def merged(a: tuple[int, ...], b: tuple[int, ...]) -> tuple[int, ...]:
    """All that two sets of dimensions say of one tensor."""
    if not a or not b:
        return a or b
    if len(a) != len(b) or any(x and y and x != y for x, y in zip(a, b, strict=True)):
        raise InputError(f"the dimensions {list(a)} and {list(b)} contradict each other")
    return tuple(map(max, a, b))
