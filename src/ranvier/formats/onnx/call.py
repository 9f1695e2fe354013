"""What a lowering is given: one operator's operands and attributes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar, cast

import numpy as np

from ranvier.formats.onnx.reader import element_type
from ranvier.formats.onnx.sizes import MOST_NUMBERS
from ranvier.formats.recipes.ranks import Alternatives
from ranvier.graph import dims
from ranvier.graph.builder import Builder
from ranvier.graph.errors import ModelError, ShapeError, UnsupportedError
from ranvier.graph.types import Array, DType
from ranvier.ops.tensor import Tensor

if TYPE_CHECKING:
    from ranvier.formats.onnx.translate import Scope

T = TypeVar("T")
# A tensor, a sequence whose length is known, or an optional that is empty. No operand is ever
# `Alternatives`: its operator is lowered for each.
Item: TypeAlias = "Tensor | Alternatives | tuple[Tensor, ...] | None"
# A list holds several results. A lowering may give more than the operator uses.
Lowering: TypeAlias = "Callable[[Call], Item | Sequence[Item]]"
L = TypeVar("L", bound=Lowering)

LOWERINGS: dict[str, Lowering] = {}


def lowers(*names: str) -> Callable[[L], L]:
    def register(lowering: L) -> L:
        LOWERINGS.update(dict.fromkeys(names, lowering))
        return lowering

    return register


@dataclass(frozen=True)
class Call:
    """Indexing and iterating give the operands that must be tensors."""

    name: str
    operands: Sequence[Item]
    attributes: Mapping[str, Any]
    outputs: Sequence[str]
    scope: Scope

    @property
    def builder(self) -> Builder:
        return self.scope.builder

    @property
    def opset(self) -> int:
        return self.scope.opsets.get("", 0)

    def __getitem__(self, position: int) -> Tensor:
        operand = self.optional(position)
        if operand is None:
            raise ModelError(f"input {position} is missing")
        return operand

    def __iter__(self) -> Iterator[Tensor]:
        return (self[position] for position in range(len(self.operands)))

    def optional(self, position: int) -> Tensor | None:
        operand = self.operands[position] if position < len(self.operands) else None
        if isinstance(operand, tuple | Alternatives):
            raise UnsupportedError(f"input {position} is a sequence, but must be a tensor")
        return operand

    def wants(self, position: int) -> bool:
        """Whether the model uses this output."""
        return position < len(self.outputs) and bool(self.outputs[position])

    def attribute(self, name: str, kind: type[T], default: T | None = None) -> T:
        value = self.attributes.get(name, default)
        if value is None:
            raise ModelError(f"the attribute {name!r} is missing")
        if not isinstance(value, kind):
            raise ModelError(f"the attribute {name!r} must be of type {kind.__name__}")
        return value

    def integer(self, name: str, default: int | None = None) -> int:
        return self.attribute(name, int, default)

    def flag(self, name: str, default: bool = False) -> bool:
        return bool(self.integer(name, default))

    def real(self, name: str, default: float | None = None) -> float:
        return self.attribute(name, float, None if default is None else float(default))

    def choice(self, name: str, *choices: str) -> str:
        """A string attribute. The first choice is its default."""
        value = self.attribute(name, str, choices[0]) or choices[0]
        if value not in choices:
            raise UnsupportedError(f"{name} must be one of {', '.join(choices)}, but is {value!r}")
        return value

    def several(self, name: str, kind: type[T], default: Sequence[T] | None = None) -> list[T]:
        values: list[T] = self.attribute(name, list, None if default is None else list(default))
        if not all(isinstance(value, kind) for value in values):
            raise ModelError(f"the attribute {name!r} must be a list of {kind.__name__}")
        return values or list(default or ())

    def dtype(self, name: str, default: DType | None = None) -> DType:
        code = self.integer(name, None if default is None else 0)
        return default if default is not None and not code else element_type(code)

    def static(self, position: int, what: str) -> Array:
        """The contents of an operand that decides the graph's structure."""
        operand = self[position]
        if operand.type.size == 0:
            return np.empty(0, operand.dtype)
        if dims.range_of(operand.type.size)[0] > MOST_NUMBERS:
            raise ShapeError(f"{what} cannot be as large as {operand.type}")
        return self.builder.static(operand.value, what)

    def listed(self, name: str, position: int) -> Tensor | None:
        """What older opsets give as an attribute, and newer ones as an input."""
        if name in self.attributes:
            return self.constant(self.attributes[name])
        return self.optional(position)

    def axes(self, position: int) -> list[int]:
        """The `axes` attribute or input, which is empty if there is neither."""
        if self.optional(position) is None:
            return self.several("axes", int, [])
        return [int(axis) for axis in self.static(position, "the list of axes").flat]

    def constant(self, data: object, dtype: DType | None = None) -> Tensor:
        return Tensor(self.builder, self.builder.constant(data, dtype))

    def lower_as(self, name: str, *operands: Item, **attributes: Any) -> Tensor:
        """The first result of another operator, with this one's attributes and then these."""
        merged = {**self.attributes, **attributes}
        call = replace(self, name=name, operands=operands, attributes=merged, outputs=["result"])
        return call.tensors()[0]

    def results(self) -> list[Item]:
        """Lower the operator."""
        results = LOWERINGS[self.name](self)
        return results if isinstance(results, list) else [cast("Item", results)]

    def tensors(self) -> list[Tensor]:
        """Lower an operator that gives nothing but tensors."""
        return cast("list[Tensor]", self.results())
