"""A model with a wrong shape, value or operand runs, or is refused with a clear error."""

import copy
import math
import random

import pytest

import ranvier
from ranvier.nnapi import OperationType
from tests.support.nnapi_cases import build, dtype_of, inputs_of, main_operation

TRIALS_PER_OPERATION = 8
ODD_INTEGERS = [0, -1, 1, 2, 3, 7, -5, 2**31 - 1, -(2**31)]
ODD_FLOATS = [0.0, -1.0, 1e-30, 3e4, math.inf, math.nan]


def reshape(operand, choose):
    if operand["type"].startswith("TENSOR_"):
        dims = list(operand["dims"])
        place = choose.randrange(len(dims) + 1)
        dims[place : place + choose.randrange(2)] = choose.choice([[], [1], [2], [3]])
        operand["dims"] = dims or [1]
        if operand.get("data"):
            operand["data"] = choose.choices(operand["data"], k=math.prod(dims))


def revalue(operand, choose):
    if operand.get("data") and dtype_of(operand).name in ("int32", "float32"):
        odd = ODD_INTEGERS if dtype_of(operand).kind == "i" else ODD_FLOATS
        operand["data"][choose.randrange(len(operand["data"]))] = choose.choice(odd)


def rescale(operand, choose):
    if operand["scale"]:
        operand["scale"] = choose.choice([1e-38, 1e-9, 1e9, 3e38])


def omit(operand, choose):
    if operand["lifetime"] in ("input", "constant"):
        operand["data"] = []
        operand["lifetime"] = operand["lifetime"].replace("constant", "no_value")


def damaged(case, choose):
    case = copy.deepcopy(case)
    operands = choose.choice(case["subgraphs"])["operands"]
    for _ in range(choose.randint(1, 2)):
        damage = choose.choice([reshape, reshape, revalue, revalue, rescale, omit])
        damage(choose.choice([x for x in operands if x["lifetime"] != "subgraph"]), choose)
    return case


def attempt(case, device):
    try:
        compiled = build(case, unknown_outputs=True).compile([device], fallback=False)
        execution = compiled.execution(loop_timeout=0.01)
        for i, array in enumerate(inputs_of(case)):
            execution.set_input(i, array)
        execution.compute()
    except ranvier.Error as error:
        # The runtime wraps other exceptions, and keeps them as the cause.
        assert error.__cause__ is None or isinstance(error.__cause__, ranvier.Error), case["name"]
        assert error.where


@pytest.mark.parametrize("operation", OperationType.__members__)
def test_damage_gives_only_clear_errors(cases, operation):
    choose = random.Random(operation)
    found = [case for case in cases if main_operation(case) == operation]
    for case in choose.choices(found, k=TRIALS_PER_OPERATION):
        attempt(damaged(case, choose), "reference")
