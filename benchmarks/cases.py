"""The models that are timed, with their inputs, peers and expected outputs."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ranvier import DeviceError, load
from ranvier.tools.difference import worst
from ranvier.tools.measuring import peers
from ranvier.tools.samples import random_array

MODELS = Path(__file__).resolve().parents[2] / "shared" / "models"
SEED = 0
# One second of sound, for an input whose length the file leaves open.
OPEN_EXTENT = 16000


class Case(NamedTuple):
    name: str
    path: Path
    inputs: list[np.ndarray]
    oracle: Callable[[peers.Job], list[np.ndarray]]
    # Of the largest magnitude. With none, integers must be equal and floats within 1e-4.
    tolerance: float | None = None


def litert_oracle(job):
    try:
        return peers.start("litert-reference", job)[1]
    except DeviceError:
        # Only the default delegate has MediaPipe's custom operators.
        return peers.start("litert", job)[1]


def onnx_oracle(job):
    return peers.start("onnxruntime", job)[1]


def tflite_case(path, batch=1, stretch=(1, 1)):
    """The model on seeded inputs, with the batch, and the height and width, multiplied."""
    from ai_edge_litert.interpreter import Interpreter

    rng = np.random.default_rng(SEED)
    inputs = []
    for details in Interpreter(str(path)).get_input_details():
        shape = details["shape"].copy()
        shape[1:][details["shape_signature"][1:] < 0] = OPEN_EXTENT
        shape[:1] *= batch
        if len(shape) == 4:
            shape[1:3] *= stretch
        inputs.append(random_array(rng, np.dtype(details["dtype"]), shape.tolist()))
    return Case(path.stem, path, inputs, litert_oracle, _tolerance(path, inputs))


def _tolerance(path, inputs):
    """Between quantized layers, a float's last bit can tip a value by 1/127 of its row's range.

    In a deep network each later layer tips more, so LiteRT's two sets of kernels differ as widely.
    """
    if path.stem != "unet_dr":
        return 1 / 127 if re.fullmatch(r"transformer_(dr|aeq.*)", path.stem) else None
    job = peers.Job(path, inputs, [port.name for port in load(path).outputs])
    return 1.25 * worst(peers.start("litert", job)[1], litert_oracle(job)).relative


def matching(folder, suffix, *patterns):
    """The models whose names have every pattern in them."""
    paths = sorted((MODELS / folder).glob(f"*{suffix}"))
    if not paths:
        raise SystemExit(f"the benchmark needs the models in ../shared/models/{folder}")
    return [path for path in paths if all(re.search(p, path.stem) for p in patterns)]


def tflite_cases(pattern):
    paths = (
        path for folder in ("tflite", "keras3") for path in matching(folder, ".tflite", pattern)
    )
    return map(tflite_case, paths)


def onnx_cases(pattern):
    """The published models that the tests check, each at its usual size."""
    import pytest

    from tests.support.onnx_models import MODELS as PUBLISHED

    for name, model in PUBLISHED.items():
        if re.search(pattern, f"onnx_{name}"):
            try:
                path, feed = model.locate(), model.feed(model.sizes[0])
            except pytest.skip.Exception as reason:
                raise SystemExit(f"the benchmark {reason}") from None
            inputs = [feed[port.name] for port in load(path).inputs]
            yield Case(f"onnx_{name}", path, inputs, onnx_oracle, model.tolerance)
