"""Published models on the DSP, against the CPU, and what the tools say of them."""

import re

import numpy as np
import pytest

import ranvier
from ranvier.model import internals
from ranvier.tools.samples import random_array
from tests.support import commands

WHOLLY_ON_THE_DSP = [
    "mlperf_ad_int8",
    "mlperf_kws_int8",
    "mlperf_resnet8_int8",
    "mlperf_vww_int8",
    "mobilenet_v1_025_128_uint8",
    "mobilenet_v2_224_int8",
    "mobilenet_v2_224_uint8",
]
# MobileNetV2's multiply-accumulates at 224 by 224, rounded down.
MOBILENET_V2_PRODUCTS = 300_000_000


def check_against_the_cpu(name, devices, batch=1):
    """Gives the placement and the DSP's samples."""
    model, rng = ranvier.load(commands.tflite(name)), np.random.default_rng(0)
    shapes = ([n if isinstance(n, int) else batch for n in port.shape] for port in model.inputs)
    inputs = [random_array(rng, p.dtype, s) for p, s in zip(model.inputs, shapes, strict=True)]
    compiled = internals.profiled(model.compile(devices, fallback=False))
    execution = compiled.execution()
    for position, array in enumerate(inputs):
        execution.set_input(position, array)
    execution.compute()
    for position, expected in enumerate(model.compile(["cpu"]).run(*inputs)):
        np.testing.assert_array_equal(execution.output(position), expected, strict=True)
    samples = [sample for device, sample in internals.samples(execution) if device == "hexagon"]
    return compiled.placement, samples


@pytest.mark.parametrize("name", WHOLLY_ON_THE_DSP)
def test_models_run_wholly_on_the_dsp_with_the_cpu_s_bits(name):
    placement, samples = check_against_the_cpu(name, ["hexagon"])
    assert {place.device for place in placement} == {"hexagon"}
    assert all((s.executions, s.unit) == (1, "packets") and s.cost > 0 for s in samples)
    if name == "mobilenet_v2_224_int8":
        assert MOBILENET_V2_PRODUCTS / sum(sample.cost for sample in samples) >= 24


def test_a_batch_is_compiled_when_it_is_seen():
    check_against_the_cpu("mlperf_ad_int8", ["hexagon"], batch=3)


@pytest.mark.parametrize(
    ("name", "refused"),
    [("ssd_mobilenet_v1_uint8", "TFLite_Detection_PostProcess"), ("yamnet_int8", "RFFT2D")],
)
def test_models_split_between_the_dsp_and_the_cpu(name, refused):
    placement, _ = check_against_the_cpu(name, ["hexagon", "cpu"])
    assert {place.device for place in placement if "CONV" in place.name} == {"hexagon"}
    (place,) = (place for place in placement if place.name == refused)
    assert (place.device, place.refusals["hexagon"].found) == ("cpu", refused)


def test_explain_lists_the_nodes_in_four_dimensions():
    path = commands.tflite("mlperf_ad_int8")
    (step,) = commands.report("explain", path, "--device", "hexagon", "--verbose")["steps"]
    _, first, *others, last = step["listing"].splitlines()
    assert first.split(None, 1) == ["1", "input() -> int8[1, 1, 1, 640]"]
    assert last.endswith(f"output({len(others) + 1}.0)")
    assert sum("gemm" in line and "FULLY_CONNECTED" in line for line in others) == 10
    assert all(re.search(r"-> \w+\[\d+, \d+, \d+, \d+\]", line) for line in others)


def test_the_dsp_is_used_only_when_named():
    compiled = ranvier.load(commands.tflite("mlperf_ad_int8")).compile()
    assert "hexagon" not in compiled.devices
