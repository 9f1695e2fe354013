"""What a lowering is given: one operator's operands and attributes."""

from __future__ import annotations

import copy
from collections import ChainMap
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias, cast

import numpy as np

from ranvier.formats.onnx.document import CLASSICAL, NEWEST_OPSET
from ranvier.formats.onnx.reader import element_type
from ranvier.formats.onnx.sizes import MOST_NUMBERS
from ranvier.formats.operator import Key, Operator
from ranvier.formats.recipes.ranks import Alternatives
from ranvier.formats.registry import Lowering, Registry
from ranvier.graph import dims
from ranvier.graph.errors import ModelError, ShapeError
from ranvier.graph.limits import MAX_RANK
from ranvier.graph.types import Array, DType
from ranvier.ops.tensor import Tensor

if TYPE_CHECKING:
    from ranvier.formats.onnx.translate import Scope

# A tensor, a sequence whose length is known, or an optional that is empty. No operand is ever
# `Alternatives`: its operator is lowered for each.
Item: TypeAlias = Tensor | Alternatives | tuple[Tensor, ...] | None
# The ranks that each of the first few operands may have. The standard's schemas do not say.
Ranks: TypeAlias = Sequence[int | Collection[int]]


class Traits(NamedTuple):
    ranks: Ranks
    # Whether float16 operands are taken as float32, with the results kept so for the next such.
    widens_halves: bool


# A list holds several results. A lowering may give more than the operator uses.
RULES: Registry[OnnxOperator, Item | Sequence[Item], Traits] = Registry()


def at_least(rank: int) -> range:
    return range(rank, MAX_RANK + 1)


ANY_RANK = at_least(0)
_NEWEST_VERSIONS = {"": NEWEST_OPSET, CLASSICAL: 5}


def lowers(
    *names: str, ranks: Ranks = (), no_effect: Collection[Key] = (), widens_halves: bool = False
) -> Callable[[Lowering], Lowering]:
    """An operator's version is its domain's opset. ONNX Runtime's own domain has only one."""
    traits = Traits(ranks, widens_halves)

    def register(lowering: Lowering) -> Lowering:
        for name in names:
            versions = range(1, _NEWEST_VERSIONS.get(name.rpartition(".")[0], 1) + 1)
            RULES.register(name, traits=traits, versions=versions, no_effect=no_effect)(lowering)
        return lowering

    return register


lowers_arithmetic = partial(lowers, widens_halves=True)


class OnnxOperator(Operator[Item]):
    """Indexing and iterating give the operands that must be tensors."""

    def __init__(
        self,
        name: str,
        operands: Sequence[Item],
        attributes: Mapping[str, Any],
        outputs: Sequence[str],
        scope: Scope,
    ) -> None:
        version = scope.opsets.get(name.rpartition(".")[0], int("." in name))
        super().__init__(name, scope.builder, operands, attributes, version=version)
        self.outputs, self.scope = outputs, scope

    @property
    def opset(self) -> int:
        return self.scope.opsets.get("", 0)

    @property
    def given(self) -> Sequence[Item]:
        """The operands, for a look at their types that does not count as reading them."""
        return self._operands

    def __getitem__(self, position: int) -> Tensor:
        return self.input(position)

    def __iter__(self) -> Iterator[Tensor]:
        return map(self.input, range(self.operand_count))

    def wants(self, position: int) -> bool:
        """Whether the model uses this output."""
        return position < len(self.outputs) and bool(self.outputs[position])

    def dtype(self, name: str, default: DType | None = None) -> DType:
        code = self.integer(name, None if default is None else 0)
        return default if default is not None and not code else element_type(code)

    def static(self, key: Key, what: str) -> Array:
        operand = self.input(key)
        if operand.type.size == 0:
            return np.empty(0, operand.dtype)
        if dims.range_of(operand.type.size)[0] > MOST_NUMBERS:
            raise ShapeError(f"{what} cannot be as large as {operand.type}")
        return super().static(key, what)

    def listed(self, name: str, position: int) -> Tensor | None:
        """What older opsets give as an attribute, and newer ones as an input."""
        if name in self.attributes:
            numbers = self.attributes[name]
            listed = numbers if isinstance(numbers, list) else [numbers]
            if not all(isinstance(number, int | float) for number in listed):
                raise ModelError(f"the attribute {name!r} must hold numbers")
            return self.constant(numbers)
        return self.optional(position)

    def axes(self, position: int) -> list[int]:
        """The `axes` attribute or input, which is empty if there is neither."""
        if self.optional(position) is None:
            return self.several("axes", int, [])
        return self.static_integers(position, "the list of axes")

    def with_operands(self, operands: Sequence[Item]) -> OnnxOperator:
        """The same operator, with the same record of what was read, on other operands."""
        twin = copy.copy(self)
        twin._operands = operands
        return twin

    def lower_as(self, name: str, *operands: Item, **attributes: Any) -> Tensor:
        """The first result of another operator, with this one's attributes and then these."""
        merged = ChainMap(attributes, cast("dict[str, Any]", self.attributes))
        other = OnnxOperator(name, operands, merged, ["result"], self.scope)
        other._check_ranks()
        return cast("Tensor", _listed(RULES[name].lower(other))[0])

    def results(self) -> list[Item]:
        """Lower the operator."""
        self._check_ranks()
        return _listed(RULES.lower(self))

    def tensors(self) -> list[Tensor]:
        """Lower an operator that gives nothing but tensors."""
        return cast("list[Tensor]", self.results())

    def _check_ranks(self) -> None:
        for position, (x, ranks) in enumerate(
            zip(self.given, RULES[self.name].traits.ranks, strict=False)
        ):
            allowed = [ranks] if isinstance(ranks, int) else ranks
            if isinstance(x, Tensor) and x.rank not in allowed:
                is_open = MAX_RANK in allowed
                wanted = f"at least {min(allowed)}" if is_open else " or ".join(map(str, allowed))
                raise ShapeError(f"input {position} must have {wanted} dimensions, but is {x.type}")


def _listed(results: Item | Sequence[Item]) -> list[Item]:
    return results if isinstance(results, list) else [cast("Item", results)]
