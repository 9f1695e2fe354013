"""Large networks, from a folder that `../shared/tools/zoo` filled."""

import os
import re

import numpy as np

import ranvier
from benchmarks import cases, speed

PEERS = ("onnxruntime", "openvino")
FLOAT = ("resnet50", "efficientnet", "dinov2", "distilbert")
QUANTIZED = ("resnet50_int8",)
# The oracle sums in floats, which tips a rounding here and there. That grows to a few output steps.
QUANTIZED_TOLERANCE = 0.03


def measure(settings):
    if settings.zoo is None:
        print("The suite `zoo` needs --zoo FOLDER, as ../shared/tools/zoo fills it.")
        return
    against = [peer for peer in PEERS if peer in settings.against]
    for case in _cases(settings):
        is_quantized = case.name in QUANTIZED
        contests = [speed.EQUAL, speed.DEFAULTS] + [speed.FAST] * (not is_quantized)
        yield from speed.measure(case, against, contests, settings)


def _cases(settings):
    for name in (*FLOAT, *QUANTIZED):
        if re.search(settings.filter, name):
            path = settings.zoo / name / "model.onnx"
            if not path.exists():
                raise SystemExit(f"there is no {path}: run ../shared/tools/zoo {settings.zoo}")
            with np.load(path.with_name("inputs.npz")) as feed:
                inputs = [feed[port.name] for port in ranvier.load(path).inputs]
            if name in QUANTIZED:
                yield cases.Case(name, path, inputs, _unoptimized, QUANTIZED_TOLERANCE)
            else:
                yield cases.Case(name, path, inputs, cases.onnx_oracle)
    if re.search(settings.filter, "minilm"):
        yield from (case._replace(name="minilm") for case in cases.onnx_cases("onnx_minilm$"))


def _unoptimized(job):
    """Without VNNI, the byte products of ONNX Runtime's optimized graph saturate."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(str(job.path), options, ["CPUExecutionProvider"])
    names = (port.name for port in session.get_inputs())
    return session.run(None, dict(zip(names, job.inputs, strict=True)))
