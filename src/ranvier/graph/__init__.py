"""Dimensions, tensor types, nodes, the builder and errors."""
