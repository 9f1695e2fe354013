"""ONNX Runtime's Python API: `from ranvier import ort` in place of `import onnxruntime as ort`."""

from __future__ import annotations

import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

from ranvier.graph.errors import InputError, ModelError
from ranvier.graph.source import Port
from ranvier.graph.types import Array
from ranvier.model import internals, load
from ranvier.runtime.locks import ForkSafeLock

__all__ = [
    "ExecutionMode", "GraphOptimizationLevel", "InferenceSession", "ModelMetadata", "NodeArg",
    "RunOptions", "SessionOptions", "disable_telemetry_events", "get_available_providers",
    "get_device", "set_default_logger_severity",
]  # fmt: skip

# The release of ONNX Runtime whose behaviour this mirrors.
__version__ = "1.32.0"

_CPU = "CPUExecutionProvider"
_Provider = str | tuple[str, Mapping[str, Any]]


class GraphOptimizationLevel(IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


@dataclass
class SessionOptions:
    """Only the intra-op thread count and the overrides of dimensions change what a session does."""

    intra_op_num_threads: int = 0
    inter_op_num_threads: int = 0
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    enable_profiling: bool = False
    use_deterministic_compute: bool = False
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    optimized_model_filepath: str = ""
    _entries: dict[str, str] = field(default_factory=dict, repr=False)
    _dimensions: dict[str, int] = field(default_factory=dict, repr=False)

    def add_session_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        if key not in self._entries:
            raise InputError(f"there is no entry {key!r}", where="SessionOptions")
        return self._entries[key]

    def add_free_dimension_override_by_name(self, name: str, extent: int) -> None:
        self._dimensions[name] = extent


@dataclass
class RunOptions:
    """Accepted, and without effect."""

    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""


@dataclass
class NodeArg:
    """An input or an output. An extent is a number, a name, or None."""

    name: str
    type: str
    shape: list[int | str | None]


@dataclass
class ModelMetadata:
    producer_name: str
    graph_name: str
    graph_description: str
    domain: str
    description: str
    version: int
    custom_metadata_map: dict[str, str]


class _MissingInputError(InputError, ValueError):
    """ONNX Runtime raises a ValueError for this."""


def get_available_providers() -> list[str]:
    return [_CPU]


def get_device() -> str:
    return "CPU"


def disable_telemetry_events() -> None:
    """Ranvier has no telemetry."""


def set_default_logger_severity(level: int) -> None:
    """Ranvier logs through the `logging` module, whose levels apply instead."""


class InferenceSession:
    """A compiled ONNX model. Any number of threads may run it at once.

    `devices` is Ranvier's own: the names that `Model.compile` takes.
    """

    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: SessionOptions | None = None,
        providers: Sequence[_Provider] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        *,
        devices: Sequence[str] | None = None,
        **kwargs: Any,
    ) -> None:
        self._options = options = sess_options or SessionOptions()
        self.set_providers(providers, provider_options)
        model = load(path_or_bytes)
        self._name, self._metadata = model.name, internals.metadata(model)
        if "properties" not in self._metadata:
            raise ModelError(
                "this is not an ONNX model", where=model.name, remedy="open it with ranvier.load"
            )
        self._inputs = [NodeArg(**described) for described in self._metadata["inputs"]]
        shapes = {}
        for described, port in zip(self._inputs, model.inputs, strict=True):
            if any(dim in options._dimensions for dim in described.shape):
                shapes[port.name] = [options._dimensions.get(str(d), d) for d in port.shape or ()]
                described.shape = [options._dimensions.get(str(d), d) for d in described.shape]
        threads = max(options.intra_op_num_threads, 0) or None
        # ONNX Runtime refuses a batch that the graph does not take.
        self._compiled = compiled = internals.compile_with(
            model, shapes or None, devices=devices, threads=threads, batches=False
        )
        self._input_names = [described.name for described in self._inputs]
        self._output_places = {x["name"]: i for i, x in enumerate(self._metadata["outputs"])}
        self._fixed_extents = [
            (position, axis, extent)
            for position, described in enumerate(self._inputs)
            for axis, extent in enumerate(described.shape)
            if isinstance(extent, int)
        ]
        self._accepted_shapes: list[object] = []
        # Random numbers must go on from one run to the next, which takes an execution's state.
        self._execution = compiled.execution() if self._metadata["is_random"] else None
        self._lock = ForkSafeLock()

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: RunOptions | None = None,
    ) -> list[Array]:
        """The named outputs, or all of them in the model's order."""
        try:
            inputs = [input_feed[name] for name in self._input_names]
        except (KeyError, TypeError, IndexError):
            inputs = self._gathered(input_feed)
        if len(input_feed) != len(inputs):
            inputs = self._gathered(input_feed)
        shapes: list[object] = [getattr(x, "shape", None) for x in inputs]
        if shapes != self._accepted_shapes:
            self._check_shapes(shapes)
        outputs = self._run_with_state(inputs) if self._execution else self._compiled.run(*inputs)
        if not output_names:
            return outputs
        try:
            return [outputs[self._output_places[name]] for name in output_names]
        except KeyError as error:
            raise self._unknown("output", error.args[0], list(self._output_places)) from None

    def get_inputs(self) -> list[NodeArg]:
        return [NodeArg(x.name, x.type, list(x.shape)) for x in self._inputs]

    def get_outputs(self) -> list[NodeArg]:
        pairs = zip(self._metadata["outputs"], self._compiled.outputs, strict=True)
        return [NodeArg(x["name"], x["type"], _merged(x["shape"], port)) for x, port in pairs]

    def get_overridable_initializers(self) -> list[NodeArg]:
        """None: every initializer is compiled in."""
        return []

    def get_modelmeta(self) -> ModelMetadata:
        metadata = ModelMetadata(**self._metadata["properties"])
        metadata.custom_metadata_map = dict(metadata.custom_metadata_map)
        return metadata

    def get_session_options(self) -> SessionOptions:
        return self._options

    def get_providers(self) -> list[str]:
        return [_CPU]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {_CPU: {}}

    def set_providers(
        self,
        providers: Sequence[_Provider] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
    ) -> None:
        """As in ONNX Runtime, a provider that is not available is skipped with a warning."""
        for provider in [providers] if isinstance(providers, str) else providers or ():
            name = provider if isinstance(provider, str) else provider[0]
            if name != _CPU:
                warnings.warn(
                    f"Specified provider {name!r} is not in available provider names. "
                    f"Available providers: {_CPU!r}",
                    stacklevel=2,
                )

    def _gathered(self, feed: Mapping[str, Any]) -> list[Any]:
        """The inputs in order, from a feed that does not name exactly those of the model."""
        if not isinstance(feed, Mapping):
            raise InputError(
                f"the inputs are a {type(feed).__name__}",
                where=self._name,
                remedy="give a dictionary from names to arrays",
            )
        required = (x.name for x in self._inputs if not x.type.startswith("optional"))
        if missing := [name for name in required if name not in feed]:
            raise _MissingInputError(
                f"Required inputs ({missing}) are missing from input feed ({list(feed)}).",
                where=self._name,
            )
        for name in feed:
            if name not in self._input_names:
                raise self._unknown("input", name, self._input_names)
        return [feed.get(name) for name in self._input_names]

    def _check_shapes(self, shapes: list[Any]) -> None:
        """Ranvier would resize a fixed extent, but programs count on ONNX Runtime's refusal."""
        for position, axis, extent in self._fixed_extents:
            shape = shapes[position] or ()
            if axis < len(shape) and shape[axis] != extent:
                described = self._inputs[position]
                raise InputError(
                    f"its shape must be {described.shape}, not {list(shape)}",
                    where=f"{self._name}, input {described.name!r}",
                    remedy="give that shape, or use ranvier.load, which can resize a model",
                )
        self._accepted_shapes = shapes

    def _run_with_state(self, inputs: list[Any]) -> list[Array]:
        assert self._execution is not None
        with self._lock:
            return next(self._execution.burst([tuple(inputs)]))

    def _unknown(self, kind: str, name: object, names: list[str]) -> InputError:
        return InputError(
            f"the model has no {kind} {name!r}", where=self._name, remedy=f"name one of {names}"
        )


def _merged(declared: list[int | str | None], inferred: Port) -> list[int | str | None]:
    """The declared shape, with any extent that turns out to be fixed filled in."""
    if inferred.shape is None:
        return list(declared)
    if len(declared) != len(inferred.shape):
        declared = [getattr(dim, "name", None) for dim in inferred.shape]
        declared = [name if str(name).isidentifier() else None for name in declared]
    return [b if isinstance(b, int) else a for a, b in zip(declared, inferred.shape, strict=True)]
