"""Describes a memory by the roles that it will have."""

from __future__ import annotations

import math
from dataclasses import replace

from ranvier.formats.nnapi import operands
from ranvier.formats.nnapi.network import Operand
from ranvier.graph.errors import Error, InputError, StateError
from ranvier.graph.types import u8
from ranvier.nnapi.library.compilations import Compilation
from ranvier.nnapi.library.edges import Edge
from ranvier.nnapi.library.memories import Memory, merged
from ranvier.nnapi.library.pointers import Handle
from ranvier.runtime.memory import zeros


class MemoryDesc(Handle):
    def __init__(self) -> None:
        self._roles: list[Edge] = []
        self._extents: tuple[int, ...] = ()
        self._is_finished = False

    def add_input_role(self, compilation: Compilation, index: int, frequency: float) -> None:
        self._expect_open()
        self._add(compilation.input(index), frequency)

    def add_output_role(self, compilation: Compilation, index: int, frequency: float) -> None:
        self._expect_open()
        self._add(compilation.output(index), frequency)

    def set_dimensions(self, extents: tuple[int, ...]) -> None:
        self._expect_open()
        if self._roles:
            self._shaped(self._roles[0].operand, extents)
        self._extents = merged(self._extents, extents)

    def finish(self) -> None:
        self._expect_open()
        if not self._roles:
            raise InputError("the descriptor has no role")
        self._is_finished = True

    def allocate(self) -> Memory:
        if not self._is_finished:
            raise StateError("the descriptor is not finished")
        operand = self._shaped(self._roles[0].operand, ())
        if operand.rank is None or 0 in operand.extents:
            raise Error(f"the size of {operand} is not known", remedy="set its dimensions")
        contents = zeros([math.prod(operand.extents) * operand.dtype.itemsize], u8)
        return Memory(contents, operand, self._roles)

    def _add(self, role: Edge, frequency: float) -> None:
        if role in self._roles:
            raise InputError("the descriptor has this role already")
        if not 0 < frequency <= 1:
            raise InputError(f"a frequency is above 0 and at most 1, not {frequency:g}")
        operand, first = role.operand, (self._roles or [role])[0].operand
        if not first.admits(operand) or first.scale != operand.scale:
            raise InputError(f"this role is {operand}, but the first is {first}")
        self._extents = self._shaped(operand, operand.extents).extents
        self._roles.append(role)

    def _shaped(self, operand: Operand, extents: tuple[int, ...]) -> Operand:
        extents = merged(self._extents, extents)
        operands.declare(operand.type, extents, operand.scale, operand.zero_point)
        return replace(operand, extents=extents)

    def _expect_open(self) -> None:
        if self._is_finished:
            raise StateError("the descriptor is finished")
