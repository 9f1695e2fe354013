"""The stated limits. Anything past them is refused before memory or time is spent on it."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ranvier.graph.errors import LimitError

MAX_FILE_BYTES = 1 << 34
MAX_TENSOR_BYTES = 1 << 32
MAX_EXTENT = (1 << 31) - 1
MAX_RANK = 16
MAX_OPERATORS = 200_000
MAX_NODES = 2_000_000
MAX_NESTING = 32
MAX_SEQUENCE = 4096
MAX_EXPRESSION_TERMS = 4096
MAX_EXPRESSION_DEPTH = 64


def check_tensor_size(shape: Sequence[int], itemsize: int, what: str = "a tensor") -> None:
    """An extent of zero counts as one, because the other extents still make strides."""
    if math.prod(filter(None, shape)) * itemsize > MAX_TENSOR_BYTES:
        raise LimitError(f"{what} of shape {list(shape)} is over {MAX_TENSOR_BYTES:,} bytes")
