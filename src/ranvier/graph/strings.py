"""Strings as int64 codes, which is all that a graph or a device sees of them."""

from __future__ import annotations

from _blake2 import blake2b
from collections.abc import Iterable
from typing import Any

import numpy as np

from ranvier.graph.errors import DataError, InputError
from ranvier.graph.lazy import cached_property
from ranvier.graph.types import Array, i64

# NumPy's kinds of array that hold strings.
STRING_KINDS = "OUST"


class Vocabulary:
    """Every string in a model, each of which is coded as its position.

    Any other has a negative code, a hash of 63 bits, so that it equals itself in every input.
    """

    # No dataclass, because importing that module is a tenth of what a warm start costs.
    def __init__(self, words: tuple[str, ...]) -> None:
        self.words = words

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Vocabulary) and self.words == other.words

    def __hash__(self) -> int:
        return hash(self.words)

    def encode(self, strings: Array) -> Array:
        try:
            codes = map(self._codes.__getitem__, strings.ravel().tolist())
            return np.fromiter(codes, i64, strings.size).reshape(strings.shape)
        except TypeError:
            cause, remedy = "an element is not a string", "give rows of one length"
            raise InputError(cause, remedy=remedy) from None

    def decode(self, codes: Array, inputs: Iterable[Array] = ()) -> Array:
        """An array of `str`. Those that the model only passed on are sought among `inputs`."""
        try:
            if codes.ndim:
                return self._words[codes] if not inputs else self._passed_on(codes, inputs)
        except (IndexError, KeyError):
            raise DataError("an output has a code that stands for no string") from None
        return self.decode(codes.reshape(1), inputs).reshape(())

    def _passed_on(self, codes: Array, inputs: Iterable[Array]) -> Array:
        is_foreign = codes < 0
        strings = self._words.take(np.maximum(codes, 0))
        if is_foreign.any():
            given = {_as_string(item) for array in inputs for item in array.ravel().tolist()}
            known = {self._codes[string]: string for string in given}
            strings[is_foreign] = [known[code] for code in codes[is_foreign].tolist()]
        return strings

    @cached_property
    def _codes(self) -> _Codes:
        return _Codes((word, code) for code, word in enumerate(self.words))

    @cached_property
    def _words(self) -> Array:
        return np.array(self.words, object)

    def __reduce__(self) -> tuple[Any, ...]:
        return Vocabulary, (self.words,)

    def __repr__(self) -> str:
        return f"<vocabulary of {len(self.words)} strings>"


class _Codes(dict[str, int]):
    def __missing__(self, item: object) -> int:
        if not isinstance(item, str):
            return self[_as_string(item)]
        digest = blake2b(item.encode(errors="surrogatepass"), digest_size=8).digest()
        return ~(int.from_bytes(digest) >> 1)


def _as_string(item: object) -> str:
    """A missing value in a table's column is "nan" or "None", as it is to ONNX Runtime."""
    return item.decode(errors="replace") if isinstance(item, bytes) else str(item)


def string_array(data: Any) -> Array:
    """Lists become arrays of objects, since NumPy's own strings lose the zeros that end them."""
    return np.array(data, object) if isinstance(data, list | tuple | str) else np.asarray(data)
