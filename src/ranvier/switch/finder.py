"""Which modules are Ranvier's, and what each has in it.

A replaced module hides the original, if one is installed, but keeps its folder and lends it any
name that Ranvier lacks. So the rest of the package goes on working.
"""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import FrameType, ModuleType
from typing import Any

from ranvier.switch import originals

# The releases whose behaviour is mirrored, as far as a program can tell without the originals.
VERSIONS = {
    "onnxruntime": "1.32.0",
    "tflite_runtime": "2.14.0",
    "ai_edge_litert": "2.4.1",
    "tensorflow": "2.20.0",
}
_TENSORFLOW_INTERPRETER = "tensorflow.lite.python.interpreter"
_HOME = os.path.dirname(os.path.dirname(__file__))

Contents = Callable[[str], dict[str, Any]]


def _made_by(maker: str, name: str) -> dict[str, Any]:
    found: dict[str, Any] = import_module(f"ranvier.switch.{maker}").contents(name)
    return found


_of_onnx_runtime = partial(_made_by, "onnx_runtime")
_of_interpreter = partial(_made_by, "interpreter")
_of_compiled_model = partial(_made_by, "compiled_model")


def _nothing(name: str) -> dict[str, Any]:
    return {}


def _of_tensorflow(modules: str, names: str, name: str) -> dict[str, Any]:
    found = {each: import_module(f"{name}.{each}") for each in modules.split()}
    interpreter = import_module(_TENSORFLOW_INTERPRETER)
    return found | {each: getattr(interpreter, each) for each in names.split()}


REPLACED: dict[str, Contents] = {
    "onnxruntime": _of_onnx_runtime,
    "onnxruntime.capi": _of_onnx_runtime,
    "onnxruntime.capi._pybind_state": _of_onnx_runtime,
    "onnxruntime.capi.onnxruntime_inference_collection": _of_onnx_runtime,
    "onnxruntime.capi.onnxruntime_pybind11_state": _of_onnx_runtime,
    "tflite_runtime.interpreter": _of_interpreter,
    "ai_edge_litert.interpreter": _of_interpreter,
    "ai_edge_litert.compiled_model": _of_compiled_model,
    "ai_edge_litert.tensor_buffer": _of_compiled_model,
    _TENSORFLOW_INTERPRETER: _of_interpreter,
}
# These are Ranvier's only where there is no original.
_STAND_INS: dict[str, Contents] = {
    "onnxruntime.transformers": _nothing,
    "onnxruntime.transformers.io_binding_helper": _of_onnx_runtime,
    "tflite_runtime": _nothing,
    "ai_edge_litert": _nothing,
    "ai_edge_litert.cpu_kernel_mode": _of_compiled_model,
    "ai_edge_litert.cpu_options": _of_compiled_model,
    "ai_edge_litert.environment": _of_compiled_model,
    "ai_edge_litert.gpu_options": _of_compiled_model,
    "ai_edge_litert.hardware_accelerator": _of_compiled_model,
    "ai_edge_litert.options": _of_compiled_model,
    "tensorflow": partial(_of_tensorflow, "lite", ""),
    "tensorflow.lite": partial(_of_tensorflow, "experimental", "Interpreter"),
    "tensorflow.lite.experimental": partial(_of_tensorflow, "", "OpResolverType load_delegate"),
    "tensorflow.lite.python": _nothing,
}
_ALL = REPLACED | _STAND_INS


def find_spec(name: str, path: Sequence[str] | None) -> ModuleSpec | None:
    if name not in _ALL:
        return None
    original = originals.find(name, path)
    if name not in REPLACED and (original or not is_offered(name)):
        return None
    loader: Any = _Loader()
    spec = ModuleSpec(name, loader, origin=__file__, loader_state=original)
    spec.has_location = True
    if original:
        spec.submodule_search_locations = original.submodule_search_locations
    elif any(other.startswith(f"{name}.") for other in _ALL):
        spec.submodule_search_locations = []
    return spec


def is_offered(name: str) -> bool:
    """Many libraries use all of TensorFlow if they find it, and do well without. So its stand-in
    is only for the main program, and for modules that speak of `lite`."""
    if name != "tensorflow":
        return True
    frame: FrameType | None = sys._getframe()
    while frame and _is_machinery(frame):
        frame = frame.f_back
    if frame is None or frame.f_globals.get("__name__") in ("__main__", "__mp_main__"):
        return True
    with suppress(OSError), open(frame.f_code.co_filename, "rb") as source:
        return re.search(rb"(\.|import\s+)lite\b", source.read()) is not None
    return False


def _is_machinery(frame: FrameType) -> bool:
    package = str(frame.f_globals.get("__name__")).partition(".")[0]
    is_import = package in ("importlib", "importlib_metadata", "_frozen_importlib", "pkgutil")
    return is_import or frame.f_code.co_filename.startswith(_HOME + os.sep)


class _Loader:
    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__
        module.__doc__ = f"Ranvier, in place of {name}."
        vars(module).update(_ALL[name](name), __getattr__=partial(_borrowed, name))
        if name in VERSIONS:
            vars(module)["__version__"] = VERSIONS[name]


def _borrowed(module: str, name: str) -> Any:
    if not name.startswith("__") and (original := originals.working(module)):
        return getattr(original, name)
    raise AttributeError(
        f"module {module!r} has no attribute {name!r}: Ranvier stands in for it, to run models."
        f" For the rest, install {module.partition('.')[0]}"
    )
