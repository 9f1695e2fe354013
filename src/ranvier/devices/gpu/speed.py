"""Measures an adapter with our own shaders, for the estimates that split a model over devices."""

from __future__ import annotations

from collections.abc import Callable
from time import perf_counter
from typing import NamedTuple

import numpy as np

from ranvier import ops
from ranvier.devices.gpu.adapter import Adapter
from ranvier.devices.gpu.buffers import Kept
from ranvier.devices.gpu.executable import GpuExecutable
from ranvier.devices.protocol import Control
from ranvier.graph import dims
from ranvier.graph.builder import Builder
from ranvier.graph.ir import Node
from ranvier.graph.op import Op
from ranvier.graph.types import TensorType, f32
from ranvier.ops.tensor import Tensor

_WIDTH = 512
# The work grows until it takes this much longer than the least, or has the most rows.
_LONG_ENOUGH_SECONDS = 2e-3
_ROWS = 8, 64, 512, 4096, 16384
# What the host takes to encode one dispatch.
_DISPATCH_SECONDS = 5e-6


class Speed(NamedTuple):
    round_trip_seconds: float
    seconds_per_product: float
    seconds_per_byte: float
    seconds_per_transferred_byte: float

    def seconds(self, node: Node[Op]) -> float:
        written = sum(dims.typical(value.type.nbytes) for value in node.outputs)
        products = dims.typical(node.multiply_accumulates)
        dispatch = _DISPATCH_SECONDS if products else 0.0
        return dispatch + products * self.seconds_per_product + written * self.seconds_per_byte

    def transfer_seconds(self, nbytes: int) -> float:
        return self.round_trip_seconds / 2 + nbytes * self.seconds_per_transferred_byte


def measure(adapter: Adapter) -> Speed:
    weights = np.zeros((_WIDTH, _WIDTH), f32)
    copy, product = (
        _executable(adapter, compute)
        for compute in (Tensor.__neg__, lambda x: x.apply(ops.MatMul(), weights))
    )
    row_bytes = _WIDTH * f32.itemsize
    round_trip, transfer = _time_rows(copy, is_kept=False)
    return Speed(
        round_trip,
        _time_rows(product, is_kept=True)[1] / weights.size,
        _time_rows(copy, is_kept=True)[1] / row_bytes,
        transfer / (2 * row_bytes),
    )


def _executable(adapter: Adapter, compute: Callable[[Tensor], Tensor]) -> GpuExecutable:
    builder = Builder()
    rows = dims.symbol("rows", _ROWS[0], _ROWS[-1])
    x = Tensor(builder, builder.input(TensorType(f32, (rows, _WIDTH))))
    return GpuExecutable(adapter, builder.finish([compute(x).value]))


def _time_rows(executable: GpuExecutable, *, is_kept: bool) -> tuple[float, float]:
    """The seconds for the fewest rows, and for each row of many."""
    workspace, times = executable.workspace(Control()), []
    for rows in _ROWS:
        shape = rows, _WIDTH
        x, y = (
            Kept(executable.adapter, shape, f32) if is_kept else np.zeros(shape, f32) for _ in "xy"
        )
        call = workspace.bind([x], [y], {"rows": rows})
        times.append(min(_seconds(call.launch) for _ in range(3)))
        if times[-1] - times[0] > _LONG_ENOUGH_SECONDS:
            break
    return times[0], max(times[-1] - times[0], times[-1] / 10) / rows


def _seconds(launch: Callable[[], int]) -> float:
    started = perf_counter()
    launch()
    return perf_counter() - started
