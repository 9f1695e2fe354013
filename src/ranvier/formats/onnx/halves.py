"""Keeps a run of float16 arithmetic in float32, as ONNX Runtime does on a CPU.

Each result is still rounded to float16 for whatever else reads it.
"""

from __future__ import annotations

from dataclasses import replace

from ranvier.formats.onnx.call import LOWERINGS, Call, Item
from ranvier.formats.onnx.operators import elementwise, reductions
from ranvier.graph.types import f16, f32
from ranvier.ops.tensor import Tensor

_ARITHMETIC = (elementwise.__name__, reductions.__name__)


def _is_arithmetic(call: Call) -> bool:
    """A layer's weights stay narrow; attention's products have none."""
    if call.name == "MatMul":
        return all(x.constant is None for x in call)
    if call.name == "IsInf":
        # It asks whether the rounding overflowed.
        return False
    return LOWERINGS[call.name].__module__ in _ARITHMETIC


def lower_in_float32(call: Call) -> list[Tensor] | None:
    """The operator's results, if it is arithmetic on float16."""
    dtypes = {x.dtype for x in call.operands if isinstance(x, Tensor)}
    if f16 not in dtypes or f32 in dtypes or not _is_arithmetic(call):
        return None
    unrounded = call.scope.unrounded

    def wide(x: Item) -> Item:
        if not isinstance(x, Tensor) or x.dtype != f16:
            return x
        return unrounded.get(x.value) or x.cast(f32)

    results = replace(call, operands=list(map(wide, call.operands))).tensors()
    for position, result in enumerate(results):
        if result.dtype == f32:
            results[position] = result.cast(f16)
            unrounded[results[position].value] = result
    return results
