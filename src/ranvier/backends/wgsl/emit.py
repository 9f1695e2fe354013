"""Takes a graph through lowering and scheduling to a program of dispatches, as plain data."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, NamedTuple

from ranvier.backends.wgsl import dispatches
from ranvier.backends.wgsl.builder import Binding, Kernel, Uniform
from ranvier.backends.wgsl.dispatches import Shaded
from ranvier.backends.wgsl.lowering import lower
from ranvier.backends.wgsl.steps import Conditions, Step, flatten
from ranvier.graph import dims
from ranvier.graph.deferred import Deferred
from ranvier.graph.dims import Dim
from ranvier.graph.errors import Error
from ranvier.graph.ir import Graph
from ranvier.graph.origin import Origin
from ranvier.graph.types import Array, TensorType
from ranvier.schedule import statements
from ranvier.schedule.backend import Backend
from ranvier.schedule.scheduler import schedule
from ranvier.schedule.statements import Assign, Buffer, ReadSizes, Require, Storage


class Home(NamedTuple):
    """Which buffer holds a tensor. Edges count on from the inputs into the outputs."""

    kind: Literal["edge", "temporary", "weight", "constants", "status"]
    number: int = 0
    nbytes: Dim = 0


class Dispatch(NamedTuple):
    family: str
    source: str
    homes: tuple[Home, ...]
    writes: tuple[bool, ...]
    uniforms: tuple[Dim, ...]
    threads: int
    groups: Dim
    trips: Dim
    # It runs only if its size is not zero, and its conditions are met.
    size: Dim
    conditions: Conditions
    origins: tuple[Origin, ...]
    multiply_accumulates: Dim
    bytes_moved: Dim

    @property
    def symbols(self) -> frozenset[str]:
        """Those whose values decide how it is run."""
        held = (home.nbytes for home in self.homes)
        sizes = *self.uniforms, *held, self.size, self.groups, self.trips
        return dims.symbols_of(sizes).union(*(test.symbols for test, _ in self.conditions))


class Reading(NamedTuple):
    sizes: ReadSizes
    home: Home
    offset: Dim


class Segment(NamedTuple):
    """Dispatches whose sizes are all known at once. The host checks `requirements` before them.

    All but the last have an `ending`, which gives symbols their values if `conditions` are met.
    """

    requirements: list[tuple[Require, Conditions]]
    dispatches: list[Dispatch]
    ending: Reading | Assign | None = None
    conditions: Conditions = ()


class Program(NamedTuple):
    segments: list[Segment]
    edges: tuple[TensorType, ...]
    input_count: int
    in_place: tuple[tuple[int, int], ...]
    # The status word counts from the end of these, so that the largest is the earliest.
    faults: list[Error]


class Constants(NamedTuple):
    small: Array
    weights: dict[str, Array | Deferred]


def emit(graph: Graph, binding_bytes: int) -> tuple[Program, Constants]:
    backend = Backend(dispatches.FusionRules(), dispatches.Dispatcher, has_store=True)
    scheduled = schedule(backend, lower(graph, binding_bytes))
    steps = flatten(scheduled.block)
    edges = tuple(value.type for value in graph.inputs + graph.outputs)
    homes = _Homes(edges, scheduled.outputs, steps)
    tasks = (step.statement for step in steps if isinstance(step.statement, Shaded))
    uniforms = (uniform for task in tasks for kernel in task.kernels for uniform in kernel.uniforms)
    faults = [uniform for uniform in uniforms if isinstance(uniform, Error)]
    numbers = {fault: len(faults) - position for position, fault in enumerate(faults)}

    def resolved(uniform: Uniform) -> Dim:
        if isinstance(uniform, Error):
            return numbers[uniform]
        return uniform.place if isinstance(uniform, Buffer) else uniform

    def dispatch(step: Step, task: Shaded, kernel: Kernel) -> Dispatch:
        return Dispatch(
            kernel.family,
            kernel.source,
            tuple(homes.bound(binding, step) for binding in kernel.bindings),
            tuple(binding.writes for binding in kernel.bindings),
            tuple(map(resolved, kernel.uniforms)),
            kernel.threads,
            kernel.groups,
            kernel.trips,
            task.size,
            step.conditions,
            task.origins,
            task.multiply_accumulates,
            task.bytes_moved,
        )

    segments = [Segment([], [])]
    for step in steps:
        statement, last = step.statement, segments[-1]
        if isinstance(statement, Shaded):
            last.dispatches.extend(dispatch(step, statement, k) for k in statement.kernels)
        elif isinstance(statement, Require):
            last.requirements.append((statement, step.conditions))
        elif isinstance(statement, ReadSizes) or statement.sizes:
            ending = statement if isinstance(statement, Assign) else homes.reading(statement)
            segments[-1:] = (
                last._replace(ending=ending, conditions=step.conditions),
                Segment([], []),
            )
    program = Program(segments, edges, len(graph.inputs), scheduled.in_place, faults)
    return program, Constants(scheduled.layout.constants, scheduled.layout.weights)


class _Homes:
    """WebGPU lets no dispatch read and write one buffer, so there is no arena. Instead temporaries
    that are never live together take turns in a buffer."""

    def __init__(
        self, edges: Sequence[TensorType], outputs: Sequence[Buffer], steps: Sequence[Step]
    ) -> None:
        self._edges = edges
        numbered = enumerate(outputs, len(edges) - len(outputs))
        self._homes = {buffer: Home("edge", n, edges[n].nbytes) for n, buffer in numbered}
        touched = (statements.buffers_of(step.statement) for step in steps)
        uses = [[buffer for buffer in buffers if buffer.type is not None] for buffers in touched]
        last_use = {buffer: time for time, buffers in enumerate(uses) for buffer in buffers}
        rooms: list[int] = []
        free: set[int] = set()
        for time, buffers in enumerate(uses):
            for buffer in buffers:
                if buffer not in self._homes and buffer.type is not None:
                    nbytes = buffer.type.nbytes
                    number = _take(rooms, free, dims.typical(nbytes))
                    self._homes[buffer] = Home("temporary", number, nbytes)
            free.update(self._homes[b].number for b in buffers if last_use[b] == time)

    def bound(self, binding: Binding, step: Step) -> Home:
        """Only what writes a tensor need make room for it."""
        buffer, home = binding.buffer, self._of(binding.buffer)
        if not binding.writes or isinstance(buffer, str):
            return home._replace(nbytes=0)
        return home._replace(nbytes=step.reserved.get(buffer, home.nbytes))

    def reading(self, sizes: ReadSizes) -> Reading:
        buffer, offset = sizes.address
        assert buffer is not None
        start = buffer.place if buffer.storage is Storage.CONSTANT else 0
        return Reading(sizes, self._of(buffer), start + offset)

    def _of(self, buffer: Buffer | str) -> Home:
        if isinstance(buffer, str):
            return Home("status" if buffer == "status" else "constants")
        if buffer in self._homes:
            return self._homes[buffer]
        if buffer.storage is Storage.CALLER:
            return Home("edge", buffer.place, self._edges[buffer.place].nbytes)
        return (
            Home("weight", buffer.place) if buffer.storage is Storage.WEIGHT else Home("constants")
        )


def _take(rooms: list[int], free: set[int], nbytes: int) -> int:
    """The smallest free buffer with room enough, or else the largest, or else a new one."""
    if not free:
        free.add(len(rooms))
        rooms.append(0)
    number = min(free, key=lambda n: (rooms[n] < nbytes, abs(rooms[n] - nbytes), n))
    free.remove(number)
    rooms[number] = max(rooms[number], nbytes)
    return number
