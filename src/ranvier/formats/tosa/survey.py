"""Infers what can be inferred of a module, even one that lacks ranks or cannot run.

A core graph knows every rank. So the module is lowered with stand-ins: an unranked tensor is a
vector of unknown length, and what cannot be lowered has results of their declared types.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from typing import Any

from ranvier.formats.tosa.lowering import Lowering, Scope
from ranvier.formats.tosa.module import CONTROL_FLOW, VARIABLES, Entry, Extents, Name
from ranvier.formats.tosa.operators import RULES
from ranvier.formats.tosa.operators.table import TosaOperator, placeholder
from ranvier.formats.tosa.ranks import infer_ranks
from ranvier.graph import dims
from ranvier.graph.builder import Builder
from ranvier.graph.dims import Dim, Shape
from ranvier.graph.errors import DataError, ShapeError, UnsupportedError
from ranvier.graph.source import NeedsValues
from ranvier.graph.types import boolean
from ranvier.ops.tensor import Tensor


class _Invalid(Exception):
    """Carries a `ShapeError` out of a region, where it would wait for the region to run."""


class Survey(Lowering):
    """A lowering for the sake of shapes. Its graph can run only if `is_faithful`."""

    def __init__(self, entry: Entry, given: Sequence[Shape | None]) -> None:
        """An input that is given no shape has its declared one, or else what its users imply."""
        pairs = list(zip(entry.body.parameters, given, strict=True))
        known = {
            name: len(shape)
            for name, shape in pairs
            if shape is not None and name.type.element != "shape"
        }
        self._ranks = infer_ranks(entry, known)
        taken = set(dims.symbols_of(dim for shape in given for dim in shape or ()))
        shapes = [
            self._with_symbols(name, title, taken) if shape is None else shape
            for title, (name, shape) in zip(entry.inputs, pairs, strict=True)
        ]
        super().__init__(entry, shapes)
        self.shortfalls = []
        self._has_stand_ins = False
        self._tensors: Scope = {}
        try:
            self.result = self.graph()
        except _Invalid as invalid:
            raise invalid.args[0] from None

    @property
    def is_faithful(self) -> bool:
        return not self._has_stand_ins and not self.shortfalls

    @property
    def names(self) -> Iterable[Name]:
        return self._tensors.keys()

    def has_rank(self, name: Name) -> bool:
        return name in self._ranks

    def shape_of(self, name: Name) -> Shape | None:
        if name not in self._ranks or name not in self._tensors:
            return None
        return self.builder.resolve(self._tensors[name].type).shape

    def extents_of(self, name: Name) -> Extents | None:
        """The shape as far as a type can state it."""
        shape = self.shape_of(name)
        return None if shape is None else tuple(n if isinstance(n, int) else None for n in shape)

    def region(self, *arguments: Any) -> list[Tensor]:
        """As to MLIR's verifier, a region with wrong shapes is invalid even if it never runs."""
        try:
            return super().region(*arguments)
        except ShapeError as error:
            raise _Invalid(error) from None

    def bind(self, scope: Scope, name: Name, tensor: Tensor) -> None:
        super().bind(scope, name, tensor)
        self._tensors[name] = scope[name]

    def refined(self, tensor: Tensor, declared: Name, actual: Name) -> Tensor:
        if declared not in self._ranks:
            self._has_stand_ins = True
            tensor = tensor.reshape(tensor.type.size)
        elif actual not in self._ranks:
            tensor = self._stand_in(tensor.builder, declared)
        return super().refined(tensor, declared, actual)

    def condition(self, flag: Tensor) -> Tensor:
        """Never a constant, so that both branches and every body are looked at."""
        if not super().condition(flag).is_constant:
            return flag
        self._has_stand_ins = True
        return flag.like(flag.builder.fresh(0, 1), boolean).reshape(*flag.shape)

    def operation(self, op: TosaOperator, operands: list[Tensor], scope: Scope) -> Sequence[Tensor]:
        operation = op.operation
        if operation.kind in CONTROL_FLOW + VARIABLES:
            return super().operation(op, operands, scope)
        is_ranked = all(name in self._ranks for name in operation.operands)
        if operation.kind in RULES and (is_ranked or operation.kind == "reshape"):
            try:
                return super().operation(op, operands, scope)
            except UnsupportedError as error:
                op.cannot_run(error)
            except (NeedsValues, DataError):  # The values are for a run to judge.
                pass
        elif operation.kind in RULES and "axis" in operation.attributes:
            op.require(op.integer("axis") >= 0, because="an axis cannot be negative")
        if operation.regions:
            self._look_inside(op, scope)
        is_foreign = operation.kind not in RULES
        return [self._stand_in(op.builder, name, is_foreign) for name in operation.results]

    def _look_inside(self, op: TosaOperator, scope: Scope) -> None:
        """The regions of a foreign operator may never run, so what they need stays inside them."""
        for region in op.operation.regions:
            builder = op.builder.child()
            inner = {
                name: Tensor(builder, builder.capture(scope[name].value))
                for name in self._outer_names([region])[1]
            }
            for parameter in region.parameters:
                self.bind(inner, parameter, self._stand_in(builder, parameter, is_foreign=True))
            self.block(builder, region, inner)

    def _with_symbols(self, name: Name, title: str, taken: set[str]) -> Shape | None:
        """Unknown extents are named after the input and the axis."""
        if name not in self._ranks:
            return None
        stem = re.sub(r"\W|^(?=\d)", "_", title)
        extents = name.type.shape if name.type.shape is not None else (None,) * self._ranks[name]
        shape: list[Dim] = []
        for axis, extent in enumerate(extents):
            symbol = f"{stem}_{axis}"
            while symbol in taken:
                symbol += "_"
            taken.add(symbol)
            shape.append(dims.symbol(symbol) if extent is None else extent)
        return tuple(shape)

    def _stand_in(self, builder: Builder, name: Name, is_foreign: bool = False) -> Tensor:
        """What a foreign operator declares holds even if the inputs are resized."""
        self._has_stand_ins = True
        extents: list[Dim] = [builder.fresh() for _ in range(self._ranks.get(name, 1))]
        if name.type.element == "shape":
            return Tensor(builder, builder.sizes(extents))
        if is_foreign and name.type.shape:
            pairs = zip(name.type.shape, extents, strict=True)
            extents = [unknown if extent is None else extent for extent, unknown in pairs]
        return placeholder(builder, name.type.element, extents)
