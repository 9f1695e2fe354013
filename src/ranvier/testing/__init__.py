"""A test kit for devices: seeded graphs over the core operators, and one call that runs them."""

from ranvier.testing.checking import check_device

__all__ = ["check_device"]
