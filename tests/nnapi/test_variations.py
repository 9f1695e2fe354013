"""Forms that the header allows and the cases lack, made by varying the cases."""

import copy
import random

import numpy as np
import pytest

from ranvier.nnapi import OperationType
from tests.support.nnapi_cases import (
    build,
    check_outputs,
    compile_on,
    contents,
    inputs_of,
    main_operation,
    operations_of,
    ports,
)

CASES_PER_OPERATION = 2
# The operations whose first input may, by the header, have a batch of zero.
EMPTY_BATCH = [
    "ADD", "AVERAGE_POOL_2D", "CONV_2D", "DIV", "ELU", "HARD_SWISH", "L2_POOL_2D", "LOGISTIC",
    "MAX_POOL_2D", "MUL", "QUANTIZE", "DEQUANTIZE", "RELU", "RELU1", "RELU6", "RESIZE_BILINEAR",
    "RESIZE_NEAREST_NEIGHBOR", "SOFTMAX", "SUB", "TANH", "TRANSPOSE_CONV_2D", "FULLY_CONNECTED",
]  # fmt: skip


def sample(cases, operation, accept=lambda case: True):
    found = [
        case
        for case in cases
        if main_operation(case) == operation and not case["expect_failure"] and accept(case)
    ]
    chosen = random.Random(operation).sample(found, min(CASES_PER_OPERATION, len(found)))
    assert chosen
    return copy.deepcopy(chosen)


def run(case, inputs, device="reference"):
    return compile_on(build(case), device, case).run(*inputs)


def forget_shapes(case, keep_rank):
    """The case with as little known of its tensors as may be."""
    vague = copy.deepcopy(case)
    main = vague["subgraphs"][0]
    conditions = [step["inputs"][0] for step in main["operations"] if step["type"] == "IF"]
    for index, operand in enumerate(main["operands"]):
        is_variable = operand["lifetime"] in ("input", "output", "temporary")
        if is_variable and index not in conditions and "channel_scales" not in operand:
            operand["dims"] = [0] * len(operand["dims"]) if keep_rank else []
    return vague


@pytest.mark.parametrize("keep_rank", [True, False], ids=["extents", "ranks"])
@pytest.mark.parametrize("operation", OperationType.__members__)
def test_shapes_may_be_unknown_until_execution(cases, operation, keep_rank):
    for case in sample(cases, operation):
        check_outputs(case, run(forget_shapes(case, keep_rank), inputs_of(case)))


@pytest.mark.parametrize("operation", OperationType.__members__)
def test_every_parameter_may_be_an_input(cases, operation):
    for case in sample(cases, operation):
        main = case["subgraphs"][0]
        for index, operand in enumerate(main["operands"]):
            if operand["lifetime"] in ("constant", "constant_reference", "no_value"):
                operand["lifetime"], operand["data"] = "input", operand.get("data", [])
                main["inputs"].append(index)
        check_outputs(case, run(case, inputs_of(case)))


@pytest.mark.parametrize("operation", OperationType.__members__)
def test_inputs_may_be_constants_and_operations_in_any_order(cases, operation):
    for case in sample(cases, operation):
        main = case["subgraphs"][0]
        for operand in ports(case, "inputs"):
            operand["lifetime"] = "constant" if operand["data"] else "no_value"
        main["operations"].reverse()
        outputs = run({**case, "subgraphs": [{**main, "inputs": []}, *case["subgraphs"][1:]]}, [])
        check_outputs(case, outputs)


def retyped(case, old, new):
    for operand in case["subgraphs"][0]["operands"]:
        if operand["type"].endswith(old):
            operand["type"] = operand["type"].replace(old, new)
    return {**case, "relaxed": True}


@pytest.mark.parametrize(
    ("operation", "old", "new"),
    [
        ("ABS", "FLOAT32", "FLOAT16"),
        ("AVERAGE_POOL_2D", "FLOAT32", "FLOAT16"),
        ("EMBEDDING_LOOKUP", "FLOAT32", "FLOAT16"),
        ("MAX_POOL_2D", "FLOAT32", "FLOAT16"),
        ("FLOOR", "FLOAT16", "FLOAT32"),
        ("RANDOM_MULTINOMIAL", "FLOAT16", "FLOAT32"),
    ],
)
def test_the_other_float_type(cases, operation, old, new):
    def has_old_type(case):
        return ports(case, "inputs")[-1]["type"].endswith(old) or operation == "EMBEDDING_LOOKUP"

    for case in sample(cases, operation, has_old_type):
        case = retyped(case, old, new)
        for device in ("reference", "cpu"):
            check_outputs(case, run(case, inputs_of(case), device))


