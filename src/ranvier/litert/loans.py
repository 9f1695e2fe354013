"""Tells whether a caller holds a view of a tensor, by counting references as LiteRT does."""

from __future__ import annotations

from sys import getrefcount

import numpy as np

from ranvier.graph.types import Array, u8


class Loan:
    """`view()` gives a new view of the array."""

    def __init__(self, array: Array) -> None:
        self.array = array
        # NumPy makes this the base of every view, and of every slice of one.
        self._base = np.frombuffer(array.reshape(-1).view(u8).data, array.dtype)
        self.view = self._base.reshape(array.shape).view
        self._own_references = getrefcount(self._base)

    def is_out(self) -> bool:
        return getrefcount(self._base) > self._own_references
