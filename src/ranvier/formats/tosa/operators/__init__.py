"""TOSA's operators, each with its signature beside its lowering. Importing a family lists it."""

from ranvier.formats.tosa.operators import (  # noqa: F401
    blocks,
    conversion,
    elementwise,
    layout,
    products,
    reductions,
    resize,
    shapes,
)
from ranvier.formats.tosa.operators.table import RULES

__all__ = ["RULES"]
