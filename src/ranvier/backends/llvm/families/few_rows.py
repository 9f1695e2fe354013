"""The sums of a matrix product that turns out, as it runs, to have no more rows than one tile.

Such a product waits for its weights, which it reads once. The registers that more rows would have
used take several panels side by side, and memory delivers more from several places than from one.
Each sum still adds its terms in the order that a full tile does, so a row's bits do not depend on
how many rows there are. These kernels know no size and no epilogue, so all layers share them.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from ranvier.backends.llvm.body import Body
from ranvier.backends.llvm.codegen import narrow_floats
from ranvier.backends.llvm.codegen.dots import Dot
from ranvier.backends.llvm.codegen.kernel import Kernel
from ranvier.backends.llvm.codegen.values import Ptr, Vec
from ranvier.backends.llvm.families.sums import LongSums
from ranvier.backends.llvm.family import Family
from ranvier.backends.llvm.loops import sweep
from ranvier.graph import dims
from ranvier.graph.dims import Dim
from ranvier.graph.limits import MAX_TENSOR_BYTES
from ranvier.graph.types import DType

MOST_PANELS = 4
_STEPS, _STEP_PITCH = (dims.symbol(name, 0, MAX_TENSOR_BYTES) for name in ("steps", "step_pitch"))
_SUMS_SLOT, _FIRST_PANEL_SLOT = 1, 2
_FIRST_ROW_SLOT = _FIRST_PANEL_SLOT + MOST_PANELS


def load_weights(dot: Dot, stored: DType, start: Ptr, lanes: int, vector: int) -> Vec:
    """One vector of a step's weights, which may be stored narrower than they are multiplied."""
    size = lanes * dot.group
    loaded = (start + vector * size).load(size)
    if narrow_floats.is_narrow(stored):
        return narrow_floats.widen(loaded, stored)
    return loaded.cast(dot.weights)


@dataclass(frozen=True)
class FewRows(Family):
    """Every row of the sums starts from what the first holds. They have room for `MOST_PANELS`."""

    dot: Dot
    stored: DType
    lanes: int
    rows: int
    vectors: int
    panels: int
    steps: Dim = _STEPS
    step_pitch: Dim = _STEP_PITCH

    def emit(self, body: Body) -> None:
        k, dot, vectors = body.k, self.dot, range(self.panels * self.vectors)
        results, pitch = body.pointer(_SUMS_SLOT, dot.sums), MOST_PANELS * self.vectors * self.lanes
        inputs = [body.pointer(_FIRST_ROW_SLOT + row, dot.inputs) for row in range(self.rows)]
        panels = [body.pointer(_FIRST_PANEL_SLOT + i, self.stored) for i in range(self.panels)]

        def weights(step: Dim, vector: int) -> Vec:
            panel, within = divmod(vector, self.vectors)
            start = panels[panel] + step * self.step_pitch
            return load_weights(dot, self.stored, start, self.lanes, within)

        start = [(results + v * self.lanes).load(self.lanes) for v in vectors]
        sums = dot.accumulators(start, self.rows)
        long_sums = LongSums(sums.registers, self.steps)
        with long_sums.blocks(self.steps) as (block, length):
            for done, count in sweep(k, length, dot.steps_per_load(k)):
                first = block + done
                rows = dot.read([x + first * dot.group for x in inputs], self.lanes, count)
                for step in range(count):
                    sums.step(rows, partial(weights, first + step))
        long_sums.finish()
        for row in range(self.rows):
            for v in vectors:
                (results + (row * pitch + v * self.lanes)).store(sums.total(row, v))


def few_rows_kernels(
    dot: Dot, stored: DType, lanes: int, heights: Sequence[int], vectors: int, registers: int
) -> tuple[FewRows, ...]:
    """For each height, the kernel that takes as many panels as the registers allow."""

    def panels(height: int) -> int:
        counts = range(MOST_PANELS, 1, -1)
        return next((n for n in counts if dot.registers(height, n * vectors) <= registers), 1)

    return tuple(FewRows(dot, stored, lanes, n, vectors, panels(n)) for n in heights)


class FewRowsCall:
    """Calls the lowest of the kernels, which are in rising order, that has `rows` rows."""

    def __init__(
        self, k: Kernel, kernels: Sequence[FewRows], rows: Dim, steps: Dim, step_pitch: Dim
    ) -> None:
        *lower, tallest = kernels
        self.height, self.pitch = tallest.rows, MOST_PANELS * tallest.vectors * tallest.lanes
        self.sums = k.stack(tallest.dot.sums, self.height * self.pitch)
        sizes = {str(_STEPS): steps, str(_STEP_PITCH): step_pitch}
        self._words = k.stack(k.word, len(sizes) + _FIRST_ROW_SLOT + self.height) + len(sizes)
        for position, name in enumerate(tallest.symbols):
            (self._words + (-1 - position)).store(k.index(sizes[name]))
        (self._words + _SUMS_SLOT).store_pointer(self.sums)
        function, panels = k.function(tallest.name).as_word(), k.index(tallest.panels)
        for kernel in reversed(lower):
            fits = k.holds(rows <= kernel.rows)
            function = fits.select(k.function(kernel.name).as_word(), function)
            panels = fits.select(k.index(kernel.panels), panels)
        self._function, self.panels = k.pointer(function), k.symbol(panels, 1, MOST_PANELS)

    def set_row(self, number: Dim, start: Ptr) -> None:
        (self._words + (_FIRST_ROW_SLOT + number)).store_pointer(start)

    def set_panel(self, number: Dim, start: Ptr) -> None:
        (self._words + (_FIRST_PANEL_SLOT + number)).store_pointer(start)

    def run(self) -> None:
        self._words.k.call(self._function, self._words, 0, 1, 0)