def operand(type, dims, lifetime, like=None, **more):
    scaling = {key: like[key] if like else 0 for key in ("scale", "zero_point")}
    return {"type": type, "dims": dims, "lifetime": lifetime, **scaling, **more}


@pytest.mark.parametrize("device", ["reference", "cpu"])
@pytest.mark.parametrize("operation", EMPTY_BATCH)
def test_a_batch_may_turn_out_empty(cases, operation, device):
    """A slice whose size is computed by the model takes none of the first input, or all of it."""

    def has_plain_batch(case):
        main = case["subgraphs"][0]
        (step, *others), operands = main["operations"], main["operands"]
        first, *rest = (operands[index] for index in step["inputs"])
        result = operands[step["outputs"][0]]
        is_broadcast = operation not in ("ADD", "SUB", "MUL", "DIV") or (
            len(rest[0]["dims"]) < len(first["dims"]) or rest[0]["dims"][0] == 1
        )
        is_sliceable = first["type"] != "TENSOR_QUANT8_SYMM" and "channel_scales" not in first
        is_whole = (
            len(first["dims"]) == len(result["dims"]) and first["dims"][0] == result["dims"][0]
        )
        return not others and is_broadcast and is_sliceable and is_whole

    for case in sample(cases, operation, has_plain_batch):
        main, inputs = case["subgraphs"][0], inputs_of(case)
        (step,), operands = main["operations"], main["operands"]
        first, (result,) = operands[step["inputs"][0]], ports(case, "outputs")
        shape, expected = first["dims"], contents(result, "expected")
        size, zeros, none, computed, part = range(len(operands), len(operands) + 5)
        operands += [
            operand("TENSOR_INT32", [len(shape)], "input"),
            operand("TENSOR_INT32", [len(shape)], "constant", data=[0] * len(shape)),
            operand("INT32", [], "constant", data=[0]),
            operand("TENSOR_INT32", [len(shape)], "temporary"),
            operand(first["type"], [0, *shape[1:]], "temporary", like=first),
        ]
        main["inputs"].append(size)
        main["operations"] += [
            {"type": "ADD", "inputs": [size, zeros, none], "outputs": [computed]},
            {"type": "SLICE", "inputs": [step["inputs"][0], zeros, computed], "outputs": [part]},
        ]
        step["inputs"][0] = part
        compiled = build(case, unknown_outputs=True).compile([device], fallback=False)
        (empty,) = compiled.run(*inputs, np.array([0, *shape[1:]], np.int32))
        assert empty.shape == (0, *expected.shape[1:])
        check_outputs(case, compiled.run(*inputs, np.array(shape, np.int32)))


def test_each_direction_of_a_normalized_lstm_is_a_sequence_lstm(cases):
    """No bidirectional case has layer normalization, but a unidirectional one does."""
    (case,) = [
        c for c in cases if c["name"] == "unidirectional_sequence_lstm_layer_norm_cifg_peephole"
    ]
    main = case["subgraphs"][0]
    (step,), operands = main["operations"], list(main["operands"])
    assert operations_of(case) == {"UNIDIRECTIONAL_SEQUENCE_LSTM"}
    x, *rest = step["inputs"]
    weights, state, parameters = rest[:17], rest[17:19], rest[19:22]
    time_major, *norms = rest[22:]
    omitted, apart, backward = range(len(operands), len(operands) + 3)
    operands += [
        operand("TENSOR_FLOAT32", [], "no_value"),
        operand("BOOL", [], "constant", data=[0]),
        operand("TENSOR_FLOAT32", [], "output"),
    ]
    inputs = [x, *weights * 2, *state * 2, *[omitted] * 9]
    inputs += [*parameters, apart, time_major, *norms * 2]
    outputs = [*step["outputs"], backward]
    both = {"type": "BIDIRECTIONAL_SEQUENCE_LSTM", "inputs": inputs, "outputs": outputs}
    graph = {**main, "operands": operands, "operations": [both], "outputs": outputs}
    time_axis = 0 if operands[time_major]["data"][0] else 1
    sequence, *others = inputs_of(case)
    compiled = build({**case, "subgraphs": [graph]}).compile(["reference"])
    check_outputs(case, compiled.run(sequence, *others)[:1])
    reversed_output = compiled.run(np.flip(sequence, time_axis).copy(), *others)[1]
    check_outputs(case, [np.flip(reversed_output, time_axis)])
