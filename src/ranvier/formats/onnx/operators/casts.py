"""Changes of element type, the 2-, 4- and 8-bit ones included."""

from __future__ import annotations

from ranvier import ops
from ranvier.formats.onnx.operator import OnnxOperator, lowers
from ranvier.formats.recipes.elementary import is_nan, widened
from ranvier.graph.errors import ShapeError
from ranvier.graph.types import DType, boolean, f32, i8, i32, is_float, u8
from ranvier.ops.tensor import Tensor

# Integers narrower than a byte are kept one to a byte, in its low bits.
NARROW_INTEGERS = {"int2": (-2, 1), "uint2": (0, 3), "int4": (-8, 7), "uint4": (0, 15)}


def bits_of(dtype: DType) -> int:
    """How wide an element is in a file."""
    if dtype.name not in NARROW_INTEGERS:
        return 8 * dtype.itemsize
    low, high = NARROW_INTEGERS[dtype.name]
    return (high - low).bit_length()


def unpacked(x: Tensor) -> Tensor:
    """An integer narrower than a byte as an 8-bit one; anything else as it is."""
    if x.dtype.name not in NARROW_INTEGERS:
        return x
    (low, _), spare = NARROW_INTEGERS[x.dtype.name], 8 - bits_of(x.dtype)
    return (x.apply(ops.Bitcast(i8 if low else u8)) << spare) >> spare


def convert(x: Tensor, dtype: DType, saturate: bool = True) -> Tensor:
    if dtype == x.dtype:
        return x
    x = unpacked(x)
    if dtype.name in NARROW_INTEGERS:
        low, high = NARROW_INTEGERS[dtype.name]
        return (x.cast(i32) & high - low).cast(u8).apply(ops.Bitcast(dtype))
    if is_float(dtype) and dtype.itemsize == 1:
        import ml_dtypes

        largest = float(ml_dtypes.finfo(dtype).max)
        x = widened(x) if is_float(x.dtype) else x.cast(f32)
        x = x.clamp(-largest, largest) if saturate else x
    return x.cast(dtype)


@lowers("Cast", "CastLike")
def cast(op: OnnxOperator) -> Tensor:
    dtype = op.dtype("to") if op.name == "Cast" else op[1].dtype
    # These matter only on the way to a float of 8 bits.
    op.no_effect("saturate", "round_mode")
    if dtype.name == "float8_e8m0fnu" and dtype != op[0].dtype:
        return _exponent(op).apply(ops.Bitcast(dtype))
    return convert(op[0], dtype, op.flag("saturate", True))


def _exponent(op: OnnxOperator) -> Tensor:
    """The byte of a float that is only an exponent. 255 is its NaN."""
    x = convert(op[0], f32).unary("abs")
    carries = {"up": (1 << 23) - 1, "nearest": 1 << 22, "down": 0}
    exponent = (x.apply(ops.Bitcast(i32)) + carries[op.choice("round_mode", *carries)]) >> 23
    smallest, largest = 2.0**-127, 2.0**127
    exponent = exponent.where(x.compare(">", smallest), 0).clamp(0, 254)
    if op.flag("saturate", True):
        return exponent.where(~is_nan(x), 255).cast(u8)
    return exponent.where(x.compare(">=", smallest) & x.compare("<=", largest), 255).cast(u8)


@lowers("BitCast")
def reinterpret(op: OnnxOperator) -> Tensor:
    x, dtype = op[0], op.dtype("to")
    if x.dtype.itemsize != dtype.itemsize:
        raise ShapeError(f"{x.dtype} and {dtype} differ in width")
    if dtype == boolean:
        return x.apply(ops.Bitcast(u8)).cast(boolean)
    return (x.cast(u8) if x.dtype == boolean else x).apply(ops.Bitcast(dtype))
