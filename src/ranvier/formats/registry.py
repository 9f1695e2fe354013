"""A format's table of operators: how each is lowered, and in which versions."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from ranvier.formats.operator import Key, Operator
from ranvier.graph.errors import UnsupportedError

Op = TypeVar("Op", bound=Operator[Any])
Results = TypeVar("Results")
# What else a format records about an operator, such as its signature.
Traits = TypeVar("Traits")
Lowering = TypeVar("Lowering", bound=Callable[..., Any])


@dataclass(frozen=True)
class Rule(Generic[Op, Results, Traits]):
    """`versions` is None in a format whose operators have none."""

    lower: Callable[[Op], Results]
    traits: Traits
    versions: Collection[int] | None
    no_effect: Collection[Key]


class Registry(dict[str, Rule[Op, Results, Traits]]):
    """The rule for each operator, by its name."""

    def register(
        self,
        *names: str,
        traits: Traits,
        versions: Collection[int] | None = None,
        no_effect: Collection[Key] = (),
    ) -> Callable[[Lowering], Lowering]:
        """A decorator. `no_effect` names attributes and operands that never change the results."""

        def add(lower: Lowering) -> Lowering:
            self.update(dict.fromkeys(names, Rule(lower, traits, versions, no_effect)))
            return lower

        return add

    def lower(self, op: Op) -> Results:
        """The operator's results, unless some part of it would be ignored."""
        rule = self[op.name]
        if rule.versions is not None and op.version not in rule.versions:
            first, last = min(rule.versions), max(rule.versions)
            known = f"versions {first} to {last}" if first < last else f"version {last}"
            raise UnsupportedError(
                f"it is version {op.version} of {op.name}, but Ranvier knows only {known}",
                remedy="try a newer Ranvier, or export the model with an older converter",
            )
        op.no_effect(*rule.no_effect)
        results = rule.lower(op)
        op.check_read()
        return results
