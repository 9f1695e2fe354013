"""A step on the DSP, and calling it.

An image's code and constants go over once. Each workspace has one more pool, in which a run finds
its frame, the nodes' counters, the inputs and outputs, and the arena.
"""

from __future__ import annotations

import copy
import itertools
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from ranvier.devices.hexagon.dsp import Connect, Session, dsp_behind
from ranvier.devices.hexagon.image import Image
from ranvier.devices.hexagon.nodes import listing
from ranvier.devices.hexagon.transport import Pool, Transport
from ranvier.devices.protocol import Control, Sample, stopped
from ranvier.graph.errors import DeviceError, Error
from ranvier.graph.types import Array, u8, u32, u64
from ranvier.native.frame import Slot, Status

if TYPE_CHECKING:
    from ranvier.graph.ir import Graph

# The DSP has hung if no node finishes in this long, plus an allowance for the running one's work.
PATIENCE_SECONDS = 5.0
_PATIENCE_PER_UNIT_OF_WORK = 1e-6
# Tensors start on a vector, and kernels may read up to one past their end.
_VECTOR_BYTES = 128
_MOST_IMAGES = 16


class HexagonExecutable:
    """The DSP takes known shapes only, so a graph with symbols has an image for each size."""

    def __init__(self, graph: Graph, connect: Connect, profile: bool) -> None:
        self.connect, self.profile = connect, profile
        self._symbols = sorted(graph.free_symbols)
        self._graph: Graph | None = graph
        self._images: dict[tuple[int, ...], Image] = {}
        # A batch of one is by far the likeliest, and compiled now it reaches the cache.
        leading = {str(value.shape[0]) for value in graph.inputs if value.shape}
        ones = dict.fromkeys(self._symbols, 1)
        is_allowed = all(r.condition.given(ones) is True for r in graph.requirements)
        if is_allowed and leading >= ones.keys():
            self.image(ones)

    def image(self, sizes: Mapping[str, int]) -> Image:
        key = tuple(sizes[name] for name in self._symbols)
        if (image := self._images.get(key)) is None:
            from ranvier.devices.hexagon.compile import compile_image
            from ranvier.rewrites import simplify

            assert self._graph is not None
            graph = self._graph
            if self._symbols:
                for requirement in graph.checkpoints.get(None, ()):
                    requirement.check(sizes)
                graph = simplify(graph.substitute(sizes))
            image = compile_image(graph)
            self._images = dict([*self._images.items(), (key, image)][-_MOST_IMAGES:])
            self._graph = self._graph if self._symbols else None
        return image

    def describe(self) -> str:
        """The nodes that the DSP receives, for the shapes that were compiled last."""
        if not self._images:
            return f"(nodes are made when the shapes are known)\n{self._graph}"
        key, image = [*self._images.items()][-1]
        sizes = [f"with {name} = {size}" for name, size in zip(self._symbols, key, strict=True)]
        return "\n".join([*sizes, listing(image.nodes)])

    def workspace(self, control: Control) -> HexagonWorkspace:
        return HexagonWorkspace(self, control)


class HexagonWorkspace:
    def __init__(self, executable: HexagonExecutable, control: Control) -> None:
        self.executable, self.control = executable, control
        # Each kernel node's executions and packets.
        self.totals: dict[Image, Array] = {}
        self._room: _Room | None = None

    def bind(
        self, inputs: Sequence[Array], outputs: Sequence[Array | None], sizes: dict[str, int]
    ) -> HexagonCall:
        known = [output for output in outputs if output is not None]
        assert len(known) == len(outputs)
        return HexagonCall(self, self.executable.image(sizes), list(inputs), known)

    def pool(self, session: Session, nbytes: int) -> Pool:
        """Calls run one at a time, so they share a pool that fits the largest."""
        if self._room is None or self._room.nbytes < nbytes:
            self._room = _Room(nbytes)
        return session.pools(self._room, self._room.allocate)[0]

    def samples(self) -> list[Sample]:
        samples = []
        for image, totals in self.totals.items():
            for node, (runs, packets) in zip(image.kernels, totals.tolist(), strict=True):
                work = node.multiply_accumulates, node.bytes_moved
                samples.append(Sample(node.kind, node.origins, runs, packets, "packets", *work))
        return samples


