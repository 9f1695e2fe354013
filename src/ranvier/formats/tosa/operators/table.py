"""The table of operators, and what a lowering may ask of the operator in the file."""

from __future__ import annotations

import reprlib
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from ranvier.formats.operator import Operator
from ranvier.formats.registry import Registry
from ranvier.formats.tosa.elements import dtype_of
from ranvier.formats.tosa.module import Operation, Rules, invalid
from ranvier.formats.tosa.operators.signatures import Signature
from ranvier.graph.builder import Builder
from ranvier.graph.dims import Dim, Shape
from ranvier.graph.errors import UnsupportedError
from ranvier.graph.limits import MAX_EXTENT
from ranvier.graph.types import DType, f32, i64
from ranvier.ops.tensor import Tensor

Lower = TypeVar("Lower", bound=Callable[..., "Tensor | Sequence[Tensor]"])


class TosaOperator(Operator[Tensor]):
    """`shortfalls`, if given, collects what would stop a run, so that shapes can be inferred past
    it."""

    def __init__(
        self,
        builder: Builder,
        operation: Operation,
        operands: Sequence[Tensor],
        rules: Rules,
        shortfalls: list[UnsupportedError] | None,
    ) -> None:
        super().__init__(operation.kind, builder, operands, operation.attributes)
        self.operation, self.rules, self._shortfalls = operation, rules, shortfalls

    @property
    def result_element(self) -> str:
        return self.operation.results[0].type.element

    @property
    def result_dtype(self) -> DType:
        return dtype_of(self.result_element)

    def equal(self, a: Dim, b: Dim, *, because: str) -> Dim:
        return self.builder.facts.equal(a, b, because=because)

    def cannot_run(self, error: UnsupportedError) -> None:
        error.where = error.where or str(self.operation.origin)
        if self._shortfalls is None:
            raise error
        self._shortfalls.append(error)

    def check_read(self) -> None:
        if not self.attributes.unread:
            return
        # In MLIR a name with a prefix is an annotation for the dialect or the tool that owns it.
        self.no_effect(*(name for name in self.attributes if "." in name or name[:1] == "_"))
        try:
            super().check_read()
        except UnsupportedError as error:
            self.cannot_run(error)

    def sizes(self, shape: Tensor) -> Shape:
        return self.builder.read_sizes(shape.value)

    def shape(self, sizes: Sequence[Dim]) -> Tensor:
        return Tensor(self.builder, self.builder.sizes(sizes, i64))

    def integer(self, name: str, default: int | None = None) -> int:
        value: int = self._checked(name, "a 32-bit integer", _is_integer, default)
        return value

    def integers(self, name: str, count: int, least: int = -MAX_EXTENT) -> tuple[int, ...]:
        def fits(value: Any) -> bool:
            return isinstance(value, list) and len(value) == count and all(map(_is_integer, value))

        values = tuple(self._checked(name, f"{count} integers", fits))
        if min(values, default=least) < least:
            raise invalid(f"{name} must be at least {least}, but is {list(values)}")
        return values

    def number(self, name: str) -> float:
        value: float = self._checked(name, "a number", lambda v: type(v) in (int, float))
        return value

    def enumeration(self, name: str, cases: Sequence[str], default: str | None = None) -> str:
        """Unlike a `choice`, any other case is invalid, and not merely unsupported."""

        def fits(value: Any) -> bool:
            return isinstance(value, str) and value in cases

        return str(self._checked(name, " or ".join(cases), fits, default))

    def axis(self, x: Tensor) -> int:
        axis = self.integer("axis")
        x.type.expect_axis(axis)
        return axis

    def _checked(
        self, name: str, wanted: str, fits: Callable[[Any], bool], default: object = None
    ) -> Any:
        value = self.attributes.get(name, default)
        if value is None:
            raise invalid(f"the attribute {name} is missing")
        if not fits(value):
            raise invalid(f"{name} must be {wanted}, but is {reprlib.repr(value)}")
        return value


RULES = Registry[TosaOperator, "Tensor | Sequence[Tensor]", Signature]()


def operator(
    kind: str, signature: str, types: str = "", *, draft: str = "", no_effect: Sequence[str] = ()
) -> Callable[[Lower], Lower]:
    """Register a lowering, which takes the operator and then each operand of its signature."""

    def register(lower: Lower) -> Lower:
        add = RULES.register(
            kind, traits=Signature.parse(signature, types, draft), no_effect=no_effect
        )
        add(lambda op: lower(op, *op.operands))
        return lower

    return register


def mistyped(cause: str, operation: Operation, rules: Rules) -> UnsupportedError:
    """Element types that no profile has. MLIR infers shapes all the same, so in text we do too."""
    if not rules.is_text:
        raise invalid(cause, operation.origin)
    remedy = "cast the operands to types that TOSA has"
    return UnsupportedError(cause, where=operation.origin, remedy=remedy)


def placeholder(builder: Builder, element: str, shape: Sequence[Dim]) -> Tensor:
    """A tensor for the sake of its shape, of whose contents nothing can be folded or assumed."""
    unknown = Tensor(builder, builder.sizes([builder.fresh()], shape=())).cast(f32)
    return unknown.cast(dtype_of(element)).broadcast_to(*shape)


def _is_integer(value: Any) -> bool:
    return isinstance(value, int) and abs(value) <= MAX_EXTENT
