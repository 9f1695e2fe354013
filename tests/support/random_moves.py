"""The test kit's random arrays."""

from ranvier.testing.moves import random_array

__all__ = ["random_array"]
