"""Between real numbers and what a model's input or output stores."""

from __future__ import annotations

import numpy as np

from ranvier.graph.source import Port
from ranvier.graph.types import Array, integer_range, is_integer


def to_real(stored: Array, port: Port) -> Array:
    if not is_quantized(port):
        return stored
    scale, zero_point = _parameters(port, stored.ndim)
    return np.asarray((stored - zero_point) * scale)


def to_stored(real: Array, port: Port) -> Array:
    if not is_integer(port.dtype):
        return real.astype(port.dtype)
    scale, zero_point = _parameters(port, real.ndim)
    steps = np.round(np.nan_to_num(real) / scale) + zero_point
    return np.asarray(np.clip(steps, *integer_range(port.dtype))).astype(port.dtype)


def is_quantized(port: Port) -> bool:
    return port.quantization is not None and is_integer(port.dtype)


def _parameters(port: Port, rank: int) -> tuple[Array, Array]:
    if port.quantization is None:
        return np.array(1.0), np.array(0.0)
    scales, zero_points, axis = port.quantization
    shape = () if len(scales) == 1 else (-1, *[1] * (rank - 1 - (axis or 0)))
    return np.reshape(scales, shape), np.reshape(zero_points, shape).astype(np.float64)
