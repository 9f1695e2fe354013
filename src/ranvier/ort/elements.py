"""ONNX's names and codes for element types, without importing `onnx`."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import numpy as np

from ranvier.graph.forks import unforked
from ranvier.graph.types import DType
from ranvier.ort.errors import SessionRuntimeError

# By code: ONNX's name, and NumPy's. Those that are packed several to a byte have no NumPy layout.
ELEMENTS = {
    1: ("float", "float32"),
    2: ("uint8", "uint8"),
    3: ("int8", "int8"),
    4: ("uint16", "uint16"),
    5: ("int16", "int16"),
    6: ("int32", "int32"),
    7: ("int64", "int64"),
    8: ("string", "object"),
    9: ("bool", "bool"),
    10: ("float16", "float16"),
    11: ("double", "float64"),
    12: ("uint32", "uint32"),
    13: ("uint64", "uint64"),
    16: ("bfloat16", "bfloat16"),
    17: ("float8e4m3fn", "float8_e4m3fn"),
    18: ("float8e4m3fnuz", "float8_e4m3fnuz"),
    19: ("float8e5m2", "float8_e5m2"),
    20: ("float8e5m2fnuz", "float8_e5m2fnuz"),
}
_CODES = {name: code for code, (_, name) in ELEMENTS.items()}


def code_of(dtype: DType) -> int:
    if (code := _CODES.get(dtype.name)) is None:
        raise SessionRuntimeError(f"an OrtValue cannot hold {dtype}")
    return code


def type_name(dtype: DType) -> str:
    return f"tensor({ELEMENTS[code_of(dtype)][0]})"


def dtype_of(element_type: Any) -> DType:
    """The numeric type for ONNX's code, or for anything that NumPy takes as a type."""
    if isinstance(element_type, int):
        if element_type not in ELEMENTS:
            raise SessionRuntimeError(f"an OrtValue cannot hold the element type {element_type}")
        element_type = ELEMENTS[element_type][1]
        if element_type not in np.sctypeDict:
            with unforked:
                import ml_dtypes

            element_type = getattr(ml_dtypes, element_type)
    dtype: DType = np.dtype(element_type)
    if not _is_numeric(dtype):
        raise SessionRuntimeError(f"an OrtValue cannot be made of {dtype}", remedy="give numbers")
    return dtype


@lru_cache
def _is_numeric(dtype: DType) -> bool:
    """NumPy takes microseconds to work out a type's name."""
    return not dtype.hasobject and dtype.name in _CODES
