"""Linking, loading and calling generated code. Nothing here imports LLVM."""
