"""Makes a program that imports ONNX Runtime or LiteRT run its models on Ranvier instead."""

from __future__ import annotations

import os
import sys
from collections.abc import MutableMapping

from ranvier.graph.errors import StateError
from ranvier.switch.finder import REPLACED
from ranvier.switch.startup import sitecustomize

__all__ = ["install"]


def install() -> None:
    """From now on, `onnxruntime`, `tflite_runtime`, `ai_edge_litert` and `tf.lite`'s interpreter
    are Ranvier's, in this process and in those that it starts. Call it before importing them."""
    is_installed = sitecustomize.is_installed()
    if not is_installed and (name := next((n for n in REPLACED if sys.modules.get(n)), None)):
        raise StateError(
            f"{name.partition('.')[0]} has been imported already, so it is too late to replace it",
            where="ranvier.install",
            remedy="call install() before the other imports, or run `ranvier exec python ...`",
        )
    sitecustomize.install()
    switch_children(os.environ)


def switch_children(environment: MutableMapping[str, str]) -> None:
    """Have each Python that starts with this environment run `startup/sitecustomize.py`."""
    folder = os.path.dirname(os.path.abspath(sitecustomize.__file__))
    others = environment.get("PYTHONPATH", "")
    if others.split(os.pathsep)[0] != folder:
        environment["PYTHONPATH"] = folder + os.pathsep + others if others else folder
