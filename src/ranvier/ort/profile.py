"""A session's profile, in the trace format that ONNX Runtime writes and Chrome shows."""

from __future__ import annotations

import os
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ranvier.graph.forks import unforked
from ranvier.graph.origin import Origin
from ranvier.model import internals
from ranvier.ort.errors import Fail
from ranvier.ort.hardware import CPU
from ranvier.runtime.execution import Execution

_MOST_EVENTS = 1_000_000


class Profile:
    """A kernel may serve several operators. Its event is named after the first, and lists all."""

    def __init__(self, prefix: str) -> None:
        self.start_ns, self._origin = time.time_ns(), time.perf_counter()
        milliseconds = self.start_ns // 10**6 % 1000
        name = f"{prefix}_{time.strftime('%Y-%m-%d_%H-%M-%S')}_{milliseconds:03}.json"
        self._name, self._path = name, os.path.abspath(name)
        self._events: list[dict[str, Any]] | None = []

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self._add("Session", name, started, time.perf_counter() - started, {})

    @contextmanager
    def run_of(self, execution: Execution) -> Iterator[None]:
        """Kernels keep only their totals, so their events are laid end to end."""
        before = _seconds_by_kernel(execution)
        with self.phase("model_run"):
            started = time.perf_counter()
            yield
        for (kernel, origins), total in _seconds_by_kernel(execution).items():
            if (seconds := total - before[kernel, origins]) > 0:
                self._add_kernel(kernel, [o for o in origins if o.operator], started, seconds)
                started += seconds

    def end(self) -> str:
        """Write the file, once, and give its name."""
        with unforked:
            import json

        events, self._events = self._events, None
        if events is None:
            return ""
        try:
            with open(self._path, "w", encoding="utf-8") as file:
                file.write("[\n" + ",\n".join(map(json.dumps, events)) + "\n]\n")
        except OSError as error:
            cause = f"the profile cannot be written: {error.strerror}"
            raise Fail(cause, where=self._path, remedy="change profile_file_prefix") from error
        return self._name

    def _add_kernel(self, kernel: str, origins: list[Origin], start: float, seconds: float) -> None:
        names = [origin.label or f"{origin.operator}_{origin.position}" for origin in origins]
        details = {
            "op_name": origins[0].operator if origins else kernel,
            "node_index": str(origins[0].position if origins else -1),
            "provider": CPU,
            "kernel": kernel,
            "nodes": names,
        }
        self._add("Node", f"{names[0] if names else kernel}_kernel_time", start, seconds, details)

    def _add(self, kind: str, name: str, start: float, seconds: float, details: object) -> None:
        if (events := self._events) is not None and len(events) < _MOST_EVENTS:
            where = {"cat": kind, "pid": os.getpid(), "tid": threading.get_native_id()}
            when = {"dur": round(seconds * 1e6), "ts": round((start - self._origin) * 1e6)}
            events.append(where | when | {"ph": "X", "name": name, "args": details})


def _seconds_by_kernel(execution: Execution) -> dict[tuple[str, tuple[Origin, ...]], float]:
    totals: dict[tuple[str, tuple[Origin, ...]], float] = defaultdict(float)
    for _, sample in internals.samples(execution):
        if sample.unit == "seconds":
            totals[sample.kernel, sample.origins] += sample.cost
    return totals
