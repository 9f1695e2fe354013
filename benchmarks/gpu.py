"""What a run on the GPU costs the host. A software adapter's own time would mean nothing."""

from copy import copy
from time import perf_counter

import numpy as np

import ranvier
from benchmarks.cases import matching, tflite_case
from benchmarks.tables import CHECK, Column, Table, text
from ranvier.devices import registry

MODELS = r"mobilenet|deeplab|mlperf_(ad|kws|resnet8|vww)_(int8|f32)"
_LEAST_RUNS = 5
TABLE = Table(
    "One run on the GPU device",
    [
        text("Model", 35, "model"),
        Column("Dispatches", 10, lambda row: str(row["dispatches"])),
        Column("Submissions", 11, lambda row: str(row["submissions"])),
        Column("Bytes up", 10, lambda row: f"{row['uploaded_bytes']:,}"),
        Column("Bytes down", 10, lambda row: f"{row['downloaded_bytes']:,}"),
        Column("Host ms", 8, lambda row: f"{1e3 * row['host_seconds']:.2f}"),
        Column(
            "All ms", 8, lambda row: f"{1e3 * row['seconds']:.2f}" if row["seconds"] else "no GPU"
        ),
        CHECK,
    ],
)


def measure(settings):
    for path in matching("tflite", ".tflite", MODELS, settings.filter):
        try:
            figures = _measure(ranvier.load(path), tflite_case(path).inputs, settings.seconds)
            yield {"model": path.stem, **figures}
        except ranvier.Error as error:
            yield {"model": path.stem, "error": str(error)}


def _measure(model, inputs, seconds):
    compiled, adapter = model.compile(["gpu"], fallback=False), registry.find("gpu").adapter
    pairs = zip(compiled.run(*inputs), model.compile(["cpu"]).run(*inputs), strict=True)
    is_correct = all(_agree(found, expected) for found, expected in pairs)
    times, end = [], perf_counter() + seconds
    while len(times) < _LEAST_RUNS or perf_counter() < end:
        before, started = copy(adapter.traffic), perf_counter()
        compiled.run(*inputs)
        whole = perf_counter() - started
        times.append((whole, whole - (adapter.traffic.waited_seconds - before.waited_seconds)))
    whole, host = np.median(times, axis=0).tolist()
    counts = "dispatches", "submissions", "uploaded_bytes", "downloaded_bytes"
    return {
        **{name: getattr(adapter.traffic, name) - getattr(before, name) for name in counts},
        "adapter": adapter.description,
        "host_seconds": host,
        "seconds": None if adapter.is_software else whole,
        "correct": is_correct,
    }


def _agree(found, expected):
    if expected.dtype.kind != "f":
        return np.array_equal(found, expected)
    return bool(np.abs(found - expected).max() <= 1e-4 * max(np.abs(expected).max(), 1))
