"""Element types by their MLIR names, and how constants of them are stored."""

from __future__ import annotations

import math
import re

import numpy as np

from ranvier.graph.errors import ModelError
from ranvier.graph.limits import check_tensor_size
from ranvier.graph.types import Array, DType, f32, i32

BLOCK_SCALED = "block_scaled"
BLOCK_SIZE = 32

# NumPy has no integers of 4 or 48 bits, so the next wider ones carry them.
_NUMPY_NAMES = {
    "i1": "bool", "i4": "int8", "i8": "int8", "i16": "int16", "i32": "int32", "i48": "int64",
    "i64": "int64", "index": "int64", "shape": "int64",
    "ui8": "uint8", "ui16": "uint16", "ui32": "uint32", "ui64": "uint64",
    "f16": "float16", "f32": "float32", "f64": "float64",
}  # fmt: skip
_DTYPES = {element: np.dtype(name) for element, name in _NUMPY_NAMES.items()}
_ML_DTYPES = {"bf16": "bfloat16", "f8E4M3FN": "float8_e4m3fn", "f8E5M2": "float8_e5m2"}
_SMALL_FLOATS = {
    "f4E2M1FN": "float4_e2m1fn", "f6E2M3FN": "float6_e2m3fn", "f6E3M2FN": "float6_e3m2fn",
    "f8E8M0FNU": "float8_e8m0fnu",
}  # fmt: skip
_INTEGER = re.compile(r"u?i\d+")
_ODD_WIDTHS = {"i1": 1, "i4": 4, "i48": 48}


def can_run(element: str) -> bool:
    return element in _DTYPES or element in _ML_DTYPES


def dtype_of(element: str) -> DType:
    """The type in a core graph. One that cannot run has a stand-in, for the sake of shapes."""
    if element in _DTYPES:
        return _DTYPES[element]
    if element in _ML_DTYPES:
        return _ml_dtype(_ML_DTYPES[element])
    return i32 if _INTEGER.fullmatch(element) else f32


def public_dtype_of(element: str) -> DType:
    """The type of an input or an output: `object`, if no NumPy type holds it."""
    if element in _SMALL_FLOATS:
        return _ml_dtype(_SMALL_FLOATS[element])
    return dtype_of(element) if can_run(element) else np.dtype(object)


def _ml_dtype(name: str) -> DType:
    import ml_dtypes

    dtype: DType = np.dtype(getattr(ml_dtypes, name))
    return dtype


def bits_of(element: str) -> int:
    return _ODD_WIDTHS.get(element) or 8 * dtype_of(element).itemsize


def bytes_of(element: str) -> int:
    return (bits_of(element) + 7) // 8


def sign_extended(values: Array, element: str) -> Array:
    """Signless integers as the element's NumPy type."""
    dtype = dtype_of(element)
    if element == "i1":
        return np.asarray(values != 0)
    spare = 8 * dtype.itemsize - bits_of(element)
    return np.asarray(values.astype(dtype) << spare >> spare)


def count_of(element: str, shape: tuple[int, ...]) -> int:
    """The number of elements in a constant, which must be within the limit."""
    check_tensor_size(shape, dtype_of(element).itemsize, "a constant")
    return math.prod(shape)


def unpack(raw: Array, element: str, shape: tuple[int, ...]) -> Array:
    """A constant from little-endian bytes, in which each element takes a whole number of them."""
    count, width = count_of(element, shape), bytes_of(element)
    if len(raw) < count * width:
        raise ModelError(
            f"a constant of {count} {element} elements has {len(raw)} bytes, not {count * width}"
        )
    raw = raw[: count * width]
    if element not in _ODD_WIDTHS:
        return np.require(raw.view(dtype_of(element)), requirements="A").reshape(shape)
    if element == "i48":
        raw = np.pad(raw.reshape(count, width), ((0, 0), (0, 2))).view(np.int64)
    return sign_extended(raw, element).reshape(shape)


def pack(values: Array, element: str) -> bytes:
    """The inverse of `unpack`."""
    raw = np.ascontiguousarray(values).reshape(-1, 1).view(np.uint8)[:, : bytes_of(element)]
    return (raw & 0xF if element == "i4" else raw).tobytes()


def without_repeats(values: Array) -> Array:
    """The one element of a splat, or else all of them."""
    is_splat = values.size > 0 and not any(values.strides)
    return values[(0,) * values.ndim + (...,)] if is_splat else values
