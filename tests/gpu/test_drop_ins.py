"""Programs that ask for a GPU get ours if it is a real one, and never a software adapter."""

import warnings

import numpy as np
import pytest

from ranvier import litert, ort
from tests.support import needs

CPU, GPU = "CPUExecutionProvider", "WebGpuExecutionProvider"
X = np.arange(4, dtype=np.float32)


@pytest.fixture(params=["real", "software"])
def is_real(request, gpu, monkeypatch):
    monkeypatch.setattr(type(gpu), "is_software", request.param == "software")
    return request.param == "real"


def dispatches(gpu, action):
    before = gpu.adapter.traffic.dispatches
    action()
    return gpu.adapter.traffic.dispatches - before


def doubler():
    text = (
        '<ir_version: 9, opset_import: ["" : 18]> main (float[4] x) => (float[4] y) {y = Add(x, x)}'
    )
    return needs.module("onnx.parser", "onnx").parse_model(text).SerializeToString()


def test_providers(gpu, is_real):
    def run():
        assert session.run(None, {"x": X})[0].tolist() == [0, 2, 4, 6]

    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        session = ort.InferenceSession(doubler(), providers=[("CUDAExecutionProvider", {}), CPU])
    assert len(warned) == (not is_real)
    assert session.get_providers() == ([GPU, CPU] if is_real else [CPU])
    assert dispatches(gpu, run) == is_real
    session.set_providers([CPU])
    assert (session.get_providers(), dispatches(gpu, run)) == ([CPU], 0)


def test_the_accelerators_of_a_compiled_model(gpu, is_real):
    def run(accelerators):
        model = litert.CompiledModel.from_file(str(path), accelerators)
        inputs, outputs = model.create_input_buffers(0), model.create_output_buffers(0)
        inputs[0].write(np.arange(640).astype(np.int8))
        count = dispatches(gpu, lambda: model.run_by_index(0, inputs, outputs))
        return count > 0, list(outputs[0].read(640, np.int8))

    path, kinds = (
        needs.shared("models", "tflite", "mlperf_ad_int8.tflite"),
        litert.HardwareAccelerator,
    )
    assert run(kinds.GPU | kinds.CPU) == (is_real, run(kinds.CPU)[1])


def test_the_gpu_delegate_of_an_interpreter(gpu, is_real):
    def run(*delegates):
        path = needs.shared("models", "tflite", "mlperf_ad_int8.tflite")
        interpreter = litert.Interpreter(str(path), experimental_delegates=delegates)
        interpreter.allocate_tensors()
        (port,), (result,) = interpreter.get_input_details(), interpreter.get_output_details()
        interpreter.set_tensor(port["index"], np.arange(640).astype(np.int8)[None])
        count = dispatches(gpu, interpreter.invoke)
        return count > 0, interpreter.get_tensor(result["index"]).tolist()

    library = "libtensorflowlite_gpu_delegate.so"
    if is_real:
        assert run(litert.load_delegate(library)) == (True, run()[1])
    else:
        with pytest.raises(ValueError, match=library):
            litert.load_delegate(library)
