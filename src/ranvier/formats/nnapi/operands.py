"""The rules on an operand's shape, quantization and value."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ranvier.formats.nnapi.codes import OperandType
from ranvier.formats.nnapi.network import ASYMMETRIC, SYMMETRIC, Lifetime, Operand
from ranvier.graph.errors import InputError
from ranvier.graph.limits import MAX_EXTENT, MAX_RANK
from ranvier.graph.types import Array, DType, Quantization, f32, integer_range, is_float

MOST_BYTES = (1 << 32) - 1


def declare(type: OperandType, extents: Sequence[int], scale: float, zero_point: int) -> Operand:
    operand = Operand(type, tuple(extents), _single(scale), zero_point)
    if extents and not operand.is_tensor:
        raise InputError(
            f"{type.name} is a scalar, but is given the dimensions {list(extents)}",
            remedy="give no dimensions, or use a TENSOR_ type",
        )
    if len(extents) > MAX_RANK or not all(0 <= extent <= MAX_EXTENT for extent in extents):
        raise InputError(
            f"the dimensions {list(extents)} are out of range",
            remedy=f"give at most {MAX_RANK}, each from 1 to {MAX_EXTENT:,}, or 0 if unknown",
        )
    if extents and math.prod(extents) * operand.dtype.itemsize > MOST_BYTES:
        raise InputError(f"{operand} is past the limit of {MOST_BYTES:,} bytes")
    if type is not OperandType.TENSOR_INT32:
        check_quantization(operand)
    return operand


def check_quantization(operand: Operand) -> None:
    type, scale = operand.type, operand.scale
    if type in ASYMMETRIC + SYMMETRIC:
        rule, holds = "a positive scale", 0 < scale < math.inf
    elif type is OperandType.TENSOR_INT32:
        rule, holds = "a scale of 0 or more", 0 <= scale < math.inf
    else:
        rule, holds = "a scale of 0", scale == 0
    if not holds:
        raise InputError(f"{type.name} needs {rule}, not {scale:g}")
    least, most = integer_range(operand.dtype) if type in ASYMMETRIC else (0, 0)
    if not least <= operand.zero_point <= most:
        rule = f"from {least} to {most}" if most else "of 0"
        raise InputError(f"{type.name} needs a zero point {rule}, not {operand.zero_point}")


def with_channels(operand: Operand, axis: int, scales: Any) -> Operand:
    if operand.type is not OperandType.TENSOR_QUANT8_SYMM_PER_CHANNEL:
        raise InputError(
            f"{operand} cannot have a scale per channel",
            remedy="add the operand as TENSOR_QUANT8_SYMM_PER_CHANNEL",
        )
    if not 0 <= axis < len(operand.extents) or not operand.extents[axis]:
        raise InputError(f"{operand} has no dimension {axis} of known extent")
    numbers = _converted(scales, f32)
    if numbers.shape != (operand.extents[axis],):
        raise InputError(
            f"dimension {axis} of {operand} needs {operand.extents[axis]} scales,"
            f" but is given the shape {list(numbers.shape)}"
        )
    if not (np.isfinite(numbers) & (numbers > 0)).all():
        raise InputError("every channel's scale must be positive")
    channels = Quantization(tuple(numbers.tolist()), (0,) * len(numbers), axis)
    return replace(operand, channels=channels)


def with_value(operand: Operand, value: Any) -> Operand:
    """The operand as a constant that holds a copy of the value, or as omitted if that is None."""
    if value is None:
        return replace(operand, lifetime=Lifetime.OMITTED, value=None, model=None)
    count, array = _constant_size(operand), _converted(value, operand.dtype)
    if array.size != count:
        raise InputError(f"{operand} takes {count:,} elements, but is given {array.size:,}")
    return replace(operand, lifetime=Lifetime.CONSTANT, value=array.reshape(operand.extents))


def expect_bytes(operand: Operand, length: int) -> None:
    """Check that the operand can be a constant of this many bytes."""
    needed = _constant_size(operand) * operand.dtype.itemsize
    if length != needed:
        raise InputError(f"{operand} takes {needed:,} bytes, but is given {length:,}")


def _constant_size(operand: Operand) -> int:
    if operand.type is OperandType.MODEL:
        raise InputError("a MODEL cannot hold numbers", remedy="use set_operand_value_from_model")
    if operand.rank is None or 0 in operand.extents:
        raise InputError(
            f"a constant needs a fully known shape, but this is {operand}",
            remedy="give add_operand every dimension",
        )
    return math.prod(operand.extents)


def _converted(value: Any, dtype: DType) -> Array:
    """A copy of the numbers. Floats may be rounded, but integers must survive."""
    try:
        given = np.asarray(value)
    except ValueError as error:
        raise InputError(f"the value is not an array of numbers: {error}") from None
    if given.dtype.kind not in ("biuf" if is_float(dtype) else "biu"):
        raise InputError(
            f"the value must be {dtype}, but is {given.dtype}", remedy=f"convert it to {dtype}"
        )
    with np.errstate(over="ignore"):
        array: Array = given.astype(dtype, order="C")
    if dtype.kind in "iu" and (array != given).any():
        raise InputError(f"the value {given[array != given].flat[0]} does not fit {dtype}")
    return array


def _single(scale: float) -> float:
    """NNAPI keeps a scale as a float32."""
    number = _converted(scale, f32)
    if number.ndim:
        raise InputError(
            "a scale is one number", remedy="use set_operand_channel_quantization for several"
        )
    return float(number)
