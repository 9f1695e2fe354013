"""Tensors that stay on the GPU, and the way back from it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from ranvier.devices.gpu.adapter import READBACK, Adapter, driver_errors
from ranvier.graph.types import Array, DType, u8

# The host keeps a copy of a tensor this small, such as a cache's length, and so need not ask.
MOST_MIRRORED_BYTES = 64


class Span(NamedTuple):
    """The first bytes of a buffer."""

    buffer: Any
    nbytes: int


class Readback:
    """Submits commands, and waits for what they leave in some buffers."""

    def __init__(self, adapter: Adapter) -> None:
        self._adapter = adapter
        self._staging: Any = None

    def finish(self, encoder: Any, spans: Sequence[Span]) -> list[Array]:
        adapter, starts = self._adapter, [0]
        for span in spans:
            starts.append(starts[-1] + -(-span.nbytes // 8) * 8)
        total = max(starts[-1], 8)
        # A wait that is interrupted leaves the buffer half mapped, and then it is dropped.
        staging, self._staging = self._staging, None
        with adapter.using():
            if staging is None or staging.size < total:
                staging = adapter.buffer(total, READBACK)
            for span, start, end in zip(spans, starts, starts[1:], strict=False):
                if span.nbytes:
                    encoder.copy_buffer_to_buffer(span.buffer, 0, staging, start, end - start)
            adapter.queue.submit([encoder.finish()])
        with driver_errors():
            # The plain mode would make a second, empty submission first.
            mapping = staging.map_async("READ_NOSYNC", 0, total)
            waiting = perf_counter()
            mapping.sync_wait()
            waited = perf_counter() - waiting
            contents = np.frombuffer(staging.read_mapped(0, total), u8)
            staging.unmap()
        self._staging = staging
        adapter.traffic.submissions += 1
        adapter.traffic.waited_seconds += waited
        adapter.traffic.downloaded_bytes += sum(span.nbytes for span in spans)
        return [contents[start:][: span.nbytes] for span, start in zip(spans, starts, strict=False)]


class Kept:
    """State in a buffer that the host cannot address."""

    device = "gpu"

    def __init__(self, adapter: Adapter, shape: tuple[int, ...], dtype: DType) -> None:
        self._adapter, self.shape, self.dtype = adapter, shape, dtype
        self.nbytes = math.prod(shape) * dtype.itemsize
        self.mirror: Array | None = None
        with adapter.using():
            self.buffer = adapter.buffer(self.nbytes)

    def read(self) -> Array:
        if self.mirror is not None:
            return self.mirror
        with self._adapter.using():
            encoder = self._adapter.device.create_command_encoder()
        (contents,) = Readback(self._adapter).finish(encoder, [Span(self.buffer, self.nbytes)])
        return contents.view(self.dtype).reshape(self.shape)

    def write(self, contents: Array) -> None:
        with self._adapter.using():
            self._adapter.write(self.buffer, contents)
        self.mirror = contents.copy() if self.nbytes <= MOST_MIRRORED_BYTES else None
