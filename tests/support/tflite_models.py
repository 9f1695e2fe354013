"""Writes small TFLite models with LiteRT's own schema classes, and runs them in both runtimes.

    model = Model()
    x = model.input(Spec((1, 4), np.int8, scale=0.5, zero_point=3))
    model.outputs(model.op("RELU", [x], Spec(dtype=np.int8, scale=0.25)))
    check(model.to_bytes(), [array])

Options are keywords, under the names that `schema_py_generated` gives them.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import flatbuffers
import numpy as np

import ranvier
from ranvier.formats.tflite.registry import RULES
from tests.support import needs

schema = needs.module("ai_edge_litert.schema_py_generated", "ai-edge-litert")
litert = needs.module("ai_edge_litert.interpreter", "ai-edge-litert")

DEVICES = ("reference", "cpu")
FLOAT_TOLERANCE = 1e-4


@dataclass(frozen=True)
class Spec:
    """A tensor. An extent of -1 is unknown. `type` names one that NumPy lacks, such as INT4."""

    shape: tuple = ()
    dtype: type = np.float32
    scale: object = None
    zero_point: object = 0
    axis: int = 0
    type: str = ""
    name: str = ""
    is_variable: bool = False


class Graph:
    """A subgraph. Its methods return tensor indices."""

    def __init__(self, model):
        self.model, self.table = model, schema.SubGraphT()
        self.table.tensors, self.table.operators = [], []
        self.table.inputs, self.table.outputs = [], []
        self.index = len(model.root.subgraphs)
        model.root.subgraphs.append(self.table)

    def tensor(self, spec):
        tensor = schema.TensorT()
        tensor.name = spec.name or f"tensor{len(self.table.tensors)}"
        tensor.type = getattr(schema.TensorType, spec.type or np.dtype(spec.dtype).name.upper())
        tensor.shape, tensor.isVariable = [abs(n) for n in spec.shape], spec.is_variable
        tensor.shapeSignature = list(spec.shape) if -1 in spec.shape else None
        if spec.scale is not None:
            scales = np.atleast_1d(spec.scale).astype(np.float32)
            tensor.quantization = schema.QuantizationParametersT()
            tensor.quantization.scale, tensor.quantization.quantizedDimension = scales, spec.axis
            tensor.quantization.zeroPoint = np.full(len(scales), spec.zero_point, np.int64)
        self.table.tensors.append(tensor)
        return len(self.table.tensors) - 1

    def input(self, spec):
        self.table.inputs.append(self.tensor(spec))
        return self.table.inputs[-1]

    def constant(self, array, spec=None):
        """Lists and numbers become int32 or float32."""
        array = as_array(array)
        spec = replace(spec or Spec(), shape=array.shape, dtype=array.dtype)
        index = self.tensor(spec)
        data = _packed(array, int(spec.type[-1])) if spec.type.endswith(("T4", "T2")) else array
        self.table.tensors[index].buffer = self.model.buffer(data.tobytes())
        return index

    def quantize_in_blocks(self, index, scales, size=0, shape=None, zero_points=None):
        quantization = self.table.tensors[index].quantization = schema.QuantizationParametersT()
        quantization.detailsType = schema.QuantizationDetails.BlockwiseQuantization
        tables = (-1 if each is None else self.constant(each) for each in (scales, zero_points))
        quantization.details = schema.BlockwiseQuantizationT(*tables, size, shape)

    def op(self, name, inputs, outputs=Spec(), /, *, custom=None, intermediates=(), **options):
        """`outputs` is one spec or a list. None omits an input. `custom` is the options' bytes."""
        operator, code = schema.OperatorT(), schema.OperatorCodeT()
        code.builtinCode = getattr(schema.BuiltinOperator, name if custom is None else "CUSTOM")
        code.deprecatedBuiltinCode = min(code.builtinCode, 127)
        code.version = options.pop("operator_version", {"BROADCAST_TO": 2}.get(name, 1))
        if custom is not None:
            code.customCode, operator.customOptions = name, list(custom)
        operator.opcodeIndex = len(self.model.root.operatorCodes)
        self.model.root.operatorCodes.append(code)
        operator.inputs = [-1 if index is None else index for index in inputs]
        specs = outputs if isinstance(outputs, list) else [outputs]
        operator.outputs = [self.tensor(spec) for spec in specs]
        operator.intermediates = [self.tensor(spec) for spec in intermediates]
        table = options.pop("table", None) or (
            custom is None and name in RULES and RULES[name].traits.options
        )
        if table:
            _set_options(operator, f"{table}Options", options)
        self.table.operators.append(operator)
        return operator.outputs if isinstance(outputs, list) else operator.outputs[0]

    def outputs(self, *indices):
        self.table.outputs = list(indices)
        return self


