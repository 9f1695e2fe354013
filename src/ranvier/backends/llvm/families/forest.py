"""Walking decision trees, several at a time and without branches.

Which way a row goes cannot be predicted, so a step computes the next address instead of jumping.
That is a chain of loads, each waiting for the last, and walks side by side fill those waits. They
stay in scalar registers, because gathering a vector is no quicker than loading its lanes. The trees
are data, so their number and size have no say in how long compiling takes.
"""

from __future__ import annotations

import functools
import operator
from dataclasses import dataclass

from ranvier import ops
from ranvier.backends.llvm import arithmetic
from ranvier.backends.llvm.body import Body
from ranvier.backends.llvm.codegen.kernel import Variable
from ranvier.backends.llvm.codegen.values import Ptr, Vec
from ranvier.backends.llvm.family import Family
from ranvier.backends.llvm.loops import sweep
from ranvier.graph import dims
from ranvier.graph.dims import Dim
from ranvier.graph.types import DType, i32
from ranvier.ops.forest import NO_VOTE, PAIR_WORDS, Field, node_address

# As many as x86 has registers for. It is even, so that a group starts at a pair of roots.
_WALKS = 10
# A few trees serve a block of rows before the next few are fetched. Its keys stay in cache.
_BLOCK_BYTES = 1 << 17
_MOST_BLOCK_ROWS = 2048
_KEYS, _NODES, _DEPTHS, _VOTES, _STARTS, _RESULT = range(1, 7)


@dataclass(frozen=True)
class ForestWalk(Family):
    """The slots hold the operator's operands and its result. A leaf has `width` votes."""

    op: ops.Forest
    key: DType
    vote: DType
    rows: Dim
    columns: Dim
    trees: Dim
    width: Dim

    @property
    def work(self) -> Dim:
        return self.rows

    @property
    def granule(self) -> int:
        return _WALKS

    def emit(self, body: Body) -> None:
        k = body.k
        fitting = _BLOCK_BYTES // (dims.typical(self.columns) * self.key.itemsize)
        block = max(min(fitting, _MOST_BLOCK_ROWS) // _WALKS, 1) * _WALKS
        with k.loop(body.begin, body.end, block) as first:
            count = k.let(dims.minimum(body.end - first, block))
            self._clear(body, first, count)
            for tree, trees in sweep(k, self.trees, _WALKS):
                depths = [(body.pointer(_DEPTHS, i32) + (tree + i)).load() for i in range(trees)]
                depth = k.symbol(functools.reduce(Vec.maximum, depths))
                # Where trees are too few, further rows make up the number of walks.
                for row, rows in sweep(k, count, _WALKS // trees):
                    leaves = self._walk(body, first + row, rows, tree, trees, depth)
                    for i in range(rows):
                        self._vote(body, first + row + i, leaves[i * trees : (i + 1) * trees])

    def _clear(self, body: Body, first: Dim, count: Dim) -> None:
        k, targets = body.k, self.op.targets
        for start, lanes in sweep(k, count * targets, k.target.lanes(self.vote)):
            nothing = k.constant(NO_VOTE[self.op.combine], self.vote, lanes)
            (body.pointer(_RESULT, self.vote) + (first * targets + start)).store(nothing)

    def _walk(
        self, body: Body, row: Dim, rows: int, tree: Dim, trees: int, depth: Dim
    ) -> list[Dim]:
        """The leaves that each of the rows reaches in each of the trees. `tree` is even."""
        k, nodes = body.k, body.pointer(_NODES, self.key)
        # As a base of its own, the rows' address is not added again in each step.
        keys = Ptr(k, (body.pointer(_KEYS, self.key) + row * self.columns).llvm, self.key)
        roots = [k.index(tree * (PAIR_WORDS // 2) + node_address(i)) for i in range(trees)]
        walks = [(keys + i * self.columns, k.variable(root)) for i in range(rows) for root in roots]

        def read(at: Variable, field: Field) -> Vec:
            return (nodes + (k.symbol(at.value) + field.value)).load()

        def step() -> None:
            for own_keys, at in walks:
                key = (own_keys + k.symbol(read(at, Field.COLUMN))).load()
                is_over = read(at, Field.THRESHOLD) < key
                at.value = read(at, Field.ONWARD).cast(k.word) + is_over.cast(k.word)

        with k.loop(0, depth):
            step()
        with k.forever() as leave_if:
            shared = functools.reduce(operator.and_, (read(at, Field.THRESHOLD) for _, at in walks))
            leave_if((~shared).compare("==", 0))
            step()
            step()
        return [k.symbol(read(at, Field.LEAF)) for _, at in walks]

    def _vote(self, body: Body, row: Dim, leaves: list[Dim]) -> None:
        k, result = body.k, body.pointer(_RESULT, self.vote) + row * self.op.targets

        def add(targets: Ptr, voters: list[Dim]) -> None:
            for start, lanes in sweep(k, self.width, k.target.lanes(self.vote)):
                total = (targets + start).load(lanes)
                for leaf in voters:
                    votes = body.pointer(_VOTES, self.vote) + (leaf * self.width + start)
                    total = arithmetic.combine(self.op.combine, total, votes.load(lanes))
                (targets + start).store(total)

        if self.width == self.op.targets:
            add(result, leaves)
        else:
            for leaf in leaves:
                add(result + k.symbol((body.pointer(_STARTS, i32) + leaf).load()), [leaf])
