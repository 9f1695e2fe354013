"""The contents of MLIR's `dense` and `dense_resource` constants."""

from __future__ import annotations

import re
import warnings

import numpy as np

from ranvier.formats.tosa.elements import (
    bits_of,
    bytes_of,
    count_of,
    dtype_of,
    sign_extended,
    unpack,
)
from ranvier.formats.tosa.mlir.scanner import COMMENT
from ranvier.graph.errors import ModelError
from ranvier.graph.types import Array, f64, i64, is_float, u64

_HEX_NUMBER = re.compile(r"0x[0-9A-Fa-f]{1,16}\b")
_NO_BRACKETS = str.maketrans("[]", "  ")
_ALIGNMENT_BYTES = 4


def float_from_bits(bits: int, element: str) -> float:
    """MLIR writes infinities and NaNs as their bits."""
    if not 0 <= bits < 1 << 64:
        raise ModelError(f"{bits:#x} is not the bits of a number of type {element}")
    raw = np.frombuffer(bits.to_bytes(8, "little"), np.uint8)
    return float(unpack(raw, element, ()))


def from_hex(digits: str, element: str, shape: tuple[int, ...], *, is_blob: bool = False) -> Array:
    """Raw bytes for every element, or for one that all share. A blob starts with its alignment."""
    try:
        raw = np.frombuffer(bytes.fromhex(digits.removeprefix("0x")), np.uint8)
    except ValueError:
        raise ModelError("a constant's string must be pairs of hexadecimal digits") from None
    raw = raw[_ALIGNMENT_BYTES:] if is_blob else raw
    count, width = count_of(element, shape), bytes_of(element)
    if element == "i1" and len(raw) == (count + 7) // 8 != count:
        # Older releases of MLIR store eight booleans in a byte.
        raw = np.unpackbits(raw, count=count, bitorder="little")
    if len(raw) == width and not is_blob:
        return np.broadcast_to(unpack(raw, element, ()), shape)
    if len(raw) != count * width:
        raise ModelError(f"the constant has {len(raw)} bytes, but its type needs {count * width}")
    return unpack(raw, element, shape)


def from_numbers(text: str, element: str, shape: tuple[int, ...]) -> Array:
    """Nested lists of numbers, or one number that all elements share."""
    count, dtype = count_of(element, shape), dtype_of(element)
    text = COMMENT.sub("", text)
    lists = text.count("[")
    if lists != text.count("]"):
        raise ModelError("the constant's brackets do not pair up")
    if element == "i1":
        text = text.replace("true", "1").replace("false", "0")
    if "x" in text:
        text = _HEX_NUMBER.sub(lambda number: _decimal(int(number[0], 16), element), text)
    numbers = _numbers(text.translate(_NO_BRACKETS).strip(), element)
    if len(numbers) != (count if lists or not count else 1):
        raise ModelError(f"the constant has {len(numbers)} elements, but its type needs {count}")
    if is_float(dtype):
        with np.errstate(over="ignore", invalid="ignore"):
            values = numbers.astype(dtype)
    else:
        bits = bits_of(element)
        if count and not -(1 << bits - 1) <= int(numbers.min()) <= int(numbers.max()) < 1 << bits:
            raise ModelError(f"the constant has an element that does not fit {element}")
        values = sign_extended(numbers, element)
    return values.reshape(shape) if len(values) == count else np.broadcast_to(values, shape)


def _decimal(bits: int, element: str) -> str:
    return repr(float_from_bits(bits, element) if is_float(dtype_of(element)) else bits)


def _numbers(text: str, element: str) -> Array:
    dtype = dtype_of(element)
    wide = f64 if is_float(dtype) else u64 if dtype == u64 else i64
    problem = ModelError(f"the constant has an element that is not a number of type {element}")
    # NumPy reads a lone sign or a blank as a number, and before 2.3 only warns of anything else.
    with warnings.catch_warnings(action="error"):
        try:
            numbers = np.fromstring(text, wide, sep=",")
        except (ValueError, DeprecationWarning):
            raise problem from None
    squeezed = text.encode().translate(None, b" \t\r\n+-")
    if b",," in squeezed or squeezed.endswith(b",") or (text and squeezed[:1] in b","):
        raise problem
    return numbers
