"""FarmHash's Fingerprint64, by Geoff Pike, which locality-sensitive hashing is defined on."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ranvier.graph.facts import Facts
from ranvier.graph.op import Op
from ranvier.graph.types import Array, TensorType, i64, u8, u64

# Each has an axis, as NumPy 1 would make a float of a uint64 scalar and an int.
_K0, _K1, _K2 = np.array([[0xC3A5C85C97CB3127], [0xB492B66FBE98F273], [0x9AE16A3B2F90404F]], u64)
_BLOCK = 64
# The eight bytes at an offset, from each key.
_Fetch = Callable[[int], Any]


@dataclass(frozen=True)
class Fingerprint(Op):
    """The int64 hash of the four or more bytes along the last axis, which goes."""

    def infer(self, facts: Facts, keys: TensorType) -> TensorType:
        keys.expect_dtype(u8)
        facts.require(keys.expect_axis(keys.rank - 1) >= 4, because="a key has at least 4 bytes")
        return TensorType(i64, keys.shape[:-1])

    def reference(self, keys: Array) -> Array:
        length = keys.shape[-1]

        def fetch(offset: int, width: int = 8) -> Any:
            word = np.ascontiguousarray(keys[..., offset : offset + width])
            return word.view(f"<u{width}").astype(u64)

        factor = _K2 + 2 * length
        if length < 8:
            hashes = _mix(length + (fetch(0, 4) << 3), fetch(length - 4, 4), factor)
        elif length <= 16:
            a, b = fetch(0) + _K2, fetch(length - 8)
            hashes = _mix(_rotate(b, 37) * factor + a, (_rotate(a, 25) + b) * factor, factor)
        elif length <= _BLOCK:
            hashes = _hash_medium(fetch, length, factor)
        else:
            hashes = _hash_long(fetch, length)
        return np.asarray(hashes)[..., 0].astype(i64)


def _rotate(x: Any, count: int) -> Any:
    return x >> count | x << 64 - count


def _fold(x: Any) -> Any:
    return x ^ x >> 47


def _mix(u: Any, v: Any, factor: Any) -> Any:
    return _fold((v ^ _fold((u ^ v) * factor)) * factor) * factor


def _hash_medium(fetch: _Fetch, length: int, factor: Any) -> Any:
    def stir(a: Any, b: Any, c: Any, d: Any, offset: Any) -> tuple[Any, Any]:
        return _rotate(a + b, 43) + _rotate(c, 30) + d, a + _rotate(b + offset, 18) + c

    head = fetch(0) * (_K1 if length <= 32 else _K2)
    y, other = stir(head, fetch(8), fetch(length - 8) * factor, fetch(length - 16) * _K2, _K2)
    z = _mix(y, other, factor)
    if length <= 32:
        return z
    tails = (y + fetch(length - 32)) * factor, (z + fetch(length - 24)) * factor
    return _mix(*stir(fetch(16) * factor, fetch(24), *tails, head), factor)


def _hash_long(fetch: _Fetch, length: int) -> Any:
    seed = 81
    x: Any = seed * _K2 + fetch(0)
    y: Any = seed * _K1 + 113
    z: Any = _fold(y * _K2 + 113) * _K2
    v: tuple[Any, Any] = 0 * _K0, 0 * _K0
    w = v

    def absorb(at: int, a: Any, b: Any) -> tuple[Any, Any]:
        a, last = a + fetch(at), fetch(at + 24)
        total = a + fetch(at + 8) + fetch(at + 16)
        return total + last, _rotate(b + a + last, 21) + _rotate(total, 44) + a

    def block(at: int, factor: Any, weight: int) -> None:
        nonlocal x, y, z, v, w
        x = (_rotate(x + y + v[0] + fetch(at + 8), 37) * factor) ^ (w[1] * weight)
        y = _rotate(y + v[1] + fetch(at + 48), 42) * factor + v[0] * weight + fetch(at + 40)
        z = _rotate(z + w[0], 33) * factor
        v, w = absorb(at, v[1] * factor, x + w[0]), absorb(at + 32, z + w[1], y + fetch(at + 16))
        x, z = z, x

    for at in range(0, length - _BLOCK, _BLOCK):
        block(at, _K1, weight=1)
    # The last block ends with the key, so it may overlap the one before.
    factor, rest = _K1 + ((z & 0xFF) << 1), w[0] + (length - 1) % _BLOCK
    v = v[0] + rest, v[1]
    w = rest + v[0], w[1]
    block(length - _BLOCK, factor, weight=9)
    return _mix(_mix(v[0], w[0], factor) + _fold(y) * _K0 + z, _mix(v[1], w[1], factor) + x, factor)
