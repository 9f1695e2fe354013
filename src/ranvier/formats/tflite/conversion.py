"""Changes of element type and of quantization."""

from __future__ import annotations

import numpy as np

from ranvier import ops
from ranvier.formats.recipes import quantization
from ranvier.formats.tflite import weights
from ranvier.formats.tflite.frame import Complex
from ranvier.formats.tflite.operator import ANY, FLOAT, QUANTIZED, TfliteOperator, builtin
from ranvier.formats.tflite.reader import PACKED_TYPES
from ranvier.graph.errors import ModelError
from ranvier.graph.types import f32, i8, is_float
from ranvier.ops.elementwise import round_away
from ranvier.ops.tensor import Tensor


def _narrowed(op: TfliteOperator, result: Tensor) -> Tensor:
    """A type of under 8 bits is held in a byte, so it must be kept to its own range."""
    if op.declared_result().type not in PACKED_TYPES:
        return result
    bits, dtype = PACKED_TYPES[op.declared_result().type]
    least = -(1 << bits - 1) if dtype == i8 else 0
    return result.clamp(least, least + (1 << bits) - 1)


@builtin("QUANTIZE", types=f"{QUANTIZED}, int4, int32")
def quantize(op: TfliteOperator) -> Tensor:
    x = op.input(0)
    convert = quantization.quantize if is_float(x.dtype) else quantization.requantize
    return _narrowed(op, convert(x, op.output))


@builtin("DEQUANTIZE", types="float16, bfloat16, int2, int4, int8, uint8, int16")
def dequantize(op: TfliteOperator) -> Tensor:
    if matrix := weights.in_blocks(op, 0):
        result = matrix.blocks.dequantize(matrix.steps).cast(op.output.dtype)
    else:
        result = quantization.dequantize(op.input(0), op.output.dtype)
    if matrix := matrix or weights.in_rows(op, 0):
        op.frame.dequantized[result.value] = matrix
    return result


@builtin("DENSIFY", types="float32, float16, int8")
def densify(op: TfliteOperator) -> Tensor:
    # Reading a sparse constant has made it dense already.
    return op.input(0)


@builtin("CAST", options="Cast", types=ANY, no_effect=["in_data_type", "out_data_type"])
def cast(op: TfliteOperator) -> Tensor | Complex:
    x, dtype = op.held(0), op.output.dtype
    real = x.real if isinstance(x, Complex) else op.input(0)
    if dtype.kind != "c":
        return _narrowed(op, real.cast(dtype))
    imaginary = x.imaginary if isinstance(x, Complex) else real.like(0).broadcast_to(*real.shape)
    return Complex(*(part.cast(np.finfo(dtype).dtype) for part in (real, imaginary)))


@builtin("BITCAST", types=ANY)
def bitcast(op: TfliteOperator) -> Tensor:
    return op.input(0).apply(ops.Bitcast(op.output.dtype))


@builtin("FAKE_QUANT", options="FakeQuant", types=FLOAT)
def fake_quantize(op: TfliteOperator) -> Tensor:
    """Round to the grid between two bounds, which are first moved so that it holds zero."""
    options = op.options
    if not 2 <= options.num_bits <= 16 or not -np.inf < options.min < options.max < np.inf:
        raise ModelError(f"{options.num_bits} bits cannot span {options.min} to {options.max}")
    first, last = f32.type(options.narrow_range), f32.type((1 << options.num_bits) - 1)
    scale = (f32.type(options.max) - f32.type(options.min)) / (last - first)
    zero_point = round_away(np.clip(first - f32.type(options.min) / scale, first, last))
    low, high = float((first - zero_point) * scale), float((last - zero_point) * scale)
    steps = ((op.input(0).clamp(low, high) - low) * float(f32.type(1) / scale)).unary("round_away")
    return steps * float(scale) + low
