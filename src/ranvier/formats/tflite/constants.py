"""The contents of constant tensors: plain, packed or sparse."""

from __future__ import annotations

import math
from functools import partial

import numpy as np

from ranvier.formats.tflite.reader import PACKED_TYPES, Sparsity, TensorInfo
from ranvier.graph.deferred import Deferred
from ranvier.graph.errors import ModelError
from ranvier.graph.limits import check_tensor_size
from ranvier.graph.types import Array, boolean, i64, u8


def contents(tensor: TensorInfo) -> Array | Deferred:
    """The dense elements."""
    check_size(tensor)
    if tensor.sparsity is None:
        count = math.prod(tensor.shape)
        _expect_elements(tensor, count)
        decode = partial(_elements, tensor, count)
        return tensor.data.decoded(tensor.type, tensor.dtype, tensor.shape, decode)
    places = _places(tensor, tensor.sparsity)
    _expect_elements(tensor, len(places))
    dense = np.zeros(math.prod(tensor.shape), tensor.dtype)
    dense[places] = _elements(tensor, len(places), tensor.data.read())
    return dense.reshape(tensor.shape)


def check_size(tensor: TensorInfo) -> None:
    check_tensor_size(tensor.shape, tensor.dtype.itemsize, f"tensor {tensor.name!r}")


def _bits(tensor: TensorInfo) -> int:
    return (
        PACKED_TYPES[tensor.type][0] if tensor.type in PACKED_TYPES else 8 * tensor.dtype.itemsize
    )


def _expect_elements(tensor: TensorInfo, count: int) -> None:
    needed = (count * _bits(tensor) + 7) // 8
    if tensor.data.length < needed:
        raise ModelError(
            f"tensor {tensor.name!r} needs {needed:,} bytes, but has {tensor.data.length:,}"
        )


def _elements(tensor: TensorInfo, count: int, data: memoryview) -> Array:
    dtype, bits = tensor.dtype, _bits(tensor)
    if dtype == boolean:
        return np.asarray(np.frombuffer(data, u8, count) != 0)
    if bits >= 8:
        return np.frombuffer(data, dtype, count)
    # The first element is in the low bits. Shifting it to the top and back extends its sign.
    packed = np.frombuffer(data, u8, (count * bits + 7) // 8)
    raised = np.stack([packed << shift for shift in range(8 - bits, -1, -bits)], axis=-1)
    return np.asarray(raised.view(dtype).ravel()[:count] >> 8 - bits)


def _places(tensor: TensorInfo, sparsity: Sparsity) -> Array:
    """Where in the flattened dense tensor each stored element goes."""
    damaged = ModelError(f"the sparse layout of tensor {tensor.name!r} contradicts itself")
    order, block_map, levels = sparsity
    rank = len(tensor.shape)
    if sorted(order) != list(range(rank + len(block_map))) or len(levels) != len(order):
        raise damaged
    # A blocked axis becomes two dimensions: one over the blocks, and a later one inside a block.
    extents = list(tensor.shape)
    strides = [math.prod(tensor.shape[axis + 1 :]) for axis in range(rank)]
    for block, axis in enumerate(block_map):
        size = levels[order.index(rank + block)].size
        if not 0 <= axis < rank or size < 1 or extents[axis] % size:
            raise damaged
        extents.append(size)
        strides.append(strides[axis])
        extents[axis] //= size
        strides[axis] *= size

    # Each place has an element or a segment in the file, so a small one cannot claim billions.
    most_places = max(4 * tensor.data.length, *(len(level.segments) for level in levels), 1)
    places = np.zeros(1, i64)
    for dimension, level in zip(order, levels, strict=True):
        extent, stride = extents[dimension], strides[dimension]
        if level.is_dense:
            if level.size != extent or len(places) * extent > most_places:
                raise damaged
            steps = np.arange(extent if len(places) else 0) * stride
            places = (places[:, None] + steps).ravel()
            continue
        segments = level.segments[: len(places) + 1].astype(i64)
        counts = np.diff(segments)
        if len(segments) != len(places) + 1 or segments[0] != 0 or (counts < 0).any():
            raise damaged
        indices = level.indices[: segments[-1]].astype(i64)
        if len(indices) != segments[-1] or ((indices < 0) | (indices >= extent)).any():
            raise damaged
        places = np.repeat(places, counts) + indices * stride
    return places
