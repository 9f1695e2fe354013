"""Files mapped into memory. Unlike Python's own mappings, these hold no descriptor open."""

from __future__ import annotations

import ctypes
import os
import weakref

from ranvier.native.systems import system


class Mapping:
    """A read-only view of a file, which outlives the file's name and its descriptor."""

    def __init__(self, descriptor: int, size: int) -> None:
        address = system.map_file(descriptor, size)
        self._address, pages = address, (ctypes.c_char * size).from_address(address)
        # Every view keeps `pages` alive.
        weakref.finalize(pages, system.unmap_file, address, size).atexit = False
        self.view = memoryview(pages).cast("B").toreadonly()

    def put_back(self) -> None:
        """Stop counting the pages read so far as this process's memory."""
        system.put_back(self._address, len(self.view))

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
