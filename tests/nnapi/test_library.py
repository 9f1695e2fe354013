"""libneuralnetworks.so, from C and from inside Python."""

import ctypes
import os
import random
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from ranvier import ResultCode
from ranvier.native import cache
from ranvier.nnapi.library.table import FUNCTIONS
from tests.runtime.test_devices import block, install
from tests.support import needs
from tests.support.commands import ROOT, ranvier
from tests.support.nnapi_cases import main_operation
from tests.support.nnapi_client import Client, check_case, counted, run_once

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the library is Linux's")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    needs.program("cc", "gcc")
    path = tmp_path_factory.mktemp("library") / 'a "lib"'
    ranvier("nnapi-library", "--output", path)
    return path


@pytest.fixture(scope="module")
def library(folder):
    return ctypes.CDLL(folder / "libneuralnetworks.so")


def wide_sum(count):
    """A case that adds a constant to `count` floats."""
    floats = {"type": "TENSOR_FLOAT32", "dims": [count], "scale": 0, "zero_point": 0}
    x, bias = np.random.default_rng(count).normal(size=(2, count)).astype(np.float32)
    operands = [
        floats | {"lifetime": "input", "data": x.tolist()},
        floats | {"lifetime": "constant", "data": bias},
        floats | {"lifetime": "constant", "data": [0], "type": "INT32", "dims": []},
        floats | {"lifetime": "output", "expected": x + bias},
    ]
    operations = [{"type": "ADD", "inputs": [0, 1, 2], "outputs": [3]}]
    graph = {"operands": operands, "operations": operations, "inputs": [0], "outputs": [3]}
    flags = {"relaxed": False, "expect_failure": False, "multinomial_tolerance": 0}
    return {"name": "wide_sum", "subgraphs": [graph], **flags}


def test_a_c_program_gets_nnapis_codes(folder, tmp_path):
    source, program = Path(__file__).with_name("misuse.c"), tmp_path / "misuse"
    flags = "-Wall", "-Wextra", "-Werror", "-pthread", f"-I{folder}"
    subprocess.run(
        ["cc", *flags, source, f"-L{folder}", "-lneuralnetworks", "-o", program], check=True
    )
    subprocess.run(
        [needs.program("clang++", "clang"), *flags, "-fsyntax-only", "-xc++", source], check=True
    )
    environment = {"LD_LIBRARY_PATH": str(folder), "RANVIER_CACHE": str(cache.directory())}
    done = subprocess.run([program], env=environment, capture_output=True, text=True, timeout=300)
    assert (done.stdout, done.stderr, done.returncode) == ("0 failures\n", "", 0)


def test_it_exports_what_the_specification_lists(library):
    text = needs.shared("specs", "nnapi-runtime.md").read_text().partition("## 11.")[2]
    rows = text.partition("| Group |")[2].partition("\n\n")[0].replace("*", "")
    listed = set(
        re.findall(r"(?:^|[;:|]| and| u64| i64) (?:\w+_)?([a-z]\w+)(?=\(|;| and | \|)", rows)
    )
    listed -= {"extensions", "functions"}
    assert len(listed) > 45
    assert listed <= {name.partition("_")[2] for name in FUNCTIONS}
    assert all(hasattr(library, name) for name in FUNCTIONS)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_each_null_pointer_comes_before_any_other_fault(library, name):
    function, somewhere = FUNCTIONS[name], ctypes.create_string_buffer(64)
    for null in function.parameters:
        if null.is_pointer and (null.length or not null.is_optional):
            arguments = [
                None if p is null else somewhere if p.is_pointer else ctypes.c_uint64(1)
                for p in function.parameters
                if p.base != "float"
            ]
            code = library[name](*arguments)
            assert function.returns == "void" or code == ResultCode.UNEXPECTED_NULL, null.name


def test_a_case_of_each_operation_on_the_reference(library, cases):
    shuffled = random.Random(0).sample(cases, len(cases))
    for case in {main_operation(case): case for case in shuffled}.values():
        check_case(library, case, "reference")


