"""Cold starts: against an earlier commit, and a language model's against ONNX Runtime's."""

import compileall
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import tables
from benchmarks.cases import MODELS
from benchmarks.kernels import source_of
from ranvier.tools.units import seconds, size

RELEASE = "8e730a8"
VISION = ("mobilenet_v2_224_int8", "movenet_lightning_int8", "deeplabv3_257_f32")
DECODERS = ("smol", "smol_q4")
ROUNDS = 3

FIRST_RESULT = """
import sys, numpy as np, ranvier
model = ranvier.load(sys.argv[1])
shapes = [[d if isinstance(d, int) else 1 for d in port.shape] for port in model.inputs]
model.compile().run(*(np.zeros(s, port.dtype) for s, port in zip(shapes, model.inputs)))
"""
FIRST_TOKEN = """
import importlib, json, os, sys, numpy as np
ort = importlib.import_module(sys.argv[2])
session, feed = ort.InferenceSession(sys.argv[1]), {}
for port in session.get_inputs():
    if "past" in port.name:
        feed[port.name] = np.zeros((1, port.shape[1], 0, port.shape[3]), np.float32)
    else:
        feed[port.name] = np.arange(8)[None] if "position" in port.name else np.ones((1, 8), int)
session.run(None, feed)
status = dict(line.split(":") for line in open("/proc/self/status"))
print(json.dumps([1024 * int(status[key].split()[0]) for key in ("VmHWM", "VmRSS")]), flush=True)
os._exit(0)
"""


def _shown(key):
    return lambda row: (size if row["unit"] == "bytes" else seconds)(row[key])


TABLE = tables.Table(
    "Cold starts",
    [
        tables.text("Model", 24, "model"),
        tables.text("Measure", 26, "measure"),
        tables.Column("Ranvier", 9, _shown("ranvier")),
        tables.text("Against", 16, "against"),
        tables.Column("Its figure", 10, _shown("other")),
        tables.ratio("Ours over it", "ratio"),
    ],
)


def measure(settings):
    with tempfile.TemporaryDirectory() as scratch:
        yield from _against_release(settings, Path(scratch))
    if settings.zoo is not None:
        for name in DECODERS:
            if re.search(settings.filter, name):
                yield from _against_onnx_runtime(name, settings.zoo / name / "model.onnx")


def _against_release(settings, scratch):
    try:
        sources = [source_of(None, scratch), source_of(RELEASE, scratch)]
    except subprocess.CalledProcessError:
        print(f"The suite `start` needs commit {RELEASE} in the repository's history.")
        return
    for source in sources:
        # Installing a package compiles its bytecode.
        compileall.compile_dir(source, quiet=2)
    for name in (name for name in VISION if re.search(settings.filter, name)):
        path = MODELS / "tflite" / f"{name}.tflite"
        rounds = [[_cold_seconds(path, source) for source in sources] for _ in range(ROUNDS)]
        ours, theirs = map(statistics.median, zip(*rounds, strict=True))
        yield _row(name, "process to first result", "seconds", ours, f"commit {RELEASE}", theirs)


def _cold_seconds(path, source):
    with tempfile.TemporaryDirectory() as cache:
        return _run(FIRST_RESULT, [path], cache, PYTHONPATH=str(source))[0]


def _against_onnx_runtime(name, path):
    with tempfile.TemporaryDirectory() as cache:

        def start(module):
            taken, printed = _run(FIRST_TOKEN, [path, module], cache)
            return taken, *json.loads(printed)

        # The first start brings the file into memory for all the others.
        start("onnxruntime")
        their_time, their_peak, _ = start("onnxruntime")
        our_time, our_peak, after_compiling = start("ranvier.ort")
        _, _, when_warm = start("ranvier.ort")
        cached = _bytes_in(Path(cache).iterdir())
    model = _bytes_in(path.parent.glob("model.onnx*"))
    yield _row(name, "process to first token", "seconds", our_time, "ONNX Runtime", their_time)
    yield _row(name, "its peak resident memory", "bytes", our_peak, "ONNX Runtime", their_peak)
    yield _row(name, "resident after compiling", "bytes", after_compiling, "a warm one", when_warm)
    yield _row(name, "cache", "bytes", cached, "the model's size", model)


def _run(program, arguments, cache, **variables):
    """The seconds from start to exit, and what it printed."""
    variables |= {"RANVIER_CACHE": cache, "RANVIER_CACHE_MB": "", "ORT_DISABLE_TELEMETRY": "1"}
    command, started = [sys.executable, "-c", program, *arguments], time.perf_counter()
    printed = subprocess.check_output(command, env=os.environ | variables)
    return time.perf_counter() - started, printed


def _bytes_in(paths):
    return sum(path.stat().st_size for path in paths)


def _row(model, measure, unit, ours, against, other):
    row = {"model": model, "measure": measure, "unit": unit, "against": against}
    return row | {"ranvier": ours, "other": other, "ratio": ours / other}
