"""The one operator whose result does not follow from its operands."""

from __future__ import annotations

import os
from dataclasses import dataclass

import numpy as np

from ranvier.graph.facts import Facts
from ranvier.graph.op import Op
from ranvier.graph.types import Array, TensorType, u64


@dataclass(frozen=True)
class Entropy(Op):
    """A uint64 from the operating system, new on every run, for sampling without a seed."""

    is_pure = False

    def infer(self, facts: Facts) -> TensorType:
        return TensorType(u64, ())

    def reference(self) -> Array:
        return np.frombuffer(bytearray(os.urandom(8)), u64).reshape(())
