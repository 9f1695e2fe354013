"""`ranvier generate`: a language model's answer to a prompt, or a chat with it."""

from __future__ import annotations

import io
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import click

from ranvier.cli import options
from ranvier.graph.errors import InputError, LimitError
from ranvier.language import LanguageModel
from ranvier.language.folder import Folder
from ranvier.tools import notices

Message = dict[str, str]

# What could steer a terminal, or reorder what it shows. Tabs, and the joiners in emoji, cannot.
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


@click.command(short_help="Answer a prompt with a language model, or chat with it.")
@click.argument("folder", type=options.PATH)
@click.argument("prompt", required=False)
@click.option("--system", metavar="TEXT", help="A system message to start the chat with.")
@click.option("--raw", is_flag=True, help="Continue the prompt, without the chat template.")
@click.option("--max-tokens", type=click.IntRange(min=0), metavar="N", help="The longest answer.")
@click.option(
    "--temperature", type=options.amount, default="0", metavar="T", help="0 is greedy. [default: 0]"
)
@click.option(
    "--top-p",
    type=click.FloatRange(0, 1),
    default=1.0,
    metavar="P",
    help="Sample from the likeliest tokens that add up to this. [default: 1]",
)
@click.option("--seed", type=int, metavar="N", help="Makes sampling repeatable.")
@options.placing
def generate(
    folder: Path,
    prompt: str | None,
    system: str | None,
    raw: bool,
    devices: tuple[str, ...],
    threads: int | None,
    precision: str | None,
    **sampling: Any,
) -> None:
    """Stream the answer of the language model in FOLDER to PROMPT, or with no prompt, chat.

    A PROMPT of - is read from standard input. A model without a chat template continues it.
    """
    if raw and (prompt is None or system is not None):
        raise click.UsageError("--raw needs a prompt, and takes no --system.")
    # What the folder lacks is better told before the model is compiled.
    files = Folder(folder)
    files.file("tokenizer.json")
    if prompt is None or system is not None:
        files.chat_template()
    # Bytes in another encoding then reach the check of the prompt, which explains.
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="surrogateescape")
    if prompt == "-":
        prompt = sys.stdin.read().removeprefix("\ufeff").removesuffix("\n")
    with notices.compiling(files.path.name):
        model = LanguageModel(folder, options.names(devices) or None, threads, precision)
    messages = [] if system is None else [{"role": "system", "content": system}]
    if prompt is None:
        _chat(model, messages, sampling)
    elif raw or not files.has_chat_template:
        _show(model.complete(prompt, **sampling), [])
    else:
        _show(model.chat([*messages, {"role": "user", "content": prompt}], **sampling), [])


def _chat(model: LanguageModel, messages: list[Message], sampling: dict[str, Any]) -> None:
    """At a terminal, Ctrl-C ends only the answer, and a message that is refused is forgotten."""
    is_typed = sys.stdin.isatty()
    for line in filter(str.strip, _typed_lines() if is_typed else sys.stdin):
        asked = {"role": "user", "content": line.strip().removeprefix("\ufeff")}
        pieces: list[str] = []
        try:
            _show(model.chat([*messages, asked], **sampling), pieces)
        except KeyboardInterrupt:
            if not is_typed:
                raise
        except (InputError, LimitError) as error:
            if not is_typed:
                raise
            click.echo(f"{type(error).__name__}: {error}", err=True)
        if pieces:
            messages += asked, {"role": "assistant", "content": "".join(pieces)}


def _typed_lines() -> Iterator[str]:
    with suppress(ImportError):
        import readline  # noqa: F401  Gives `input` its editing keys and history.
    click.echo("Ctrl-C stops an answer, and Ctrl-D ends the chat.", err=True)
    with suppress(EOFError):
        while True:
            yield input("> ")
    click.echo()


def _show(pieces: Iterable[str], shown: list[str]) -> None:
    try:
        for piece in pieces:
            shown.append(piece)
            click.echo(_CONTROLS.sub(lambda found: ascii(found[0])[1:-1], piece), nl=False)
    finally:
        click.echo()
