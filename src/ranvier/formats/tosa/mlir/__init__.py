"""Reads MLIR text. Each class adds a level of the grammar to the one before it."""
