"""A loaded model: what it takes and gives, and the way to compile it."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

from ranvier.graph.errors import Error, UnsupportedError
from ranvier.graph.forks import unforked
from ranvier.graph.source import Argument, Port, Source
from ranvier.model.files import read
from ranvier.model.summaries import FileSource
from ranvier.runtime.compiled import CompiledModel, Settings
from ranvier.runtime.ports import Ports, Shapes


def load(
    model: str | os.PathLike[str] | bytes | bytearray | memoryview, *, signature: str | None = None
) -> Model:
    """Read a TFLite, TOSA, TOSA MLIR or ONNX model from a path or from bytes.

    `signature` names a TFLite signature or an MLIR function, where there are several.
    """
    return Model(FileSource(*read(model), signature))


class Model:
    """Made by `load` or by a builder. It never changes, and threads may share it."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._file = source if isinstance(source, FileSource) else None
        self._outputs = self._file.summary.inferred if self._file else None
        self.name, self.inputs = source.name, tuple(source.inputs)

    @property
    def outputs(self) -> tuple[Port, ...]:
        """With the shapes that follow from the inputs'. Raises if the model contradicts itself."""
        if self._outputs is None:
            self._outputs = self._infer_outputs()
            if self._file and self._file.is_remembered:
                self._file.remember(self._outputs)
        return self._outputs

    def compile(
        self,
        devices: Sequence[str] | None = None,
        threads: int | None = None,
        fallback: bool = True,
        shapes: Shapes | None = None,
        precision: str | None = None,
    ) -> CompiledModel:
        """Prepare the model to run on `devices`, in that order of preference.

        With `fallback`, the CPU takes whatever they refuse or fail at. `shapes` maps inputs to
        shapes, in which a string names a symbol. Other shapes can still be run. A `precision`
        of "fast" rounds the operands of float products to 16 bits; the default is "full".
        """
        inputs = self._reshaped(shapes)
        settings = Settings(inputs, devices, threads, bool(fallback), precision=precision)
        return self._compile(settings)

    def _compile(self, settings: Settings) -> CompiledModel:
        compiled = CompiledModel(self._source, settings)
        if self._outputs is None and settings.inputs == self.inputs and settings.batches:
            self._outputs = compiled.outputs
        if self._file:
            self._file.remember(self._outputs)
        return compiled

    def _reshaped(self, shapes: Shapes | None) -> tuple[Port, ...]:
        return Ports(self.inputs, "input", self.name).reshaped(shapes)

    def _infer_outputs(self) -> tuple[Port, ...]:
        with unforked:
            from ranvier.runtime.plans.lowering import lower_ports, may_depend_on_sizes

        declared = tuple(self._source.outputs)
        try:
            graph = lower_ports(self._source, self.inputs)
        except UnsupportedError:
            return declared
        except Error as error:
            arguments = tuple(Argument(port.shape or ()) for port in self.inputs)
            if not may_depend_on_sizes(self._source, arguments, error):
                raise
            return declared
        unranked = {position for position, _ in graph.ranks}
        return tuple(
            port._replace(shape=None if i in unranked else graph.outputs[i].shape)
            for i, port in enumerate(declared)
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return Model, (self._source,)

    def __repr__(self) -> str:
        return f"<model {self.name!r} of {len(self._source.operators)} operators>"
