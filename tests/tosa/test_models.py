"""Whole networks."""

import numpy as np
import pytest

import ranvier
from ranvier import ops
from ranvier.formats.tosa import emit_mlir
from ranvier.model import internals
from tests.support import needs, tosa_oracle
from tests.support.tosa_modules import mlir_opt
from tests.support.tosa_text import compiled_on

FOLDER = needs.shared("models", "tosa")
SMALL = "mlperf_vww_int8"


def check(model, name, device):
    example = np.load(FOLDER / f"{name}.npz")
    (output,) = compiled_on(model, device).run(example["input"])
    np.testing.assert_array_equal(output, example["output"])


@pytest.mark.parametrize("suffix", [".tosa", ".mlir", ".generic.mlir"])
def test_every_form_gives_the_reference_models_output(suffix):
    check(ranvier.load(FOLDER / f"{SMALL}{suffix}"), SMALL, "reference")


@pytest.mark.parametrize("name", [SMALL, "mobilenet_v2_224_int8"])
def test_the_cpu_gives_the_reference_models_output(name):
    check(ranvier.load(FOLDER / f"{name}.tosa"), name, "cpu")


@pytest.mark.parametrize("suffix", [".tosa", ".mlir"])
def test_emitted_text_is_the_same_network_to_arms_tools(suffix):
    text = emit_mlir(internals.source(ranvier.load(FOLDER / f"{SMALL}{suffix}")))
    example = np.load(FOLDER / f"{SMALL}.npz")
    assert tosa_oracle.run_text(text, example["input"])[0].tobytes() == example["output"].tobytes()


def test_mlir_accepts_a_printed_flatbuffer():
    (text,) = mlir_opt([emit_mlir(internals.source(ranvier.load(FOLDER / f"{SMALL}.tosa")))])
    check(ranvier.load(text.encode()), SMALL, "reference")


def test_a_layer_lowers_to_the_form_that_devices_fuse():
    graph = internals.lower(ranvier.load(FOLDER / f"{SMALL}.tosa"))
    layer = [ops.Conv2d, ops.Binary, ops.Requantize, ops.Clamp]
    assert [type(node.op) for node in graph.nodes[:4]] == layer


def test_tapping_gives_every_operators_result():
    model = ranvier.load(FOLDER / f"{SMALL}.tosa")
    source, positions = internals.source(model).tapped()
    example = np.load(FOLDER / f"{SMALL}.npz")
    results = ranvier.Model(source).compile(["reference"]).run(example["input"])
    assert positions == tuple(origin.position for origin in internals.source(model).operators)
    np.testing.assert_array_equal(results[-1], example["output"])
