"""TOSA's operators, each with its signature beside its lowering. Importing a family lists it."""

from ranvier.formats.tosa.operators import (  # noqa: F401
    conversion,
    elementwise,
    layout,
    products,
    reductions,
    resize,
    shapes,
)
from ranvier.formats.tosa.operators.table import OPERATORS

__all__ = ["OPERATORS"]
