"""What this machine's processor is good at, beyond what it can execute."""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

from ranvier.native.host import features
from ranvier.native.systems import system

_USUAL_CACHE_BYTES = 512 << 10
# Only AMD has this feature.
_AMD = "sse4a"
# A larger cache is shared by a cluster of cores, and a smaller one is backed by a quick third.
_LEAST_CACHE_BYTES, _MOST_CACHE_BYTES = 256 << 10, 2 << 20


class Processor(NamedTuple):
    # One core's second-level cache.
    cache_bytes: int
    # Whether it multiplies 16-bit integers much faster than floats.
    favours_halves: bool
    # Whether it adds vectors in units that do not multiply.
    has_spare_adders: bool
    # Whether its first cache can wait for as many lines at once as memory can deliver.
    has_deep_queue: bool = False

    def __str__(self) -> str:
        traits = {
            "quick int16": self.favours_halves,
            "spare adders": self.has_spare_adders,
            "deep queue": self.has_deep_queue,
        }
        return ", ".join([f"{self.cache_bytes >> 10} KiB L2", *filter(traits.get, traits)])


@cache
def processor_for(target: str) -> Processor:
    found = features()
    has_spare_adders = _AMD in found and target in ("avx2", "avx512-vnni")
    # Zen 5, AMD's first with AVX-VNNI, waits for 124 lines. Other processors wait for 10 to 24.
    has_deep_queue = {_AMD, "avx_vnni"} <= found
    favours_halves = _favours_halves(target, found)
    return Processor(_cache_bytes(), favours_halves, has_spare_adders, has_deep_queue)


def _favours_halves(target: str, found: set[str]) -> bool:
    if target != "avx2":
        # Without VNNI, AVX-512 has two ports for the multiply and the add together.
        return target in ("avx-vnni", "avx512-vnni")
    # Skylake and Zen 3 were the first with two integer multipliers of 256 bits.
    return ("vaes" if _AMD in found else "clflushopt") in found


def _cache_bytes() -> int:
    size = system.second_level_cache_bytes() or _USUAL_CACHE_BYTES
    return min(max(size, _LEAST_CACHE_BYTES), _MOST_CACHE_BYTES)
