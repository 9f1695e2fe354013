"""One-operator ONNX models, described by their operands, in ONNX Runtime and in `ranvier.ort`."""

import os
from functools import partial
from typing import NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

from ranvier import ort

_CONTRIB = "com.microsoft"
_DOMAINS = {_CONTRIB: 1, "ai.onnx.ml": 3}
_IR_VERSION = 11


class Operand(NamedTuple):
    """Random within `span`, unless `values` are given. Any other operand is a constant."""

    shape: tuple
    dtype: np.dtype
    span: tuple | None = None
    values: np.ndarray | None = None
    is_constant: bool = False

    def draw(self, random):
        if self.values is not None:
            return self.values
        if self.dtype.kind == "b":
            return np.asarray(random.random(self.shape) < 0.5)
        if self.dtype.kind == "f":
            return np.asarray(random.uniform(*(self.span or (-4, 4)), self.shape), self.dtype)
        span = self.span or ((0, 256) if self.dtype.kind == "u" else (-100, 100))
        return np.asarray(random.integers(*span, self.shape), self.dtype)


def x(*shape, dtype=np.float32, span=None):
    """An input of the model."""
    return Operand(shape, np.dtype(dtype), span)


def given(values):
    """An input of the model with these values."""
    values = np.asarray(values)
    return Operand(values.shape, values.dtype, values=values)


def weights(*shape, dtype=np.float32, span=None):
    usual = (-0.1, 0.1) if dtype == np.float32 else (-60, 60) if dtype == np.int8 else None
    return Operand(shape, np.dtype(dtype), span or usual, is_constant=True)


class Case(NamedTuple):
    name: str
    operands: tuple
    outputs: int
    opset: int
    attributes: dict
    # Of the largest magnitude. None compares only shapes, for results that are random.
    tolerance: float | None

    peer = "onnxruntime"

    def __str__(self):
        def show(operand):
            if isinstance(operand, Operand):
                return f"{operand.dtype.str[1:]}{list(operand.shape)}"
            return (
                "" if np.size(operand) > 8 or operand is None else str(np.array(operand).tolist())
            )

        settings = [
            f"{k}={v}"
            for k, v in self.attributes.items()
            if np.size(v) <= 8 and np.array(v).dtype.kind in "iU"
        ]
        parts = [self.name, *map(show, self.operands[:4]), *settings]
        return " ".join(part.replace(" ", "") for part in parts if part)

    def build(self):
        """The model's bytes, and its inputs by name."""
        random, names, feed, constants = np.random.default_rng(0), [], {}, []
        for position, operand in enumerate(self.operands):
            names.append("" if operand is None else f"x{position}")
            if isinstance(operand, Operand) and not operand.is_constant:
                feed[names[-1]] = operand.draw(random)
            elif operand is not None:
                array = operand.draw(random) if isinstance(operand, Operand) else np.array(operand)
                array = array.astype(np.float32) if array.dtype == float else array
                constants.append(numpy_helper.from_array(array, names[-1]))
        domain, _, name = self.name.rpartition(".")
        results = [f"y{position}" for position in range(self.outputs)]
        # The further operands of a branch are only for its subgraphs to capture.
        read = names[:1] if name == "If" else names
        node = helper.make_node(name, read, results, domain=domain, **self.attributes)
        inputs = [
            helper.make_tensor_value_info(key, helper.np_dtype_to_tensor_dtype(a.dtype), a.shape)
            for key, a in feed.items()
        ]
        outputs = [onnx.ValueInfoProto(name=result) for result in results]
        graph = helper.make_graph([node], "operator", inputs, outputs, constants)
        imports = [
            helper.make_opsetid("", self.opset),
            *(helper.make_opsetid(*each) for each in _DOMAINS.items()),
        ]
        return helper.make_model(graph, opset_imports=imports, ir_version=_IR_VERSION), feed

    def start(self, threads):
        """Our call, the peer's, and what gives the results to hold ours against, in turn."""
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"
        import onnxruntime

        onnxruntime.disable_telemetry_events()
        model, feed = self.build()

        def call(runtime):
            options = runtime.SessionOptions()
            options.intra_op_num_threads, options.log_severity_level = threads, 4
            session = runtime.InferenceSession(model.SerializeToString(), options)
            return partial(session.run, None, feed)

        theirs = call(onnxruntime)
        for output, array in zip(model.graph.output, theirs(), strict=True):
            output.type.tensor_type.elem_type = helper.np_dtype_to_tensor_dtype(array.dtype)
        return call(ort), theirs, [theirs]


def case(name, *operands, outputs=1, opset=21, tolerance=1e-4, **attributes):
    return Case(name, operands, outputs, opset, attributes, tolerance)


def contrib(name, *operands, **keywords):
    return case(f"{_CONTRIB}.{name}", *operands, **keywords)


def subgraph(text):
    return onnx.parser.parse_graph(f"inner {text}")
