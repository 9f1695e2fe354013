"""The words that pass between the host and the DSP's server.

A request is a serial number, a `Command` and three arguments. The answer is the serial number, a
result, and a seal over both, so that a late, torn or stray answer is never taken for a true one.
"""

from __future__ import annotations

import struct
from enum import IntEnum

REQUEST, ANSWER = struct.Struct("<5I"), struct.Struct("<3I")
SEAL = 0x52616E76
FAILED = 0xFFFFFFFF


class Command(IntEnum):
    VERSION = 1
    # The first page, the number of pages, and the shared file's descriptor. They give an address.
    MAP_DATA = 2
    MAP_CODE = 3
    # An address and a number of pages.
    UNMAP = 4
    # The addresses of a function and of its frame. It gives the function's status.
    EXECUTE = 5
