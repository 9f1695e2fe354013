"""Our own devices and the manual's plug-in pass the test kit, and faulty devices do not."""

import re
from pathlib import Path

import numpy as np
import pytest

from ranvier import ops
from ranvier.devices.protocol import Refusal
from ranvier.testing import check_device
from tests.support import needs


@pytest.fixture
def plug_in():
    """The names that the example of docs/devices.md defines."""
    page = (Path(__file__).parents[2] / "docs" / "devices.md").read_text()
    exec(re.search(r"```python\n(.*?)```", page, re.S)[1], names := {})
    return names


def test_the_cpu():
    checked = check_device("cpu", seeds=[2])
    assert {"Conv2d", "Attention", "Requantize", "Unary", "Gather"} <= set(checked)


def test_hexagon():
    needs.program("qemu-hexagon", "qemu-user")
    assert {"Conv2d", "Requantize"} <= set(check_device("hexagon", seeds=[1]))


def test_the_manuals_plug_in(plug_in):
    assert set(check_device(plug_in["Abacus"](), seeds=range(3))) == {"Binary"}


def test_a_wrong_result_is_found_and_shown(plug_in):
    plug_in["FUNCTIONS"][ops.Binary("mul")] = lambda a, b: a * b * np.float32(1.001)
    with pytest.raises(AssertionError) as caught:
        check_device(plug_in["Abacus"]())
    assert re.match(r"on abacus, in .* of seed 0.*mul", caught.value.__notes__[0], re.S)


def test_writing_to_an_input_is_found(plug_in):
    launch = plug_in["Call"].launch

    def launch_and_scribble(call):
        status = launch(call)
        call.inputs[0][...] = 0
        return status

    plug_in["Call"].launch = launch_and_scribble
    with pytest.raises(AssertionError, match="wrote to an input"):
        check_device(plug_in["Abacus"]())


def test_refusing_everything_is_no_pass(plug_in):
    plug_in["Abacus"].assess = lambda self, node: Refusal("nothing", "something")
    with pytest.raises(AssertionError, match="accepted nothing"):
        check_device(plug_in["Abacus"](), seeds=[0])
