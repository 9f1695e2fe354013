"""Seeded inputs, for when the user gives none."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ranvier.graph.limits import check_tensor_size
from ranvier.graph.types import Array, DType, integer_range, is_integer


def random_array(rng: np.random.Generator, dtype: DType, shape: Sequence[int]) -> Array:
    """Floats in -1..1, and narrow integers over their whole range.

    Wider integers are usually indices or masks, so they are 0 or 1.
    """
    check_tensor_size(shape, dtype.itemsize, "an input")
    if is_integer(dtype) and dtype.itemsize <= 2:
        return np.asarray(rng.integers(*integer_range(dtype), shape, dtype, endpoint=True))
    if dtype.kind in "biu":
        return np.asarray(rng.integers(0, 2, shape)).astype(dtype)
    return np.asarray(rng.uniform(-1, 1, shape)).astype(dtype)
