"""Large constants, which are worked out each time that they are needed and never kept.

One is a range of a model's file, or an operator applied to other constants. Its key names that
recipe, so packed weights can be found again without reading the model.
"""

from __future__ import annotations

import math
import weakref
from _blake2 import blake2b
from collections.abc import Callable
from typing import Any

import numpy as np

from ranvier.graph.forks import unforked
from ranvier.graph.types import Array, DType

LEAST_DEFERRED_BYTES = 1 << 16


class Deferred:
    """`steps` counts the operators that `compute` applies."""

    __slots__ = ("_compute", "_latest", "dtype", "key", "shape", "steps")

    def __init__(
        self,
        recipe: object,
        dtype: DType,
        shape: tuple[int, ...],
        compute: Callable[[], Array],
        steps: int = 0,
    ) -> None:
        self.key = blake2b(ascii((recipe, dtype, shape)).encode(), digest_size=20).hexdigest()
        self.dtype, self.shape, self.steps, self._compute = dtype, shape, steps, compute
        self._latest: Callable[[], Array | None] = lambda: None

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def array(self) -> Array:
        """The contents. While someone holds them, asking again costs nothing."""
        array = self._latest()
        if array is None:
            array = self._compute()
            self._latest = weakref.ref(array)
        return array

    def __reduce__(self) -> tuple[Any, ...]:
        return np.asarray, (self.array(),)


def array_of(constant: Array | Deferred) -> Array:
    return constant.array() if isinstance(constant, Deferred) else constant


def key_of(constant: Array | Deferred) -> str:
    """Equal for constants of one recipe, and for arrays of equal contents."""
    if isinstance(constant, Deferred):
        return constant.key
    with unforked:
        import hashlib

    contents = hashlib.sha256(np.ascontiguousarray(constant).reshape(-1).view(np.uint8).data)
    return f"{constant.dtype}{constant.shape}{contents.hexdigest()}"
