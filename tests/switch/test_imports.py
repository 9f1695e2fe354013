"""What a switched program finds when it imports a runtime."""

import re

import numpy as np
import pytest

import ranvier
from tests.support.commands import DIGITS
from tests.support.environments import environment
from tests.support.onnx_text import floats, onnx, parse

EVERY_WAY = """
    import sys
    from importlib import metadata, util

    for name in ("onnxruntime", "tflite_runtime", "ai_edge_litert", "tensorflow"):
        assert util.find_spec(name) and metadata.version(name.replace("_", "-"))[0].isdigit()
    names = [each.metadata["Name"] for each in metadata.distributions()]
    assert names.count("onnxruntime") == 1
    assert "numpy" not in sys.modules

    import ai_edge_litert.interpreter, onnxruntime, tensorflow as tf
    import tflite_runtime.interpreter as tflite
    from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument
    from tensorflow.lite.python.interpreter import Interpreter
    import numpy, ranvier.litert, ranvier.ort

    assert onnxruntime.__version__ == ranvier.ort.__version__
    assert onnxruntime.capi._pybind_state.InvalidArgument is InvalidArgument
    session = onnxruntime.InferenceSession("relu.onnx")
    assert isinstance(session, ranvier.ort.InferenceSession)
    print(session.run(None, {"x": [-1, 2]})[0])
    try:
        session.run(None, {"x": numpy.ones(2)})
    except InvalidArgument:
        print("refused")
    assert tf.lite.Interpreter is Interpreter and tf.lite.experimental.OpResolverType.AUTO
    for module in (tflite, ai_edge_litert.interpreter, tf.lite):
        interpreter = module.Interpreter(sys.argv[1])
        assert isinstance(interpreter, ranvier.litert.Interpreter)
        interpreter.allocate_tensors()
        interpreter.invoke()
    assert not any("original" in name.partition(".")[0] for name in sys.modules)
"""
FAMILY = """
    import multiprocessing, subprocess, sys
    {first}

    def work():
        import onnxruntime
        onnxruntime.InferenceSession("relu.onnx")
        print(onnxruntime.InferenceSession.__module__.partition(".")[0], flush=True)

    if __name__ == "__main__":
        for method in multiprocessing.get_all_start_methods():
            child = multiprocessing.get_context(method).Process(target=work)
            child.start()
            child.join()
        text = "import onnxruntime as o; print(o.InferenceSession.__module__[:7])"
        subprocess.run([sys.executable, "-c", text])
"""


def test_every_runtime_is_ranvier(switched, python):
    done = switched(EVERY_WAY, DIGITS, python=python, exec=["exec", "--report"])
    assert done.stdout == "[0. 2.]\nrefused\n"
    assert done.stderr.splitlines() == [
        "ranvier: where the models ran",
        "  Ranvier  relu.onnx",
        f"  Ranvier  {DIGITS} (opened 3 times)",
    ]


def test_a_compiled_model_is_ranviers(switched, python):
    text = """
        import sys, numpy as np
        from ai_edge_litert.compiled_model import CompiledModel, HardwareAccelerator, Options
        from ai_edge_litert.cpu_options import CpuOptions
        from ai_edge_litert.environment import Environment
        from ai_edge_litert.tensor_buffer import TensorBuffer

        options = Options(HardwareAccelerator.CPU, CpuOptions(num_threads=1))
        model = CompiledModel.from_file(sys.argv[1], None, Environment.create(), options)
        x = TensorBuffer.create_from_host_memory(np.full(784, -128, np.int8))
        model.run_by_index(0, [x], outputs := model.create_output_buffers(0))
        print(outputs[0].read(10, np.int8).tolist())
    """
    done = switched(text, DIGITS, python=python, exec=["exec", "--report"])
    (expected,) = ranvier.load(DIGITS).compile().run(np.full((1, 28, 28, 1), -128, np.int8))
    assert done.stdout == f"{expected[0].tolist()}\n"
    assert done.stderr.endswith(f"  Ranvier  {DIGITS}\n")


def test_what_optimum_imports_is_there_without_the_original(switched, python_without):
    text = """
        import onnxruntime
        from onnxruntime.transformers.io_binding_helper import TypeHelper
        print(TypeHelper.get_io_numpy_type_map(onnxruntime.InferenceSession("relu.onnx"))["y"])
    """
    assert switched(text, python=python_without).stdout == "<class 'numpy.float32'>\n"


def test_children_are_switched_and_reported(switched):
    done = switched(FAMILY.format(first=""), exec=["exec", "--report"])
    assert done.stdout.split() == ["ranvier"] * 4
    assert "relu.onnx (opened 3 times)" in done.stderr


