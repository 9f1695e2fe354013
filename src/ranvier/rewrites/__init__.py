"""Rewrites that help every device, and never change integer arithmetic."""

from __future__ import annotations

from ranvier.graph.ir import Graph
from ranvier.rewrites import (
    attention,
    clamps,
    gelu,
    identities,
    masks,
    matrices,
    movement,
    normalization,
    progressions,
    reshapes,
    scaling,
    siblings,
    tables,
    transposes,
    windows,
)
from ranvier.rewrites.engine import Trace, apply_rules, rules_of

__all__ = ["Trace", "simplify"]

# For each node, the first rule that fires wins.
RULES = rules_of(
    identities,
    matrices,
    clamps,
    movement,
    windows,
    transposes,
    reshapes,
    tables,
    normalization,
    gelu,
    scaling,
    attention,
    masks,
    progressions,
    siblings,
)


def simplify(graph: Graph, trace: Trace | None = None) -> Graph:
    """An equivalent graph with the same inputs and outputs, and less to do."""
    return apply_rules(graph, RULES, trace)
