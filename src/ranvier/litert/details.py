"""The dictionaries in which LiteRT describes tensors and operators."""

from __future__ import annotations

from typing import Any, TypeAlias

import numpy as np

from ranvier.formats.tflite.reader import OPAQUE_TYPES, Level, Sparsity, Subgraph, TensorInfo
from ranvier.graph.types import f32, i32

Details: TypeAlias = dict[str, Any]


def tensor_details(
    tensor: TensorInfo, index: int, shape: tuple[int, ...], compress_zero_points: bool
) -> Details:
    """`shape` is the tensor's present one. A signature that allows no change follows it."""
    scales, zero_points = tensor.quantization[:2] if tensor.quantization else ((), ())
    is_compressed = compress_zero_points and len(set(zero_points)) == 1
    return {
        "name": tensor.name,
        "index": index,
        "shape": np.array(shape, i32),
        "shape_signature": np.array(shape_signature(tensor, shape), i32),
        "dtype": _scalar_type(tensor),
        "quantization": (scales[0], zero_points[0]) if len(scales) == 1 else (0.0, 0),
        "quantization_parameters": {
            "scales": np.array(scales, f32),
            "zero_points": np.array(zero_points[:1] if is_compressed else zero_points).astype(i32),
            "quantized_dimension": tensor.quantized_dimension if scales else 0,
            "block_size": tensor.blocks.size if tensor.blocks else 0,
        },
        "sparsity_parameters": _sparsity_details(tensor.sparsity) if tensor.sparsity else {},
    }


def operator_details(graph: Subgraph, index: int) -> Details:
    operator = graph.operators[index]
    return {
        "index": index,
        "op_name": operator.name,
        "inputs": np.array(operator.inputs, i32),
        "outputs": np.array(operator.outputs, i32),
        "operand_types": [_scalar_type(graph.tensors[i]) for i in operator.inputs if i >= 0],
        "result_types": [_scalar_type(graph.tensors[i]) for i in operator.outputs if i >= 0],
    }


def shape_signature(tensor: TensorInfo, shape: tuple[int, ...]) -> tuple[int, ...]:
    return tensor.shape_signature if -1 in tensor.shape_signature else shape


def fits(shape: tuple[int, ...], signature: tuple[int, ...]) -> bool:
    pairs = zip(shape, signature, strict=False)
    return len(shape) == len(signature) and all(allowed in (-1, n) for n, allowed in pairs)


def _scalar_type(tensor: TensorInfo) -> type:
    if tensor.type in OPAQUE_TYPES:
        return np.bytes_ if tensor.type == "string" else np.object_
    scalar: type = tensor.dtype.type
    return scalar


def _sparsity_details(sparsity: Sparsity) -> Details:
    blocks = {"block_map": np.array(sparsity.block_map, i32)} if sparsity.block_map else {}
    return {
        "traversal_order": np.array(sparsity.traversal_order, i32),
        **blocks,
        "dim_metadata": list(map(_level_details, sparsity.levels)),
    }


def _level_details(level: Level) -> Details:
    if level.is_dense:
        return {"format": 0, "dense_size": level.size}
    return {
        "format": 1,
        "array_segments": level.segments.astype(i32),
        "array_indices": level.indices.astype(i32),
    }
