"""A cursor over MLIR text.

Tokens are matched on demand, since what they are depends on where they stand, and so that a
constant of many megabytes is passed over in one step.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from ranvier.graph.errors import Error, LimitError, ModelError
from ranvier.graph.limits import MAX_NESTING

Item = TypeVar("Item")
Span = tuple[int, int]

STRING = re.compile(r'"([^"\\\n]*+(?:\\.[^"\\\n]*+)*+)"')
COMMENT = re.compile(r"//[^\n]*")
WORD = re.compile(r"[A-Za-z_][\w$.]*")
USE = re.compile(r"%([\w$.-]+)(?:#([0-9]{1,6}))?")
INTEGER = re.compile(r"[-+]?[0-9]{1,80}")
_REAL = r"[-+]?[0-9]+\.[0-9]*(?:[eE][-+]?[0-9]+)?|[-+]?[0-9]{1,20}[eE][-+]?[0-9]+"
NUMBER = re.compile(rf"(?P<hex>-?0x[0-9A-Fa-f]{{1,64}})|(?P<real>{_REAL})|{INTEGER.pattern}")
_BLANKS = re.compile(rf"(?:\s+|{COMMENT.pattern})*+")
_ESCAPE = re.compile(rb"\\([0-9A-Fa-f]{2}|.)")
_BRACKETS = re.compile(
    rf'@?{STRING.pattern}|@(?P<symbol>{WORD.pattern})|{COMMENT.pattern}|->|<=|[][(){{}}<>"]'
)
_OPENING = {")": "(", "]": "[", "}": "{"}
_NEXT_WORD = re.compile(r"\w{1,24}|.")
# A module, a function, and an attribute or a type enclose the deepest region that may run.
_DEEPEST = MAX_NESTING + 8


class Scanner:
    """Between calls, the cursor rests on a token and never on a blank or a comment."""

    def __init__(self, text: str, name: str) -> None:
        self.text, self.name = text, name
        self.position = self.token_end = self._depth = 0
        # How often each symbol is used.
        self.references: Counter[str] = Counter()
        self.move_to(0)

    def move_to(self, end: int) -> None:
        """Go to the first token at or after `end`."""
        blanks = _BLANKS.match(self.text, end)
        assert blanks is not None
        self.token_end, self.position = end, blanks.end()

    @property
    def at_end(self) -> bool:
        return self.position == len(self.text)

    def sees(self, literal: str | tuple[str, ...]) -> bool:
        return self.text.startswith(literal, self.position)

    def accept(self, literal: str) -> bool:
        found = self.text.startswith(literal, self.position)
        if found:
            self.move_to(self.position + len(literal))
        return found

    def expect(self, literal: str) -> None:
        if not self.accept(literal):
            raise self.expected(f"'{literal}'")

    def match(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        found = pattern.match(self.text, self.position)
        if found:
            self.move_to(found.end())
        return found

    def take(self, pattern: re.Pattern[str], what: str) -> re.Match[str]:
        found = self.match(pattern)
        if found is None:
            raise self.expected(what)
        return found

    def string(self) -> str:
        text = self.take(STRING, "a string")[1]
        return _ESCAPE.sub(_unescaped, text.encode(errors="surrogateescape")).decode(
            errors="replace"
        )

    def word_or_string(self, what: str) -> str:
        return self.string() if self.sees('"') else self.take(WORD, what)[0]

    def symbol(self) -> str:
        self.expect("@")
        return self.word_or_string("a name")

    def separated(self, item: Callable[[], Item]) -> list[Item]:
        """One or more items with commas between."""
        items = [item()]
        while self.accept(","):
            items.append(item())
        return items

    def enclosed(self, opening: str, item: Callable[[], Item], closing: str) -> list[Item]:
        self.expect(opening)
        items = [] if self.sees(closing) else self.separated(item)
        self.expect(closing)
        return items

    def bracketed(self) -> str:
        """Pass over the bracket at the cursor and all that it holds, and return what it holds."""
        start = self.position
        self.position += 1
        return self.close_bracket(self.text[start], start)

    def close_bracket(self, opening: str, start: int) -> str:
        """Pass over the rest of a bracket that opened at `start`, and return that rest."""
        first, unclosed = self.position, [opening]
        for found in _BRACKETS.finditer(self.text, first):
            if found[0][0] == "@":
                self.references[found["symbol"] or found[1]] += 1
            follow_brackets(self, found, unclosed)
            if not unclosed:
                self.move_to(found.end())
                return self.text[first : found.start()]
        raise self.error("this bracket is never closed", start)

    def since(self, start: int) -> str:
        return self.text[start : self.token_end]

    @contextmanager
    def nested(self) -> Iterator[None]:
        self._depth += 1
        if self._depth > _DEEPEST:
            raise LimitError(f"the text nests more than {MAX_NESTING} deep", where=self.place())
        yield
        self._depth -= 1

    @contextmanager
    def blaming(self, position: int) -> Iterator[None]:
        """Give this place to the errors that have none."""
        try:
            yield
        except Error as error:
            error.where = error.where or self.place(position)
            raise

    def place(self, position: int | None = None) -> str:
        position = self.position if position is None else position
        line = self.text.count("\n", 0, position) + 1
        column = position - self.text.rfind("\n", 0, position)
        return f"{self.name}, line {line}, column {column}"

    def error(self, cause: str, position: int | None = None) -> ModelError:
        return ModelError(cause, where=self.place(position), remedy="correct the text there")

    def expected(self, what: str) -> ModelError:
        found = _NEXT_WORD.match(self.text, self.position)
        return self.error(f"expected {what}, but found {repr(found[0]) if found else 'the end'}")


def follow_brackets(scanner: Scanner, token: re.Match[str], unclosed: list[str]) -> None:
    """Bring the open brackets up to date. `<` and `>` may also be comparisons, which pair with
    nothing."""
    mark = token[0]
    if mark == '"':
        raise scanner.error("this string does not end", token.start())
    if mark in ("(", "[", "{", "<"):
        unclosed.append(mark)
    elif mark == ">" and unclosed[-1:] == ["<"]:
        unclosed.pop()
    elif mark in _OPENING:
        while unclosed[-1:] == ["<"]:
            unclosed.pop()
        if not unclosed or unclosed.pop() != _OPENING[mark]:
            raise scanner.error(f"this '{mark}' closes no '{_OPENING[mark]}'", token.start())


def _unescaped(escape: re.Match[bytes]) -> bytes:
    code = escape[1]
    return bytes([int(code, 16)]) if len(code) == 2 else {b"n": b"\n", b"t": b"\t"}.get(code, code)
