"""NNAPI models: their validation, and the lowering of their operations."""

# Importing a family of operations registers it.
from ranvier.formats.nnapi import (  # noqa: F401
    control,
    convolution,
    detection,
    elementwise,
    lookup,
    movement,
    recurrent,
    reduction,
)
from ranvier.formats.nnapi.operator import OPERATIONS

# Each operation's name, and the types that it runs on.
OPERATORS: dict[str, tuple[str, ...]] = {
    name: tuple(type.name for type in rule.traits.types) for name, rule in OPERATIONS.items()
}
# Those with a step that only the reference device can run.
ON_REFERENCE = frozenset(["LSH_PROJECTION", "RANDOM_MULTINOMIAL"])
