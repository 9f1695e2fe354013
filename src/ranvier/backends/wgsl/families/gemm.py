"""The two loop nests of a product: tiles in workgroup memory, and teams for a few rows."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise

from ranvier.backends.wgsl import arithmetic
from ranvier.backends.wgsl.builder import Cells, Kernel, Shader, Val, Variable
from ranvier.backends.wgsl.families.dots import Dot
from ranvier.backends.wgsl.families.factors import Fetch, Problem
from ranvier.backends.wgsl.families.teams import Team, members_for
from ranvier.backends.wgsl.memory import QUAD, Memory, is_multiple, unravel
from ranvier.backends.wgsl.operands import Slots
from ranvier.graph import dims

# Up to this many rows, a tile would be mostly idle, and reading the weights takes all the time.
_FEW_ROWS = 4
# A workgroup is this many threads high and at most as many wide. Each has 4 × 4 sums.
_SIDE = 16
_MOST_MEMBERS = 32


def gemm(slots: Slots, problem: Problem) -> list[Kernel]:
    """If the number of rows is open there are two kernels, and one of them gets no workgroups."""
    is_tall = dims.minimum(dims.maximum(problem.rows - _FEW_ROWS, 0), 1)
    chosen = [(_tiled, is_tall), (_few_rows, 1 - is_tall)]
    kernels = [(family(slots, problem), runs) for family, runs in chosen if runs != 0]
    return [kernel._replace(groups=kernel.groups * runs) for kernel, runs in kernels]


class _Row:
    """A quad of sums side by side."""

    def __init__(self, shader: Shader, dot: Dot) -> None:
        self._dot, zero = dot, arithmetic.number(shader, 0, dot.dtype)
        self._sums = [shader.variable(zero) for _ in range(QUAD)]
        self._inputs = shader.variable(zero) if dot.weight_zero_point else None

    def add(self, a: Val, columns: Sequence[Val]) -> None:
        for total, b in zip(self._sums, columns, strict=True):
            total.set(self._dot.add(total, a, b))
        if self._inputs is not None:
            self._inputs.set(self._dot.add(self._inputs, a, self._dot.filled(a.shader, 1)))

    def results(self) -> Sequence[Val]:
        if self._inputs is None:
            return self._sums
        excess = self._inputs * self._dot.weight_zero_point
        return [total - excess for total in self._sums]


class _Panel:
    """One operand's part of a tile: some quads of depth, for each of `length` rows or columns."""

    def __init__(self, shader: Shader, problem: Problem, length: int, threads: int) -> None:
        self._shader, self._problem, self._length, self._threads = shader, problem, length, threads
        self._quads = problem.dot.tile_quads
        self._cells: Cells = shader.shared(problem.dot.quad_type, length * self._quads)

    def duties(self, is_depth_last: bool) -> list[tuple[Val, Val]]:
        """The lines and quads that this thread loads. Neighbours load neighbouring memory."""
        starts = range(0, self._length * self._quads, self._threads)
        entries = [self._shader.thread + start for start in starts]
        if is_depth_last:
            return [(entry // self._quads, entry % self._quads) for entry in entries]
        return [(entry % self._length, entry // self._length) for entry in entries]

    def fill(self, line: Val, quad: Val, first: Val, fetch: Fetch) -> None:
        problem, wanted = self._problem, first + quad
        if is_multiple(problem.quads, self._quads):
            loaded = fetch(wanted)
        else:
            loaded = fetch(wanted.builtin("min", problem.quads - 1))
            loaded = loaded.where(wanted < problem.quads, problem.dot.filled(self._shader, 0))
        self._cell(line // QUAD, line % QUAD, quad).set(loaded)

    def read(self, owner: Val, quad: Val) -> list[Val]:
        return [self._cell(owner, owner.like(lane), quad).get() for lane in range(QUAD)]

    def _cell(self, owner: Val, lane: Val, quad: Val) -> Variable:
        # Neighbouring owners read neighbouring cells, which lie in different banks.
        return self._cells.at((quad * QUAD + lane) * (self._length // QUAD) + owner)


def _tiled(slots: Slots, problem: Problem) -> Kernel:
    across = next(n for n in (4, 8, _SIDE) if n == _SIDE or dims.typical(problem.columns) <= 4 * n)
    height, width, threads = _SIDE * QUAD, across * QUAD, _SIDE * across
    tiles = dims.ceil_divide(problem.rows, height), dims.ceil_divide(problem.columns, width)
    grid = dict(enumerate((problem.matrices, *tiles)))
    shader = Shader("gemm", threads, dims.product(grid.values()))
    memory, tile = slots.memory(shader), unravel(shader.group, grid)
    matrix, top, left = tile[0], tile[1] * height, tile[2] * width
    inputs, weights = (_Panel(shader, problem, length, threads) for length in (height, width))
    loads = []
    for line, quad in inputs.duties(is_depth_last=True):
        row = (top + line).builtin("min", problem.rows - 1)
        loads.append((inputs, line, quad, problem.left(memory, matrix, row)))
    for line, quad in weights.duties(problem.is_depth_last):
        column = (left + line).builtin("min", problem.columns - 1)
        loads.append((weights, line, quad, problem.right(memory, matrix, column)))

    y, x = shader.thread // across, shader.thread % across
    rows = [_Row(shader, problem.dot) for _ in range(QUAD)]
    with shader.loop(problem.quads, step=problem.dot.tile_quads) as first:
        for panel, line, quad, fetch in loads:
            panel.fill(line, quad, first, fetch)
        shader.barrier()
        with shader.loop(problem.dot.tile_quads) as quad:
            columns = weights.read(x, quad)
            for sums, a in zip(rows, inputs.read(y, quad), strict=True):
                sums.add(a, columns)
        shader.barrier()
    with _each(shader, [sums.results() for sums in rows]) as (number, results):
        row = top + y * QUAD + number
        with shader.when(row < problem.rows):
            _finish(memory, problem, matrix, row, left + x * QUAD, results)
    return shader.finish()


def _few_rows(slots: Slots, problem: Problem) -> Kernel:
    """A team has one row and a quad of columns, and its members share the depth."""
    grid = dict(
        enumerate((problem.matrices, problem.rows, dims.ceil_divide(problem.columns, QUAD)))
    )
    members = members_for(problem.quads, _MOST_MEMBERS)
    team = Team("gemv", dims.product(grid.values()), members, is_close=problem.is_depth_last)
    shader, memory, item = team.shader, slots.memory(team.shader), unravel(team.item, grid)
    matrix, row, first = item[0], item[1], item[2] * QUAD
    columns = [(first + lane).builtin("min", problem.columns - 1) for lane in range(QUAD)]
    weights = [problem.right(memory, matrix, column) for column in columns]
    inputs, sums = problem.left(memory, matrix, row), _Row(shader, problem.dot)
    with team.share(problem.quads) as quad:
        sums.add(inputs(quad), [fetch(quad) for fetch in weights])

    def add(a: Sequence[Val], b: Sequence[Val]) -> list[Val]:
        return [
            arithmetic.binary("add", *pair, problem.dot.dtype) for pair in zip(a, b, strict=True)
        ]

    results = team.pool(sums.results(), add)
    with team.leading():
        _finish(memory, problem, matrix, row, first, results)
    return shader.finish()


def _finish(
    memory: Memory, problem: Problem, matrix: Val, row: Val, first: Val, sums: Sequence[Val]
) -> None:
    shader = memory.shader
    if is_multiple(problem.columns, QUAD):
        with shader.when(first < problem.columns):
            problem.finish(memory, matrix, row, first, [*sums])
        return
    with _each(shader, [[total] for total in sums]) as (lane, one):
        column = first + lane
        with shader.when(column < problem.columns):
            problem.finish(memory, matrix, row, column, [*one])


@contextmanager
def _each(shader: Shader, items: Sequence[Sequence[Val]]) -> Iterator[tuple[Val, Sequence[Val]]]:
    """A loop over registers. They move up in turn, since an index would put them in memory."""
    queue = [[shader.variable(value) for value in item] for item in items]
    with shader.loop(len(items)) as number:
        yield number, queue[0]
        for earlier, later in pairwise(queue):
            for variable, value in zip(earlier, later, strict=True):
                variable.set(value)
