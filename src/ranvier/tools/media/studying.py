"""Finds a model's `Study`. It is cached, so a warm start lowers nothing."""

from __future__ import annotations

from pathlib import Path

from ranvier.model import Model
from ranvier.native import cache
from ranvier.native.systems import system
from ranvier.tools.media.study import Study


def study(model: Model, path: Path, signature: str | None) -> Study:
    key = cache.key(str(path.resolve()), system.stamp(path), signature)
    found = cache.load(key, "study")
    if not isinstance(found, Study):
        from ranvier.tools.media.edges import examine

        found = examine(model)
        cache.store(key, "study", model.name, found)
    return found