def test_install_switches_a_program_and_its_children(switched):
    done = switched(FAMILY.format(first="import ranvier; ranvier.install()"), exec=None)
    assert done.stdout.split() == ["ranvier"] * 4


@pytest.mark.parametrize("module", ["onnxruntime", "ai_edge_litert.interpreter"])
def test_install_after_the_import_is_too_late(switched, module):
    done = switched(f"import {module}, ranvier; ranvier.install()", exec=None, status=1)
    assert f"{module.partition('.')[0]} has been imported already" in done.stderr
    assert "remedy: call install() before" in done.stderr


def test_a_process_that_imports_no_runtime_is_as_it_was(switched, tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text("print('mine'); NAME = 'theirs'")
    text = "import sys, sitecustomize; print(sitecustomize.NAME, sorted(sys.modules), sys.path)"
    plain = switched(text, exec=None, PYTHONPATH="site").stdout
    assert plain.startswith("mine\ntheirs")
    # The first line is from the command's own Python.
    assert switched(text, PYTHONPATH="site", PYTHONUNBUFFERED="1").stdout == "mine\n" + plain


def test_a_library_that_only_looks_for_tensorflow_finds_none(switched, python_without, tmp_path):
    look = "from importlib.util import find_spec\nFOUND = bool(find_spec('tensorflow'))\n"
    (tmp_path / "curious.py").write_text(look)
    (tmp_path / "edge.py").write_text(look + "from tensorflow import lite")
    text = "import curious, edge, tensorflow; print(curious.FOUND, edge.FOUND); tensorflow.keras"
    done = switched(text, python=python_without, status=1)
    assert done.stdout == "False True\n"
    assert "For the rest, install tensorflow" in done.stderr


def test_the_rest_of_tensorflow_is_kept(switched, tmp_path):
    """This has TensorFlow's layout, without its size."""
    folder = tmp_path / "tensorflow" / "lite" / "python"
    folder.mkdir(parents=True)
    (folder / "interpreter.py").write_text("class Interpreter: ...\nclass Delegate: ...")
    (folder / "__init__.py").touch()
    (folder.parent / "__init__.py").write_text(
        "from tensorflow.lite.python.interpreter import Delegate, Interpreter"
    )
    (folder.parents[1] / "__init__.py").write_text("from . import lite\nkeras = 'kept'")
    text = """
        import tensorflow as tf
        print(tf.keras, tf.lite.Interpreter.__module__, tf.lite.Delegate.__name__)
    """
    assert switched(text).stdout == "kept ranvier.switch.interpreter Delegate\n"


def test_a_broken_original_does_no_harm(switched, tmp_path):
    (tmp_path / "tflite_runtime").mkdir()
    (tmp_path / "tflite_runtime" / "__init__.py").touch()
    (tmp_path / "tflite_runtime" / "interpreter.py").write_text("raise ImportError('NumPy 2')")
    text = """
        import tflite_runtime.interpreter as tflite
        try:
            tflite.load_delegate("libabsent.so")
        except ValueError:
            print(hasattr(tflite, "Delegate"), tflite.Interpreter.__module__)
    """
    assert switched(text).stdout == "False ranvier.switch.interpreter\n"


def test_a_python_without_ranvier_says_so(switched, tmp_path):
    (tmp_path / "onnxruntime.py").write_text("print('the original')")
    done = switched("import onnxruntime", python=environment(tmp_path / "bare", []))
    assert done.stdout == "the original\n"
    assert "does not have Ranvier" in done.stderr


def test_the_originals_quantizer_keeps_working(switched):
    text = """
        import numpy as np, onnxruntime
        from onnxruntime.capi._pybind_state import quantize_matmul_4bits
        from onnxruntime.quantization import CalibrationDataReader, quantize_static
        from onnxruntime.quantization.shape_inference import quant_pre_process

        class Reader(CalibrationDataReader):
            feeds = [{"x": np.linspace(-1, 1, 8, dtype="f4").reshape(2, 4)}]
            def get_next(self):
                return self.feeds.pop() if self.feeds else None

        feed = Reader.feeds[0]
        quant_pre_process("product.onnx", "ready.onnx", skip_symbolic_shape=True)
        quantize_static("ready.onnx", "small.onnx", Reader())
        a = onnxruntime.InferenceSession("ready.onnx").run(None, feed)
        b = onnxruntime.InferenceSession("small.onnx").run(None, feed)
        assert 0 < abs(a[0] - b[0]).max() < 0.05
    """
    model = parse("(float[2, 4] x) => (float[2, 3] y) { y = MatMul(x, w) }", w=floats(4, 3))
    del model.opset_import[1:]
    onnx.save(model, "product.onnx")
    report = switched(text, exec=["exec", "--report"]).stderr
    assert re.search(r"Ranvier +small.onnx", report)
