"""As `ai_edge_litert.gpu_options`."""

from ranvier.litert.options import GpuOptions

__all__ = ["GpuOptions"]
