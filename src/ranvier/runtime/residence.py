"""Tensors that stay on a device between runs, where the host may not be able to address them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias, cast

import numpy as np

from ranvier.devices.protocol import Allocator, Device, Keeper, Resident
from ranvier.graph.errors import Error
from ranvier.graph.types import Array, DType
from ranvier.runtime import memory
from ranvier.runtime.failures import blaming, log_fallback
from ranvier.runtime.plans.plan import Plan

Memory: TypeAlias = "Array | Resident"


def home_of(plan: Plan, devices: Sequence[Device], *slots: int) -> Device | None:
    """The device that should hold these tensors, if one that uses them has memory of its own."""
    holders = [d for d in devices if hasattr(d, "allocate") or hasattr(d, "keep")]
    users = plan.users(*slots) if holders else set()
    for device in holders:
        if users == {device.name} if hasattr(device, "keep") else device.name in users:
            return device
    return None


def allocate(shape: tuple[int, ...], dtype: DType, home: Device | None) -> Memory:
    if home is None or not hasattr(home, "keep"):
        return addressable(shape, dtype, home)
    try:
        with blaming(home.name, is_host=False):
            return cast("Keeper", home).keep(shape, dtype)
    except Error as error:
        log_fallback("host memory is used instead", error)
    return memory.empty(shape, dtype)


def addressable(shape: tuple[int, ...], dtype: DType, home: Device | None) -> Array:
    """An array, in the device's memory if the host can address that."""
    if home is not None and hasattr(home, "allocate"):
        nbytes = memory.size_in_bytes(shape, dtype)
        try:
            with blaming(home.name, is_host=False):
                return memory.typed(cast("Allocator", home).allocate(nbytes), shape, dtype)
        except Error as error:
            log_fallback("host memory is used instead", error)
    return memory.empty(shape, dtype)


def read(buffer: Memory) -> Array:
    if isinstance(buffer, np.ndarray):
        return buffer
    with blaming(buffer.device, is_host=False):
        return memory.copy(buffer.read())


def write(buffer: Memory, contents: Array) -> None:
    if isinstance(buffer, np.ndarray):
        buffer[...] = contents
    else:
        with blaming(buffer.device, is_host=False):
            buffer.write(contents if memory.is_bindable(contents) else memory.copy(contents))
