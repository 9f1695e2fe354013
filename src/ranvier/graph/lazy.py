"""`functools.cached_property`, less the lock that it has in Python 3.11.

All instances share that lock, so a process that forks while another thread compiles would give
its child a lock that nobody will release.
"""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING

__all__ = ["cached_property"]

if TYPE_CHECKING or sys.version_info >= (3, 12):
    from functools import cached_property
else:

    class cached_property:
        def __init__(self, compute):
            self._compute, self.__doc__ = compute, compute.__doc__

        def __get__(self, instance, owner=None):
            if instance is None:
                return self
            return vars(instance).setdefault(self._compute.__name__, self._compute(instance))
