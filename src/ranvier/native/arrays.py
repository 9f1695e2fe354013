"""Arrays that start on a cache line, as generated code likes them."""

from __future__ import annotations

import numpy as np

from ranvier.graph.types import Array
from ranvier.native.memory import data_address

ALIGNMENT = 64


def aligned(offset: int) -> int:
    return -(-offset // ALIGNMENT) * ALIGNMENT


def address(array: Array) -> int:
    return int(array.ctypes.data)


def aligned_bytes(nbytes: int) -> Array:
    spare = np.empty(nbytes + ALIGNMENT, np.uint8)
    start = -data_address(spare) % ALIGNMENT
    return spare[start : start + nbytes]
