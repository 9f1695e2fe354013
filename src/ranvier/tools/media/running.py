"""Runs a model on one input, or on every window of a recording."""

from __future__ import annotations

import itertools
from collections.abc import Generator, Iterator
from typing import NamedTuple

from ranvier.graph.types import Array
from ranvier.runtime.compiled import CompiledModel
from ranvier.tools.media.geometry import Frame
from ranvier.tools.media.inputs import Feed, Reader, Source, Step


class Run(NamedTuple):
    """The times are in seconds, and None unless the input is a sound."""

    start: float | None
    end: float | None
    feeds: list[Feed]
    outputs: list[Array]

    @property
    def frame(self) -> Frame | None:
        return next((feed.frame for feed in self.feeds if feed.frame), None)

    @property
    def note(self) -> str:
        return "; ".join(feed.note for feed in self.feeds if feed.note)


def runs(compiled: CompiledModel, reader: Reader, source: Source) -> Generator[Run]:
    """A file must stay open until the last run."""
    return run_steps(compiled, reader.steps(source))


def run_steps(compiled: CompiledModel, steps: Iterator[Step]) -> Generator[Run]:
    first = next(steps)
    if first.start is None:
        outputs = compiled.run(*(feed.array for feed in first.feeds))
        yield Run(None, None, first.feeds, _without_objects(compiled, outputs))
        return
    # An execution carries the model's own variables from one window to the next.
    with compiled.execution() as execution:
        state: dict[int, Array] = {}
        count = len(compiled.outputs)
        for step in itertools.chain([first], steps):
            for position, feed in enumerate(step.feeds):
                execution.set_input(position, state.get(position, feed.array))
            execution.compute()
            outputs = [execution.output(position).copy() for position in range(count)]
            state = {position: outputs[output] for position, output in step.carried.items()}
            yield Run(step.start, step.end, step.feeds, _without_objects(compiled, outputs))


def _without_objects(compiled: CompiledModel, outputs: list[Array]) -> list[Array]:
    """Strings get the width of the model's longest, so that they can be saved and stacked."""
    for position, x in enumerate(outputs):
        if x.dtype.kind == "O" and (vocabulary := compiled.outputs[position].vocabulary):
            outputs[position] = x.astype(f"U{max(1, *map(len, vocabulary.words))}")
    return outputs
