"""One operator of a model file, as its lowering reads it.

Whatever the file sets and the lowering never looks at would be ignored in silence. So each read of
an operand or an attribute is recorded, and `check_read` refuses the operator if any is left over.
"""

from __future__ import annotations

import reprlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Generic, TypeAlias, TypeVar

from ranvier.graph.builder import Builder
from ranvier.graph.dims import Condition
from ranvier.graph.errors import Error, ModelError, ShapeError, UnsupportedError
from ranvier.graph.types import Array, DType, is_integer
from ranvier.ops.tensor import Tensor

T = TypeVar("T")
# What a format passes between operators: tensors, and perhaps sequences or handles.
Held = TypeVar("Held")
# An operand's position, or its name in a format that names them.
Key: TypeAlias = int | str


class Attributes(Mapping[str, Any]):
    """The attributes that the file sets. Taking a value reads it; asking `in` does not."""

    def __init__(self, given: Mapping[str, Any]) -> None:
        self.given, self.unread = given, set(given)

    def __getitem__(self, name: str) -> Any:
        self.unread.discard(name)
        return self.given[name]

    def __contains__(self, name: object) -> bool:
        return name in self.given

    def __iter__(self) -> Iterator[str]:
        return iter(self.given)

    def __len__(self) -> int:
        return len(self.given)


class Operator(Generic[Held]):
    """An operand of None is omitted. A format subclasses this for what is particular to it."""

    # What the format's own documents call an attribute.
    attribute_noun = "attribute"

    def __init__(
        self,
        name: str,
        builder: Builder,
        operands: Sequence[Held | None],
        attributes: Mapping[str, Any],
        *,
        version: int = 1,
        operand_names: Sequence[str] = (),
    ) -> None:
        self.name, self.builder, self.version = name, builder, version
        self.attributes = Attributes(attributes)
        self.operand_count = len(operands)
        self._operands, self._operand_names = operands, operand_names
        self._unread = {position for position, held in enumerate(operands) if held is not None}

    # Operands

    def positions(self, key: Key) -> list[int]:
        """Where the operands of this name are, or this position if the operator has it."""
        if isinstance(key, int):
            return [key] if key < self.operand_count else []
        return [position for position, name in enumerate(self._operand_names) if name == key]

    def has(self, key: Key) -> bool:
        """Whether the operand is given. Asking does not read it."""
        return any(self._operands[position] is not None for position in self.positions(key))

    def operand(self, key: Key) -> Held | None:
        """An operand as the format holds it."""
        for position in self.positions(key):
            self._unread.discard(position)
            return self._operands[position]
        return None

    def held(self, key: Key) -> Held:
        """An operand that must be given, but need not be a tensor."""
        operand = self.operand(key)
        if operand is None:
            raise self.missing(key)
        return operand

    def input(self, key: Key) -> Tensor:
        operand = self.held(key)
        if not isinstance(operand, Tensor):
            raise self.not_a_tensor(key)
        return operand

    def optional(self, key: Key) -> Tensor | None:
        return self.input(key) if self.has(key) else None

    @property
    def operands(self) -> list[Held | None]:
        """Every operand, which reads them all. `operand_count` reads none."""
        return [self.operand(position) for position in range(self.operand_count)]

    @property
    def inputs(self) -> list[Tensor]:
        """Every operand, of which there is at least one."""
        return [self.input(position) for position in range(max(self.operand_count, 1))]

    def static(self, key: Key, what: str) -> Array:
        """The contents of an operand that decides the graph's structure."""
        return self.builder.static(self.input(key).value, what)

    def static_integers(self, key: Key, what: str) -> list[int]:
        if not is_integer((operand := self.input(key)).dtype):
            raise ShapeError(f"{what} must be given in integers, not as {operand.type}")
        elements: list[int] = self.static(key, what).ravel().tolist()
        return elements

    def static_integer(self, key: Key, what: str) -> int:
        elements = self.static_integers(key, what)
        if len(elements) != 1:
            raise ShapeError(f"{what} must be one integer, not {len(elements)}")
        return elements[0]

    def missing(self, key: Key) -> Error:
        return ModelError(f"input {key} is missing")

    def not_a_tensor(self, key: Key) -> Error:
        return UnsupportedError(f"input {key} must be a tensor")

    # Attributes

    def attribute(self, name: str, kind: type[T], default: T | None = None) -> T:
        value = self.attributes.get(name, default)
        if value is None:
            raise ModelError(f"the {self.attribute_noun} {name!r} is missing")
        if not isinstance(value, kind):
            raise ModelError(f"the {self.attribute_noun} {name!r} must be of type {kind.__name__}")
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
            noun = self.attribute_noun
            raise ModelError(f"the {noun} {name!r} must be a list of {kind.__name__}")
        return values or list(default or ())

    # The graph

    def constant(self, data: object, dtype: DType | None = None) -> Tensor:
        return Tensor(self.builder, self.builder.constant(data, dtype))

    def require(self, *conditions: bool | Condition, because: str) -> None:
        self.builder.facts.require(*conditions, because=because)

    # The record

    def no_effect(self, *keys: Key) -> None:
        """Name attributes and operands that cannot change this operator's results."""
        for key in keys:
            self._unread.difference_update(self.positions(key))
        self.attributes.unread.difference_update(keys)

    def unread(self) -> list[str]:
        """What is set, but was neither read nor named as having no effect."""
        given, names = self.attributes.given, dict(enumerate(self._operand_names))
        attributes = [
            f"the {self.attribute_noun} {name} = {reprlib.repr(given[name])}"
            for name in sorted(self.attributes.unread)
        ]
        return attributes + [f"input {names.get(at, at)}" for at in sorted(self._unread)]

    def check_read(self) -> None:
        if unread := self.unread():
            listed = ", ".join(unread[:8])
            raise UnsupportedError(
                f"it has {listed}, which Ranvier does not support on this {self.name}",
                remedy="export the model without that, or try a newer Ranvier",
            )
