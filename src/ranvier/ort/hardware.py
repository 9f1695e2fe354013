"""What ONNX Runtime calls providers, devices and memories. All memory is the host's."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ranvier.devices import registry
from ranvier.ort.enums import (
    OrtAllocatorType,
    OrtDeviceMemoryType,
    OrtHardwareDeviceType,
    OrtMemType,
)
from ranvier.ort.errors import SessionRuntimeError

CPU = "CPUExecutionProvider"
GPU = "WebGpuExecutionProvider"
# A program that names any of these wants a GPU, and ours stands in for it.
_GPU_NAMES = "WebGpu", "CUDA", "Tensorrt", "ROCM", "MIGraphX", "Dml"
_GPUS = [f"{name}ExecutionProvider" for name in _GPU_NAMES]
Provider = str | tuple[str, Mapping[str, Any]]


def expect_host(device_type: str) -> None:
    if device_type.lower() != "cpu":
        raise SessionRuntimeError(
            f"there is no memory on the device {device_type!r}", remedy="give the device 'cpu'"
        )


def choose_providers(providers: Sequence[Provider] | None) -> list[str]:
    """As in ONNX Runtime, a provider that is not available is skipped with a warning."""
    chosen = []
    for provider in [providers] if isinstance(providers, str) else providers or ():
        name = provider[0] if isinstance(provider, tuple | list) and provider else provider
        if name == CPU or (name in _GPUS and registry.has_real_gpu()):
            chosen.append(CPU if name == CPU else GPU)
        else:
            warnings.warn(
                f"Specified provider {name!r} is not in available provider names. "
                f"Available providers: {CPU!r}",
                stacklevel=3,
            )
    # The CPU takes every operator, which leaves none for a provider after it.
    return [GPU, CPU] if chosen[:1] == [GPU] else [CPU]


class OrtDevice:
    """The CPU."""

    @staticmethod
    def make(ort_device_name: str, device_id: int, vendor_id: int = -1) -> OrtDevice:
        expect_host(ort_device_name)
        return OrtDevice()

    def device_id(self) -> int:
        return 0

    device_type = device_vendor_id = device_mem_type = device_id

    # ONNX Runtime wraps a native object, which `run_with_ortvaluevector` takes.
    def _get_c_device(self) -> OrtDevice:
        return self


@dataclass
class OrtMemoryInfo:
    name: str
    allocator_type: OrtAllocatorType
    device_id: int
    mem_type: OrtMemType
    device_mem_type: OrtDeviceMemoryType = OrtDeviceMemoryType.DEFAULT
    device_vendor_id: int = 0


def host_memory() -> OrtMemoryInfo:
    return OrtMemoryInfo("Cpu", OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, OrtMemType.DEFAULT)


class OrtArenaCfg:
    """Made of a mapping or of the first four settings. Ranvier plans its own arenas."""

    max_mem = 0
    arena_extend_strategy = initial_chunk_size_bytes = max_dead_bytes_per_chunk = -1
    initial_growth_chunk_size_bytes = max_power_of_two_extend_bytes = -1

    def __init__(self, *settings: Any) -> None:
        names = [name for name in vars(OrtArenaCfg) if not name.startswith("_")]
        given = settings[0] if len(settings) == 1 else dict(zip(names, settings, strict=False))
        if unknown := given.keys() - names:
            raise SessionRuntimeError(f"an arena has no setting {min(unknown)!r}")
        vars(self).update(given)


@dataclass
class OrtHardwareDevice:
    type: OrtHardwareDeviceType = OrtHardwareDeviceType.CPU
    device_id: int = 0
    vendor: str = ""
    vendor_id: int = 0
    metadata: dict[str, str] = field(default_factory=dict)


@dataclass
class OrtEpDevice:
    ep_name: str = CPU
    ep_vendor: str = "Ranvier"
    device: OrtHardwareDevice = field(default_factory=OrtHardwareDevice)
    ep_metadata: dict[str, str] = field(default_factory=dict)
    ep_options: dict[str, str] = field(default_factory=dict)

    def memory_info(self, memory_type: OrtDeviceMemoryType) -> None:
        """The CPU's provider has no memory of its own."""


@dataclass
class OrtEpAssignedNode:
    name: str
    domain: str
    op_type: str


@dataclass
class OrtEpAssignedSubgraph:
    ep_name: str
    _nodes: list[OrtEpAssignedNode]

    def get_nodes(self) -> list[OrtEpAssignedNode]:
        return list(self._nodes)
