"""MLIR text: reading it, and editing its types in place."""
