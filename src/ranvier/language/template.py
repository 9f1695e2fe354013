"""A chat template, with the settings and helpers that transformers gives one.

It comes with the model, and so is untrusted: Jinja's sandbox keeps it from Python's objects, and a
count of its turns and calls keeps it from running for ever.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Mapping, Sequence, Sized
from contextvars import ContextVar
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

from ranvier.graph.errors import Error, InputError, LimitError, ModelError, UnsupportedError

try:
    from jinja2 import TemplateError, nodes
    from jinja2.ext import Extension, loopcontrols
    from jinja2.parser import Parser
    from jinja2.runtime import Context
    from jinja2.sandbox import ImmutableSandboxedEnvironment
except ImportError as error:
    raise UnsupportedError(
        f"a chat needs the jinja2 package ({error})",
        remedy='install the extra `text`, or: pip install "tokenizers>=1" jinja2',
    ) from None

_MOST_STEPS = 2_000_000
# A call takes about as long as this many turns of a loop.
_STEPS_OF_A_CALL = 4
_steps_left: ContextVar[int] = ContextVar("steps_left", default=_MOST_STEPS)


class ChatTemplate:
    def __init__(self, text: str, path: Path, special_tokens: Mapping[str, str]) -> None:
        self._path, self._special_tokens = path, special_tokens
        sandbox = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _Marks])
        sandbox.filters |= {"tojson": _to_json, "counted": _counted}
        sandbox.globals |= {"raise_exception": _refuse, "strftime_now": _now}
        try:
            tree = sandbox.parse(text)
            for loop in list(tree.find_all(nodes.For)):
                loop.iter = nodes.Filter(
                    loop.iter, "counted", [], [], None, None, lineno=loop.lineno
                )
            tree.set_environment(sandbox)
            self._template = sandbox.from_string(tree)
        except (TemplateError, SyntaxError, RecursionError) as error:
            raise ModelError(f"the chat template cannot be read: {error}", where=path) from None

    def render(self, messages: Sequence[Mapping[str, Any]]) -> str:
        """The prompt, up to where the answer starts."""
        _expect_messages(messages)
        _steps_left.set(_MOST_STEPS)
        try:
            return self._template.render(
                self._special_tokens,
                messages=list(messages),
                add_generation_prompt=True,
                tools=None,
                documents=None,
            )
        except Error as error:
            error.where = str(self._path)
            raise
        except Exception as error:  # The template is a program, and may raise anything.
            raise ModelError(
                f"the chat template failed: {type(error).__name__}: {error}",
                where=self._path,
                remedy="check that the messages are of the form that the model's card shows",
            ) from None


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(["*", "**"])

    def call(self, context: Context, function: Callable[..., Any], /, *args: Any, **kw: Any) -> Any:
        _spend(_STEPS_OF_A_CALL)
        return super().call(context, function, *args, **kw)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        for value, times in (left, right), (right, left):
            if isinstance(times, int) and isinstance(value, Sized):
                _spend(max(times, 0) * len(value))
        if isinstance(left, int) and isinstance(right, int):
            _spend(left.bit_length() * (abs(right) if operator == "**" else 1))
        return super().call_binop(context, operator, left, right)


class _Marks(Extension):
    """`{% generation %}` marks the assistant's words for training, and writes nothing."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _expect_messages(messages: object) -> None:
    remedy = 'give a list such as [{"role": "user", "content": "Hello"}]'
    if not isinstance(messages, list | tuple) or not messages:
        raise InputError("a chat needs a list of at least one message", remedy=remedy)
    for number, message in enumerate(messages):
        is_mapping = isinstance(message, Mapping)
        if not is_mapping or "role" not in message or not {"content", "tool_calls"} & set(message):
            raise InputError(f"message {number} lacks a role or a content", remedy=remedy)


def _spend(steps: int) -> None:
    _steps_left.set(left := _steps_left.get() - steps)
    if left < 0:
        cause = f"the chat template takes more than {_MOST_STEPS:,} steps"
        raise LimitError(cause, remedy="give fewer messages, or download the model again")


def _counted(items: Iterable[Any]) -> list[Any]:
    listed = list(items)
    _spend(1 + len(listed))
    return listed


def _to_json(value: Any, ensure_ascii: bool = False, indent: Any = None, **options: Any) -> str:
    """Jinja's own escapes the characters of HTML."""
    layout = {name: options[name] for name in ("separators", "sort_keys") if name in options}
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **layout)


def _refuse(reason: str) -> NoReturn:
    raise InputError(f"the chat template refuses: {reason}", remedy="change the messages to suit")


def _now(layout: str) -> str:
    return datetime.now().strftime(layout)
