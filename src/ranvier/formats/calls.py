"""Sizes up a model's calls before any is expanded: a few bytes can ask for billions of them."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar

from ranvier.graph.errors import LimitError
from ranvier.graph.limits import MAX_NESTING, MAX_OPERATORS

Body = TypeVar("Body", bound=Hashable)


def check_calls(main: Body, contents: Callable[[Body], tuple[int, Iterable[Body]]]) -> None:
    """`contents` gives the number of a body's own operators, and a body for each of its calls."""
    measured: dict[Body, tuple[int, int]] = {}

    def measure(body: Body, depth: int) -> tuple[int, int]:
        """The operators that the body expands to, and how far its calls nest below it."""
        if body not in measured and depth <= MAX_NESTING:
            own, callees = contents(body)
            inner = [measure(callee, depth + 1) for callee in callees]
            measured[body] = (
                own + sum(max(count, 1) for count, _ in inner),
                max((height + 1 for _, height in inner), default=0),
            )
        count, height = measured.get(body, (0, 0))
        if depth + height > MAX_NESTING:
            raise LimitError(
                f"calls, branches and loops nest more than {MAX_NESTING} deep",
                remedy="export it with fewer levels and no recursion: use a loop",
            )
        if count > MAX_OPERATORS:
            raise LimitError(f"with calls expanded there are over {MAX_OPERATORS:,} operators")
        return count, height

    measure(main, 0)
