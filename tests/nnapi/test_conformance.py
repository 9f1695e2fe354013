"""NNAPI's own cases: all on the reference device, and some of every operation on the CPU."""

import random

import pytest

from ranvier.nnapi import OperationType
from tests.support.nnapi_cases import check_case, main_operation, operations_of

CPU_CASES_PER_OPERATION = 2


def test_the_suite_is_whole(cases):
    assert len(cases) == 3697
    assert set().union(*map(operations_of, cases)) == set(OperationType.__members__)


def cases_of(cases, operation):
    found = [case for case in cases if main_operation(case) == operation]
    assert found
    return found


@pytest.mark.parametrize("operation", OperationType.__members__)
def test_every_case_on_the_reference(cases, operation):
    for case in cases_of(cases, operation):
        check_case(case, "reference")


@pytest.mark.parametrize("operation", OperationType.__members__)
def test_a_sample_on_the_cpu(cases, operation):
    found = cases_of(cases, operation)
    for case in random.Random(operation).sample(found, min(CPU_CASES_PER_OPERATION, len(found))):
        check_case(case, "cpu", thorough=True)
