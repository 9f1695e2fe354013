"""Other runtimes, each at its best settings and with its telemetry off."""

from __future__ import annotations

import importlib
import os
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ranvier.graph.errors import DeviceError, InputError
from ranvier.graph.types import Array

# One whole call: it passes the inputs, runs the model and gives the outputs.
Runner = Callable[[], list[Array]]


class Job(NamedTuple):
    """A model and its inputs. `outputs` has the outputs' names in the order wanted. If the
    job `is_inner`, they may name any operator's results."""

    path: Path
    inputs: Sequence[Array]
    outputs: Sequence[str] = ()
    threads: int = 1
    signature: str | None = None
    is_inner: bool = False
    # Whether a peer chooses its own precision, rather than float32.
    keeps_defaults: bool = False

    @property
    def needs_a_copy(self) -> bool:
        return self.signature is not None or self.is_inner


def _import(module: str, package: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise DeviceError(f"{package} is not installed", remedy=f"pip install {package}") from None


@contextmanager
def quiet_native_log() -> Iterator[None]:
    """LiteRT announces its delegate on standard error, and has no setting against it."""
    sys.stderr.flush()
    saved = os.dup(2)
    try:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        yield
    finally:
        os.dup2(saved, 2)
        os.close(saved)


def _litert(job: Job, resolver: str = "AUTO") -> Runner:
    litert = _import("ai_edge_litert.interpreter", "ai-edge-litert")
    # It maps a file for as long as it lives, and Windows could not then delete the copy.
    model = (None, job.path.read_bytes()) if job.needs_a_copy else (str(job.path),)
    with quiet_native_log():
        interpreter = litert.Interpreter(
            *model,
            num_threads=job.threads,
            experimental_op_resolver_type=litert.OpResolverType[resolver],
        )
        feeds = []
        for details, array in zip(interpreter.get_input_details(), job.inputs, strict=True):
            feeds.append((details["index"], array))
            if tuple(details["shape"]) != array.shape:
                interpreter.resize_tensor_input(details["index"], array.shape)
        interpreter.allocate_tensors()
    outputs = [details["index"] for details in interpreter.get_output_details()]

    def run() -> list[Array]:
        for index, array in feeds:
            interpreter.set_tensor(index, array)
        interpreter.invoke()
        return [interpreter.get_tensor(index) for index in outputs]

    return run


def _onnxruntime(job: Job) -> Runner:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    onnxruntime = _import("onnxruntime", "onnxruntime")
    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = job.threads
    options.log_severity_level = 4
    session = onnxruntime.InferenceSession(str(job.path), options, ["CPUExecutionProvider"])
    feeds = {port.name: x for port, x in zip(session.get_inputs(), job.inputs, strict=True)}
    return lambda: session.run(None, feeds)


def _openvino(job: Job) -> Runner:
    # OpenVINO's converter reports every import to its makers. It loads without the converter.
    sys.modules.setdefault("openvino.tools.ovc", None)  # type: ignore[arg-type]
    core = _import("openvino", "openvino").Core()
    model = core.read_model(job.path)
    model.reshape({position: list(array.shape) for position, array in enumerate(job.inputs)})
    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": job.threads,
    }
    if not job.keeps_defaults:
        settings["INFERENCE_PRECISION_HINT"] = "f32"
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    named = {name: position for position, port in enumerate(model.outputs) for name in port.names}
    order = [named.get(name, position) for position, name in enumerate(job.outputs)]
    inputs = list(job.inputs)

    def run() -> list[Array]:
        results = request.infer(inputs, share_inputs=True, share_outputs=True).to_tuple()
        return [results[position] for position in order] or list(results)

    return run


PEERS: dict[str, Callable[[Job], Runner]] = {
    "litert": _litert,
    "litert-reference": partial(_litert, resolver="BUILTIN_REF"),
    "onnxruntime": _onnxruntime,
    "openvino": _openvino,
}
# These compute in bfloat16 or float16 where the processor has it, unless told not to.
ROUND_BY_DEFAULT = ("openvino",)


@contextmanager
def _blaming(peer: str, job: Job) -> Iterator[None]:
    """Turn whatever a peer raises into a `DeviceError` that names it."""
    try:
        yield
    except DeviceError:
        raise
    except Exception as error:
        lines = [line.strip() for line in str(error).splitlines() if line.strip()]
        reason = lines[-1][:200] if lines else type(error).__name__
        raise DeviceError(
            f"{peer} cannot run {job.path.name}: {reason}", remedy="choose another peer"
        ) from error


def expect_known(peer: str) -> None:
    if peer not in PEERS:
        raise InputError(f"there is no peer {peer!r}", remedy=f"choose from {', '.join(PEERS)}")


def start(peer: str, job: Job) -> tuple[Runner, list[Array]]:
    """The peer ready to run the job, and the outputs of its first run."""
    with tempfile.TemporaryDirectory() as folder, _blaming(peer, job):
        if job.needs_a_copy:
            job = _on_a_copy(job, Path(folder) / job.path.name)
        run = PEERS[peer](job)
        return run, list(map(_as_array, run()))


def _as_array(output: Any) -> Array:
    """ZipMap's dictionaries become rows of scores. Exporters list labels in the same order."""
    if isinstance(output, list) and output and isinstance(output[0], dict):
        return np.array([list(row.values()) for row in output], np.float32)
    return np.array(output)


def _on_a_copy(job: Job, copy: Path) -> Job:
    """Peers run a main graph and give its outputs, so the copy has those that the job wants."""
    data = job.path.read_bytes()
    if data[4:8] == b"TFL3":
        copy.write_bytes(_rewritten_tflite(data, job))
    else:
        onnx = _import("onnx", "onnx")
        model = onnx.load(job.path, "protobuf")
        del model.graph.output[:]
        model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in job.outputs)
        onnx.save(model, copy, "protobuf")
    return job._replace(path=copy)


def _rewritten_tflite(data: bytes, job: Job) -> bytearray:
    schema = _import("ai_edge_litert.schema_py_generated", "ai-edge-litert")
    model = schema.ModelT.InitFromPackedBuf(data)
    if job.signature is not None:
        entry = {s.signatureKey: s for s in model.signatureDefs}[job.signature.encode()]
        # The graph also stays where it was, because operators know graphs by their positions.
        model.subgraphs[0] = model.subgraphs[entry.subgraphIndex]
        model.subgraphs[0].outputs = [output.tensorIndex for output in entry.outputs]
    graph, model.signatureDefs = model.subgraphs[0], None
    if job.is_inner:
        made = (index for operator in graph.operators for index in operator.outputs)
        indices = {graph.tensors[index].name: index for index in made}
        graph.outputs = [indices[name.encode()] for name in job.outputs]
    for buffer in model.buffers:
        if buffer.offset > 1:
            buffer.data = np.frombuffer(data, np.uint8, buffer.size, buffer.offset)
            buffer.offset = buffer.size = 0
    builder = _import("flatbuffers", "flatbuffers").Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytearray(builder.Output())
