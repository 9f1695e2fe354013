"""Where two ways of running a model part: devices, runtimes, or a model and its twin."""

from __future__ import annotations

import difflib
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from ranvier.devices import registry
from ranvier.graph.errors import InputError, UnsupportedError
from ranvier.graph.source import Port
from ranvier.graph.types import Array
from ranvier.tools.difference import Difference, difference
from ranvier.tools.measuring import peers
from ranvier.tools.operators import operators, shapes_of, tapped
from ranvier.tools.quantized import is_quantized, to_real, to_stored
from ranvier.tools.subject import Subject

# Quantizing to 8 bits commonly costs a few hundredths of a tensor's range.
TWIN_TOLERANCE = 0.1


class Row(NamedTuple):
    """A tensor. An output of the model has no `position` or `operator`."""

    position: int | None
    operator: str | None
    tensor: str
    difference: Difference
    within: bool


class Comparison(NamedTuple):
    model: str
    against: str
    tolerance: float | None
    agree: bool
    first_divergence: Row | None
    layers: list[Row]
    outputs: list[Row]


class Seen(NamedTuple):
    """A tensor as one side computed it."""

    port: Port
    array: Array
    position: int | None = None
    operator: str | None = None


class Side(NamedTuple):
    layers: list[Seen]
    outputs: list[Seen]


Pairs = list[tuple[Seen, Array]]


def compare(subject: Subject, against: str, tolerance: float | None) -> Comparison:
    """`against` is a peer's name, a device's name or the path of another model."""
    devices, is_twin = [device.name for device in registry.survey()], False
    if against in peers.PEERS:
        layers, outputs = _against_peer(subject, against)
    elif against in devices:
        layers, outputs = _against_device(subject, against)
    elif Path(against).is_file():
        layers, outputs = _against_twin(subject, replace(subject, path=Path(against)))
        is_twin = True
        tolerance = TWIN_TOLERANCE if tolerance is None else tolerance
    else:
        raise InputError(
            f"{against!r} is not a device, a peer or a file",
            where="--against",
            remedy=f"give another model's path, or one of {', '.join([*devices, *peers.PEERS])}",
        )

    def row(ours: Seen, theirs: Array) -> Row:
        found = difference(ours.array, theirs)
        return Row(ours.position, ours.operator, ours.port.name, found, found.within(tolerance))

    inner, final = [row(*pair) for pair in layers], [row(*pair) for pair in outputs]
    first = next((row for row in inner + final if not row.within), None)
    # Two models only promise like outputs, but one model must be the same throughout.
    agree = all(row.within for row in (final if is_twin else inner + final))
    return Comparison(subject.model.name, against, tolerance, agree, first, inner, final)


def _run(subject: Subject, inputs: Sequence[Array]) -> Side:
    """Showing every layer rules out some fusion, so the outputs come from an ordinary run."""
    model = subject.model
    outputs = list(map(Seen, model.outputs, subject.compile().run(*inputs)))
    computed = {o.position: o.name for o in operators(model, shapes_of(inputs)) if not o.constant}
    try:
        exposed, positions = tapped(model)
    except UnsupportedError:
        return Side([], outputs)
    arrays = subject.compile(exposed).run(*inputs)
    layers = [
        Seen(port, array, position, computed[position])
        for port, array, position in zip(exposed.outputs, arrays, positions, strict=True)
        if position in computed
    ]
    return Side(layers, outputs)


def _pairs(ours: Sequence[Seen], theirs: Sequence[Array]) -> Pairs:
    if len(ours) != len(theirs):
        raise InputError(
            f"one side has {len(ours)} outputs and the other {len(theirs)}",
            remedy="compare two forms of the same network",
        )
    return list(zip(ours, theirs, strict=True))


def _against_device(subject: Subject, device: str) -> tuple[Pairs, Pairs]:
    inputs = subject.arrays()
    ours, theirs = _run(subject, inputs), _run(replace(subject, devices=[device]), inputs)
    layers = _pairs(ours.layers, [seen.array for seen in theirs.layers])
    return layers, _pairs(ours.outputs, [seen.array for seen in theirs.outputs])


def _against_peer(subject: Subject, peer: str) -> tuple[Pairs, Pairs]:
    inputs = subject.arrays()
    ours = _run(subject, inputs)
    names = [seen.port.name for seen in ours.outputs]
    job = peers.Job(subject.path, inputs, names, signature=subject.signature)
    outputs = _pairs(ours.outputs, peers.start(peer, job)[1])
    # A peer's tensors are found by name, which a file may leave out or use twice.
    by_name: dict[str, list[Seen]] = {}
    for seen in ours.layers:
        by_name.setdefault(seen.port.name, []).append(seen)
    named = [found[0] for name, found in by_name.items() if name and len(found) == 1]
    if not named:
        return [], outputs
    with tempfile.TemporaryDirectory() as folder, peers.blaming(peer, job):
        job = peers.with_outputs(job, [seen.port.name for seen in named], Path(folder))
        return _pairs(named, peers.start(peer, job)[1]), outputs


def _against_twin(subject: Subject, twin: Subject) -> tuple[Pairs, Pairs]:
    """Both get the same real inputs, and are compared in real values."""
    if len(subject.ports) != len(twin.ports):
        raise InputError(
            f"one model has {len(subject.ports)} inputs and the other {len(twin.ports)}",
            remedy="compare two forms of the same network",
        )
    # The quantized one knows the range of its inputs, and can hold fewer values.
    lead = twin if any(map(is_quantized, twin.ports)) else subject
    real = list(map(to_real, lead.arrays(), lead.ports))
    ours, theirs = (_run(s, list(map(to_stored, real, s.ports))) for s in (subject, twin))

    def in_real_values(pairs: Pairs) -> Pairs:
        return [(seen._replace(array=_real(seen)), array) for seen, array in pairs]

    # Converters rename tensors and add conversions, so layers are matched by kind and shape.
    first, second = ([(s.operator, s.array.shape) for s in side.layers] for side in (ours, theirs))
    blocks = difflib.SequenceMatcher(None, first, second, autojunk=False).get_matching_blocks()
    layers = [
        (ours.layers[start + step], _real(theirs.layers[other + step]))
        for start, other, length in blocks
        for step in range(length)
    ]
    outputs = _pairs(ours.outputs, list(map(_real, theirs.outputs)))
    return in_real_values(layers), in_real_values(outputs)


def _real(seen: Seen) -> Array:
    return to_real(seen.array, seen.port)
