"""The builder in which weights are packed."""

from __future__ import annotations

import math
from collections.abc import Hashable

from ranvier.graph.builder import Builder
from ranvier.graph.ir import Value
from ranvier.graph.op import Op
from ranvier.rewrites.engine import constant_key


class Packer(Builder):
    """While `is_sharing`, it folds nothing twice: weights that many layers use are packed once."""

    def __init__(self) -> None:
        super().__init__()
        self.growth_left = math.inf
        self.is_sharing = False
        # The operands are kept, because a key may hold their addresses.
        self._folded: dict[Hashable, tuple[tuple[Value, ...], tuple[Value, ...]]] = {}

    def add_many(self, op: Op, *inputs: Value) -> tuple[Value, ...]:
        arrays = [value.data for value in inputs if value.data is not None]
        if not self.is_sharing or not arrays or len(arrays) < len(inputs):
            return super().add_many(op, *inputs)
        key = op, *map(constant_key, arrays)
        if key not in self._folded:
            self._folded[key] = inputs, super().add_many(op, *inputs)
        return self._folded[key][1]
