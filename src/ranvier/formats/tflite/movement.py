"""Operators that rearrange elements."""

from __future__ import annotations

from ranvier.formats.tflite.operation import ANY, Operation, builtin
from ranvier.ops.tensor import Tensor


@builtin("RESHAPE", options="Reshape", types=ANY, partwise=True)
def reshape(op: Operation) -> Tensor:
    return op.input(0).reshape(*(op.sizes(1) if op.optional(1) else op.options.new_shape))
