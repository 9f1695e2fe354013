"""The tools' reports as JSON."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping

from ranvier.graph.errors import Error


def to_json(report: object, indent: int | None = None) -> str:
    """Symbolic sizes, element types and paths become text. NaN and infinity become null."""
    return json.dumps(_plain(report), indent=indent, default=str)


def _plain(value: object) -> object:
    if isinstance(value, float) and not math.isfinite(value):
        return None
    if isinstance(value, Error):
        return {"where": value.where, "cause": value.cause, "remedy": value.remedy}
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return dict(zip(value._fields, map(_plain, value), strict=True))
    return list(map(_plain, value)) if isinstance(value, list | tuple) else value
