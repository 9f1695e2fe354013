"""A model that Ranvier refuses runs on the original runtime."""

import re
from pathlib import Path

import pytest

from tests.support.commands import DIGITS
from tests.support.onnx_text import onnx, parse
from tests.support.tflite_models import Model, Spec

HASH = "(int32[{0}] x) => (uint32[{0}] y) {{ y = com.microsoft.MurmurHash3(x) }}"
SESSIONS = """
    import numpy as np, onnxruntime as ort
    from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument

    for name in ("at_load.onnx", "at_run.onnx"):
        options, stop = ort.SessionOptions(), ort.RunOptions()
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
        options.add_free_dimension_override_by_name("n", 2)
        session, x = ort.InferenceSession(name, options), np.arange(2, dtype="i4")
        for _ in range(2):
            print(session.run(None, {"x": ort.OrtValue.ortvalue_from_numpy(x)}, stop))
        binding, y = session.io_binding(), np.zeros(2, "u4")
        binding.bind_cpu_input("x", x)
        binding.bind_ortvalue_output("y", ort.OrtValue.ortvalue_from_numpy(y))
        session.run_with_iobinding(binding)
        print(y, session.get_inputs()[0].shape, session.get_modelmeta().graph_name)
        stop.terminate = True
        for arguments in [({"x": x.astype("f4")},), ({"x": x}, stop)]:
            try:
                session.run(None, *arguments)
            except (Fail, InvalidArgument) as error:
                print(type(error).__name__)
"""
INTERPRETERS = """
    import numpy as np
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    class Mine(Interpreter):
        def invoke(self):
            print("mine")
            super().invoke()

    words = np.array([b"a", b"b", b"c"])
    interpreter = Mine("words.tflite", experimental_op_resolver_type=OpResolverType.BUILTIN_REF)
    interpreter.resize_tensor_input(0, [3])
    interpreter.allocate_tensors()
    interpreter.set_tensor(interpreter.get_input_details()[0]["index"], words)
    interpreter.invoke()
    print(interpreter.get_tensor(interpreter.get_output_details()[0]["index"]))
    print(Interpreter("words.tflite").get_signature_runner()(x=words))
"""


def save_hashes():
    onnx.save(parse(HASH.format("n")), "at_load.onnx")
    # Without a rank, nothing is compiled before the first run.
    onnx.save(parse(HASH.format("")), "at_run.onnx")


def test_a_refused_session_gives_the_originals_answers(switched):
    save_hashes()
    done = switched(SESSIONS, exec=["exec", "--report"])
    assert done.stdout == switched(SESSIONS, exec=None).stdout
    lines = [line for line in done.stderr.splitlines() if "MurmurHash3" in line]
    starts = [re.split(r"(?<=instead):|(?<=onnx):", line)[0] for line in lines]
    assert starts == [
        "ranvier: at_load.onnx runs on onnxruntime instead",
        "ranvier: at_run.onnx runs on onnxruntime instead",
        "  onnxruntime  at_load.onnx",
        "  onnxruntime  at_run.onnx",
    ]


def test_without_the_original_a_refusal_is_an_error(switched, python_without):
    save_hashes()
    done = switched(SESSIONS, python=python_without, exec=["exec", "--report"], status=1)
    assert "NotImplemented" in done.stderr
    assert re.search(r"refused  at_load.onnx: .*MurmurHash3", done.stderr)


def test_a_bad_input_does_not_hand_a_model_back(switched):
    onnx.save(parse("(float[n] x, float[m] z) => (float[n] y) { y = Add(x, z) }"), "add.onnx")
    text = """
        import onnxruntime as ort
        session = ort.InferenceSession("add.onnx")
        try:
            session.run(None, {"x": [1, 2], "z": [1, 2, 3]})
        except ort.capi._pybind_state.Fail:
            print(session.run(None, {"x": [1, 2], "z": [1]})[0])
    """
    done = switched(text, exec=["exec", "--report"])
    assert done.stdout == "[2. 3.]\n"
    assert done.stderr.endswith("ran\n  Ranvier  add.onnx\n")


def test_a_refused_interpreter_gives_the_originals_answers(switched):
    model = Model()
    x = model.input(Spec((-1,), type="STRING"))
    y = model.op("GATHER", [x, model.constant([2, 0])], Spec((2,), type="STRING"))
    model.signature("pick", model.outputs(y), {"x": x}, {"y": y})
    Path("words.tflite").write_bytes(model.to_bytes())
    done = switched(INTERPRETERS)
    assert done.stdout == switched(INTERPRETERS, exec=None).stdout
    assert done.stderr.count("ranvier: words.tflite runs on ai_edge_litert instead: ") == 2


def test_an_interpreter_that_is_refused_as_it_runs_keeps_its_inputs(switched):
    text = """
        import sys, numpy as np, ranvier
        from ai_edge_litert.interpreter import Interpreter, OpResolverType

        def refuse(self):
            raise ranvier.UnsupportedError("not today")

        ranvier.Execution.compute = refuse
        interpreter = Interpreter(sys.argv[1], None, None, 1, OpResolverType.BUILTIN_REF)
        interpreter.allocate_tensors()
        x = interpreter.tensor(interpreter.get_input_details()[0]["index"])
        y = interpreter.tensor(interpreter.get_output_details()[0]["index"])
        for seed in (1, 2):
            x()[:] = np.random.default_rng(seed).integers(-128, 128, x().shape)
            interpreter.invoke()
            print(y())
    """
    done = switched(text, DIGITS)
    assert done.stdout == switched(text, DIGITS, exec=None).stdout
    assert done.stderr.count("instead: not today") == 1


@pytest.mark.parametrize("stage", ["CompiledModel.__init__", "Execution.compute"])
def test_a_refused_compiled_model_gives_the_originals_answers(switched, stage):
    text = f"""
        import numpy as np, ranvier
        from ai_edge_litert.compiled_model import CompiledModel
        from ai_edge_litert.tensor_buffer import TensorBuffer

        def refuse(*arguments):
            raise ranvier.UnsupportedError("not today")

        ranvier.{stage} = refuse
        with CompiledModel.from_file("negate.tflite") as model:
            model.resize_input_tensor(0, [3])
            (x,), (y,) = model.create_input_buffers(0), model.create_output_buffers(0)
            for number in range(2):
                x.write(np.arange(3, dtype="f4") + number)
                model.run_by_name("negate", dict(x=x), dict(y=y))
                print(y.read(3, np.float32), isinstance(y, TensorBuffer))
            print(model.get_signature_list())
    """
    model = Model()
    x = model.input(Spec((-1,)))
    y = model.op("NEG", [x], Spec((-1,)))
    model.signature("negate", model.outputs(y), {"x": x}, {"y": y})
    Path("negate.tflite").write_bytes(model.to_bytes())
    done = switched(text)
    assert done.stdout == switched(text, exec=None).stdout
    assert done.stderr.count("instead: not today") == 1
