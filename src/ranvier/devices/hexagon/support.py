"""Which operators the DSP takes, and why not.

A node is judged by the operator that it came from, as the user's file names it, and then by its
own operands.
"""

from __future__ import annotations

from collections.abc import Iterator

from ranvier import ops
from ranvier.backends.llvm.support import find_gap
from ranvier.devices.hexagon.nodes import RANK
from ranvier.devices.protocol import Refusal
from ranvier.graph.errors import ShapeError
from ranvier.graph.facts import Facts
from ranvier.graph.ir import Node, Value
from ranvier.graph.op import Op
from ranvier.graph.types import DType, boolean, f32, f64, i8, i16, i32, i64, u8
from ranvier.schedule.views import VIEW_OPS

_BYTES_OR_FLOATS = u8, i8, f32
# Each operator, under its names in TFLite and NNAPI, in TOSA, and in ONNX.
_QUANTIZED_OR_FLOAT = (
    ("ADD", "Add"),
    ("MUL", "Mul"),
    ("AVERAGE_POOL_2D", "AVG_POOL2D", "AveragePool", "GlobalAveragePool"),
    ("MAX_POOL_2D", "MAX_POOL2D", "MaxPool", "GlobalMaxPool"),
    ("CONCATENATION", "CONCAT", "Concat"),
    ("CONV_2D", "CONV2D", "Conv", "QLinearConv"),
    ("DEPTHWISE_CONV_2D", "DEPTHWISE_CONV2D"),
    ("FULLY_CONNECTED", "Gemm", "MatMul", "QLinearMatMul"),
    ("LOGISTIC", "SIGMOID", "Sigmoid"),
    ("TANH", "Tanh"),
    ("RELU", "RELU1", "RELU6", "RELU_N1_TO_1", "RELU_0_TO_1", "CLAMP", "Relu", "Clip"),
    ("SOFTMAX", "Softmax"),
    ("RESHAPE", "SQUEEZE", "Reshape", "Flatten"),
    ("RESIZE_BILINEAR",),
    ("PAD", "PADV2", "PAD_V2", "Pad"),
    ("MEAN", "ReduceMean"),
    ("QUANTIZE", "RESCALE", "QuantizeLinear"),
    ("DEQUANTIZE", "DequantizeLinear"),
)
_FLOAT_ONLY = "LOCAL_RESPONSE_NORMALIZATION", "LRN", "L2_POOL_2D"
# The types of operand that each takes.
OPERATORS: dict[str, tuple[DType, ...]] = {
    **{name: _BYTES_OR_FLOATS for names in _QUANTIZED_OR_FLOAT for name in names},
    **dict.fromkeys(_FLOAT_ONLY, (f32,)),
}

_CORE = (
    *(ops.Elementwise, ops.Product, ops.Pool2d, ops.Reduce, ops.Softmax),
    *(ops.Concat, ops.Pad, ops.Sizes, *VIEW_OPS),
)
# What an operator may compute in between.
_WORKING_TYPES = (*_BYTES_OR_FLOATS, boolean, i16, i32, i64)
_LONGEST_TRACE = 64


def refusal(node: Node[Op]) -> Refusal | None:
    """Why the DSP cannot run the node, or None if it can."""
    return next(_refusals(node), None)


def is_scalar(node: Node[Op]) -> bool:
    """Whether the node computes with floats, which HVX has none of."""
    return any(value.dtype == f32 for value in node.inputs + node.outputs)


def _refusals(node: Node[Op]) -> Iterator[Refusal]:
    name = node.origin.operator
    if name and name not in OPERATORS:
        yield Refusal("an operator that it has a kernel for", name)
    yield from _check_types(node, OPERATORS.get(name, _BYTES_OR_FLOATS))
    if node.binds:
        yield Refusal(
            "shapes that do not depend on data", "a size read from a tensor", "make it a constant"
        )
    if not isinstance(node.op, _CORE):
        yield Refusal("an operator that it has a kernel for", f"{name} that needs {node.op.name}")
    for value in node.inputs + node.outputs:
        if len(value.shape) > RANK:
            yield Refusal(f"at most {RANK} dimensions", str(value.type))
    if isinstance(node.op, ops.Product) and not node.inputs[1].is_constant:
        yield Refusal("constant weights", "weights given at run time", "store them in the model")
    if gap := find_gap(node):
        yield Refusal(*gap)
    yield from _check_shapes(node)


def _check_types(node: Node[Op], dtypes: tuple[DType, ...]) -> Iterator[Refusal]:
    wanted = " or ".join(map(str, dtypes))
    remedy = "quantize the model to 8 bits" if i8 in dtypes else ""
    for value in node.inputs:
        is_own = value.producer is not None and value.producer.origin == node.origin
        if not value.is_constant and not is_own and _underlying_type(value) not in dtypes:
            yield Refusal(f"{wanted} operands", str(value.dtype), remedy)
    # A multiplier in float64 is the one use of that type.
    tensors = node.inputs[:1] if isinstance(node.op, ops.Requantize) else node.inputs
    for value in tensors + node.outputs:
        if value.dtype not in _WORKING_TYPES:
            found = "arithmetic in float64" if value.dtype == f64 else str(value.dtype)
            yield Refusal(f"{wanted} operands and results", found, remedy)


def _underlying_type(value: Value) -> DType:
    """Wide sums may pass from one operator to the next, and count as the bytes they came from."""
    for _ in range(_LONGEST_TRACE):
        producer = value.producer
        if value.dtype != i32 or producer is None or producer.origin.operator not in OPERATORS:
            break
        value = next((v for v in producer.inputs if not v.is_constant), value)
    return value.dtype


def _check_shapes(node: Node[Op]) -> Iterator[Refusal]:
    """The DSP checks no bounds, so the result must be just what the operands make it."""
    try:
        inferred = node.op.infer(Facts(), *(value.type for value in node.inputs))
    except ShapeError as error:
        yield Refusal("operands that fit each other", error.cause)
        return
    known = all(value.type.is_static for value in node.inputs + node.outputs)
    if known and inferred != node.output.type:
        yield Refusal(f"a result of type {inferred}", str(node.output.type))
