"""Keeps a fork out of work that the child could neither finish nor start again.

A module that another thread was importing stays locked in the child for good, and so does LLVM.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable

# Where a process cannot fork, there is nothing to prepare for.
_register = getattr(os, "register_at_fork", lambda **hooks: None)

# A fork from any other thread waits for the end of `with unforked:`, so keep the block short.
unforked = threading.RLock()
_register(
    before=unforked.acquire, after_in_parent=unforked.release, after_in_child=unforked.release
)


def after_fork(action: Callable[[], None]) -> None:
    """Have each forked child do this first."""
    _register(after_in_child=action)
