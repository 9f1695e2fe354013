import os

import pytest

from tests.support.gpu import device

# The tests already run on every core.
os.environ.setdefault("LP_NUM_THREADS", "1")


@pytest.fixture(autouse=True)
def gpu():
    return device()