def test_a_sample_on_the_cpu(library, cases):
    endless = next(case for case in cases if case["name"].startswith("while_infinite_loop"))
    for case in [*random.Random(1).sample(cases, 5), endless, wide_sum(50_000)]:
        check_case(library, case, "cpu", thorough=True)


def test_weights_reach_the_disk_only_where_the_program_asks(library, tmp_path, monkeypatch):
    def holds_weights(folder):
        return any(weights in path.read_bytes() for path in folder.glob("*"))

    monkeypatch.setenv("RANVIER_CACHE", str(tmp_path / "default"))
    case = wide_sum(30_000)
    weights = case["subgraphs"][0]["operands"][1]["data"][:16].tobytes()
    with Client(library) as nn:
        model = nn.model(case)
        run_once(nn, case, nn.compilation(model))
        run_once(nn, case, nn.compilation(model, cache=tmp_path / "own"))
        monkeypatch.setenv("RANVIER_COMPILE", "never")
        run_once(nn, case, nn.compilation(model, cache=tmp_path / "own"))
    assert holds_weights(tmp_path / "own")
    assert not holds_weights(tmp_path / "default")


@pytest.mark.parametrize(("operation", "expected"), [("CONV_2D", True), ("FLOOR", False)])
def test_a_device_says_which_operations_it_takes(library, cases, operation, expected):
    needs.program("qemu-hexagon", "qemu-user")
    case = next(
        case
        for case in cases
        if main_operation(case) == operation and len(case["subgraphs"][0]["inputs"]) == 1
    )
    with Client(library) as nn:
        (count, devices), answer = (
            counted([nn.devices()["hexagon"]], ctypes.c_void_p),
            ctypes.c_bool(),
        )
        model = nn.model(case)
        nn("Model_getSupportedOperationsForDevices", model, devices, count, ctypes.byref(answer))
        assert answer.value == expected
        # Devices that are named never fall back.
        compilation = nn.make("Compilation_createForDevices", model, devices, count)
        assert nn.code("Compilation_finish", compilation) == (
            0 if expected else ResultCode.BAD_DATA
        )


def test_a_plug_in_is_listed_and_runs(folder, tmp_path):
    install(tmp_path, "abacus", {"abacus": "abacus:Abacus"}, block("python"))
    program = """
import ctypes, abacus
from tests.nnapi.test_library import Client, run_once, wide_sum
launches, launch = [], abacus.Call.launch
abacus.Call.launch = lambda call: launches.append(call) or launch(call)
with Client(ctypes.CDLL("libneuralnetworks.so")) as nn:
    run_once(nn, wide_sum(9), nn.compilation(nn.model(wide_sum(9)), ["abacus"]))
    print(*[*nn.devices()][-2:], len(launches))
"""
    paths = {"PYTHONPATH": f"{tmp_path}:{ROOT}", "LD_LIBRARY_PATH": str(folder)}
    printed = subprocess.check_output([sys.executable, "-c", program], env=os.environ | paths)
    assert printed.split() == [b"abacus", b"nnapi-reference", b"1"]


def test_a_python_of_another_environment_borrows_ranvier(folder):
    program = """
import ctypes
print(ctypes.PyDLL("libneuralnetworks.so").ANeuralNetworks_getRuntimeFeatureLevel())
"""
    environment = os.environ | {"LD_LIBRARY_PATH": str(folder)}
    assert subprocess.check_output([sys.executable, "-ISc", program], env=environment) == b"31\n"


def test_the_reason_for_a_refusal_is_shown_on_request(library, monkeypatch, capsys):
    monkeypatch.setenv("RANVIER_NNAPI_LOG", "1")
    with Client(library) as nn:
        assert nn.code("Model_finish", nn.make("Model_create")) == ResultCode.BAD_DATA
    assert "the model has no operations" in capsys.readouterr().err


def test_without_a_compiler_the_command_says_so(tmp_path):
    command = [sys.executable, "-m", "ranvier", "nnapi-library", "--output", tmp_path / "lib"]
    environment = os.environ | {"PATH": "", "CC": ""}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 1
    assert "there is no C compiler" in done.stderr
    assert not (tmp_path / "lib").exists()
