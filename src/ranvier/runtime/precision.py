"""How exactly a compiled model computes its floats."""

from __future__ import annotations

import os
from typing import Any, get_args

from ranvier.devices.protocol import Precision
from ranvier.graph.errors import InputError

PRECISIONS: tuple[Precision, ...] = get_args(Precision)
_VARIABLE = "RANVIER_PRECISION"


def resolve_precision(asked: Any = None, *, is_relaxed: bool = False) -> Precision:
    """The caller's choice, or else the environment's, or else what the model itself allows."""
    where = "compile"
    if asked is None:
        asked, where = os.environ.get(_VARIABLE, "").strip().lower(), _VARIABLE
        if not asked:
            return "fast" if is_relaxed else "full"
    for precision in PRECISIONS:
        if isinstance(asked, str) and asked == precision:
            return precision
    raise InputError(f"precision is {asked!r}", where=where, remedy="give 'full' or 'fast'")
