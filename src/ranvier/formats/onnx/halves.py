"""Keeps a run of float16 arithmetic in float32, as ONNX Runtime does on a CPU.

Each result is still rounded to float16 for whatever else reads it.
"""

from __future__ import annotations

from ranvier.formats.onnx.operator import RULES, Item, OnnxOperator
from ranvier.graph.types import f16, f32
from ranvier.ops.tensor import Tensor


def _is_arithmetic(op: OnnxOperator) -> bool:
    """A layer's weights stay narrow; attention's products have none."""
    if op.name == "MatMul":
        return not any(x.is_constant for x in op)
    return RULES[op.name].traits.widens_halves


def lower_in_float32(op: OnnxOperator) -> list[Tensor] | None:
    """The operator's results, if it is arithmetic on float16."""
    dtypes = {x.dtype for x in op.given if isinstance(x, Tensor)}
    if f16 not in dtypes or f32 in dtypes or not _is_arithmetic(op):
        return None
    unrounded = op.scope.unrounded

    def wide(x: Item) -> Item:
        if not isinstance(x, Tensor) or x.dtype != f16:
            return x
        return unrounded.get(x.value) or x.cast(f32)

    results = op.with_operands(list(map(wide, op.given))).tensors()
    for position, result in enumerate(results):
        if result.dtype == f32:
            results[position] = result.cast(f16)
            unrounded[results[position].value] = result
    return results
