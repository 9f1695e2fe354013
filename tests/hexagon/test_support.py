"""What the DSP takes and refuses, on NNAPI's own cases."""

import random

import pytest

from ranvier import ops
from ranvier.devices.hexagon.support import refusal
from ranvier.graph.ir import Node, Value
from ranvier.graph.origin import Origin
from ranvier.graph.types import f16, i8, i16, i32
from tests.support import needs
from tests.support.dsp import check_nnapi_case
from tests.support.nnapi_cases import load_cases, operations_of, ports
from tests.support.tracing import typed

QUANTIZED_AND_FLOAT = [
    *("ADD", "MUL", "AVERAGE_POOL_2D", "MAX_POOL_2D", "CONCATENATION", "CONV_2D"),
    *("DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "LOGISTIC", "TANH", "RELU", "RELU1", "RELU6"),
    *("SOFTMAX", "RESHAPE", "RESIZE_BILINEAR", "PAD", "MEAN"),
]
FORMS = [
    *((name, "TENSOR_QUANT8_ASYMM") for name in [*QUANTIZED_AND_FLOAT, "DEQUANTIZE"]),
    *((name, "TENSOR_FLOAT32") for name in QUANTIZED_AND_FLOAT),
    *(
        (name, "TENSOR_FLOAT32")
        for name in ("QUANTIZE", "L2_POOL_2D", "LOCAL_RESPONSE_NORMALIZATION")
    ),
]


@pytest.fixture(scope="module")
def cases():
    return load_cases(needs.shared("conformance", "nnapi"))


def is_plain(case, operation, type):
    """One operation, on tensors of this type with four dimensions at most, and constant weights."""
    inputs = ports(case, "inputs")
    has_weights = "CONV" in operation or operation == "FULLY_CONNECTED"
    return (
        operations_of(case) == {operation}
        and not case["expect_failure"]
        and all(port["type"] == type and len(port["dims"]) <= 4 for port in inputs)
        and (len(inputs) == 1 or not has_weights)
    )


@pytest.mark.parametrize(("operation", "type"), FORMS)
def test_each_form_is_taken_and_passes(cases, operation, type):
    found = [case for case in cases if is_plain(case, operation, type)]
    assert check_nnapi_case(random.Random(operation).choice(found)) == []


def node_of(operator, op, *types, result=None):
    inputs = tuple(map(Value, types))
    return Node(op, inputs, (Value(result or types[0]),), Origin("model", 0, operator))


@pytest.mark.parametrize(
    ("node", "needs", "found"),
    [
        (node_of("SUB", ops.Binary("sub"), typed(2), typed(2)), "an operator", "SUB"),
        (
            node_of("RELU", ops.Clamp(0, 6), typed(2, dtype=f16)),
            "uint8 or int8 or float32",
            "float16",
        ),
        (
            node_of("RELU", ops.Clamp(0, 6), typed(2, dtype=i16)),
            "uint8 or int8 or float32",
            "int16",
        ),
        (node_of("ADD", ops.Binary("add"), *[typed(2, dtype=i32)] * 2), "uint8 or", "int32"),
        (node_of("L2_POOL_2D", ops.Clamp(0, 6), typed(2, dtype=i8)), "float32 operands", "int8"),
        (node_of("RELU", ops.Clamp(0, 6), typed(1, 2, 3, 4, 5)), "at most 4", "[1, 2, 3, 4, 5]"),
        (
            node_of("FULLY_CONNECTED", ops.MatMul(), typed(2, 2), typed(2, 2)),
            "constant",
            "run time",
        ),
        (node_of("ADD", ops.Binary("add"), typed(2), typed(3)), "operands that fit", "broadcast"),
        (node_of("RELU", ops.Clamp(0, 6), typed(2), result=typed(3)), "float32[2]", "float32[3]"),
    ],
)
def test_a_refusal_says_what_is_needed_and_what_was_found(node, needs, found):
    reason = refusal(node)
    assert needs in reason.needs and found in reason.found
