"""job.json: what the results in a folder depend on, in each version of that folder."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ranvier.graph.errors import InputError
from ranvier.model import internals
from ranvier.tools.batch.seals import digest_at, digest_in
from ranvier.tools.batch.work import Task
from ranvier.tools.files import write_text
from ranvier.tools.media.preparation import Preparation
from ranvier.tools.plain import to_json
from ranvier.tools.subject import Subject

JOB, VERSION = "job.json", 2
PREPARATION = "preparation"
_LABELS = "list of labels"


class Record(NamedTuple):
    """`terms` has whatever decides the results: a folder never mixes those of two jobs.

    `inherited` has the options of the version 1 folder that this one was, whose preparation it
    keeps. `upgrading` is set until all of that folder's inputs have run again. `unprepared` is set
    if the last run stopped for want of a preparation, which the next may then bring.
    """

    source: str
    terms: dict[str, Any]
    inherited: dict[str, Any] | None = None
    upgrading: bool = False
    unprepared: bool = False

    def write(self, folder: Path) -> None:
        fields = {"version": VERSION, **self._asdict()}
        write_text(folder / JOB, to_json(fields, indent=1) + "\n")

    def differences(self, terms: dict[str, Any]) -> list[str]:
        changed = [key for key, value in self.terms.items() if terms.get(key) != value]
        # Version 1 misread some lists of labels. All its inputs run again, so no two lists can mix.
        is_labelled = terms[_LABELS] != _digest_of_labels(())
        return [key for key in changed if not (key == _LABELS and is_labelled and self.is_old)]

    @property
    def is_old(self) -> bool:
        return PREPARATION not in self.terms


def read_record(folder: Path) -> Record:
    try:
        fields = dict(json.loads((folder / JOB).read_bytes()))
        version = fields.pop("version", 1)
        if version > VERSION:
            cause = f"a later release wrote this folder, in version {version}"
            raise InputError(
                cause, where=folder, remedy="upgrade Ranvier, or give another --output"
            )
        record = _from_version_1(fields) if version == 1 else Record(**fields)
        return record._replace(source=str(record.source), terms=dict(record.terms))
    except (FileNotFoundError, ValueError, TypeError, KeyError, RecursionError):
        cause = "the folder has results that no batch of Ranvier's wrote"
        raise InputError(cause, where=folder, remedy="give another --output") from None


def _from_version_1(fields: dict[str, Any]) -> Record:
    shapes, options = fields[PREPARATION]
    source = re.sub(r", \d+ bytes, changed -?\d+$", "", fields["source of inputs"])
    terms = {key: fields[key] for key in ("model", _LABELS, "--top", "--arrays")}
    terms |= {"--shape": shapes, "--precision": "full"}
    return Record(source, terms, dict(options), upgrading=True)


def inherited_preparations(subject: Subject, record: Record) -> Sequence[Preparation] | None:
    """What a folder that began as version 1 was prepared with, unless a flag now says otherwise."""
    if record.inherited is None:
        return None
    found = subject.released_preparations(record.inherited)
    # The same flags give the range of samples and of pixels, and only the latter was guessed.
    typed = subject.flags._replace(samples=None).plain()
    is_agreed = any(typed.items() <= preparation.plain().items() for preparation in found)
    return found if is_agreed else None


def terms_of(subject: Subject, task: Task) -> dict[str, Any]:
    weights = getattr(internals.source(subject.model), "external_files", ())
    own_labels = (tuple(labels.names) for labels in task.answerer.own_labels)
    terms = {
        "model": [digest_at(subject.path), subject.signature, *map(digest_at, sorted(weights))],
        "--shape": subject.shapes,
        PREPARATION: [preparation.plain() for preparation in task.reader.preparations],
        _LABELS: _digest_of_labels(task.answerer.labels),
        "list of the model's labels": _digest_of_labels(sum(own_labels, ())),
        "--top": task.answerer.top,
        "use of --top": task.answerer.is_top_given,
        "--task": subject.task,
        "--threshold": subject.threshold,
        "--precision": task.compiled.precision,
        "--arrays": task.keep_arrays,
    }
    return dict(json.loads(to_json(terms)))


def _digest_of_labels(labels: Sequence[str]) -> str:
    return digest_in(repr(tuple(labels)).encode())
