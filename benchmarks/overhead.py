"""What is spent round the arithmetic: a call, a start, and memory."""

import compileall
import gc
import os
from functools import partial
from pathlib import Path

import numpy as np

import ranvier
import ranvier.litert
from benchmarks.cases import MODELS
from benchmarks.processes import median_runs
from ranvier.tools.measuring.startup import empty_cache
from ranvier.tools.measuring.timing import interleave

CALLS_A_SAMPLE = 100
RUNS, LOADS = 1_000_000, 1000

STARTS = {
    "ranvier": """
import ranvier
model = ranvier.load(sys.argv[1])
model.compile(threads=1).run(np.zeros((1, 224, 224, 3), model.inputs[0].dtype))
""",
    "litert": """
from ai_edge_litert.interpreter import Interpreter
interpreter = Interpreter(sys.argv[1], num_threads=1)
interpreter.allocate_tensors()
(details,) = interpreter.get_input_details()
interpreter.set_tensor(details["index"], np.zeros((1, 224, 224, 3), details["dtype"]))
interpreter.invoke()
interpreter.get_tensor(interpreter.get_output_details()[0]["index"])
""",
}
THROUGH_LITERT = STARTS["litert"].replace("ai_edge_litert.interpreter", "ranvier.litert")
PROGRAM = """
import os, sys, numpy as np
{start}
print(*(line.split()[1] for line in open("/proc/self/status") if "VmHWM" in line), flush=True)
os._exit(0)
"""


def measure(settings):
    # Installing a package compiles its bytecode, as it did LiteRT's. A checkout may have none.
    compileall.compile_dir(Path(ranvier.__file__).parent, quiet=2)
    with empty_cache():
        yield from _calls(settings)
        for name in ("mobilenet_v2_224_int8", "mobilenet_v2_224_f16"):
            yield from _starts(MODELS / "tflite" / f"{name}.tflite")
        yield from _growth()


def one_operator():
    """A TFLite model that adds a constant to eight floats, and an input for it."""
    from tests.support.tflite_models import Model, Spec

    model, x = Model(), np.arange(8, dtype=np.float32).reshape(1, 8)
    operands = [model.input(Spec(x.shape)), model.constant(x)]
    return model.outputs(model.op("ADD", operands, Spec(x.shape))).to_bytes(), x


def _repeat(call, times):
    for _ in range(times):
        call()


def _buffered(api, data, x):
    model = api.from_buffer(data)
    inputs, outputs = model.create_input_buffers(0), model.create_output_buffers(0)

    def call():
        inputs[0].write(x)
        model.run_by_index(0, inputs, outputs)
        return outputs[0].read(x.size, np.float32)

    np.testing.assert_array_equal(call(), 2 * x.ravel())
    return call


def _interpreted(api, data, x):
    interpreter = api(model_content=data, num_threads=1)
    interpreter.allocate_tensors()
    entry = interpreter.get_input_details()[0]["index"]
    result = interpreter.get_output_details()[0]["index"]

    def call():
        interpreter.set_tensor(entry, x)
        interpreter.invoke()
        return interpreter.get_tensor(result)

    return interpreter, call


def _calls(settings):
    from ai_edge_litert.compiled_model import CompiledModel
    from ai_edge_litert.interpreter import Interpreter

    apis = ranvier.litert.CompiledModel, CompiledModel
    data, x = one_operator()
    compiled = ranvier.load(data).compile(threads=1)
    execution = compiled.execution()
    execution.set_input(0, x)
    face, face_call = _interpreted(ranvier.litert.Interpreter, data, x)
    interpreter, their_call = _interpreted(Interpreter, data, x)

    def our_call():
        return compiled.run(x)[0]

    execution.compute()
    results = our_call(), execution.output(0), face_call()
    correct = all(np.array_equal(y, their_call()) for y in results)
    for title, calls in {
        "CompiledModel's write, run and read": [_buffered(api, data, x) for api in apis],
        "compute() against invoke()": (execution.compute, interpreter.invoke),
        "run() against set, invoke and get": (our_call, their_call),
        "Interpreter's invoke()": (face.invoke, interpreter.invoke),
        "Interpreter's set, invoke and get": (face_call, their_call),
    }.items():
        ours, theirs = (partial(_repeat, call, CALLS_A_SAMPLE) for call in calls)
        latencies = interleave({"ranvier": ours, "litert": theirs}, settings.seconds)
        figures = {name: found.median / CALLS_A_SAMPLE for name, found in latencies.items()}
        yield {
            "measure": f"One operator: {title}",
            "unit": "seconds",
            "correct": correct,
            **figures,
        }


def _starts(path):
    starts = STARTS | {"face": THROUGH_LITERT}
    programs = {name: ["-c", PROGRAM.format(start=start), path] for name, start in starts.items()}
    seconds, printed = median_runs(lambda _: programs, rounds=9)
    through_face = seconds | {"ranvier": seconds.pop("face")}
    del printed["face"]
    yield {"measure": f"{path.stem}: warm process to first result", "unit": "seconds", **seconds}
    title = f"{path.stem}: the same through ranvier.litert"
    yield {"measure": title, "unit": "seconds", **through_face}
    peaks = {name: 1024 * int(kilobytes) for name, kilobytes in printed.items()}
    yield {"measure": f"{path.stem}: its peak resident memory", "unit": "bytes", **peaks}


def _resident_bytes():
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def _growth():
    data, x = one_operator()
    path, picture = MODELS / "tflite" / "mlperf_vww_int8.tflite", np.zeros((1, 96, 96, 3), np.int8)
    for title, call, times in (
        ("runs", partial(ranvier.load(data).compile().run, x), RUNS),
        ("loads, runs and drops", lambda: ranvier.load(path).compile().run(picture), LOADS),
    ):
        _repeat(call, times // 20)
        before = _resident_bytes()
        _repeat(call, times)
        title = f"Growth of resident memory over {times:,} {title}"
        yield {"measure": title, "unit": "bytes", "ranvier": _resident_bytes() - before}
