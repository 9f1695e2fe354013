"""The bytes of a model, as a format reads them."""

from __future__ import annotations

import math
from _blake2 import blake2b
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ranvier.graph.deferred import LEAST_DEFERRED_BYTES, Deferred
from ranvier.graph.forks import unforked
from ranvier.graph.lazy import cached_property
from ranvier.graph.types import Array, DType

# OpenSSL hashes faster, but loading it takes milliseconds and megabytes.
LEAST_SLOWLY_HASHED = 1 << 18


def digest_of(size: int, pieces: Iterable[bytes | memoryview]) -> str:
    hasher: Any = blake2b()
    if size >= LEAST_SLOWLY_HASHED:
        with unforked:
            import hashlib

        hasher = hashlib.sha256()
    for piece in pieces:
        hasher.update(piece)
    return str(hasher.hexdigest()[:40])


class File:
    """Bytes that never change. These are in memory; `model.files` leaves large ones on disk.

    `path` is where they came from, and `neighbours` are the other files that they refer to.
    """

    def __init__(self, data: Any, path: str | None = None) -> None:
        self._data = memoryview(data).cast("B").toreadonly()
        self.size, self.path = len(self._data), path
        self.neighbours: dict[str, File] = {}

    @cached_property
    def digest(self) -> str:
        return digest_of(self.size, [self._data])

    def fingerprint(self, signature: str | None = None) -> str:
        """Of one entry point in these bytes, and of the neighbours that it may read."""
        return ascii([self.digest, signature, *(file.digest for file in self.neighbours.values())])

    def read(self, start: int, length: int) -> memoryview:
        return self._data[start : start + length]

    @contextmanager
    def skimmed(self) -> Iterator[memoryview]:
        """All of the bytes, for reading here and there. Keep no view past the block."""
        yield self._data

    def without(self, spans: Iterable[Span]) -> memoryview:
        """All of the bytes, except that those of these spans may be zeros."""
        return self._data

    def neighbour(self, name: str, locate: Callable[[], str]) -> File:
        """A file that this one refers to, as it was when it was first asked for."""
        if name not in self.neighbours:
            self.neighbours[name] = self.open(locate())
        return self.neighbours[name]

    def open(self, path: str) -> File:
        with open(path, "rb") as stream:
            return File(stream.read(), path)

    def __reduce__(self) -> tuple[Any, ...]:
        # The receiver may have none of the files.
        arguments = bytes(self.read(0, self.size)), self.path
        return File, arguments, {"neighbours": self.neighbours, "digest": self.digest}


class Span(NamedTuple):
    file: File
    start: int
    length: int

    def read(self) -> memoryview:
        return self.file.read(self.start, self.length)

    def tensor(self, dtype: DType, shape: tuple[int, ...]) -> Array | Deferred:
        """The elements that the span starts with, which the caller has seen that it holds."""
        exact = self._replace(length=math.prod(shape) * dtype.itemsize)
        return exact.decoded("", dtype, shape, lambda data: np.frombuffer(data, dtype))

    def decoded(
        self, how: str, dtype: DType, shape: tuple[int, ...], decode: Callable[[memoryview], Array]
    ) -> Array | Deferred:
        """A tensor that `decode` makes of the bytes. `how` tells it from others made of them."""
        compute = partial(_decoded, self, shape, decode)
        if math.prod(shape) * dtype.itemsize < LEAST_DEFERRED_BYTES:
            return compute()
        return Deferred((self.file.digest, self.start, self.length, how), dtype, shape, compute)


def _decoded(span: Span, shape: tuple[int, ...], decode: Callable[[memoryview], Array]) -> Array:
    # A file may put a tensor at any byte, and NumPy is slow on misaligned ones.
    return np.require(decode(span.read()), requirements="A").reshape(shape)
