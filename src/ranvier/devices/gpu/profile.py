"""Times each dispatch by the adapter's own clock."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ranvier.devices.gpu.adapter import TIMES, Adapter
from ranvier.devices.gpu.buffers import Span
from ranvier.devices.gpu.commands import Command, evaluate
from ranvier.devices.protocol import Sample
from ranvier.graph.types import Array, i64

# A set holds at most 4,096 timestamps.
_PER_SET = 2048


class Profile:
    """An adapter without timestamps has its dispatches counted instead."""

    def __init__(self, adapter: Adapter) -> None:
        self._adapter = adapter
        self._sets: list[tuple[Any, Any]] = []
        self.samples: dict[int, Sample] = {}

    def begin_pass(self, encoder: Any, number: int) -> Any:
        """Timestamps are taken only at the ends of a pass, so each dispatch has its own."""
        adapter, first = self._adapter, 2 * (number % _PER_SET)
        if not adapter.has_timestamps:
            return encoder.begin_compute_pass()
        if number // _PER_SET == len(self._sets):
            queries = adapter.device.create_query_set(type="timestamp", count=2 * _PER_SET)
            self._sets.append((adapter.own(queries), adapter.buffer(16 * _PER_SET, TIMES)))
        writes = {
            "query_set": self._sets[number // _PER_SET][0],
            "beginning_of_pass_write_index": first,
            "end_of_pass_write_index": first + 1,
        }
        return encoder.begin_compute_pass(timestamp_writes=writes)

    def resolve(self, encoder: Any, count: int) -> list[Span]:
        """Where the times of so many dispatches will be."""
        spans = []
        for (queries, buffer), first in zip(self._sets, range(0, count, _PER_SET), strict=False):
            stamps = 2 * min(count - first, _PER_SET)
            encoder.resolve_query_set(queries, 0, stamps, buffer, 0)
            spans.append(Span(buffer, 8 * stamps))
        return spans

    def add(
        self, commands: Sequence[Command], times: Sequence[Array], sizes: Mapping[str, int]
    ) -> float:
        """Gives the seconds that they took together, or zero if that is not known."""
        costs, unit = np.ones(len(commands)), "dispatches"
        if times:
            stamps = np.concatenate(times).view(i64)
            ticks = np.maximum(stamps[1::2] - stamps[::2], 0)
            costs, unit = ticks * self._adapter.seconds_per_tick(), "seconds"
        for command, cost in zip(commands, costs.tolist(), strict=True):
            dispatch = command.dispatch
            first = Sample(dispatch.family, dispatch.origins, 0, 0.0, unit)
            before = self.samples.get(id(dispatch), first)
            self.samples[id(dispatch)] = before._replace(
                executions=before.executions + 1,
                cost=before.cost + cost,
                multiply_accumulates=evaluate(dispatch.multiply_accumulates, sizes),
                bytes_moved=evaluate(dispatch.bytes_moved, sizes),
            )
        return float(costs.sum()) if times else 0.0
