"""LiteRT's Python API. Its modules have the names of those of `ai_edge_litert`."""

from importlib import import_module
from typing import TYPE_CHECKING

from ranvier.graph.forks import unforked
from ranvier.litert.interpreter import Interpreter, OpResolverType, SignatureRunner, load_delegate

if TYPE_CHECKING:
    from ranvier.litert.compiled_model import CompiledModel
    from ranvier.litert.environment import Environment, EnvironmentOptions
    from ranvier.litert.hardware_accelerator import HardwareAccelerator
    from ranvier.litert.options import CpuKernelMode, CpuOptions, GpuOptions, Options
    from ranvier.litert.tensor_buffer import TensorBuffer

__all__ = [
    "CompiledModel", "CpuKernelMode", "CpuOptions", "Environment", "EnvironmentOptions",
    "GpuOptions", "HardwareAccelerator", "Interpreter", "OpResolverType", "Options",
    "SignatureRunner", "TensorBuffer", "load_delegate",
]  # fmt: skip

# A program that only has an interpreter starts sooner without these.
_LATER = "compiled_model", "environment", "hardware_accelerator", "options", "tensor_buffer"


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


if not TYPE_CHECKING:  # Or a type checker would accept any name.

    def __getattr__(name):
        if name in __all__ or name in _LATER:
            with unforked:
                modules = [vars(import_module(f"{__name__}.{each}")) for each in _LATER]
            globals().update({n: names[n] for names in modules for n in __all__ if n in names})
            return globals()[name]
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
