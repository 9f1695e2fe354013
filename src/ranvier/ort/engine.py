"""What does a session's work: a model, compiled for each form of inputs that it is given."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any, Protocol

import numpy as np

from ranvier.graph.errors import UnsupportedError
from ranvier.graph.forks import unforked
from ranvier.graph.state import State as Declared
from ranvier.graph.types import Array, u64
from ranvier.model import Model, internals
from ranvier.ort.edges import NodeArg, SequenceEdge, StringEdge, TensorEdge, edges_of
from ranvier.ort.errors import (
    Fail,
    InvalidArgument,
    InvalidGraph,
    ModelLoadCanceled,
    SessionTypeError,
    SessionValueError,
    recast,
)
from ranvier.ort.files import open_model, save_copy
from ranvier.ort.hardware import CPU, OrtEpAssignedNode, OrtEpAssignedSubgraph
from ranvier.ort.options import SessionOptions
from ranvier.ort.process import DEFAULTS
from ranvier.ort.profile import Profile
from ranvier.ort.runner import Runner, Targets
from ranvier.ort.values import contents_of
from ranvier.runtime.calls import call, repeat
from ranvier.runtime.compiled import CompiledModel, Settings
from ranvier.runtime.locks import ForkSafeLock
from ranvier.runtime.state import State

Feed = Mapping[str, Any]
Names = Sequence[str] | None
# Given options, it runs. Each output is its target, if that could be written.
BoundRun = Callable[[Any], list[Any]]
_MOST_RUNNERS = 32


@dataclass
class ModelMetadata:
    producer_name: str
    graph_name: str
    graph_description: str
    domain: str
    description: str
    version: int
    custom_metadata_map: dict[str, str]


class Engine(Protocol):
    """Ranvier's, or the original runtime's for a model that was handed back to it."""

    has_run: bool

    def run(self, names: Names, feed: Feed, options: Any) -> list[Any]: ...

    def bound_to(self, targets: Mapping[str, Any], feed: Feed) -> BoundRun: ...

    def get_inputs(self) -> list[NodeArg]: ...

    def get_outputs(self) -> list[NodeArg]: ...

    def get_overridable_initializers(self) -> list[NodeArg]: ...

    def get_modelmeta(self) -> ModelMetadata: ...

    def get_provider_graph_assignment_info(self) -> list[OrtEpAssignedSubgraph]: ...

    def get_profiling_start_time_ns(self) -> int: ...

    def end_profiling(self) -> str: ...


class RanvierEngine:
    def __init__(
        self, given: str | bytes, options: SessionOptions, devices: Sequence[str] | None
    ) -> None:
        self._profile = Profile(options.profile_file_prefix) if options.enable_profiling else None
        with self._phase("model_loading_uri" if isinstance(given, str) else "model_loading_array"):
            source = open_model(given, options)
        self._model = model = Model(source)
        self._is_on_disk = source.is_on_disk
        self._name, self._metadata = model.name, internals.metadata(model)
        self._inputs = edges_of(self._metadata["inputs"], model.name)
        self._outputs = edges_of(self._metadata["outputs"], model.name)
        self._overridable = edges_of(self._metadata["overridable"], model.name)
        self._required = {name for name, edge in self._inputs.items() if not edge.is_optional}
        self._sequences = [n for n, edge in self._inputs.items() if isinstance(edge, SequenceEdge)]
        # A file may list one output twice.
        self._output_names = [entry["name"] for entry in self._metadata["outputs"]]
        counts = [self._outputs[name].output_ports for name in self._output_names]
        *starts, self._port_count = accumulate(counts, initial=0)
        self._starts = dict(zip(self._output_names, starts, strict=True))
        self._state, self._lock, self.has_run = _seeded_state(), ForkSafeLock(), False
        self._settings = Settings(
            (), devices, options._threads, profile=options.enable_profiling, batches=False
        )
        self._expect_not_cancelled(options)
        with self._phase("session_initialization"):
            self._usual = Runner(self._compile(options), self._state, self._profile)
        self._expect_not_cancelled(options)
        self._runners: dict[Hashable, Runner] = {}
        self._scalars = [i for i, port in enumerate(model.inputs) if port.shape == ()]
        edges = *self._inputs.values(), *self._outputs.values()
        self._is_plain = all(edge.is_plain for edge in edges)
        takes_arrays = all(edge.is_plain for edge in self._inputs.values())
        self._repeatable = self._usual.idle if takes_arrays and not self._profile else deque()
        self._with_strings = [
            edge for edge in self._inputs.values() if isinstance(edge, StringEdge)
        ]
        self._readers = {
            name: (edge.value, slice(self._starts[name], self._starts[name] + edge.output_ports))
            for name, edge in self._outputs.items()
        }
        if options.optimized_model_filepath:
            save_copy(given, source, options.optimized_model_filepath)
        if self._profile:
            weakref.finalize(self, self._profile.end)

    def run(self, names: Names, feed: Feed, options: Any) -> list[Any]:
        # Arrays like those of an earlier run have passed every check already.
        if options is None and self._repeatable:
            try:
                inputs = []
                for name in self._inputs:
                    inputs.append(feed[name])
                execution = self._repeatable.pop() if len(feed) == len(inputs) else None
            except (KeyError, TypeError, IndexError):
                execution = None
            if execution is not None:
                try:
                    outputs = repeat(execution, inputs)
                finally:
                    self._repeatable.append(execution)
                if outputs and self._is_plain:
                    return self._select(names, outputs) if names else outputs
                if outputs:
                    return self._values(self._checked_names(names), outputs, feed)
        names = self._checked_names(names)
        runner, arrays = self._admit(feed)
        return self._values(names, runner.run(partial(call, values=arrays), options), feed)

    def bound_to(self, targets: Mapping[str, Any], feed: Feed) -> BoundRun:
        names = self._checked_names(list(targets))
        buffers: list[Array | None] = [None] * self._port_count
        for name, target in targets.items():
            if isinstance(target, np.ndarray) and self._outputs[name].is_plain:
                buffers[self._starts[name]] = target
        runner, arrays = self._admit(feed)
        task = Targets(arrays, buffers).run
        return lambda options: self._values(names, runner.run(task, options), feed)

    def get_inputs(self) -> list[NodeArg]:
        return [edge.described() for edge in self._inputs.values()]

    def get_outputs(self) -> list[NodeArg]:
        ports = self._usual.compiled.outputs
        return [self._outputs[n].described(ports[self._starts[n]]) for n in self._output_names]

    def get_overridable_initializers(self) -> list[NodeArg]:
        return [edge.described() for edge in self._overridable.values()]

    def get_modelmeta(self) -> ModelMetadata:
        metadata = ModelMetadata(**self._metadata["properties"])
        metadata.custom_metadata_map = dict(metadata.custom_metadata_map)
        return metadata

    def get_provider_graph_assignment_info(self) -> list[OrtEpAssignedSubgraph]:
        operators = self._source().document.graph.operators
        nodes = [OrtEpAssignedNode(each.label, each.domain, each.type) for each in operators]
        return [OrtEpAssignedSubgraph(CPU, nodes)]

    def get_profiling_start_time_ns(self) -> int:
        return self._profile.start_ns if self._profile else 0

    def end_profiling(self) -> str:
        return self._profile.end() if self._profile else ""

    def _phase(self, name: str) -> AbstractContextManager[None]:
        return self._profile.phase(name) if self._profile else nullcontext()

    def _source(self) -> Any:
        """An `OnnxSource`, which a warm start does not import."""
        return internals.source(self._model)

    def _expect_not_cancelled(self, options: SessionOptions) -> None:
        if options._is_cancelled:
            raise ModelLoadCanceled("the loading was cancelled", where=self._name)

    def _compile(self, options: SessionOptions) -> CompiledModel:
        ports = {port.name: port for port in self._model.inputs}
        shapes = {}
        for name, edge in self._inputs.items():
            if name in ports and (fixed := _overridden(edge, options)):
                edge.declare([fixed.get(axis, dim) for axis, dim in enumerate(edge.shape)])
                shapes[name] = [fixed.get(i, dim) for i, dim in enumerate(ports[name].shape or ())]
        settings = self._settings._asdict()
        del settings["inputs"]
        try:
            return internals.compile_with(self._model, shapes or None, **settings)
        except UnsupportedError as error:
            if kind := _kind_for_undefined_operators(self._model):
                raise recast(error, kind) from error
            raise

    def _checked_names(self, names: Names) -> Sequence[str]:
        if names is None or (not isinstance(names, str) and len(names) == 0):
            return self._output_names
        if isinstance(names, str):
            raise SessionTypeError(f"output_names is {names!r}", remedy="give a list, or None")
        for name in names:
            if name not in self._outputs:
                raise self._unknown("output", name, self._output_names)
        return names

    def _select(self, names: Sequence[str], outputs: list[Array]) -> list[Array]:
        selected = []
        try:
            for name in names if type(names) is list else self._checked_names(names):
                selected.append(outputs[self._starts[name]])
        except KeyError as error:
            raise self._unknown("output", error.args[0], self._output_names) from None
        return selected

    def _values(self, names: Sequence[str], outputs: list[Array], feed: Feed) -> list[Any]:
        self.has_run, values = True, []
        if self._is_plain:
            return outputs if names is self._output_names else self._select(names, outputs)
        given: list[Array] = []
        for edge in self._with_strings:
            given += edge.strings_in(contents_of(feed[edge.name]))
        for name in names:
            read, ports = self._readers[name]
            values.append(read(outputs[ports], given))
        return values

    def _admit(self, feed: Feed) -> tuple[Runner, list[Array | None]]:
        """The feed as arrays, with the runner that takes them."""
        fed = self._initializers_in(feed)
        arrays: list[Array | None] = []
        for name, edge in (self._inputs | fed if fed else self._inputs).items():
            value = feed.get(name)
            arrays += edge.arrays(value if type(value) is np.ndarray else contents_of(value))
        is_usual = not fed and not self._sequences
        if is_usual and not (self._scalars and any(_rank(arrays[i]) for i in self._scalars)):
            return self._usual, arrays
        sequences = {name: contents_of(feed.get(name)) for name in self._sequences}
        lengths = {name: None if x is None else len(x) for name, x in sequences.items()}
        return self._runner_for(lengths, tuple(fed), arrays), arrays

    def _initializers_in(self, feed: Feed) -> dict[str, TensorEdge]:
        """Also checks that the feed has every input, and nothing else."""
        if not hasattr(feed, "keys"):
            raise SessionTypeError(
                f"the inputs are a {type(feed).__name__}",
                where=self._name,
                remedy="give a dictionary from names to arrays",
            )
        if feed.keys() == self._inputs.keys():
            return {}
        if missing := [name for name in self._inputs if name in self._required - feed.keys()]:
            raise SessionValueError(
                f"Required inputs ({missing}) are missing from input feed ({list(feed)}).",
                where=self._name,
            )
        for name, value in feed.items():
            if value is not None and name not in self._inputs and name not in self._overridable:
                raise self._unknown("input", name, list(self._inputs))
        return {n: edge for n, edge in self._overridable.items() if feed.get(n) is not None}

    def _runner_for(
        self, lengths: dict[str, int | None], fed: tuple[str, ...], arrays: list[Array | None]
    ) -> Runner:
        """For inputs other than those that the model was first compiled for."""
        key = *lengths.values(), fed, *map(_rank, arrays)
        if runner := self._runners.get(key):
            return runner
        with self._lock:
            if key not in self._runners:
                if len(self._runners) >= _MOST_RUNNERS:
                    del self._runners[next(iter(self._runners))]
                compiled = self._compile_for(lengths, fed, arrays)
                self._runners[key] = Runner(compiled, self._state, self._profile)
            return self._runners[key]

    def _compile_for(
        self, lengths: dict[str, int | None], fed: tuple[str, ...], arrays: list[Array | None]
    ) -> CompiledModel:
        source = self._source().fed(lengths, fed)
        source.is_on_disk = self._is_on_disk
        usual = {port.name: port for port in self._usual.compiled.inputs}
        declared = [usual.get(port.name, port) for port in source.inputs]
        ports = tuple(
            port._replace(shape=None) if port.shape == () and _rank(array) else port
            for port, array in zip(declared, arrays, strict=True)
        )
        return CompiledModel(source, self._settings._replace(inputs=ports))

    def _unknown(self, kind: str, name: object, names: list[str]) -> InvalidArgument:
        return InvalidArgument(
            f"the model has no {kind} {name!r}", where=self._name, remedy=f"name one of {names}"
        )


def _rank(array: Array | None) -> int:
    return 0 if array is None else array.ndim


def _overridden(edge: TensorEdge, options: SessionOptions) -> dict[int, int]:
    """The extents that the options fix, by axis."""
    fixed = {}
    for axis, (dim, meaning) in enumerate(zip(edge.shape, edge.denotations, strict=False)):
        extent = options._dimensions.get(str(dim), options._denotations.get(meaning.upper()))
        if extent is not None and not isinstance(dim, int):
            fixed[axis] = extent
    return fixed


def _seeded_state() -> State:
    state = State()
    if DEFAULTS.seed is not None:
        with unforked:
            from ranvier.formats.onnx.document import UNSEEDED_COUNT

        # The count goes up by one with each run, so neighbouring seeds must start far apart.
        start = np.random.SeedSequence(DEFAULTS.seed % (1 << 64)).generate_state(1, u64)
        state.declare(Declared(UNSEEDED_COUNT, start.reshape(())), None)
    return state


def _kind_for_undefined_operators(model: Model) -> type[InvalidGraph | Fail] | None:
    """ONNX Runtime tells an operator that nobody has defined from one that it has no kernel for."""
    with unforked:
        from ranvier.formats.onnx.schemas import standard_operators

    source: Any = internals.source(model)
    undefined = source.document.used_operators() - set(standard_operators())
    domains = {name.rpartition(".")[0] for name in undefined} - {"com.microsoft", "ai.onnx.ml"}
    return InvalidGraph if "" in domains else Fail if domains else None
