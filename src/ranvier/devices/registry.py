"""Finds devices by name: the built-in ones, and those of the `ranvier.devices` entry point."""

from __future__ import annotations

from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING, NamedTuple

from ranvier.graph.errors import DeviceError, ResultCode
from ranvier.graph.forks import unforked
from ranvier.graph.interruptions import is_interruption

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

    from ranvier.devices.protocol import Device

# What other devices fall back to, in order. The first is the default.
HOSTS = ("cpu", "reference")

_BUILT_IN = {
    "cpu": "CpuDevice",
    "gpu": "GpuDevice",
    "hexagon": "HexagonDevice",
    "reference": "ReferenceDevice",
}


class DeviceInfo(NamedTuple):
    """`provider` is the package that the device comes from; `unavailable` is a reason or None."""

    name: str
    version: str
    provider: str
    unavailable: str | None


@cache
def find(name: str) -> Device:
    """The process's one device of this name, ready for use."""
    if name not in _BUILT_IN and name not in _plug_ins():
        raise DeviceError(
            f"there is no device named {name!r}",
            where="devices",
            remedy=f"choose from {', '.join(names())}",
            code=ResultCode.BAD_DATA,
        )
    try:
        with unforked:
            device = _make(name)
        reason = device.unavailable()
        if reason is None and not hasattr(device, "version"):
            reason = "it has no version"
    except Exception as error:
        if is_interruption(error):
            raise
        raise _unavailable(name, f"it failed to load: {type(error).__name__}: {error}") from error
    if reason is not None:
        raise _unavailable(name, reason)
    return device


def names() -> list[str]:
    """Those of every device. None is opened."""
    return [*(_BUILT_IN | _plug_ins())]


def has_real_gpu() -> bool:
    """For a program that asks for any GPU, and would only be slowed by a software adapter."""
    try:
        return not is_software(find("gpu"))
    except DeviceError:
        return False


def is_software(device: Device) -> bool:
    return getattr(device, "is_software", False)


def survey() -> list[DeviceInfo]:
    """Every device, whether or not it can be used here."""
    providers = dict.fromkeys(_BUILT_IN, "ranvier")
    for name, entry in _plug_ins().items():
        providers.setdefault(name, entry.dist.name if entry.dist else entry.module)
    found = []
    for name, provider in providers.items():
        try:
            found.append(DeviceInfo(name, find(name).version, provider, None))
        except DeviceError as error:
            found.append(DeviceInfo(name, "", provider, error.cause))
    return found


def _make(name: str) -> Device:
    if name in _BUILT_IN:
        factory = getattr(import_module(f"ranvier.devices.{name}"), _BUILT_IN[name])
    else:
        factory = _plug_ins()[name].load()
    device: Device = factory()
    if device.name != name:
        raise ValueError(f"the device calls itself {device.name!r}")
    return device


def _plug_ins() -> dict[str, EntryPoint]:
    # Reading installed packages' metadata is slow, so built-in devices never wait for it.
    from importlib.metadata import entry_points

    return {entry.name: entry for entry in entry_points(group="ranvier.devices")}


def _unavailable(name: str, reason: str) -> DeviceError:
    return DeviceError(
        reason,
        where=f"device {name!r} is unavailable",
        remedy="mend that, or leave the device out",
        code=ResultCode.UNAVAILABLE_DEVICE,
    )
