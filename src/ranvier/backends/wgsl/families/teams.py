"""Gives each item of work to a team of threads, which can pool what its members have found."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

from ranvier.backends.wgsl import arithmetic
from ranvier.backends.wgsl.builder import Shader, Val
from ranvier.graph import dims
from ranvier.graph.dims import Dim
from ranvier.graph.types import DType
from ranvier.ops.reduction import Combiner

_THREADS = 128
# WebGPU promises no more in a workgroup.
_MOST_MEMBERS = 256
# With fewer elements than this each, members would spend their time pooling.
_LEAST_SHARE = 4

Merge = Callable[[Sequence[Val], Sequence[Val]], Sequence[Val]]


def members_for(length: Dim, most: int = _MOST_MEMBERS) -> int:
    """A power of two."""
    return min(most, 1 << max(dims.typical(length) // _LEAST_SHARE, 1).bit_length() - 1)


class Team:
    """Neighbouring threads should read neighbouring memory. So they are members of one team if
    `is_close`, and otherwise of neighbouring teams.

    Spare threads must reach every barrier too. They repeat the last item, and are not `is_active`.
    """

    def __init__(self, family: str, items: Dim, members: int = 1, *, is_close: bool = True) -> None:
        self.members, self._threads = members, max(members, _THREADS)
        teams = self._threads // members
        self.shader = shader = Shader(family, self._threads, dims.ceil_divide(items, teams))
        self._spacing = 1 if is_close else teams
        self.member = shader.thread % members if is_close else shader.thread // teams
        team = shader.thread // members if is_close else shader.thread % teams
        item = shader.group * teams + team
        self.is_active, self.item = item < items, item.builtin("min", items - 1)

    def share(self, length: Dim) -> AbstractContextManager[Val]:
        """A loop over this member's part of a range."""
        return self.shader.loop(length, start=self.member, step=self.members)

    def leading(self) -> AbstractContextManager[None]:
        """A block that runs once for each item."""
        return self.shader.when(self.is_active & self.member.equals(0))

    def pool(self, own: Sequence[Val], merge: Merge) -> Sequence[Val]:
        """Gives every member the merger of all members' values, which is made in a fixed order."""
        shader, thread = self.shader, self.shader.thread
        if self.members == 1:
            return own
        arrays = [shader.shared(value.type, self._threads) for value in own]
        for cells, value in zip(arrays, own, strict=True):
            cells.at(thread).set(value)
        shader.barrier()
        with shader.loop(self.members.bit_length() - 1) as level:
            half = shader.constant(self.members // 2) >> level
            with shader.when(self.member < half):
                partner = thread + half * self._spacing
                halves = ([cells.at(i).get() for cells in arrays] for i in (thread, partner))
                for cells, value in zip(arrays, merge(*halves), strict=True):
                    cells.at(thread).set(value)
            shader.barrier()
        return [cells.at(thread - self.member * self._spacing).get() for cells in arrays]

    def total(self, own: Val, combine: Combiner, dtype: DType) -> Val:
        return self.pool([own], lambda a, b: [arithmetic.binary(combine, a[0], b[0], dtype)])[0]
