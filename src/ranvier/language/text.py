"""Text to tokens, and a stream of tokens back to text."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from ranvier.graph.errors import InputError, ModelError, UnsupportedError
from ranvier.language.folder import read_text

try:
    # Releases before the first major one lack `CompiledTokenizer`.
    from tokenizers import CompiledTokenizer, Tokenizer
except ImportError as error:
    raise UnsupportedError(
        f"text needs the tokenizers package, from version 1 ({error})",
        remedy='install the extra `text`, or: pip install "tokenizers>=1" jinja2',
    ) from None

# What a decoder writes for bytes that are not, or not yet, a character.
_REPLACEMENT = "\ufffd"


class Text:
    def __init__(self, path: Path) -> None:
        try:
            self._tokenizer: CompiledTokenizer = Tokenizer.from_str(read_text(path)).compile()
        except ValueError as error:
            raise ModelError(f"this is not a tokenizer: {error}", where=path) from None

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        if not isinstance(text, str):
            remedy = "give text to `complete`, messages to `chat` and ids to `tokens`"
            raise InputError(f"the prompt is a {type(text).__name__}, not text", remedy=remedy)
        try:
            text.encode()
        except UnicodeError as error:
            raise InputError(f"the prompt is not Unicode: {error}", remedy="use UTF-8") from None
        encoding = self._tokenizer.encode(
            text, add_special_tokens=add_special_tokens, padding=None, truncation=None
        )
        return list(encoding.ids)

    def pieces(self, tokens: Iterable[int], after: Sequence[int] = ()) -> Iterator[str]:
        """The text that the tokens add to `after`, as soon as its characters are whole.

        A decoder may drop the space before its first token, so each piece is decoded together
        with the one before. The package's own stream never gives up bytes that are left at the end.
        """
        earlier, waiting = list(after), []
        known, piece = self._tokenizer.decode(earlier), ""
        for token in tokens:
            waiting.append(token)
            both = self._tokenizer.decode(earlier + waiting)
            # One stray byte makes some decoders replace the whole characters before it as well.
            piece = (
                both[len(known) :] if both.startswith(known) else self._tokenizer.decode(waiting)
            )
            if piece and not piece.endswith(_REPLACEMENT) and not both.endswith(_REPLACEMENT):
                yield piece
                earlier, waiting = waiting, []
                known, piece = self._tokenizer.decode(earlier), ""
        if piece:
            yield piece
