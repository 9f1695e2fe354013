"""As `ai_edge_litert.cpu_options`."""

from ranvier.litert.options import CpuKernelMode, CpuOptions

__all__ = ["CpuKernelMode", "CpuOptions"]
