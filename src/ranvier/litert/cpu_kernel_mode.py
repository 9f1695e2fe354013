"""As `ai_edge_litert.cpu_kernel_mode`."""

from ranvier.litert.options import CpuKernelMode

__all__ = ["CpuKernelMode"]
