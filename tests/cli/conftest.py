import pytest

from ranvier import ops
from ranvier.devices import registry
from ranvier.devices.protocol import Refusal
from ranvier.devices.reference import ReferenceDevice


class Picky(ReferenceDevice):
    """Quick at everything but a sum, which it refuses."""

    name = "picky"

    def assess(self, node):
        if isinstance(node.op, ops.Binary) and node.origin.operator.upper() == "ADD":
            return Refusal("<b>no sums</b>", "a sum", "subtract instead")
        return 0.0


@pytest.fixture
def picky(monkeypatch):
    """Installs the device of this name."""
    find = registry.find
    monkeypatch.setattr(registry, "find", lambda name: Picky() if name == "picky" else find(name))
    return Picky.name


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
