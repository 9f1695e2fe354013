"""The GPU as a device of the runtime: whole models, state, profiles, failures and forks."""

import copy
import subprocess
import sys

import numpy as np
import pytest

import ranvier
from ranvier.devices.gpu.adapter import Adapter
from ranvier.language import LanguageModel
from ranvier.model import internals
from ranvier.testing.graphs import assert_same
from tests.support import commands, decoders, needs
from tests.support.commands import tflite


def inputs_of(model):
    random = np.random.default_rng(0)
    (port,) = model.inputs
    return [random.uniform(0, 100, (1, *port.shape[1:])).astype(port.dtype)]


@pytest.fixture(scope="module")
def small():
    model = ranvier.load(tflite("mlperf_ad_int8"))
    inputs = inputs_of(model)
    return model, inputs, list(model.compile(["cpu"]).run(*inputs))


def computed(compiled, inputs):
    execution = compiled.execution()
    for position, array in enumerate(inputs):
        execution.set_input(position, array)
    execution.compute()
    return execution


def test_mobilenet_gives_the_cpus_bits_in_one_submission(gpu):
    model = ranvier.load(tflite("mobilenet_v2_224_int8"))
    compiled, inputs = model.compile(["gpu"], fallback=False), inputs_of(model)
    before = copy.copy(gpu.adapter.traffic)
    found, after = compiled.run(*inputs), gpu.adapter.traffic
    assert {place.device for place in compiled.placement} == {"gpu"}
    assert 0 < after.dispatches - before.dispatches <= 70
    assert after.submissions - before.submissions == 1
    assert after.downloaded_bytes - before.downloaded_bytes == 1001
    assert after.uploaded_bytes - before.uploaded_bytes < inputs[0].nbytes + 70 * 256
    assert_same(list(found), list(model.compile(["cpu"]).run(*inputs)))


@pytest.mark.parametrize("name", ["llama_genai_fp32", "llama_optimum_q4"])
def test_a_decoder_keeps_its_cache_on_the_device(gpu, name, caplog):
    folder, prompt = decoders.shared(name), [5, 9, 14, 3, 8, 21]
    expected = list(LanguageModel(folder, ["cpu"]).tokens(prompt, max_tokens=6, stop=[]))
    tokens = LanguageModel(folder, ["gpu"]).tokens(prompt, max_tokens=6, stop=[])
    found = [next(tokens) for _ in range(5)]
    before = copy.copy(gpu.adapter.traffic)
    found.append(next(tokens))
    assert found == expected
    assert gpu.adapter.traffic.submissions - before.submissions == 1
    # Little but one token's scores comes back.
    assert gpu.adapter.traffic.downloaded_bytes - before.downloaded_bytes < 2048
    assert not caplog.records


def test_weights_are_uploaded_once(gpu, small):
    model = small[0]
    kept = model.compile(["gpu"], fallback=False)
    before = gpu.adapter.traffic.uploaded_bytes
    again = model.compile(["gpu"], fallback=False)
    (first,), (second,) = (internals.plan(compiled).steps for compiled in (kept, again))
    shared = set(first.executable.fixed.values()) & set(second.executable.fixed.values())
    assert shared
    assert gpu.adapter.traffic.uploaded_bytes - before < tflite("mlperf_ad_int8").stat().st_size / 2


def test_a_profile_has_the_devices_times(gpu, small):
    model, inputs, _ = small
    execution = computed(internals.profiled(model.compile(["gpu"], fallback=False)), inputs)
    samples = [sample for device, sample in internals.samples(execution) if device == "gpu"]
    assert {s.unit for s in samples} == {"seconds" if gpu.adapter.has_timestamps else "dispatches"}
    assert all(sample.executions == 1 and sample.origins for sample in samples)
    assert sum(sample.cost for sample in samples) > 0


def test_a_software_adapters_times_are_not_shown_as_a_gpus(gpu):
    path = tflite("mlperf_ad_int8")
    shown = commands.ranvier("profile", path, "--device", "gpu", "--seconds", "0.01").stdout
    assert ("says nothing of a GPU" in shown) == gpu.is_software


def test_what_it_refuses_runs_on_the_cpu():
    model = ranvier.load(tflite("mlperf_resnet8_int16x8"))
    compiled, inputs = model.compile(["gpu"]), inputs_of(model)
    assert [step.device for step in internals.plan(compiled).steps] == ["gpu", "cpu"]
    assert_same(list(compiled.run(*inputs)), list(model.compile(["cpu"]).run(*inputs)))


def test_a_shader_that_does_not_compile_is_planned_around(small, monkeypatch, caplog):
    model, inputs, expected = small
    compile_shader = Adapter.pipeline
    monkeypatch.setattr(
        Adapter, "pipeline", lambda self, _, writes: compile_shader(self, "?", writes)
    )
    compiled = model.compile(["gpu"])
    assert_same(list(compiled.run(*inputs)), expected)
    assert all("the driver failed" in place.refusals["gpu"].found for place in compiled.placement)
    assert "planned around" in caplog.text


def test_a_failed_allocation_falls_back_and_is_recorded(gpu, small, monkeypatch):
    model, inputs, expected = small
    compiled = model.compile(["gpu"])
    assert {place.device for place in compiled.placement} == {"gpu"}

    def exhausted(**_):
        raise needs.module("wgpu", "wgpu").GPUOutOfMemoryError("not enough memory left")

    monkeypatch.setattr(gpu.adapter.device, "create_buffer", exhausted)
    execution = computed(compiled, inputs)
    assert_same([execution.output(0)], expected)
    (fallback,) = execution.fallbacks
    assert (fallback.device, "not enough memory" in fallback.error.cause) == ("gpu", True)


PROCESS = """
import os, sys
import numpy as np
import ranvier
from ranvier.devices import registry

model = ranvier.load(sys.argv[1])
x = np.arange(640).astype(np.int8).reshape(1, 640)
(expected,) = model.compile().run(x)
assert "wgpu" not in sys.modules
execution = model.compile(["gpu"]).execution()

def fallbacks():
    execution.set_input(0, x)
    execution.compute()
    assert (execution.output(0) == expected).all()
    return [fallback.error.cause for fallback in execution.fallbacks]

assert not fallbacks()
if not (child := os.fork()):
    assert "forked" in fallbacks()[0]
    assert {place.device for place in model.compile(["gpu"]).placement} == {"cpu"}
    del execution
    sys.exit()
assert os.waitpid(child, 0)[1] == 0
assert not fallbacks()
registry.find("gpu").adapter.device.destroy()
assert "the driver failed" in fallbacks()[0]
"""


@pytest.mark.skipif(sys.platform == "win32", reason="there is no fork")
def test_it_is_opened_only_when_named_and_neither_a_fork_nor_its_loss_stops_a_model():
    command = [sys.executable, "-c", PROCESS, tflite("mlperf_ad_int8")]
    finished = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert finished.returncode == 0, finished.stderr
    compiled = ranvier.load(tflite("mlperf_ad_int8")).compile(["gpu"])
    assert {place.device for place in compiled.placement} == {"gpu"}


def test_the_adapter_is_named_and_can_be_chosen(gpu):
    assert gpu.version.endswith(", software") == gpu.is_software
    assert gpu.is_software or "llvmpipe" not in gpu.version
    with pytest.raises(ranvier.DeviceError, match=r"the adapters are: .* through "):
        Adapter("no such adapter")
