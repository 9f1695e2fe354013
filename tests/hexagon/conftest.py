import pytest

from tests.support import needs


@pytest.fixture(autouse=True)
def emulator():
    return needs.program("qemu-hexagon", "qemu-user")
