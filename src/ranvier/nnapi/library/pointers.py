"""What a C program's pointers point at: its own memory, and our objects."""

from __future__ import annotations

import ctypes
import sys
from enum import IntEnum
from itertools import count
from struct import Struct, pack_into, unpack_from
from typing import Any, TypeVar

from numpy import ndarray

from ranvier.formats.nnapi.codes import OperandType
from ranvier.graph.errors import InputError, ResultCode
from ranvier.graph.limits import MAX_OPERATORS, MAX_RANK
from ranvier.graph.types import Array, DType

_Code = TypeVar("_Code", bound=IntEnum)

# The whole address space as one buffer, in which an address is an offset. Making a view of each
# pointer instead would take longer than the rest of a call.
MEMORY = memoryview((ctypes.c_ubyte * sys.maxsize).from_address(0)).cast("B")
# NumPy takes a buffer that starts at zero for none, and would allocate.
_FROM_ONE = MEMORY[1:]
# By the numbers that the program takes for pointers. None is used twice, so a stale one is caught.
LIVE: dict[int, Any] = {}

_NUMBERS = count(1 << 12, 16)
_OPERAND_TYPE = Struct("iIPfi")
_LONGEST_LIST = 16 * MAX_OPERATORS


class Handle:
    """An object that the program can hold. Those that it refers to live as long as it does."""

    number = 0

    def publish(self) -> int:
        if not self.number:
            self.number = next(_NUMBERS)
            LIVE[self.number] = self
        return self.number

    def free(self) -> None:
        LIVE.pop(self.number, None)


def array_at(address: int, shape: tuple[int, ...], dtype: DType) -> Array:
    return ndarray(shape, dtype, _FROM_ONE, address - 1)


def read_list(code: str, address: int, length: int) -> tuple[Any, ...]:
    """`code` is the elements' type, as `struct` spells it."""
    if length > _LONGEST_LIST:
        raise InputError(f"a list of {length:,} is past the limit of {_LONGEST_LIST:,}")
    if length and not address:
        raise InputError(f"a list of {length:,} is null", code=ResultCode.UNEXPECTED_NULL)
    return unpack_from(f"{length}{code}", MEMORY, address)


def write(code: str, address: int, *values: float) -> None:
    pack_into(f"{len(values)}{code}", MEMORY, address, *values)


def read_operand_type(address: int) -> tuple[OperandType | int, tuple[int, ...], float, int]:
    """The type, the extents, the scale and the zero point."""
    type, rank, extents, scale, zero_point = _OPERAND_TYPE.unpack_from(MEMORY, address)
    if rank > MAX_RANK:
        raise InputError(f"a rank of {rank:,} is past the limit of {MAX_RANK}")
    return type, read_list("I", extents, rank), scale, zero_point


def member(kind: type[_Code], code: int) -> _Code:
    try:
        return kind(code)
    except ValueError:
        raise InputError(f"{code} is not a {kind.__name__}") from None
