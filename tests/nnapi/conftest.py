import pytest

from tests.support import needs
from tests.support.nnapi_cases import load_cases


@pytest.fixture(scope="package")
def cases():
    return load_cases(needs.shared("conformance", "nnapi"))
