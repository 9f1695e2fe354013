"""A model as a command's arguments describe it: its file, settings, inputs and labels."""

from __future__ import annotations

import itertools
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from ranvier.graph.dims import Dim, Expr
from ranvier.graph.errors import InputError, ShapeError
from ranvier.graph.source import Port
from ranvier.graph.types import Array
from ranvier.model import Model, load
from ranvier.runtime.compiled import CompiledModel
from ranvier.runtime.ports import Ports, Shapes
from ranvier.tools import notices
from ranvier.tools.media import ranges
from ranvier.tools.media.answers import Answerer
from ranvier.tools.media.description import Description, configured, describe, tflite_metadata
from ranvier.tools.media.geometry import layout_of
from ranvier.tools.media.inputs import Feed, Reader, Step, reading
from ranvier.tools.media.labels import Labels, read_labels
from ranvier.tools.media.preparation import Normalization, Preparation, UnpreparedError
from ranvier.tools.media.study import Study
from ranvier.tools.media.studying import study
from ranvier.tools.samples import random_array

_TOP = 5
_USUAL_RATE = 16000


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
    flags: Preparation = field(default_factory=Preparation)
    task: str | None = None
    threshold: float | None = None
    precision: str | None = None

    @cached_property
    def model(self) -> Model:
        with self._reading():
            return load(self.path, signature=self.signature)

    def _reading(self) -> AbstractContextManager[None]:
        return notices.waiting(lambda: f"Reading {self.path.name}")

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
        model = model or self.model
        with notices.compiling(model.name):
            return model.compile(
                devices=self.devices,
                threads=self.threads,
                fallback=self.fallback,
                shapes=self.given_shapes or None,
                precision=self.precision,
            )

    def run(self, inputs: Sequence[Array], model: Model | None = None) -> list[Array]:
        """Compile and run once. Some models are compiled only when they see their inputs."""
        compiled = self.compile(model)
        with notices.waiting(lambda: f"Running {compiled.name}"):
            return compiled.run(*inputs)

    @cached_property
    def description(self) -> Description:
        model = self.model
        with self._reading():
            return describe(model, self.path)

    @cached_property
    def study(self) -> Study:
        with self._reading():
            return study(self.model, self.path, self.signature)

    def reader(self, preparations: Sequence[Preparation] | None = None) -> Reader:
        """By default, each input is prepared as the flags and the evidence say."""
        if preparations is None:
            config = configured(self.path)
            preparations = [self._evidence(i, config) for i in range(len(self.ports))]
        return Reader(self.ports, preparations, self.model.outputs)

    def _evidence(self, position: int, config: Preparation) -> Preparation:
        port = self.ports[position]
        found = self.flags.over(self.description.preparations[position]).over(config)
        if layout := layout_of(port.shape):
            if not found.pixels:
                found = found.over(ranges.from_type(port, layout.channels))
            if not found.pixels:
                found = found.over(self.study.preparations[position]).over(ranges.from_cut(port))
        return found

    def released_preparations(self, recorded: Mapping[str, Any]) -> list[Preparation]:
        """What a batch folder of version 1 means by its options. It guessed what they left out."""
        stated = recorded["normalization"]
        given = stated and Normalization(tuple(stated["mean"]), tuple(stated["std"]), "as recorded")
        flags = Preparation(pixels=given, samples=given, rate=recorded["rate"])
        flags = flags._replace(quantize=recorded["quantize"], first_window=True)
        own, _ = tflite_metadata(self.model, self.path)
        return [flags.over(p).over(_guess(port)) for p, port in zip(own, self.ports, strict=True)]

    def answerer(self, labels: Path | None, top: int | None) -> Answerer:
        given = Labels()
        if labels:
            with reading(labels) as file:
                given = read_labels(file, labels.suffix.lower())
        return Answerer(
            inputs=self.ports,
            ports=self.model.outputs,
            given=given,
            own_labels=self.description.labels,
            endings=self.study.endings,
            top=top or _TOP,
            task=self.task,
            threshold=self.threshold,
            is_top_given=top is not None,
            own_task=self.description.task,
            keypoints=self.description.keypoints,
        )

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

    def steps(self, reader: Reader | None = None) -> Generator[Step]:
        """The inputs from the files, for each run that they call for."""
        try:
            yield from (reader or self.reader()).from_arguments(self.files)
        except InputError as error:
            error.where = error.where or self.model.name
            raise

    def assumptions(self) -> list[str]:
        """What `arrays` had to guess."""
        return self._first_step[1] if self.files else []

    @cached_property
    def _first_step(self) -> tuple[list[Feed], list[str]]:
        with suppress(UnpreparedError), closing(self.steps()) as steps:
            return next(steps).feeds, []
        known = self.reader().preparations
        guessing = [p.over(_guess(port)) for p, port in zip(known, self.ports, strict=True)]
        with closing(self.steps(self.reader(guessing))) as steps:
            step = next(steps)
        advice = "--mean and --std" if step.start is None else "--rate"
        lines = [
            f"assumed for input {port.name!r}: {feed.note}; see {advice}"
            for port, feed in zip(self.ports, step.feeds, strict=True)
            if feed.note
        ]
        for line in lines:
            notices.say(line)
        return step.feeds, lines

    def arrays(self) -> list[Array]:
        """Inputs to measure with: from the files, where it may assume and then says so, or seeded
        random ones with 1 for each open extent. A recording gives its first window."""
        if self.files:
            return [feed.array for feed in self._first_step[0]]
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


def _guess(port: Port) -> Preparation:
    return Preparation(pixels=ranges.guessed(port), rate=_USUAL_RATE)
