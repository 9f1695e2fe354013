"""Keeps a fork out of work that the child could neither finish nor start again.

A module that another thread was importing stays locked in the child for good, and so does LLVM.
"""

from __future__ import annotations

import os
import threading

# A fork from any other thread waits for the end of `with unforked:`, so keep the block short.
unforked = threading.RLock()
os.register_at_fork(
    before=unforked.acquire, after_in_parent=unforked.release, after_in_child=unforked.release
)
