"""Multiply instructions. Each owns the shape of its tile, its packing and its accumulators.

`Dot` multiplies one row of the input, repeated in every lane, by a vector of weights. An
instruction of another shape, such as one that takes two rows at once, is a subclass.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from ranvier.backends.llvm.codegen.kernel import Kernel
from ranvier.backends.llvm.codegen.values import Ptr, Vec
from ranvier.graph import dims
from ranvier.graph.dims import Dim
from ranvier.graph.types import Array, DType, i32, u64
from ranvier.ops.tensor import Tensor


@dataclass(frozen=True)
class Dot:
    """A multiply-accumulate that adds `group` neighbouring products into each lane of the sums."""

    inputs: DType
    weights: DType
    sums: DType
    group: int = 1
    # Registers that it needs besides its operands.
    temporaries: int = 0
    # Narrower than the type's own, if larger weights could saturate a partial sum.
    weight_range: tuple[int, int] | None = None
    # Whether subnormal floats may count as zero.
    flushes: bool = False

    @property
    def is_slow_to_sum(self) -> bool:
        """Whether one instruction multiplies and adds, so that the next waits for all of it."""
        return self.sums.kind == "f" or (self.group > 1 and not self.temporaries)

    def registers(self, rows: int, vectors: int) -> int:
        """What a tile takes: its sums, the side that waits, and one of the side that streams."""
        return rows * vectors + min(rows, vectors) + 1 + self.temporaries

    def step_cycles(self, rows: int, vectors: int) -> float:
        # Two products or two loads issue in a cycle, and a float sum waits four for the last.
        products, loads = rows * vectors, rows + vectors
        latency = 4.4 if self.is_slow_to_sum and products > 4 else 0
        return max(products / 2, loads * 0.55, latency) + 0.1 * vectors + 0.25

    def steps_per_load(self, k: Kernel) -> int:
        """How many steps `read` serves with one load of each row."""
        return k.target.steps_per_load

    def packed(self, weights: Tensor, width: int) -> Tensor:
        """(..., runs, run, columns) as (..., panels, runs, steps, width * group)."""
        *leading, runs, run, columns = weights.shape
        steps, panels = dims.ceil_divide(run, self.group), dims.ceil_divide(columns, width)
        untouched: list[tuple[Dim, Dim]] = [(0, 0)] * (len(leading) + 1)
        filling = (0, steps * self.group - run), (0, panels * width - columns)
        whole = weights.pad([*untouched, *filling])
        split = whole.reshape(*leading, runs, steps, self.group, panels, width)
        run_axis, step, member, panel, column = range(len(leading), split.rank)
        ordered = split.transpose(*range(len(leading)), panel, run_axis, step, column, member)
        return ordered.reshape(*leading, panels, runs, steps, width * self.group)

    def read(self, rows: Sequence[Ptr], lanes: int, steps: int) -> list[Iterator[Vec]]:
        """The input's operands for this many steps, each emitted only as it is asked for."""
        return [row.k.target.repeat_groups(row, self.group, lanes, steps) for row in rows]

    def accumulators(self, start: Sequence[Vec], rows: int) -> Accumulators:
        return Accumulators(start, rows)


class Accumulators:
    """A tile of sums in registers. Every row begins as the vectors of `start`."""

    def __init__(self, start: Sequence[Vec], rows: int) -> None:
        self._target, self._vectors = start[0].k.target, len(start)
        self._rows = [[vector.k.variable(vector) for vector in start] for _ in range(rows)]
        self.registers = [total for row in self._rows for total in row]

    def step(self, inputs: Sequence[Iterator[Vec]], weights: Callable[[int], Vec]) -> None:
        """Multiply the next of what `Dot.read` gave by each vector of weights."""
        target = self._target
        # One side waits in registers while the other streams past: the shorter, or else the rows
        # if they are there already.
        if self._vectors <= len(self._rows) and target.steps_per_load == 1:
            held = [weights(v) for v in range(self._vectors)]
            for row, totals in zip(inputs, self._rows, strict=True):
                x = next(row)
                for total, w in zip(totals, held, strict=True):
                    total.value = target.dot(total.value, x, w)
        else:
            held = [next(row) for row in inputs]
            for v in range(self._vectors):
                w = weights(v)
                for totals, x in zip(self._rows, held, strict=True):
                    totals[v].value = target.dot(totals[v].value, x, w)

    def total(self, row: int, vector: int) -> Vec:
        return self._rows[row][vector].value


@dataclass(frozen=True)
class CrossedDot(Dot):
    """Four products of 16-bit integers from one instruction that multiplies pairs (Winograd, 1968).

    For pairs of inputs `a, b` and of weights `w, x`, it adds `(a + x) * (b + w)`. That is too much
    by `a * b`, which is the same for a whole row, and by `w * x`, the same for a whole column.
    """

    lanes: int = field(kw_only=True)

    def registers(self, rows: int, vectors: int) -> int:
        # Both halves of the weights wait, and a row's halves have two sums with them.
        return (rows + 2) * vectors + 4

    def step_cycles(self, rows: int, vectors: int) -> float:
        return max(rows * vectors, 1.1 * (rows + vectors)) + 0.2 * vectors + 0.25

    def packed(self, weights: Tensor, width: int) -> Tensor:
        """Each vector of columns has their first pairs, and then their second."""
        plain = super().packed(weights, width)
        pairs = plain.reshape(-1, self.lanes, 2, 2)
        return pairs.transpose(0, 2, 1, 3).reshape(*plain.shape)

    def read(self, rows: Sequence[Ptr], lanes: int, steps: int) -> list[Iterator[Vec]]:
        return [row.k.target.repeat_groups(row, 2, lanes, 2 * steps) for row in rows]

    def accumulators(self, start: Sequence[Vec], rows: int) -> Accumulators:
        return _CrossedAccumulators(start, rows)

    @staticmethod
    def partners(inputs: Vec) -> Vec:
        """The second pair of each group in the place of the first, and zeros in its own."""
        return (inputs.bitcast(u64) >> 32).bitcast(inputs.dtype)

    @staticmethod
    def surplus_of_columns(weights: Array) -> Array:
        """For (depth, columns), where the depth is of whole groups. It wraps as the sums do."""
        groups = weights.reshape(-1, 2, 2, weights.shape[1])
        return np.asarray(np.einsum("gmc,gmc->c", groups[:, 0], groups[:, 1], dtype=i32))


class _CrossedAccumulators(Accumulators):
    def step(self, inputs: Sequence[Iterator[Vec]], weights: Callable[[int], Vec]) -> None:
        held = [weights(v) for v in range(self._vectors)]
        held_pairs = [w.split(w.lanes // 2) for w in held]
        for row, totals in zip(inputs, self._rows, strict=True):
            a, b = next(row), next(row)
            for total, (w, x) in zip(totals, held_pairs, strict=True):
                total.value = self._target.dot(total.value, a + x, b + w)
