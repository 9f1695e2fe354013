"""LiteRT's Python API. Its modules have the names of those of `ai_edge_litert`."""

from ranvier.litert.compiled_model import CompiledModel
from ranvier.litert.environment import Environment, EnvironmentOptions
from ranvier.litert.hardware_accelerator import HardwareAccelerator
from ranvier.litert.interpreter import Interpreter, OpResolverType, SignatureRunner, load_delegate
from ranvier.litert.options import CpuKernelMode, CpuOptions, GpuOptions, Options
from ranvier.litert.tensor_buffer import TensorBuffer

__all__ = [
    "CompiledModel", "CpuKernelMode", "CpuOptions", "Environment", "EnvironmentOptions",
    "GpuOptions", "HardwareAccelerator", "Interpreter", "OpResolverType", "Options",
    "SignatureRunner", "TensorBuffer", "load_delegate",
]  # fmt: skip
