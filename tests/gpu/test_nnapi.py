"""A sample of NNAPI's conformance cases. `conformance/nnapi.py --device gpu` runs them all."""

import random

from ranvier import UnsupportedError
from tests.support import needs
from tests.support.nnapi_cases import check_case, load_cases

SAMPLE = 30


def test_the_cases_that_it_accepts_pass():
    cases, refused = load_cases(needs.shared("conformance", "nnapi")), 0
    for case in random.Random(1).sample(cases, SAMPLE):
        try:
            check_case(case, "gpu")
        except UnsupportedError:
            refused += 1
    assert refused <= SAMPLE // 10
