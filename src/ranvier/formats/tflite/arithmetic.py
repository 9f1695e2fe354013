"""Arithmetic, comparison and conversion."""

from __future__ import annotations

from ranvier.formats.lowering import arithmetic, quantization
from ranvier.formats.tflite.operation import NUMBERS, QUANTIZED, Operation, builtin
from ranvier.graph.types import is_float
from ranvier.ops.tensor import Tensor


@builtin("ADD", options="Add", types=NUMBERS)
def add(op: Operation) -> Tensor:
    return arithmetic.add(op.input(0), op.input(1), op.output, op.activation)


@builtin("QUANTIZE", types=QUANTIZED)
def quantize(op: Operation) -> Tensor:
    x = op.input(0)
    convert = quantization.quantize if is_float(x.dtype) else quantization.requantize
    return convert(x, op.output)


@builtin("DEQUANTIZE", types="float16, int8, uint8, int16")
def dequantize(op: Operation) -> Tensor:
    return quantization.dequantize(op.input(0), op.output.dtype)