class Model(Graph):
    """A file and its main graph."""

    def __init__(self):
        self.root = schema.ModelT()
        self.root.version, self.root.buffers = 3, [schema.BufferT()]
        self.root.subgraphs, self.root.operatorCodes, self.root.signatureDefs = [], [], []
        super().__init__(self)

    def subgraph(self):
        return Graph(self)

    def buffer(self, data):
        self.root.buffers.append(schema.BufferT())
        self.root.buffers[-1].data = np.frombuffer(data, np.uint8)
        return len(self.root.buffers) - 1

    def signature(self, key, graph, inputs, outputs):
        """`inputs` and `outputs` map names to tensor indices."""
        entry = schema.SignatureDefT()
        entry.signatureKey, entry.subgraphIndex = key, graph.index
        entry.inputs, entry.outputs = (
            [schema.TensorMapT(*pair) for pair in names.items()] for names in (inputs, outputs)
        )
        self.root.signatureDefs.append(entry)

    def to_bytes(self):
        builder = flatbuffers.Builder()
        builder.Finish(self.root.Pack(builder), b"TFL3")
        return bytes(builder.Output())


def as_array(data):
    if isinstance(data, np.ndarray | np.generic):
        return np.asarray(data)
    array = np.asarray(data)
    narrow = {"i": np.int32, "f": np.float32 if array.size else np.int32}
    return array.astype(narrow.get(array.dtype.kind, array.dtype))


def _packed(array, bits):
    per_byte = 8 // bits
    elements = np.pad(array.ravel(), (0, -array.size % per_byte)).astype(np.uint8) % (1 << bits)
    return (elements.reshape(-1, per_byte) << np.arange(0, 8, bits)).sum(1).astype(np.uint8)


def _set_options(operator, name, values):
    options = getattr(schema, f"{name}T")()
    assert values.keys() <= vars(options).keys(), (list(values), list(vars(options)))
    vars(options).update(values)
    if hasattr(schema.BuiltinOptions, name):
        operator.builtinOptionsType = getattr(schema.BuiltinOptions, name)
        operator.builtinOptions = options
    else:
        operator.builtinOptions2Type = getattr(schema.BuiltinOptions2, name)
        operator.builtinOptions2 = options


def interpreter(data, resolver="BUILTIN_REF", **keywords):
    kind = getattr(litert.OpResolverType, resolver)
    return litert.Interpreter(model_content=data, experimental_op_resolver_type=kind, **keywords)


def run_litert(data, runs, resolver="BUILTIN_REF"):
    """LiteRT's outputs for each list of inputs in turn, with its state kept between them."""
    peer, results = interpreter(data, resolver), []
    for inputs in runs:
        for details, array in zip(peer.get_input_details(), inputs, strict=True):
            if tuple(details["shape"]) != array.shape:
                peer.resize_tensor_input(details["index"], array.shape)
        if not results or [x.shape for x in inputs] != [x.shape for x in runs[len(results) - 1]]:
            peer.allocate_tensors()
        for details, array in zip(peer.get_input_details(), inputs, strict=True):
            peer.set_tensor(details["index"], array)
        peer.invoke()
        results.append([_output(peer, details) for details in peer.get_output_details()])
    return results


def _output(peer, details):
    if 0 in details["shape"]:
        # LiteRT refuses to read an empty tensor.
        return np.empty(details["shape"], details["dtype"])
    return peer.get_tensor(details["index"])


def run_ranvier(model, runs, device):
    """The same of a `ranvier.Model`, on that device alone."""
    results = []
    with model.compile(devices=[device], threads=1, fallback=False).execution() as execution:
        for inputs in runs:
            for position, array in enumerate(inputs):
                execution.set_input(position, array)
            execution.compute()
            results.append([execution.output(i).copy() for i in range(len(model.outputs))])
    return results


def assert_same(found, expected, note=""):
    """Integers to the bit; floats to within a fraction of the largest finite magnitude."""
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape), note
    if expected.dtype.kind in "biu":
        np.testing.assert_array_equal(found, expected, err_msg=note)
    else:
        largest = float(np.abs(expected[np.isfinite(expected)]).max(initial=0))
        fraction = max(FLOAT_TOLERANCE, float(np.finfo(expected.dtype).eps))
        np.testing.assert_allclose(found, expected, rtol=0, atol=fraction * largest, err_msg=note)


def check(data, *runs, resolver="BUILTIN_REF", devices=DEVICES):
    """Ranvier gives what LiteRT does on every device, over these successive lists of inputs."""
    expected, model = run_litert(data, runs, resolver), ranvier.load(data)
    for device in devices:
        found = run_ranvier(model, runs, device)
        for run, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
            for position, pair in enumerate(zip(ours, theirs, strict=True)):
                assert_same(*pair, f"output {position} of run {run} on {device}")
    return expected
