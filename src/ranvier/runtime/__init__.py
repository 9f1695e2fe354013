"""Partitioning, executions, fallback, memory and the compile cache."""
