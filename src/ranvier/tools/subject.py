"""A model as a command's arguments describe it: its file, settings, inputs and labels."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ranvier.graph.dims import Dim, Expr
from ranvier.graph.errors import InputError, ShapeError
from ranvier.graph.source import Port
from ranvier.graph.types import Array
from ranvier.model import Model, internals, load
from ranvier.runtime.compiled import CompiledModel
from ranvier.runtime.ports import Ports, Shapes
from ranvier.tools.media.answers import Answerer
from ranvier.tools.media.hints import Hints, Normalization, read_labels
from ranvier.tools.media.inputs import Feed, Reader
from ranvier.tools.samples import random_array

if TYPE_CHECKING:
    from ranvier.formats.tflite.metadata import Metadata


@dataclass(frozen=True)
class Subject:
    """`shapes` has (input, shape) pairs as typed. `files` are the inputs, as FILE or NAME=FILE."""

    path: Path
    signature: str | None = None
    devices: Sequence[str] | None = None
    threads: int | None = None
    fallback: bool = True
    shapes: Sequence[tuple[str, Sequence[Dim | str | None]]] = ()
    files: Sequence[str] = ()
    hints: Hints = field(default_factory=Hints)

    @cached_property
    def model(self) -> Model:
        return load(self.path, signature=self.signature)

    @cached_property
    def given_shapes(self) -> Shapes:
        """By position. An input is meant by its name or its position, or by nothing if alone."""
        names = [port.name for port in self.model.inputs]
        positions = {str(position): position for position in range(len(names))}
        positions |= {"": 0} if len(names) == 1 else {}
        positions |= {name: position for position, name in enumerate(names)}
        for name, _ in self.shapes:
            if name not in positions:
                raise InputError(
                    f"the model has no input {name!r}",
                    where="--shape",
                    remedy=f"write NAME=SHAPE with one of {names}, or an input's position",
                )
        return {positions[name]: shape for name, shape in self.shapes}

    @cached_property
    def ports(self) -> Sequence[Port]:
        """The inputs, with the shapes that were given."""
        return Ports(self.model.inputs, "input", self.model.name).reshaped(self.given_shapes)

    def compile(self, model: Model | None = None) -> CompiledModel:
        """The model, or another with the same inputs, compiled with these settings."""
        return (model or self.model).compile(
            devices=self.devices,
            threads=self.threads,
            fallback=self.fallback,
            shapes=self.given_shapes or None,
        )

    @cached_property
    def metadata(self) -> Metadata:
        from ranvier.formats.tflite.metadata import Metadata, read_metadata
        from ranvier.formats.tflite.source import TfliteSource

        with self.path.open("rb") as file:
            is_tflite = file.read(8)[4:] == b"TFL3"
        # Asking for the source opens it, which for ONNX takes longer than a warm start does.
        source = internals.source(self.model) if is_tflite else None
        if not isinstance(source, TfliteSource) or source.subgraph_index:
            return Metadata({}, {}, {})
        # The metadata follows the graph's order of outputs, and a signature has its own.
        found, outputs = read_metadata(source.file), source.subgraph.outputs
        by_tensor = {outputs[i]: names for i, names in found.labels.items() if i < len(outputs)}
        labels = {i: by_tensor[t] for i, t in enumerate(source.output_indices) if t in by_tensor}
        return found._replace(labels=labels)

    def reader(self) -> Reader:
        """What the user gave wins over the model's own metadata."""
        hints = []
        for position in range(len(self.ports)):
            normalization = self.hints.normalization
            if normalization is None and (own := self.metadata.normalization.get(position)):
                normalization = Normalization(tuple(own[0]), tuple(own[1]), "from the model")
            rate = self.hints.rate or self.metadata.sample_rates.get(position)
            hints.append(Hints(normalization, rate, self.hints.quantize))
        return Reader(self.ports, hints)

    def answerer(self, labels: Path | None, count: int) -> Answerer:
        ports = self.model.outputs
        own = [self.metadata.labels.get(position, ()) for position in range(len(ports))]
        return Answerer(ports, read_labels(labels) if labels else (), own, count)

    def expect_apart(self, *outputs: Path | None) -> None:
        """A slip in the arguments must not cost the user the model or an input."""
        sources = [str(self.path), *self.files, *(file.partition("=")[2] for file in self.files)]
        for output, source in itertools.product(filter(None, outputs), filter(None, sources)):
            with suppress(OSError):
                if output.samefile(source):
                    cause = "writing here would overwrite an input"
                    raise InputError(cause, where=output, remedy="choose another name")

    @contextmanager
    def advising_on_shapes(self) -> Iterator[None]:
        """Random inputs have 1 for each open extent, which is too little for many models."""
        try:
            yield
        except ShapeError as error:
            is_open = any(isinstance(dim, Expr) for port in self.ports for dim in port.shape or ())
            if is_open and not self.files:
                error.remedy = "give input files, or sizes with --shape: each open size was 1"
            raise

    def feeds(self) -> list[Feed]:
        try:
            return self.reader().from_arguments(self.files)
        except InputError as error:
            error.where = error.where or self.model.name
            raise

    def arrays(self) -> list[Array]:
        """The inputs from the files, or seeded random ones with 1 for each open extent."""
        if self.files:
            return [feed.array for feed in self.feeds()]
        rng, arrays = np.random.default_rng(0), []
        for port in self.ports:
            if port.shape is None:
                raise InputError(
                    f"the shape of input {port.name!r} is unknown",
                    where=self.path,
                    remedy="give it with --shape, or give input files",
                )
            shape = [dim if isinstance(dim, int) else 1 for dim in port.shape]
            arrays.append(random_array(rng, port.dtype, shape))
        return arrays
