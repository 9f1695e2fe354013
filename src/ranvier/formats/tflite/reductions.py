"""Operators that combine or rank elements along axes."""

from __future__ import annotations

from ranvier.formats.lowering import reduction
from ranvier.formats.tflite.operation import NUMBERS, Operation, builtin
from ranvier.ops.tensor import Tensor


@builtin("MEAN", options="Reducer", types=NUMBERS)
def mean(op: Operation) -> Tensor:
    return reduction.mean(op.input(0), op.integers(1, "the axes"), op.options.keep_dims, op.output)
