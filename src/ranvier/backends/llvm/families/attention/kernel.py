"""Deals attention out in units of work, and chooses the way for each as it runs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ranvier import ops
from ranvier.backends.llvm.body import Body
from ranvier.backends.llvm.codegen.target import Target
from ranvier.backends.llvm.families.attention.problem import Problem, Rows
from ranvier.backends.llvm.families.attention.single import Single
from ranvier.backends.llvm.families.attention.tiles import Tiles, tile_height
from ranvier.backends.llvm.family import Family
from ranvier.backends.llvm.loops import unflatten
from ranvier.graph import dims
from ranvier.graph.dims import Dim, Shape
from ranvier.graph.ir import Node
from ranvier.graph.types import f32
from ranvier.schedule.expression import Access, Expression

# A tile takes as long however few of its rows are filled: about as long as this share of them.
_SINGLE_SHARE = 5
_WIDEST_HEAD = 512


def takes(node: Node[ops.Attention]) -> bool:
    """Whether the kernel can do this one. A head's sums must fit on the stack."""
    (_, _, heads, width), (_, shared, _, depth) = node.output.shape, node.inputs[1].shape
    fixed = dims.static_shape((heads // shared, depth, width))
    if fixed is None or node.output.dtype != f32:
        return False
    return min(fixed) >= 1 and max(fixed[1:]) <= _WIDEST_HEAD


@dataclass(frozen=True)
class AttentionKernel(Family):
    """A unit of work is `height` queries, in all the heads that share one of the keys'."""

    problem: Problem
    height: int

    @classmethod
    def over(
        cls,
        target: Target,
        node: Node[ops.Attention],
        operands: Sequence[Access],
        epilogue: Expression,
    ) -> AttentionKernel:
        batch, queries, heads, width = node.output.shape
        _, shared, keys, depth = node.inputs[1].shape
        fixed = dims.static_shape((heads // shared, depth, width))
        assert fixed is not None
        given = node.op.named(operands)
        problem = Problem(node.op, given, epilogue, batch, shared, queries, keys, *fixed)
        return cls(problem, tile_height(target))

    @property
    def units(self) -> Shape:
        problem = self.problem
        return problem.batch, problem.shared_heads, dims.ceil_divide(problem.queries, self.height)

    @property
    def work(self) -> Dim:
        return dims.product(self.units)

    def emit(self, body: Body) -> None:
        k, problem, tiles = body.k, self.problem, self.units[2]
        fewest = self.height // _SINGLE_SHARE + 1
        with k.loop(body.begin, body.end, runs=True) as unit:
            item, shared_head, turn = map(k.let, unflatten(unit, self.units))
            # Later queries see more keys. Taking both ends in turn gives threads equal shares.
            tile = turn // 2 + turn % 2 * (tiles - 1 - turn // 2 * 2)
            first = k.let(tile * self.height)
            count = k.let(dims.minimum(problem.queries - first, self.height), 1, self.height)
            rows = Rows(body, problem, item, shared_head)
            is_done = k.variable(k.holds(False))
            if (problem.queries >= fewest) is not False:
                with k.when(count >= fewest):
                    is_done.value = Tiles(rows, first, count, self.height).run()
            with k.when(~is_done.value), k.loop(first, first + count, runs=True) as query:
                Single(rows, query).run()
