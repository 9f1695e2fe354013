"""The inputs and outputs of a compilation."""

from __future__ import annotations

import math

from ranvier.formats.nnapi.network import Operand


class Edge:
    """An input or an output of one compilation, with what each binding of it asks, at hand."""

    def __init__(self, operand: Operand, is_input: bool) -> None:
        self.operand, self.is_input, self.dtype = operand, is_input, operand.dtype
        self.is_tensor = operand.is_tensor
        self.declared = operand.type, operand.extents, operand.scale, operand.zero_point
        self.nbytes = self.size_of(operand.extents)

    def size_of(self, extents: tuple[int, ...]) -> int:
        """In bytes, or zero if the extents leave it open."""
        return 0 if self.is_tensor and not extents else math.prod(extents) * self.dtype.itemsize
