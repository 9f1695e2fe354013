"""Memory that generated code runs from and works in."""

from __future__ import annotations

import ctypes
import errno
import mmap
import weakref

from ranvier.graph.errors import LimitError, ResultCode
from ranvier.graph.types import Array
from ranvier.native.frame import ARRAY_DATA_OFFSET
from ranvier.native.systems import system


def address_of(buffer: mmap.mmap) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(buffer))


def function_address(function: object) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0  # type: ignore[arg-type]


def data_address(array: Array) -> int:
    """Several times as fast as `array.ctypes.data`."""
    return ctypes.c_int64.from_address(id(array) + ARRAY_DATA_OFFSET).value


def out_of_memory(nbytes: int) -> LimitError:
    return LimitError(
        f"there is not enough memory for another {nbytes:,} bytes",
        remedy="use a smaller input, or give the process more memory",
        code=ResultCode.OUT_OF_MEMORY,
    )


def pages(size: int) -> mmap.mmap:
    """Zeroed memory that costs nothing until it is touched, and that a forked child copies."""
    try:
        return system.pages(max(size, 1))
    except OSError:
        raise out_of_memory(size) from None


class Code:
    """Machine code in memory, which is never writable and executable at once."""

    def __init__(self, code: bytes) -> None:
        try:
            self.address = system.map_code(code)
        except OSError as error:
            if error.errno == errno.ENOMEM:
                raise out_of_memory(len(code)) from None
            error.strerror = f"generated code cannot be made executable: {error.strerror}"
            raise
        weakref.finalize(self, system.unmap_code, self.address, len(code)).atexit = False
