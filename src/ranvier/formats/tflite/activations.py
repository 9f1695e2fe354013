"""Activations and other functions of one tensor."""

from __future__ import annotations

from ranvier.formats.lowering import softmax
from ranvier.formats.tflite.operation import QUANTIZED, Operation, builtin
from ranvier.ops.tensor import Tensor


@builtin("SOFTMAX", options="Softmax", types=QUANTIZED)
def softmax_(op: Operation) -> Tensor:
    return softmax.softmax(op.input(0), op.output, op.options.beta)
