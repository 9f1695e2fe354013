"""How many threads this process can keep busy."""

from __future__ import annotations

import math

from ranvier.native.systems import system


def default_threads() -> int:
    """The processors that the process may run on, or fewer if a container rations their time."""
    # Threads spin while they wait, so a fraction of a processor does not earn one.
    return max(1, math.floor(min([system.processors(), *system.quotas()])))
