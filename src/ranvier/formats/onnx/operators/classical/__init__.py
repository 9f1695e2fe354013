"""The `ai.onnx.ml` domain. Its strings have become integers by now, in `onnx/strings.py`.

The standard leaves much of it unsaid, and exporters write for what ONNX Runtime does.
"""

from ranvier.formats.onnx.operators.classical import (  # noqa: F401
    categories,
    features,
    linear,
    trees,
)