@dataclass(eq=False)
class _Room:
    nbytes: int

    def allocate(self, transport: Transport) -> list[Pool]:
        return [transport.allocate(self.nbytes)]


class HexagonCall:
    def __init__(
        self, workspace: HexagonWorkspace, image: Image, inputs: list[Array], outputs: list[Array]
    ) -> None:
        self._workspace, self._image = workspace, image
        self._inputs, self._outputs = inputs, outputs
        tensors = [array.nbytes for array in (*inputs, *outputs)]
        frame, counters = 4 * (Slot.FIRST_TENSOR + len(tensors)), 16 * len(image.kernels)
        sizes = [frame, counters, *tensors, image.arena_bytes]
        padded = (-(-size // _VECTOR_BYTES) * _VECTOR_BYTES for size in sizes)
        *starts, self._pool_bytes = itertools.accumulate(padded, initial=0)
        self._regions = [
            slice(start, start + size) for start, size in zip(starts, sizes, strict=True)
        ]

    def launch(self) -> int:
        workspace, image = self._workspace, self._image
        with dsp_behind(workspace.executable.connect).held(workspace.control) as session:
            code, constants = session.pools(image, image.send)
            pool = workspace.pool(session, self._pool_bytes)
            frame, table, *tensors, _ = (pool.memory[region] for region in self._regions)
            self._fill(frame.view(u32), pool.address, constants.address)
            counters = table.view(u64).reshape(-1, 2)
            counters[...] = 0
            for array, shared in zip(self._inputs, tensors, strict=False):
                shared[...] = array.reshape(-1).view(u8)
            entry = code.address + image.entry_offset
            status = session.transport.execute(entry, pool.address, self._watcher(counters))
            self._check(status, counters)
            for array, shared in zip(self._outputs, tensors[len(self._inputs) :], strict=True):
                array.reshape(-1).view(u8)[...] = shared
            if workspace.executable.profile:
                workspace.totals[image] = counters + workspace.totals.get(image, 0)
        return status

    def failure(self, status: int) -> Error:
        failure = self._image.failures[status - Status.FIRST_FAILURE]
        if isinstance(failure, Error):
            return copy.copy(failure)
        return DeviceError(f"the step failed a check: {failure}")

    def results(self) -> list[Array]:
        return self._outputs

    def _fill(self, frame: Array, pool: int, constants: int) -> None:
        _, table, *tensors, arena = (pool + region.start for region in self._regions)
        frame[[Slot.CONSTANTS, Slot.ARENA, Slot.TABLE]] = constants, arena, table
        frame[Slot.FIRST_TENSOR :] = tensors

    def _check(self, status: int, counters: Array) -> None:
        if status == Status.OK and (counters[:, 0] != 1).any():
            raise DeviceError("the DSP reported success without running every node once")
        is_failure = 0 <= status - Status.FIRST_FAILURE < len(self._image.failures)
        if status != Status.OK and not is_failure:
            raise DeviceError(f"the DSP gave the unknown status {status}")

    def _watcher(self, counters: Array) -> Callable[[], None]:
        """Raises if the run is to stop, or if the DSP has hung."""
        finished, since = 0, time.monotonic()

        def watch() -> None:
            nonlocal finished, since
            if self._workspace.control.stop:
                raise stopped()
            if (count := int(np.count_nonzero(counters[:, 0]))) > finished:
                finished, since = count, time.monotonic()
            running = self._image.kernels[finished : finished + 1]
            work = sum(node.multiply_accumulates + 4 * node.bytes_moved for node in running)
            waited = time.monotonic() - since
            if waited > PATIENCE_SECONDS + work * _PATIENCE_PER_UNIT_OF_WORK:
                raise DeviceError(f"the DSP made no progress for {waited:.1f} s")

        return watch
