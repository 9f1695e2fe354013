"""Memory that generated code runs from and works in."""

from __future__ import annotations

import contextlib
import ctypes
import mmap

from ranvier.native.host import architecture

libc = ctypes.CDLL(None, use_errno=True)
_LEAST_FOR_HUGE_PAGES = 4 << 20


def address_of(buffer: mmap.mmap) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(buffer))


def function_address(function: object) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0  # type: ignore[arg-type]


def pages(size: int) -> mmap.mmap:
    """Zeroed memory that costs nothing until it is touched, and that a forked child copies."""
    memory = mmap.mmap(-1, max(size, 1), flags=mmap.MAP_PRIVATE)
    if size >= _LEAST_FOR_HUGE_PAGES:
        # It is only advice, and not every kernel takes it.
        with contextlib.suppress(OSError, AttributeError):
            memory.madvise(mmap.MADV_HUGEPAGE)
    return memory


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
