"""An execution whose inputs stay in arrays of their own, as an interpreter's tensors do."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from weakref import WeakValueDictionary

from ranvier.formats import format_of_file
from ranvier.formats.tflite import TfliteSource
from ranvier.formats.tflite.reader import ModelFile
from ranvier.graph.dims import Expr
from ranvier.graph.errors import Error, ModelError
from ranvier.graph.source import Argument, NeedsValues, Port
from ranvier.graph.types import Array
from ranvier.model.files import read
from ranvier.runtime.compiled import CompiledModel, Settings
from ranvier.runtime.guard import guarded
from ranvier.runtime.internals import prepare, repeater, use_state
from ranvier.runtime.locks import ForkSafeLock
from ranvier.runtime.precision import resolve_precision
from ranvier.runtime.state import State

# Interpreters of one model, such as one for each thread, compile it once and share it.
_COMPILED: WeakValueDictionary[Hashable, CompiledModel] = WeakValueDictionary()
_LOCK = ForkSafeLock()


class Session:
    """One source, compiled for inputs of these ranks. Tensors go by their indices in the file."""

    def __init__(
        self,
        source: TfliteSource,
        inputs: Mapping[int, Array],
        threads: int,
        state: State,
        devices: tuple[str, ...] | None = None,
    ) -> None:
        shapes = [inputs[index].shape for index in source.input_indices]
        self.source, self._ranks = source, list(map(len, shapes))
        ports = tuple(map(_resized, source.inputs, shapes))
        key = (
            source.fingerprint,
            source.name,
            source.is_on_disk,
            ports,
            threads,
            devices,
            resolve_precision(),
        )
        with _LOCK:
            self._compiled = _COMPILED.get(key) or CompiledModel(
                source, Settings(ports, devices, threads)
            )
            _COMPILED[key] = self._compiled
        self.execution = self._compiled.execution()
        use_state(self.execution, state)
        self._bound: dict[int, Array] = {}
        # Whether a run may leave its outputs in other arrays than the last run did.
        self.outputs_move = True

    @property
    def uses_reference(self) -> bool:
        return any(operator.device == "reference" for operator in self._compiled.placement)

    def takes(self, inputs: Mapping[int, Array]) -> bool:
        return self._ranks == [inputs[index].ndim for index in self.source.input_indices]

    def bind(self, inputs: Mapping[int, Array]) -> dict[int, Array]:
        """Gives the outputs whose shapes need no run to tell."""
        for position, index in enumerate(self.source.input_indices):
            if self._bound.get(position) is not inputs[index]:
                self.execution.set_input(position, inputs[index])
                self._bound[position] = inputs[index]
        try:
            outputs, self.outputs_move = prepare(self.execution)
        except Error:
            # The zeros that the inputs start as need not be a valid axis or shape.
            if not self._needs_values(inputs):
                raise
            outputs, self.outputs_move = [], True
        pairs = zip(self.source.output_indices, outputs, strict=False)
        return {index: array for index, array in pairs if array is not None}

    def results(self) -> dict[int, Array]:
        indices = self.source.output_indices
        return {index: self.execution.output(position) for position, index in enumerate(indices)}

    def repeater(self, arrays: dict[int, Array]) -> Callable[[], object]:
        """What runs again, and keeps the results in `arrays` up to date."""
        repeat, indices = repeater(self.execution), self.source.output_indices
        if not self.outputs_move:
            return repeat
        made = [each for each in enumerate(indices) if each[1] not in self.source.input_indices]

        def compute_and_collect() -> None:
            outputs = repeat()
            for position, index in made:
                arrays[index] = outputs[position]

        return compute_and_collect

    def _needs_values(self, inputs: Mapping[int, Array]) -> bool:
        try:
            self.source.lower([Argument(inputs[i].shape) for i in self.source.input_indices])
        except (NeedsValues, Error) as outcome:
            return isinstance(outcome, NeedsValues)
        return False


def open_file(model: object) -> ModelFile:
    file, name = read(model)
    if (kind := format_of_file(file, name)) != "tflite":
        cause = f"this is a model in the {kind.upper()} format, not TFLite"
        raise ModelError(cause, where=name, remedy="open it with ranvier.load")
    with guarded(name):
        return ModelFile(file, name)


def _resized(port: Port, shape: tuple[int, ...]) -> Port:
    """The port with this shape, except where the file says that an extent may change."""
    if port.shape is None or len(port.shape) != len(shape):
        return port._replace(shape=shape)
    pairs = zip(port.shape, shape, strict=True)
    return port._replace(shape=tuple(old if isinstance(old, Expr) else new for old, new in pairs))
