"""The test kit's random graphs, and its way to compare results."""

from ranvier.testing.graphs import assert_same, random_graph, run

__all__ = ["assert_same", "random_graph", "run"]
