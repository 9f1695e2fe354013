"""The store of packed weights, which all plans and signatures of a model share.

A weight goes by the recipe that makes it, so each is packed once, a tensor at a time. Those of a
model in a file are entries of the cache, mapped in. Any others stay in memory.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from contextvars import copy_context
from threading import Thread
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from ranvier.graph.interruptions import tolerating
from ranvier.graph.types import Array, u8
from ranvier.native import cache
from ranvier.native.arrays import aligned_bytes
from ranvier.native.frame import SLACK
from ranvier.native.systems import system

_KIND = "weights"
_MOST_THREADS, _BYTES_PER_THREAD, _LEAST_PARTS = 4, 8 << 20, 16
_LIVE: WeakValueDictionary[str, Weight] = WeakValueDictionary()


class Weight:
    """Bytes that are worked out when they are first wanted, unless the cache has them."""

    def __init__(self, key: str, nbytes: int, contents: Array | Callable[[], Array]) -> None:
        self.key, self.nbytes, self._contents = key, nbytes, contents
        cache.hold(key, _KIND, self)

    @property
    def array(self) -> Array:
        """Aligned, and followed by `SLACK` bytes that may be read."""
        contents = self._contents
        if callable(contents):
            found = cache.load_bytes(self.key, _KIND)
            contents = self._contents = _with_slack(contents()) if found is None else found
        return contents

    def store(self, model: str) -> bool:
        """Write it to the cache and use it from there. False if it had to stay in memory."""
        contents, stored = self._contents, cache.load_bytes(self.key, _KIND)
        if stored is None:
            array = contents() if callable(contents) else contents
            cache.store_bytes(self.key, _KIND, model, _bytes_of(array))
            stored = cache.load_bytes(self.key, _KIND)
        if stored is not None:
            self._contents = stored
        return stored is not None

    def __reduce__(self) -> tuple[Any, ...]:
        return _received, (self.key, self.array)


def weight(recipe: str, nbytes: int, compute: Callable[[], Array]) -> Weight:
    key = cache.key(recipe)
    return _LIVE.get(key) or _LIVE.setdefault(key, Weight(key, nbytes, compute))


def settle(weights: Sequence[Weight], model: str, on_disk: bool) -> bool:
    """Pack whatever is not packed yet. True if all of them are now in the cache."""
    missing = sum(w.nbytes for w in weights if not cache.has(w.key, _KIND)) if on_disk else 0
    # The largest go first, while the fewest others take up memory.
    in_order = sorted(weights, key=lambda w: -w.nbytes)
    is_stored = (
        on_disk and cache.make_room(missing, model) and _all(lambda w: w.store(model), in_order)
    )
    _all(lambda w: w.array is not None, [w for w in in_order if callable(w._contents)])
    system.trim_heap()
    return is_stored


def _all(pack: Callable[[Weight], bool], weights: Sequence[Weight]) -> bool:
    """`all(map(pack, weights))`. Reading, NumPy and writing let go of the GIL, so threads help.

    They take only the small weights, which adds little to the peak of memory.
    """
    total = sum(weight.nbytes for weight in weights)
    large = [weight for weight in weights if weight.nbytes > total // _LEAST_PARTS]
    small, done = deque(weights[len(large) :]), set()

    def pack_small() -> None:
        # What fails here is done again below, where the caller sees why.
        with tolerating(Exception):
            while small and pack(weight := small.pop()):
                done.add(weight)
        small.clear()

    count = min(_MOST_THREADS, system.processors(), total // _BYTES_PER_THREAD)
    helpers = []
    try:
        # A process may have run out of threads, or be too near its end to start one.
        with tolerating(RuntimeError):
            for _ in range(count - 1):
                helper = Thread(target=copy_context().run, args=(pack_small,), name="ranvier-pack")
                helper.start()
                helpers.append(helper)
        if not all(map(pack, large)):
            return False
        pack_small()
    finally:
        small.clear()
        for helper in helpers:
            helper.join()
    return all(pack(weight) for weight in weights[len(large) :] if weight not in done)


def by_reference(weight: Weight) -> tuple[Any, ...]:
    """How to pickle a weight that is in the cache. Unpickling fails if it no longer is."""
    return _stored, (weight.key,)


def _stored(key: str) -> Weight:
    if (live := _LIVE.get(key)) and not callable(live._contents):
        return live
    array = cache.load_bytes(key, _KIND)
    if array is None:
        raise LookupError(key)
    _LIVE[key] = found = Weight(key, array.nbytes, array)
    return found


def _received(key: str, array: Array) -> Weight:
    return Weight(key, array.nbytes, _with_slack(array))


def _bytes_of(array: Array) -> Array:
    return np.ascontiguousarray(array).reshape(-1).view(u8)


def _with_slack(array: Array) -> Array:
    roomy = aligned_bytes(array.nbytes + SLACK)
    roomy[array.nbytes :] = 0
    np.ndarray(array.shape, array.dtype, roomy)[...] = array
    return roomy[: array.nbytes]
