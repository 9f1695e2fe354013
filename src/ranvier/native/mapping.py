"""Files mapped into memory. Unlike Python's own mappings, these hold no descriptor open."""

from __future__ import annotations

import ctypes
import mmap
import os
import weakref

from ranvier.native.memory import libc

_WORD = ctypes.c_ssize_t
_map = ctypes.CFUNCTYPE(*[_WORD] * 7, use_errno=True)(("mmap", libc))
_unmap = ctypes.CFUNCTYPE(ctypes.c_int, _WORD, _WORD)(("munmap", libc))
_advise = ctypes.CFUNCTYPE(ctypes.c_int, _WORD, _WORD, ctypes.c_int)(("madvise", libc))


class Mapping:
    """A read-only view of a file, which outlives the file's name and its descriptor."""

    def __init__(self, descriptor: int, size: int) -> None:
        address = _map(0, size, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, 0)
        if address == -1:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        self._address, pages = address, (ctypes.c_char * size).from_address(address)
        # Every view keeps `pages` alive.
        weakref.finalize(pages, _unmap, address, size).atexit = False
        self.view = memoryview(pages).cast("B").toreadonly()

    def put_back(self) -> None:
        """Stop counting the pages read so far as this process's memory."""
        _advise(self._address, len(self.view), mmap.MADV_DONTNEED)

    def is_whole(self) -> bool:
        """Whether the file is as long as it was. Touching what it has lost would be fatal."""
        reading, writing = os.pipe()
        try:
            return bool(os.write(writing, self.view[-1:]))
        except OSError:
            return False
        finally:
            os.close(reading)
            os.close(writing)


def trim_heap() -> None:
    """Give the system back what the C library has freed, where it would keep that."""
    if hasattr(libc, "malloc_trim"):
        libc.malloc_trim(0)
