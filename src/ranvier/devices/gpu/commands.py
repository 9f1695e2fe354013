"""Turns a segment of a program, at some sizes, into the commands that run it."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cache, partial
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ranvier.backends.wgsl.emit import Dispatch, Home, Segment
from ranvier.backends.wgsl.steps import are_met
from ranvier.devices.gpu.adapter import UNIFORM, Adapter, Pipeline
from ranvier.graph import dims
from ranvier.graph.dims import Condition, Dim
from ranvier.graph.errors import DeviceError, Error
from ranvier.graph.types import Array, u32

T = TypeVar("T")
# Mesa's software driver silently ends all of a thread's loops after 65,535 trips.
_MOST_SOFTWARE_TRIPS = 65_000
_MOST_THREADS = (1 << 31) - 1
# State has two sides, and runs take them in turn.
_MOST_REMEMBERED = 2


class Command(NamedTuple):
    pipeline: Any
    bind_group: Any
    columns: int
    rows: int
    dispatch: Dispatch


class Recording(NamedTuple):
    sizes: dict[str, int]
    by_dispatch: list[Command | None]
    commands: list[Command]
    uniforms: Array


class Buffers:
    """One execution's buffers. They grow on demand, and each growth is a new `version`."""

    def __init__(self, adapter: Adapter, fixed: Mapping[Home, Any]) -> None:
        self._adapter, self._fixed, self.version = adapter, fixed, 0
        self._own: dict[tuple[str, int], Any] = {}

    def find(self, home: Home, nbytes: int, kept: Mapping[int, Any]) -> Any:
        """`kept` has the buffers of the edges that are on the device already."""
        if home.kind in ("weight", "constants"):
            return self._fixed[home]
        if home.kind == "edge" and home.number in kept:
            return kept[home.number]
        buffer = self._own.get(key := (home.kind, home.number))
        if buffer is None or buffer.size < nbytes:
            # Spare room keeps a size that creeps up, as in decoding, from growing at each run.
            roomy = 0 if buffer is None else min(buffer.size * 3 // 2, self._adapter.binding_bytes)
            buffer = self._own[key] = self._adapter.buffer(max(nbytes, roomy))
            self.version += 1
        return buffer


class Recorder:
    """Remembers its last recordings and bind groups, so a steady state makes none."""

    def __init__(
        self, adapter: Adapter, segment: Segment, pipelines: Sequence[Pipeline], buffers: Buffers
    ) -> None:
        self._adapter, self._segment, self._pipelines = adapter, segment, pipelines
        self._buffers, self._starts, step = buffers, [0], adapter.uniform_alignment // 4
        for dispatch in segment.dispatches:
            self._starts.append(self._starts[-1] + -(-len(dispatch.uniforms) // step) * step)
        self._uniforms = adapter.buffer(4 * self._starts[-1], UNIFORM)
        self._symbols = [dispatch.symbols for dispatch in segment.dispatches]
        self._written: Recording | None = None
        self._recordings: dict[Hashable, Recording] = {}
        self._groups: list[dict[Hashable, Any]] = [{} for _ in segment.dispatches]

    def commands(self, sizes: Mapping[str, int], kept: Mapping[int, Any]) -> list[Command]:
        """They are valid until this is called again."""
        version = None
        # A buffer that grows on the way is missing from the commands before.
        while version != self._buffers.version:
            version = self._buffers.version
            key = version, *kept.items()
            recording = self._recordings.get(key)
            if recording is None or recording.sizes != sizes:
                self._recordings.pop(key, None)
                recording = _remember(self._recordings, key, self._record(sizes, kept, recording))
        assert recording is not None
        if recording is not self._written:
            self._written = None
            self._adapter.write(self._uniforms, recording.uniforms)
            self._written = recording
        return recording.commands

    def _record(
        self, sizes: Mapping[str, int], kept: Mapping[int, Any], earlier: Recording | None
    ) -> Recording:
        """Of an earlier recording, only what the new sizes change is done again. As a decoder's
        cache fills, that is little but its attention."""
        for (condition, failure), conditions in self._segment.requirements:
            holds = condition.given(sizes) if isinstance(condition, Condition) else condition
            if holds is False and are_met(conditions, sizes):
                raise fresh(failure) if isinstance(failure, Error) else failure.violation(sizes)
        value = cache(partial(evaluate, sizes=sizes))
        by_dispatch: list[Command | None] = [None] * len(self._symbols)
        uniforms, stale = np.zeros(self._starts[-1], u32), [*range(len(by_dispatch))]
        if earlier is not None:
            by_dispatch, uniforms = [*earlier.by_dispatch], earlier.uniforms.copy()
            changed = {name for name, size in sizes.items() if earlier.sizes.get(name) != size}
            stale = [number for number in stale if self._symbols[number] & changed]
        for number in stale:
            by_dispatch[number] = command = self._command(number, sizes, value, kept)
            if command:
                words = [value(dim) & 0xFFFFFFFF for dim in command.dispatch.uniforms]
                uniforms[self._starts[number] :][: len(words)] = words
        return Recording(dict(sizes), by_dispatch, [*filter(None, by_dispatch)], uniforms)

    def _command(
        self,
        number: int,
        sizes: Mapping[str, int],
        value: Callable[[Dim], int],
        kept: Mapping[int, Any],
    ) -> Command | None:
        """None if the dispatch has nothing to do."""
        dispatch = self._segment.dispatches[number]
        is_taken = are_met(dispatch.conditions, sizes)
        if not is_taken or not value(dispatch.size) or not (groups := value(dispatch.groups)):
            return None
        buffers = tuple(
            self._buffers.find(home, value(home.nbytes), kept) for home in dispatch.homes
        )
        if _is_onto_itself(dispatch, buffers):
            return None
        self._check(dispatch, groups, value(dispatch.trips))
        rows = -(-groups // self._adapter.most_groups)
        handles = self._pipelines[number].handle, self._bind_group(number, buffers)
        return Command(*handles, -(-groups // rows), rows, dispatch)

    def _check(self, dispatch: Dispatch, groups: int, trips: int) -> None:
        if groups * dispatch.threads > _MOST_THREADS:
            raise DeviceError(f"a shader would need over {_MOST_THREADS:,} threads")
        if self._adapter.is_software and trips > _MOST_SOFTWARE_TRIPS:
            raise DeviceError(f"a shader would loop {trips:,} times, too often for this driver")

    def _bind_group(self, number: int, buffers: tuple[Any, ...]) -> Any:
        if (group := self._groups[number].get(buffers)) is not None:
            return group
        start, end = self._starts[number : number + 2]
        uniforms = {"buffer": self._uniforms, "offset": 4 * start, "size": 4 * (end - start)}
        group = self._adapter.bind_group(self._pipelines[number].layout, uniforms, buffers)
        return _remember(self._groups[number], buffers, group)


def evaluate(dim: Dim, sizes: Mapping[str, int]) -> int:
    value = dims.substitute(dim, sizes)
    assert isinstance(value, int), dim
    return value


def fresh(error: Error) -> Error:
    """A copy to raise, since an exception collects the frames that it passes through."""
    return type(error)(error.cause, where=error.where, remedy=error.remedy)


def _is_onto_itself(dispatch: Dispatch, buffers: Sequence[Any]) -> bool:
    """Only the copy that starts an update can be, where the update is in place."""
    return len(buffers) == 2 and buffers[0] is buffers[1] and dispatch.writes == (False, True)


def _remember(recent: dict[Hashable, T], key: Hashable, value: T) -> T:
    if len(recent) >= _MOST_REMEMBERED:
        del recent[next(iter(recent))]
    recent[key] = value
    return value
