"""Pools as two passes over a few lines at a time: down the window, and then across it.

That takes the sum of the window's sides in place of their product, and needs no padded copy of the
image: only the lines between the passes have a border. With one channel, vectors lie along a line.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable
from dataclasses import dataclass

from ranvier import ops
from ranvier.backends.llvm import arithmetic
from ranvier.backends.llvm.body import Body
from ranvier.backends.llvm.codegen.values import Ptr, Vec
from ranvier.backends.llvm.family import Family
from ranvier.backends.llvm.loops import cover, unflatten
from ranvier.graph import dims
from ranvier.graph.dims import Dim, Shape
from ranvier.graph.facts import Facts
from ranvier.graph.types import DType, TensorType
from ranvier.ops.reduction import identity
from ranvier.schedule.arena import ALIGNMENT
from ranvier.schedule.expression import Expression
from ranvier.schedule.views import MachineOp

# A load that straddles recent stores would wait for them, so several lines go between the passes.
_MOST_LINES = 16
_BYTES_OF_LINES = 8192
_LANES_OF_OPEN_LINES = 16


@dataclass(frozen=True)
class TwoPassPool(MachineOp):
    pool: ops.Pool2d

    def infer(self, facts: Facts, x: TensorType) -> TensorType:
        return self.pool.infer(facts, x)


@dataclass(frozen=True)
class SeparablePool(Family):
    """The image is dense, in slot 1. Its channels are fixed."""

    op: ops.Pool2d
    dtype: DType
    image: Shape
    result: Shape
    epilogue: Expression
    scratch_slot: int

    @property
    def work(self) -> Dim:
        return self.result[0] * self.result[1]

    @property
    def scratch(self) -> Dim:
        """The lines, and one more that stands for those above and below the image."""
        return (self._lines + 1) * self._pitch * self.dtype.itemsize

    @property
    def _pitch(self) -> Dim:
        """A strided load may run a step past the border."""
        _, _, width, channels = self.image
        length = (width + sum(self.op.window.padding[1]) + self.op.window.stride[1]) * channels
        return dims.ceil_divide(length, ALIGNMENT) * ALIGNMENT

    @property
    def _lines(self) -> Dim:
        fitting = dims.floor_divide(_BYTES_OF_LINES // self.dtype.itemsize, self._pitch)
        return dims.minimum(dims.maximum(fitting, 1), _MOST_LINES)

    def emit(self, body: Body) -> None:
        k, lanes = body.k, body.k.target.lanes(self.dtype)
        lines = body.scratch(self.scratch_slot, self.scratch).of(self.dtype)
        if self.op.window.padding != ops.Window().padding:
            fill = k.constant(identity(self.op.combine, self.dtype), self.dtype, lanes)
            with k.loop(0, self.scratch // self.dtype.itemsize, lanes) as start:
                (lines + start).store(fill)
        with k.loop(body.begin, body.end, self._lines, runs=True) as first:
            count = k.let(dims.minimum(body.end - first, self._lines))
            for one_pass in (self._down, self._across):
                with k.loop(0, count, runs=True) as number:
                    image, row = map(k.let, unflatten(first + number, self.result[:2]))
                    one_pass(body, image, row, lines, number)

    def _down(self, body: Body, image: Dim, row: Dim, lines: Ptr, number: Dim) -> None:
        k, (_, height, width, channels), window = body.k, self.image, self.op.window
        length, ((top, _), (left, _)) = width * channels, window.padding
        outside, taps = lines + self._lines * self._pitch, []
        for tap in range(self.op.size[0]):
            source = row * window.stride[0] + tap * window.dilation[0] - top
            start = body.pointer(1, self.dtype) + (image * height + source) * length
            if window.padding[0] != (0, 0):
                is_inside = k.holds(source >= 0) & k.holds(source < height)
                start = k.pointer(is_inside.select(start.as_word(), outside.as_word())).of(
                    self.dtype
                )
            taps.append(start)
        line = lines + (number * self._pitch + left * channels)
        for place, lanes in cover(k, 0, length, length, self._lanes(body, length)):
            (line + place).store(self._combined((tap + place).load(lanes) for tap in taps))

    def _across(self, body: Body, image: Dim, row: Dim, lines: Ptr, number: Dim) -> None:
        k, (_, _, width, channels) = body.k, self.result
        line, step = lines + number * self._pitch, self.op.window.stride[1]
        taps = [
            line + tap * self.op.window.dilation[1] * channels for tap in range(self.op.size[1])
        ]
        if channels == 1:
            for column, lanes in cover(k, 0, width, width, self._lanes(body, width)):
                # The pixels between the windows are dropped once, not from each tap.
                every = self._combined((tap + column * step).load(lanes * step) for tap in taps)
                pooled = every.shuffle(range(0, lanes * step, step))
                body.write(self.epilogue, [image, row, column, 0], 2, lanes, pooled)
            return
        with k.loop(0, width) as column:
            for channel, lanes in cover(k, 0, channels, channels, self._lanes(body, channels)):
                start = column * step * channels + channel
                pooled = self._combined((tap + start).load(lanes) for tap in taps)
                body.write(self.epilogue, [image, row, column, channel], 3, lanes, pooled)

    def _lanes(self, body: Body, extent: Dim) -> int:
        """A line that turns out to be shorter than a vector goes one element at a time."""
        fitting = extent if isinstance(extent, int) else _LANES_OF_OPEN_LINES
        return min(body.k.target.lanes(self.dtype), 1 << fitting.bit_length() - 1)

    def _combined(self, taps: Iterable[Vec]) -> Vec:
        return functools.reduce(functools.partial(arithmetic.combine, self.op.combine), taps)
