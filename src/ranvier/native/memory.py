"""Memory that generated code runs from and works in."""

from __future__ import annotations

import ctypes
import mmap

from ranvier.graph.errors import LimitError, ResultCode
from ranvier.graph.types import Array
from ranvier.native.frame import ARRAY_DATA_OFFSET
from ranvier.native.host import architecture

libc = ctypes.CDLL(None, use_errno=True)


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
        return mmap.mmap(-1, max(size, 1), flags=mmap.MAP_PRIVATE)
    except OSError:
        raise out_of_memory(size) from None


class Code:
    """Machine code in memory, which is never writable and executable at once."""

    def __init__(self, code: bytes) -> None:
        self._pages = pages(len(code))
        self._pages.write(code)
        self.address = address_of(self._pages)
        start, size = ctypes.c_void_p(self.address), ctypes.c_size_t(len(code))
        if libc.mprotect(start, size, mmap.PROT_READ | mmap.PROT_EXEC):
            raise OSError(ctypes.get_errno(), "cannot make generated code executable")
        if architecture() == "aarch64":
            # Arm's instruction cache does not see writes. NumPy has already loaded this library.
            clear_cache = ctypes.CDLL("libgcc_s.so.1")["__clear_cache"]
            clear_cache(start, ctypes.c_void_p(self.address + len(code)))
