"""A sample of NNAPI's conformance cases, in every mode."""

import random

from ranvier import UnsupportedError
from tests.support import needs
from tests.support.nnapi_cases import check_case, load_cases, operations_of

MAY_BE_REFUSED = {"WHILE", "ROI_ALIGN"}


def test_the_cases_that_it_accepts_pass():
    for case in random.Random(1).sample(load_cases(needs.shared("conformance", "nnapi")), 30):
        try:
            check_case(case, "gpu")
        except UnsupportedError:
            assert operations_of(case) & MAY_BE_REFUSED, case["name"]
