"""The `onnx` package's own node tests, run on Ranvier or on ONNX Runtime."""

import warnings
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

import ranvier
from ranvier.tools.difference import worst
from tests.support.onnx_text import onnx, oracle

_RANDOM_OPERATORS = {"Bernoulli", "RandomUniformLike"}


class Outcome(NamedTuple):
    """The verdict is "passed", "refused" (with an error that says why) or "wrong".

    It is "handed over" if the device declines an operator, and the case passes with the reference.
    """

    verdict: str
    detail: str = ""


@cache
def cases():
    """By name. Older releases ship the cases as files; newer ones make them when asked."""
    from onnx.backend.test.loader import load_model_tests

    with warnings.catch_warnings(action="ignore"):
        return {case.name: case for case in sorted(load_model_tests(kind="node"), key=_name)}


def _name(case):
    return case.name


def model_of(case):
    return case.model or onnx.load(Path(case.model_dir, "model.onnx"))


def is_numeric(model):
    """Whether every input and output is a tensor of numbers."""
    types = [value.type for value in (*model.graph.input, *model.graph.output)]
    return all(t.tensor_type.elem_type not in (0, onnx.TensorProto.STRING) for t in types)


def data_sets(case):
    if case.model_dir is None:
        return [[list(map(_array, values)) for values in pair] for pair in case.data_sets]

    def read(folder, kind):
        count = len(list(folder.glob(f"{kind}_*.pb")))
        return [_array(onnx.load_tensor(folder / f"{kind}_{i}.pb")) for i in range(count)]

    folders = sorted(Path(case.model_dir).glob("test_data_set_*"))
    return [(read(folder, "input"), read(folder, "output")) for folder in folders]


def _array(value):
    is_proto = isinstance(value, onnx.TensorProto)
    return onnx.numpy_helper.to_array(value) if is_proto else np.asarray(value)


def _feed(model, inputs):
    return {value.name: data for value, data in zip(model.graph.input, inputs, strict=False)}


def _judge(case, model, run):
    is_random = any(node.op_type in _RANDOM_OPERATORS for node in model.graph.node)
    for inputs, expected in data_sets(case):
        found = run(_feed(model, inputs))
        for have, want in zip(found, expected, strict=True):
            if (have.dtype, have.shape) != (want.dtype, want.shape):
                detail = f"{have.dtype}{have.shape} is not {want.dtype}{want.shape}"
                return Outcome("wrong", detail)
            if not is_random and not _is_close(have, want, case):
                return Outcome("wrong", f"{have.ravel()[:8]} is not {want.ravel()[:8]}")
    return Outcome("passed")


def _is_close(have, want, case):
    """The tolerances of the package's own runner."""
    if want.dtype.kind in "biu":
        return np.array_equal(have, want)
    rtol = max(case.rtol, 2**-6) if want.dtype.name == "bfloat16" else case.rtol
    return np.allclose(have.astype(float), want.astype(float), rtol, case.atol, equal_nan=True)


def _ranvier(model, *devices):
    """Without fallback, a failure of a device's cannot hide behind the reference."""
    return ranvier.load(model.SerializeToString()).compile(devices, 1, fallback=False).run


def _onnxruntime(model):
    return partial(oracle(model).run, None)


def on_ranvier(case, device):
    alone = _on_devices(case, device)
    if alone.verdict != "refused" or device == "reference":
        return alone
    helped = _on_devices(case, device, "reference")
    return Outcome("handed over", alone.detail) if helped.verdict == "passed" else helped


def _on_devices(case, *devices):
    model = model_of(case)
    try:
        return _judge(case, model, _ranvier(model, *devices))
    except ranvier.UnsupportedError as error:
        return Outcome("refused", error.cause)


def on_onnxruntime(case):
    model = model_of(case)
    try:
        return _judge(case, model, _onnxruntime(model))
    except Exception as error:  # It has no common base for its errors.
        return Outcome("refused", str(error))


def is_disputed(case, device):
    """Whether ONNX Runtime misses the case's expected outputs too, and Ranvier agrees with it."""
    if on_onnxruntime(case).verdict != "wrong":
        return False
    model = model_of(case)
    ours, theirs = _ranvier(model, *dict.fromkeys([device, "reference"])), _onnxruntime(model)
    feeds = [_feed(model, inputs) for inputs, _ in data_sets(case)]
    return all(worst(ours(feed), theirs(feed)).within() for feed in feeds)
