"""Android's Neural Networks API: its model builder here, and its C library in `library`."""

from ranvier.devices.registry import DeviceInfo, survey
from ranvier.formats.nnapi.codes import FuseCode, OperandType, OperationType, PaddingCode
from ranvier.nnapi.builder import ModelBuilder

__all__ = ["FuseCode", "ModelBuilder", "OperandType", "OperationType", "PaddingCode", "devices"]


def devices() -> list[DeviceInfo]:
    """The devices that `Model.compile` can use here, each with its `name` and `version`."""
    return [device for device in survey() if device.unavailable is None]
