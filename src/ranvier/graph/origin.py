"""Where in the user's file a node came from."""

from __future__ import annotations

from typing import NamedTuple


class Origin(NamedTuple):
    """An operator in the user's file. `subgraph` is empty for the main graph."""

    model: str
    position: int
    operator: str
    label: str = ""
    subgraph: str = ""

    def __str__(self) -> str:
        if self.position < 0:
            return self.model
        inside = f" of {self.subgraph}" if self.subgraph else ""
        label = f" {self.label!r}" if self.label else ""
        return f"{self.model}, operator {self.position}{inside} ({self.operator}{label})"


# For nodes that belong to no operator, such as the conversions at a model's edge.
NO_ORIGIN = Origin("", -1, "")
