"""The test kit's graphs for each kernel family."""

from ranvier.testing.layers import CASES, CHANNELS, EXTENTS, SAME, Case, Maker

__all__ = ["CASES", "CHANNELS", "EXTENTS", "SAME", "Case", "Maker"]
