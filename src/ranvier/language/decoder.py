"""Runs a language model a step at a time, and remembers which tokens its cache holds."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from ranvier.graph.errors import DataError
from ranvier.graph.limits import MAX_EXTENT
from ranvier.graph.types import Array
from ranvier.language.folder import Folder
from ranvier.language.wiring import wire
from ranvier.model.caching import LENGTH
from ranvier.runtime.locks import ForkSafeLock

# A prompt is read this many tokens at a time, so that only the cache grows with its length.
_CHUNK = 256


class Decoder:
    def __init__(
        self,
        folder: Folder,
        devices: Sequence[str] | None,
        threads: int | None,
        precision: str | None,
    ) -> None:
        model, self._has_cache, self._can_wind_back, takes_one_token = wire(folder)
        self._chunk = 1 if takes_one_token else _CHUNK if self._has_cache else MAX_EXTENT
        (ids,) = model.inputs
        shapes = {ids.name: (1, 1 if takes_one_token else "tokens")}
        self.compiled = model.compile(devices, threads, shapes=shapes, precision=precision)
        width = (self.compiled.outputs[0].shape or (None,))[-1]
        self.vocabulary = width if isinstance(width, int) else MAX_EXTENT
        self._execution, self._lock = self.compiled.execution(), ForkSafeLock()
        self._one_token = np.zeros((1, 1), ids.dtype)
        # The cache starts with these. After an interruption it may hold more.
        self._cached: list[int] = []
        # The list of which the cache holds exactly all but what was appended since, if any.
        self._following: list[int] | None = None
        self._turning_points: list[int] = []
        self._passed = 0
        if self.compiled.outputs[1].shape != (0,) and not takes_one_token:
            self._read([0])
            self._turning_points = self._execution.output(1).tolist()

    def continuation(self, ids: list[int], choose: Callable[[Array], int]) -> Iterator[int]:
        """Appends tokens to `ids`, and yields them, without end. Several may take turns."""
        while True:
            with self._lock:
                logits = self.logits_after(ids)
                token = choose(logits)
                if not math.isfinite(logits[token]):
                    cause = f"the logits after {len(ids):,} tokens are not finite"
                    remedy = "export the model again, in a wider type if its numbers overflow"
                    raise DataError(cause, where=self.compiled.name, remedy=remedy)
            ids.append(token)
            yield token

    def logits_after(self, ids: list[int]) -> Array:
        """A vector that the next call overwrites. A list that is given again may only grow."""
        cached = self._cached
        is_in_step, self._following = self._following is ids and len(ids) > len(cached), None
        # What was cached on one side of a turning point is of no use on the other.
        passed = bisect_left(self._turning_points, len(ids))
        if passed != self._passed or not self._has_cache:
            self._wind_back(0)
            self._passed = passed
        elif not is_in_step:
            self._wind_back(_common_length(cached, ids[:-1]))
        least = self._turning_points[passed - 1] + 1 if passed else 0
        while chunk := ids[len(cached) : max(len(cached) + self._chunk, least)]:
            self._read(chunk)
            cached += chunk
        self._following = ids
        return self._execution.output(0).reshape(-1)

    def _read(self, tokens: list[int]) -> None:
        if len(tokens) == 1:
            self._one_token[0, 0] = tokens[0]
            self._execution.set_input(0, self._one_token)
        else:
            self._execution.set_input(0, np.array([tokens], self._one_token.dtype))
        self._execution.compute()

    def _wind_back(self, length: int) -> None:
        """Keep this many tokens, or none if the state cannot forget only the others."""
        state = self._execution.state
        # A model that is planned at its first run has no state before that.
        if LENGTH not in state:
            return
        if self._can_wind_back:
            del self._cached[length:]
            state[LENGTH] = length
        elif state[LENGTH] != length:
            self._cached.clear()
            self._execution.reset_state()


def _common_length(first: Sequence[int], second: Sequence[int]) -> int:
    differences = (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))
