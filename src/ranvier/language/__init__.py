"""Language models, from the folders that optimum and ONNX Runtime GenAI's builder write."""

from __future__ import annotations

import operator
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import islice, takewhile
from typing import TYPE_CHECKING, Any

from ranvier.graph.errors import InputError, LimitError
from ranvier.language.decoder import Decoder
from ranvier.language.folder import Folder
from ranvier.language.sampling import sampler

if TYPE_CHECKING:
    from ranvier.language.template import ChatTemplate
    from ranvier.language.text import Text

__all__ = ["LanguageModel"]


class LanguageModel:
    """Generates text. What a call shares with the start of the one before is not read again.

    `folder` may also be the path of one ONNX file, where a folder has several.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        devices: Sequence[str] | None = None,
        threads: int | None = None,
        precision: str | None = None,
    ) -> None:
        self._folder = Folder(folder)
        self._decoder = Decoder(self._folder, devices, threads, precision)

    def chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        max_tokens: int | None = None,
        temperature: float = 0.0,
        top_p: float = 1.0,
        seed: int | None = None,
        stop: Iterable[int] | None = None,
    ) -> Iterator[str]:
        """The answer to a conversation, in pieces. Each message has a `role` and a `content`."""
        # The template writes the start token itself.
        ids = self._text.encode(self._template.render(messages), add_special_tokens=False)
        answer = self.tokens(
            ids, max_tokens=max_tokens, temperature=temperature, top_p=top_p, seed=seed, stop=stop
        )
        return self._text.pieces(answer)

    def complete(
        self,
        prompt: str,
        *,
        max_tokens: int | None = None,
        temperature: float = 0.0,
        top_p: float = 1.0,
        seed: int | None = None,
        stop: Iterable[int] | None = None,
    ) -> Iterator[str]:
        """The text that follows the prompt, in pieces."""
        ids = self._text.encode(prompt, add_special_tokens=True) or self._folder.start_tokens
        rest = self.tokens(
            ids, max_tokens=max_tokens, temperature=temperature, top_p=top_p, seed=seed, stop=stop
        )
        return self._text.pieces(rest, after=ids)

    def tokens(
        self,
        ids: Iterable[int],
        *,
        max_tokens: int | None = None,
        temperature: float = 0.0,
        top_p: float = 1.0,
        seed: int | None = None,
        stop: Iterable[int] | None = None,
    ) -> Iterator[int]:
        """The tokens that follow these, until `max_tokens`, a full context or one of `stop`.

        `stop` is the folder's end tokens unless it is given. The one that is met is not yielded.
        """
        prompt, choose = self._prompt(ids), sampler(temperature, top_p, seed)
        ends = self._folder.end_tokens if stop is None else frozenset(_token_ids(stop, "stop"))
        most = self._folder.context + 1 - len(prompt)
        if max_tokens is not None:
            if not hasattr(max_tokens, "__index__") or max_tokens < 0:
                remedy = "give a whole number from 0 up, or None for no limit"
                raise InputError(f"max_tokens is {max_tokens!r}", remedy=remedy)
            most = min(most, max_tokens)
        tokens = islice(self._decoder.continuation(prompt, choose), most)
        return (token for token in takewhile(lambda token: token not in ends, tokens))

    def _prompt(self, ids: Iterable[int]) -> list[int]:
        prompt, where = _token_ids(ids, "the prompt"), self._folder.path
        context, vocabulary = self._folder.context, self._decoder.vocabulary
        if not prompt:
            raise InputError("the prompt is empty", where=where, remedy="give at least one token")
        if len(prompt) > context:
            cause = f"the prompt has {len(prompt):,} tokens, but the context holds {context:,}"
            raise LimitError(cause, where=where, remedy="shorten the prompt, or start a new chat")
        for token in min(prompt), max(prompt):
            if not 0 <= token < vocabulary:
                cause = f"the prompt has the token {token}, but the vocabulary has {vocabulary:,}"
                raise InputError(cause, where=where, remedy="use this model's own tokenizer")
        return prompt

    @cached_property
    def _text(self) -> Text:
        from ranvier.language.text import Text

        return Text(self._folder.file("tokenizer.json"))

    @cached_property
    def _template(self) -> ChatTemplate:
        from ranvier.language.template import ChatTemplate

        return ChatTemplate(*self._folder.chat_template(), self._folder.special_tokens())

    def __repr__(self) -> str:
        return f"<language model {str(self._folder.path)!r}>"


def _token_ids(given: Iterable[int], what: str) -> list[int]:
    try:
        return list(map(operator.index, given))
    except TypeError as error:
        cause = f"{what} must be a list of token ids: {error}"
        raise InputError(cause, remedy="give whole numbers, such as [1, 2]") from None
