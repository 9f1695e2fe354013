"""A model in a file. If the cache knows its contents, it is not parsed until it must be lowered."""

from __future__ import annotations

import os
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from ranvier.graph.errors import ModelError
from ranvier.graph.files import File
from ranvier.graph.forks import unforked
from ranvier.graph.origin import Origin
from ranvier.graph.source import Argument, Conventions, Port, Source, conventions_of
from ranvier.native import cache
from ranvier.runtime.guard import guarded
from ranvier.runtime.locks import ForkSafeLock

if TYPE_CHECKING:
    from ranvier.graph.ir import Graph


class Summary(NamedTuple):
    """What can be asked of a model without parsing it."""

    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    operators: tuple[Origin, ...]
    metadata: dict[str, Any]
    conventions: Conventions
    # The digest of each other file that the model reads, by the name that it gives it.
    neighbours: dict[str, str]
    inferred: tuple[Port, ...] | None = None


class FileSource:
    """A `Source` that answers from its summary for as long as it can."""

    def __init__(self, file: File, name: str, signature: str | None) -> None:
        self.file, self.name, self._signature = file, name, signature
        self.is_on_disk = file.path is not None
        self._key = cache.key(file.digest, name, signature)
        self._opened: Source | None = None
        self._lock = ForkSafeLock()
        known = cache.load(self._key, "summary")
        self.is_remembered = isinstance(known, Summary) and self._describes_us(known)
        self.summary = (
            known if isinstance(known, Summary) and self.is_remembered else self._summarize()
        )
        self.inputs, self.outputs, self.operators = self.summary[:3]
        self.conventions = self.summary.conventions
        self.fingerprint = file.fingerprint(signature)
        cache.hold(self._key, "summary", self)

    @property
    def opened(self) -> Source:
        with self._lock:
            if self._opened is None:
                with unforked:
                    from ranvier.formats import open_source

                with guarded(self.name):
                    self._opened = open_source(self.file, self.name, self._signature)
            return self._opened

    def lower(self, arguments: Sequence[Argument | None]) -> Graph:
        return self.opened.lower(arguments)

    def remember(self, inferred: tuple[Port, ...] | None) -> None:
        """Leave in the cache what the next load needs to skip parsing."""
        if self.is_on_disk and (not self.is_remembered or inferred != self.summary.inferred):
            self.summary, self.is_remembered = self.summary._replace(inferred=inferred), True
            cache.store(self._key, "summary", self.name, self.summary)

    def _summarize(self) -> Summary:
        source = self.opened
        with guarded(self.name):
            return Summary(
                tuple(source.inputs),
                tuple(source.outputs),
                tuple(source.operators),
                getattr(source, "metadata", {}),
                conventions_of(source),
                {name: file.digest for name, file in self.file.neighbours.items()},
            )

    def _describes_us(self, summary: Summary) -> bool:
        """This opens the other files, so that they too may then be replaced or deleted."""
        file, held = self.file, dict(self.file.neighbours)
        try:
            if summary.neighbours and file.path is None:
                return False
            for name, digest in summary.neighbours.items():
                assert file.path is not None
                beside = partial(os.path.join, os.path.dirname(file.path), name)
                if file.neighbour(name, beside).digest != digest:
                    raise ModelError("it differs")
        except ModelError:
            # Only the format may say which other files can be read.
            file.neighbours = held
            return False
        return True

    def __reduce__(self) -> tuple[Any, ...]:
        return FileSource, (self.file, self.name, self._signature)
