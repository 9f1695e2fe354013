"""Calls the `ranvier` command, and makes small models for it."""

import inspect
import json
from pathlib import Path

import numpy as np
from click.testing import CliRunner

from ranvier.cli import main
from ranvier.cli.run import SAMPLE
from tests.support import needs

ROOT = Path(__file__).resolve().parents[2]
DIGITS, SEVEN = SAMPLE / "digits.tflite", SAMPLE / "seven.png"


def runner():
    """Before 8.2, click keeps the two streams apart only if it is told to."""
    is_old = "mix_stderr" in inspect.signature(CliRunner).parameters
    return CliRunner(mix_stderr=False) if is_old else CliRunner()


def ranvier(*arguments, status=0):
    """An exception that would have shown as a traceback fails the test."""
    result = runner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def report(*arguments, status=0):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(ranvier(*arguments, "--json", status=status).stdout, parse_constant=refuse)


def failure(*arguments):
    message = ranvier(*arguments, status=1).stderr
    assert "remedy:" in message
    return message


def tflite(name):
    return needs.shared("models", "tflite", f"{name}.tflite")


def given(name):
    return needs.shared("models", "tflite", "inputs", name)


def onnx_model(path, nodes, inputs, outputs, constants=None, dtype=np.float32):
    """`nodes` are (operator, inputs, output), and `inputs` and `outputs` map names to shapes."""
    onnx = needs.module("onnx", "onnx")
    element = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    graph = onnx.helper.make_graph(
        [onnx.helper.make_node(kind, operands, [result]) for kind, operands, result in nodes],
        "test",
        *(
            [onnx.helper.make_tensor_value_info(n, element, shape) for n, shape in ports.items()]
            for ports in (inputs, outputs)
        ),
        [onnx.numpy_helper.from_array(array, name) for name, array in (constants or {}).items()],
    )
    opsets = [onnx.helper.make_opsetid("", 17)]
    onnx.save(onnx.helper.make_model(graph, opset_imports=opsets, ir_version=8), path)
    return path


def identity_model(path, shape, dtype=np.float32):
    return onnx_model(path, [("Identity", ["x"], "y")], {"x": shape}, {"y": shape}, dtype=dtype)
