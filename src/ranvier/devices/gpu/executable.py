"""A program on an adapter, and the calls that run it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np

from ranvier.backends.wgsl.emit import Home, Reading, emit
from ranvier.backends.wgsl.steps import are_met
from ranvier.devices.gpu.adapter import Adapter, encode
from ranvier.devices.gpu.buffers import MOST_MIRRORED_BYTES, Kept, Readback, Span
from ranvier.devices.gpu.commands import Buffers, Command, Recorder, evaluate, fresh
from ranvier.devices.gpu.profile import Profile
from ranvier.devices.protocol import Control, Sample, stopped
from ranvier.graph.errors import DeviceError
from ranvier.graph.ir import Graph
from ranvier.graph.types import Array, u8, u32

_STATUS = Home("status")


class GpuExecutable:
    """Every shader is compiled and every weight uploaded here, and the host keeps no copy."""

    def __init__(self, adapter: Adapter, graph: Graph, profile: bool = False) -> None:
        adapter.expect_usable()
        self.adapter, self.is_profiled = adapter, profile
        self.program, constants = emit(graph, adapter.binding_bytes)
        self.in_place = self.program.in_place
        with adapter.using():
            self.pipelines = [
                [adapter.pipeline(d.source, d.writes) for d in segment.dispatches]
                for segment in self.program.segments
            ]
            self.fixed = {Home("constants"): adapter.upload(constants.small)}
            for number, (key, data) in enumerate(constants.weights.items()):
                self.fixed[Home("weight", number)] = adapter.weight(key, data)

    def workspace(self, control: Control) -> _Workspace:
        return _Workspace(self, control)

    def __reduce__(self) -> NoReturn:
        raise TypeError("what is on a GPU cannot be pickled")


class _Workspace:
    def __init__(self, executable: GpuExecutable, control: Control) -> None:
        self.adapter, self.program, self.control = executable.adapter, executable.program, control
        self.buffers = Buffers(self.adapter, executable.fixed)
        self.readback = Readback(self.adapter)
        self.profile = Profile(self.adapter) if executable.is_profiled else None
        with self.adapter.using():
            pairs = zip(self.program.segments, executable.pipelines, strict=True)
            self.recorders = [Recorder(self.adapter, *pair, self.buffers) for pair in pairs]

    def bind(self, inputs: Sequence[Any], outputs: Sequence[Any], sizes: dict[str, int]) -> _Call:
        return _Call(self, [*inputs, *outputs], sizes)

    def samples(self) -> list[Sample]:
        return list(self.profile.samples.values()) if self.profile else []


class _Call:
    """Each edge is an array, a `Kept` tensor, or None for an output whose shape follows data."""

    def __init__(self, workspace: _Workspace, edges: list[Any], sizes: dict[str, int]) -> None:
        self._workspace, self._edges, self._sizes = workspace, edges, sizes
        self._adapter, self._program = workspace.adapter, workspace.program
        self._outputs = range(self._program.input_count, len(edges))
        # The buffers of the edges that are kept on the device, by position.
        self._kept = {n: edge.buffer for n, edge in enumerate(edges) if isinstance(edge, Kept)}
        self._made: dict[int, Array] = {}
        self._seconds = 0.0

    def replace(self, position: int, array: Any) -> None:
        self._edges[position] = array
        self._kept.pop(position, None)
        if isinstance(array, Kept):
            self._kept[position] = array.buffer

    def launch(self) -> int:
        workspace, self._seconds = self._workspace, 0.0
        with self._adapter.using():
            for position, edge in enumerate(self._edges[: self._outputs.start]):
                if position not in self._kept:
                    buffer = self._span(Home("edge", position), edge.nbytes).buffer
                    self._adapter.write(buffer, edge)
        # Commands wait until the host needs what they compute.
        waiting: list[Command] = []
        for segment, recorder in zip(self._program.segments, workspace.recorders, strict=True):
            with self._adapter.using():
                waiting += recorder.commands(self._sizes, self._kept)
            if segment.ending is None:
                self._deliver(waiting)
            elif not are_met(segment.conditions, self._sizes):
                continue
            elif isinstance(segment.ending, Reading):
                self._read_sizes(segment.ending, waiting)
            else:
                assigned = segment.ending.sizes.items()
                self._sizes.update(
                    {str(name): evaluate(dim, self._sizes) for name, dim in assigned}
                )
        return 0

    def failure(self, status: int) -> DeviceError:
        return DeviceError(f"the status was {status}")

    def results(self) -> list[Any]:
        return [self._made[n] if self._edges[n] is None else self._edges[n] for n in self._outputs]

    def hardware_seconds(self) -> float | None:
        return self._seconds or None

    def _read_sizes(self, reading: Reading, waiting: list[Command]) -> None:
        (targets, _, dtype, out_of_range), home, offset = reading
        start = evaluate(offset, self._sizes)
        end = start + len(targets) * dtype.itemsize
        if home.kind == "edge" and home.number not in self._outputs:
            edge = self._edges[home.number]
            contents = (edge.read() if isinstance(edge, Kept) else edge).reshape(-1).view(u8)
        else:
            with self._adapter.using():
                span = self._span(home, end)
            (contents,) = self._submit(waiting, [span])
            waiting.clear()
        for target, size in zip(targets, contents[start:end].view(dtype).tolist(), strict=True):
            if not target.range[0] <= size <= target.range[1]:
                raise fresh(out_of_range)
            self._sizes[str(target)] = int(size)

    def _deliver(self, commands: list[Command]) -> None:
        wanted: list[tuple[Array, Any]] = []
        spans = []
        for position in self._outputs:
            edge, (dtype, shape) = self._edges[position], self._program.edges[position]
            if isinstance(edge, np.ndarray):
                array = edge
            elif edge is None or edge.nbytes <= MOST_MIRRORED_BYTES:
                array = np.empty([evaluate(dim, self._sizes) for dim in shape], dtype)
            else:
                continue
            if edge is None:
                self._made[position] = array
            elif edge is not array:
                edge.mirror = None
            wanted.append((array, edge))
            with self._adapter.using():
                spans.append(self._span(Home("edge", position), array.nbytes))
        for (array, edge), contents in zip(wanted, self._submit(commands, spans), strict=True):
            array[...] = contents.view(array.dtype).reshape(array.shape)
            if isinstance(edge, Kept):
                edge.mirror = array

    def _submit(self, commands: list[Command], spans: list[Span]) -> list[Array]:
        """Runs the commands, and gives the bytes of the spans."""
        profile, faults = self._workspace.profile, self._program.faults
        if self._workspace.control.is_due():
            raise stopped()
        with self._adapter.using():
            encoder = self._adapter.device.create_command_encoder()
            status = [self._span(_STATUS, 4)] if faults else []
            for word in status:
                encoder.clear_buffer(word.buffer)
            if profile is None:
                encode(encoder.begin_compute_pass(), commands)
            else:
                for number, command in enumerate(commands):
                    encode(profile.begin_pass(encoder, number), [command])
            times = profile.resolve(encoder, len(commands)) if profile else []
            self._adapter.traffic.dispatches += len(commands)
        found = self._workspace.readback.finish(encoder, [*spans, *times, *status])
        if faults and (fault := found.pop().view(u32).item()):
            raise fresh(faults[-fault])
        if profile:
            self._seconds += profile.add(commands, found[len(spans) :], self._sizes)
        return found[: len(spans)]

    def _span(self, home: Home, nbytes: int) -> Span:
        return Span(self._workspace.buffers.find(home, nbytes, self._kept), nbytes)
