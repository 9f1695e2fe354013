"""As `ai_edge_litert.hardware_accelerator`."""

from enum import IntFlag


class HardwareAccelerator(IntFlag):
    """Ranvier runs the model on the CPU, whichever are named."""

    CPU = 1
    GPU = 2
    NPU = 4
