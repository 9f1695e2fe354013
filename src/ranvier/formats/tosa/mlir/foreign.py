"""Passes over an operator whose custom syntax only its own dialect knows.

Whatever that syntax is, its brackets pair up, its values start with `%`, and its regions hold
operators. It ends where the next operator, block or alias plainly begins. Taking two foreign
operators for one, or one for two, does no harm: all that they touch keeps its type either way.
"""

from __future__ import annotations

import re
from collections.abc import Iterator

from ranvier.formats.tosa.mlir.scanner import STRING, USE, WORD, Scanner, follow_brackets

_RESULTS = r"%[\w$.-]++(?::[0-9]++)?(?:\s*+,\s*+%[\w$.-]++(?::[0-9]++)?)*+\s*+=\s*+"
_NAME = r'(?:[A-Za-z_]\w*+\.[A-Za-z_]|"[^"\n]*+"\s*+\(|call\b)'
_BEGINS_ANYWHERE = re.compile(
    rf'\}}|\{{-#|{_RESULTS}{_NAME}|"?(?:tosa|func)\.\w|\w++\.yield\b|return\b'
    r"|\^[\w$.-]++(?:\([^()]*+\))?:"
)
_BEGINS_A_LINE = re.compile(rf"{_RESULTS}[A-Za-z_]|{_NAME}|module\b|\^|[#!][\w$.]++\s*+=")
_BEGINS_A_REGION = re.compile(
    rf'\^|{_RESULTS}["A-Za-z_]|(?:[A-Za-z_][\w$.]*+|{STRING.pattern})\s*+[^\s=,:}}]'
)
_TOKEN = re.compile(rf"{STRING.pattern}|->|<=|[#!^]?[\w$.]++|.")
# Inside brackets nothing begins, so longer stretches can be taken at once.
_STRETCH = re.compile(r'[^][(){}<>%@"/-]++')
_SYMBOL = re.compile(rf"@(?:({WORD.pattern})|{STRING.pattern})")
_CONTINUING = (",", "=", ":", "->")


def parts(scanner: Scanner) -> Iterator[re.Match[str] | None]:
    """Each value that the operator names, and None at each region, which the caller then reads."""
    start, previous = scanner.position, ""
    unclosed: list[str] = []
    while unclosed or not _has_ended(scanner, previous):
        previous = ""
        if scanner.at_end:
            raise scanner.error("a bracket of this operator is never closed", start)
        if use := scanner.match(USE):
            yield use
        elif symbol := scanner.match(_SYMBOL):
            scanner.references[symbol[1] or symbol[2]] += 1
        elif scanner.sees("{") and "<" not in unclosed[-1:] and _sees_region(scanner):
            yield None
        elif not (unclosed and scanner.match(_STRETCH)):
            token = scanner.take(_TOKEN, "the rest of the operator")
            follow_brackets(scanner, token, unclosed)
            previous = token[0]


def _has_ended(scanner: Scanner, previous: str) -> bool:
    text, position = scanner.text, scanner.position
    if scanner.at_end or previous in _CONTINUING:
        return scanner.at_end
    is_new_line = text.find("\n", scanner.token_end, position) >= 0
    return bool(
        _BEGINS_ANYWHERE.match(text, position)
        or (is_new_line and _BEGINS_A_LINE.match(text, position))
    )


def _sees_region(scanner: Scanner) -> bool:
    """Braces also hold dictionaries, and lists of all sorts."""
    before = scanner.token_end
    scanner.expect("{")
    found = _BEGINS_A_REGION.match(scanner.text, scanner.position)
    scanner.move_to(before)
    return found is not None
