"""Ranvier's devices and plug-ins, as NNAPI lists them."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from threading import Lock

from ranvier import nnapi
from ranvier.devices import protocol, registry
from ranvier.formats.nnapi import ON_REFERENCE
from ranvier.formats.nnapi.source import NnapiSource
from ranvier.graph.errors import DeviceError, Error, InputError, ResultCode
from ranvier.graph.interruptions import tolerating
from ranvier.graph.ir import Graph, Node
from ranvier.graph.op import Op
from ranvier.nnapi.library.codes import DeviceTypeCode, FeatureLevelCode
from ranvier.nnapi.library.pointers import Handle

# Programs know NNAPI's own slow device by this name, and expect it to be listed last.
_REFERENCE = "nnapi-reference"
_DEVICES: list[Device] = []
_LISTING = Lock()


class Device(Handle):
    def __init__(self, device: protocol.Device) -> None:
        self.device = device
        name = _REFERENCE if protocol.is_last_resort(device) else device.name
        self._name = ctypes.create_string_buffer(name.encode())
        self._version = ctypes.create_string_buffer(str(device.version).encode())

    def name(self) -> int:
        return ctypes.addressof(self._name)

    def version(self) -> int:
        return ctypes.addressof(self._version)

    def type(self) -> DeviceTypeCode:
        if protocol.is_host(self.device):
            return DeviceTypeCode.CPU
        is_gpu = getattr(self.device, "is_gpu", False)
        return DeviceTypeCode.GPU if is_gpu else DeviceTypeCode.ACCELERATOR

    def feature_level(self) -> FeatureLevelCode:
        return feature_level()

    def supports_extension(self, name: bytes) -> bool:
        return False

    def wait(self) -> None:
        if reason := self.device.unavailable():
            raise DeviceError(reason, code=ResultCode.UNAVAILABLE_DEVICE)


def feature_level() -> FeatureLevelCode:
    return FeatureLevelCode.LEVEL_5


def count() -> int:
    return len(_listed())


def at(index: int) -> Device:
    if index >= count():
        raise InputError(f"there is no device {index}: there are {count()}")
    return _listed()[index]


def chosen(devices: Sequence[Device]) -> list[protocol.Device]:
    """A program's list, as an order of preference."""
    if not devices or len(set(devices)) < len(devices):
        raise InputError("a list of devices must have one or more, and none twice")
    return sorted((each.device for each in devices), key=protocol.is_last_resort)


def supported_operations(source: NnapiSource, devices: Sequence[protocol.Device]) -> list[bool]:
    """For each operation in the order added, whether any of the devices takes it."""
    from ranvier.rewrites import simplify
    from ranvier.runtime.plans.lowering import lower_ports

    if any(map(protocol.is_last_resort, devices)):
        return [True] * len(source.operators)
    verdicts: dict[int, bool] = {}
    with tolerating(Error):
        graph = lower_ports(source, source.inputs)
        # Devices are given the simplified graph, but some operations leave no node in it.
        verdicts = _judged(graph, devices) | _judged(simplify(graph), devices)
    # Where the graph waits for a run, only the host is known to cope with whatever comes.
    has_host = any(map(protocol.is_host, devices))
    if not verdicts:
        return [has_host and each.operator not in ON_REFERENCE for each in source.operators]
    return [verdicts.get(each.position, True) for each in source.operators]


def _judged(graph: Graph, devices: Sequence[protocol.Device]) -> dict[int, bool]:
    by_operation: dict[int, list[Node[Op]]] = {}
    for node in graph.nodes:
        if not node.origin.subgraph:
            by_operation.setdefault(node.origin.position, []).append(node)
    return {
        position: any(_takes(device, nodes) for device in devices)
        for position, nodes in by_operation.items()
    }


def _takes(device: protocol.Device, nodes: list[Node[Op]]) -> bool:
    with tolerating(Exception):
        return not any(isinstance(device.assess(node), protocol.Refusal) for node in nodes)
    return False


def _listed() -> list[Device]:
    """Every thread must get the same handles."""
    with _LISTING:
        if not _DEVICES:
            found = (registry.find(device.name) for device in nnapi.devices())
            real = (device for device in found if not registry.is_software(device))
            _DEVICES.extend(map(Device, sorted(real, key=protocol.is_last_resort)))
            for device in _DEVICES:
                device.publish()
    return _DEVICES
