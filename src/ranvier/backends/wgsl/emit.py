"""Takes a graph through lowering and scheduling to a program of dispatches, as plain data."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from ranvier.backends.wgsl import dispatches
from ranvier.backends.wgsl.builder import Kernel, Uniform
from ranvier.backends.wgsl.dispatches import Shaded
from ranvier.backends.wgsl.lowering import lower
from ranvier.graph import dims
from ranvier.graph.deferred import Deferred
from ranvier.graph.dims import Condition, Dim
from ranvier.graph.errors import Error
from ranvier.graph.ir import Graph
from ranvier.graph.origin import Origin
from ranvier.graph.types import Array, TensorType
from ranvier.schedule import statements
from ranvier.schedule.backend import Backend
from ranvier.schedule.scheduler import schedule
from ranvier.schedule.statements import Address, Block, Buffer, ReadSizes, Require, Storage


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
    # It runs only if its size is not zero, and each condition has the answer beside it.
    size: Dim
    conditions: tuple[tuple[Condition, bool], ...]
    origins: tuple[Origin, ...]
    multiply_accumulates: Dim
    bytes_moved: Dim

    @property
    def symbols(self) -> frozenset[str]:
        """Those whose values decide how it is run."""
        held = (home.nbytes for home in self.homes)
        sizes = *self.uniforms, *held, self.size, self.groups, self.trips
        return dims.symbols_of(sizes).union(*(test.symbols for test, _ in self.conditions))


class Segment(NamedTuple):
    """One submission. The host checks `requirements` before it, and may read sizes after it."""

    requirements: list[Require]
    dispatches: list[Dispatch]
    reading: tuple[ReadSizes, Home, Dim] | None = None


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
    steps = list(_flatten(scheduled.block, ()))
    edges = tuple(value.type for value in graph.inputs + graph.outputs)
    homes = _Homes(edges, scheduled.outputs, [statement for statement, _ in steps])
    tasks = (step for step, _ in steps if isinstance(step, Shaded))
    uniforms = (uniform for task in tasks for kernel in task.kernels for uniform in kernel.uniforms)
    faults = [uniform for uniform in uniforms if isinstance(uniform, Error)]
    numbers = {fault: len(faults) - position for position, fault in enumerate(faults)}

    def resolved(uniform: Uniform) -> Dim:
        if isinstance(uniform, Error):
            return numbers[uniform]
        return uniform.place if isinstance(uniform, Buffer) else uniform

    def dispatch(task: Shaded, kernel: Kernel, conditions: _Conditions) -> Dispatch:
        return Dispatch(
            kernel.family,
            kernel.source,
            tuple(homes.of(binding.buffer) for binding in kernel.bindings),
            tuple(binding.writes for binding in kernel.bindings),
            tuple(map(resolved, kernel.uniforms)),
            kernel.threads,
            kernel.groups,
            kernel.trips,
            task.size,
            conditions,
            task.origins,
            task.multiply_accumulates,
            task.bytes_moved,
        )

    segments = [Segment([], [])]
    for step, conditions in steps:
        if isinstance(step, Shaded):
            segments[-1].dispatches.extend(dispatch(step, k, conditions) for k in step.kernels)
        elif isinstance(step, Require):
            segments[-1].requirements.append(step)
        else:
            buffer, offset = step.address
            assert buffer is not None
            is_small = buffer.storage is Storage.CONSTANT
            reading = step, homes.of(buffer), offset + (buffer.place if is_small else 0)
            segments[-1:] = segments[-1]._replace(reading=reading), Segment([], [])
    program = Program(segments, edges, len(graph.inputs), scheduled.in_place, faults)
    return program, Constants(scheduled.layout.constants, scheduled.layout.weights)


_Conditions = tuple[tuple[Condition, bool], ...]
_Step = Shaded | Require | ReadSizes


def _flatten(block: Block, conditions: _Conditions) -> Iterator[tuple[_Step, _Conditions]]:
    for statement in block:
        match statement:
            case statements.Move():
                yield dispatches.moving(statement), conditions
            case statements.WriteSizes():
                yield dispatches.writing(statement), conditions
            case Require(Address() as flag, Error() as error):
                yield dispatches.checking(flag, error), conditions
            case Shaded() | Require() | ReadSizes():
                yield statement, conditions
            case statements.Branch(Condition() as flag, then, otherwise):
                yield from _flatten(then, (*conditions, (flag, True)))
                yield from _flatten(otherwise, (*conditions, (flag, False)))
            case _:
                assert isinstance(statement, statements.Reserve), statement


class _Homes:
    """WebGPU lets no dispatch read and write one buffer, so there is no arena. Instead temporaries
    that are never live together take turns in a buffer."""

    def __init__(
        self, edges: Sequence[TensorType], outputs: Sequence[Buffer], steps: Sequence[_Step]
    ) -> None:
        self._edges = edges
        numbered = enumerate(outputs, len(edges) - len(outputs))
        self._homes = {buffer: Home("edge", n, edges[n].nbytes) for n, buffer in numbered}
        uses = [[b for b in statements.buffers_of(step) if b.type is not None] for step in steps]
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

    def of(self, buffer: Buffer | str) -> Home:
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
