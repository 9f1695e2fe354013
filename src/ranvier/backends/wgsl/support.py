"""What the shader families cannot do. The device turns this into a refusal."""

from __future__ import annotations

from ranvier import ops
from ranvier.backends import decompose
from ranvier.backends.wgsl.splitting import piece_length
from ranvier.graph import dims
from ranvier.graph.ir import Node
from ranvier.graph.op import Op
from ranvier.graph.types import boolean, f16, f32, f64, i32, i64, is_float, is_integer
from ranvier.ops.movement import Movement

_FAMILIES = (
    *(ops.Elementwise, Movement, ops.Bitcast, ops.Iota, ops.Gather, ops.Scatter, ops.Check),
    *(ops.Product, ops.BlockMatMul, ops.Pool2d, ops.Attention, ops.Fourier),
    *(ops.Reduce, ops.ArgReduce, ops.Accumulate, ops.TopK),
    *(ops.Softmax, ops.LogSoftmax, ops.Normalize, ops.Sizes, ops.ReadSizes, ops.If),
)
# Ranking takes time in the square of a row's length.
_LONGEST_RANKED_ROW = 4096


def find_gap(node: Node[Op], binding_bytes: int) -> decompose.Gap | None:
    op, operands = node.op, node.inputs
    if not isinstance(op, _FAMILIES):
        return "an operator that it has a shader for", op.name, ""
    for value in operands + node.outputs:
        dtype = value.dtype
        is_multiplier = isinstance(op, ops.Requantize) and dtype == f64
        if not (dtype in (boolean, f16, f32) or is_integer(dtype) or is_multiplier):
            return "booleans, integers, float16 or float32", str(dtype), decompose.USE_FLOAT32
        is_too_large = dims.range_of(value.type.nbytes)[0] > binding_bytes
        if is_too_large and not (value.is_constant and piece_length(node, binding_bytes)):
            return f"tensors of at most {binding_bytes:,} bytes", str(value.type), ""
    match op:
        case ops.Binary("atan2" | "rem" | "floor_mod") if is_float(node.output.dtype):
            return "a function that it can compute accurately", f"{op.function} of floats", ""
        case ops.Binary("pow") if is_integer(node.output.dtype):
            return "floats for a power", str(node.output.dtype), ""
        case ops.Requantize(ops.Rounding.REAL) if i64 == operands[0].dtype or op.dtype == i32:
            needs = "int32 sums and a narrower result for a float64 multiplier"
            return needs, f"{operands[0].dtype} to {op.dtype}", ""
        case ops.Product() if is_integer(operands[0].dtype):
            most = 2 if op.wide else 4
            if wide := [x.dtype for x in operands if x.dtype.itemsize > most]:
                return f"factors of at most {8 * most} bits", str(wide[0]), ""
        case ops.TopK() if dims.range_of(operands[0].shape[-1])[0] > _LONGEST_RANKED_ROW:
            return f"rows of at most {_LONGEST_RANKED_ROW:,}", str(operands[0].type), ""
        case ops.Fourier():
            return decompose.transform_gap(operands[0].shape[-1])
    is_convolution = isinstance(op, ops.Conv2d | ops.DepthwiseConv2d)
    if is_convolution and not operands[1].type.is_static:
        return "weights of a fixed shape", str(operands[1].type), decompose.FIX_SHAPES
    inner = (find_gap(inner, binding_bytes) for graph in op.subgraphs for inner in graph.nodes)
    return next(filter(None, inner), None)
