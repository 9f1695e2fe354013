"""The tools' reports as JSON."""

from __future__ import annotations

import json
import math

from ranvier.graph.errors import Error


def to_json(report: object, indent: int | None = None, *, escaped: bool = True) -> str:
    """Symbolic sizes, element types and paths become text. NaN and infinity become null."""
    return json.dumps(_plain(report), indent=indent, default=str, ensure_ascii=escaped)


def _plain(value: object) -> object:
    # A batch writes millions of these, so the commonest kinds come first.
    if isinstance(value, (str, int)):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, (list, tuple)):
        items, fields = map(_plain, value), getattr(value, "_fields", None)
        return dict(zip(fields, items, strict=True)) if fields else list(items)
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, Error):
        return {"where": value.where, "cause": value.cause, "remedy": value.remedy}
    return value
