"""Where two ways of running a model part: devices, runtimes, or a model and its twin."""

from __future__ import annotations

import difflib
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence, Sized
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from ranvier.devices import registry
from ranvier.graph.errors import InputError, UnsupportedError
from ranvier.graph.source import Port
from ranvier.graph.types import Array, is_integer, show_shape
from ranvier.runtime.precision import resolve_precision
from ranvier.tools.difference import (
    FAST_TOLERANCE,
    FLOAT_TOLERANCE,
    Difference,
    difference,
    magnitude,
)
from ranvier.tools.measuring import peers
from ranvier.tools.operators import Operator, operators, shapes_of, tapped
from ranvier.tools.quantized import is_quantized, to_real, to_stored
from ranvier.tools.reports.noise import harmless
from ranvier.tools.subject import Subject
from ranvier.tools.units import several

# Quantizing to 8 bits commonly costs a few hundredths of a tensor's range.
TWIN_TOLERANCE = 0.1
_SAME_NETWORK = "compare two forms of the same network"


class Row(NamedTuple):
    """A tensor. An output of the model has no `position` or `operator`. `noise` is past the
    tolerance only by rounding that harms nothing, and counts as `within`."""

    position: int | None
    operator: str | None
    tensor: str
    difference: Difference
    within: bool
    noise: bool = False


class Comparison(NamedTuple):
    model: str
    against: str
    tolerance: float | None
    agree: bool
    first_divergence: Row | None
    layers: list[Row]
    outputs: list[Row]
    assumptions: list[str]


class Seen(NamedTuple):
    """A tensor as one side computed it."""

    port: Port
    array: Array
    position: int | None = None
    operator: str | None = None


class Side(NamedTuple):
    layers: list[Seen]
    outputs: list[Seen]
    inputs: list[Seen]
    operators: list[Operator]


Pairs = list[tuple[Seen, Array]]


class Meeting(NamedTuple):
    """Our side, and those of its tensors that have a counterpart."""

    ours: Side
    layers: Pairs
    outputs: Pairs
    assumptions: list[str]


def compare(subject: Subject, against: str, tolerance: float | None) -> Comparison:
    """`against` is a peer's name, a device's name or the path of another model.

    Only our side takes the subject's precision, so that the comparison shows what that costs.
    """
    is_fast = resolve_precision(subject.precision) == "fast"
    devices, is_twin = registry.names(), False
    if against in peers.PEERS:
        met = _against_peer(subject, against)
    elif against in devices:
        met = _against_device(subject, against)
    elif Path(against).is_file():
        met = _against_twin(subject, Path(against))
        is_twin = True
        tolerance = TWIN_TOLERANCE if tolerance is None else tolerance
    else:
        raise InputError(
            f"{against!r} is not a device, a peer or a file",
            where="--against",
            remedy=f"give another model's path, or one of {', '.join([*devices, *peers.PEERS])}",
        )

    def row(seen: Seen, theirs: Array) -> Row:
        found = difference(seen.array, theirs)
        is_rounded = is_fast and tolerance is None and not found.integers
        within = found.within(FAST_TOLERANCE if is_rounded else tolerance)
        return Row(seen.position, seen.operator, seen.port.name, found, within)

    inner, final = [row(*pair) for pair in met.layers], [row(*pair) for pair in met.outputs]
    inner = _excusing_noise(inner, met.ours, tolerance)
    first = next((row for row in inner + final if not row.within), None)
    # Two models or precisions only promise like outputs. Otherwise all must be the same.
    agree = all(row.within for row in (final if is_twin or is_fast else inner + final))
    return Comparison(
        subject.model.name, against, tolerance, agree, first, inner, final, met.assumptions
    )


def _excusing_noise(rows: list[Row], ours: Side, tolerance: float | None) -> list[Row]:
    errors: dict[int, float] = defaultdict(float)
    for row in rows:
        if row.position is not None and not row.within:
            # Integers are not rounded by chance.
            error = math.inf if row.difference.integers else row.difference.largest
            errors[row.position] = max(errors[row.position], error)
    if not errors:
        return rows
    magnitudes: dict[int, float] = defaultdict(float)
    for seen in ours.layers:
        assert seen.position is not None
        magnitudes[seen.position] = max(magnitudes[seen.position], _magnitude(seen))
    rounding = FLOAT_TOLERANCE if tolerance is None else min(tolerance, FLOAT_TOLERANCE)
    inputs = list(map(_magnitude, ours.inputs))
    excused = harmless(ours.operators, inputs, magnitudes, errors, rounding)
    return [
        row._replace(within=True, noise=not row.within) if row.position in excused else row
        for row in rows
    ]


def _magnitude(seen: Seen) -> float:
    """Indices and masks set no scale for floats."""
    is_real = is_quantized(seen.port) or seen.array.dtype.kind not in "biu"
    return magnitude(to_real(seen.array, seen.port)) if is_real else 0.0


def _run(subject: Subject, inputs: Sequence[Array]) -> Side:
    """Showing every layer rules out some fusion, so the outputs come from an ordinary run."""
    model = subject.model
    outputs = list(map(Seen, model.outputs, subject.run(inputs)))
    given, listed = list(map(Seen, model.inputs, inputs)), operators(model, shapes_of(inputs))
    computed = {o.position: o.name for o in listed if not o.constant}
    try:
        exposed, positions = tapped(model)
    except UnsupportedError:
        return Side([], outputs, given, listed)
    arrays = subject.run(inputs, exposed)
    layers = [
        Seen(port, array, position, computed[position])
        for port, array, position in zip(exposed.outputs, arrays, positions, strict=True)
        if position in computed
    ]
    return Side(layers, outputs, given, listed)


def _expect_as_many(ours: Sized, theirs: Sized, what: str) -> None:
    if len(ours) != len(theirs):
        cause = f"one side has {several(len(ours), what)} and the other {len(theirs)}"
        raise InputError(cause, remedy=_SAME_NETWORK)


def _pairs(ours: Sequence[Seen], theirs: Sequence[Array]) -> Pairs:
    _expect_as_many(ours, theirs, "output")
    return list(zip(ours, theirs, strict=True))


def _against_device(subject: Subject, device: str) -> Meeting:
    inputs = subject.arrays()
    other = replace(subject, devices=[device], precision="full")
    ours, theirs = _run(subject, inputs), _run(other, inputs)
    layers = _pairs(ours.layers, [seen.array for seen in theirs.layers])
    outputs = _pairs(ours.outputs, [seen.array for seen in theirs.outputs])
    return Meeting(ours, layers, outputs, subject.assumptions())


def _against_peer(subject: Subject, peer: str) -> Meeting:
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
        return Meeting(ours, [], outputs, subject.assumptions())
    job = job._replace(outputs=[seen.port.name for seen in named], is_inner=True)
    return Meeting(ours, _pairs(named, peers.start(peer, job)[1]), outputs, subject.assumptions())


def _against_twin(subject: Subject, path: Path) -> Meeting:
    """Both get the same real inputs, and are compared in real values."""
    shapes = [(str(position), shape) for position, shape in subject.given_shapes.items()]
    twin = replace(subject, path=path, shapes=shapes, precision="full")
    _expect_as_many(subject.ports, twin.ports, "input")
    # The quantized one knows the range of its inputs, and can hold fewer values.
    lead = twin if any(map(is_quantized, twin.ports)) else subject
    lead = replace(lead, flags=lead.flags._replace(quantize=True))
    inputs = list(map(Seen, lead.ports, lead.arrays()))
    ours, theirs = (_run(s, _inputs_for(s.ports, inputs)) for s in (subject, twin))
    _expect_as_many(ours.outputs, theirs.outputs, "output")
    layers = [_on_one_scale(*pair) for pair in _like_layers(ours.layers, theirs.layers)]
    wanted = [seen.port._replace(shape=seen.array.shape) for seen in ours.outputs]
    outputs = list(map(_on_one_scale, ours.outputs, _in_order_of(wanted, theirs.outputs)))
    return Meeting(ours, layers, outputs, lead.assumptions())


def _inputs_for(ports: Sequence[Port], inputs: Sequence[Seen]) -> list[Array]:
    arrays = []
    for port, given in zip(ports, _in_order_of(ports, inputs), strict=True):
        if not _fits(given.array, port):
            ours, theirs = show_shape(port.shape), show_shape(given.array.shape)
            cause = f"one model takes {ours} and the other {theirs}"
            raise InputError(cause, where=f"input {port.name!r}", remedy=_SAME_NETWORK)
        real = to_real(given.array, given.port)
        arrays.append(given.array if _share_steps(port, given.port) else to_stored(real, port))
    return arrays


def _in_order_of(ports: Sequence[Port], tensors: Sequence[Seen]) -> Iterator[Seen]:
    """Converters reorder inputs and outputs. The shape decides, then the name, then the order."""
    left = list(tensors)
    for port in ports:
        likeness = [(_fits(seen.array, port), seen.port.name == port.name) for seen in left]
        yield left.pop(likeness.index(max(likeness)))


def _fits(array: Array, port: Port) -> bool:
    """A model exported for one item also takes a batch."""
    if port.shape is None:
        return True
    extents = enumerate(zip(port.shape, array.shape, strict=False))
    fixed = ((a, b) for axis, (a, b) in extents if isinstance(a, int) and (axis or a != 1))
    return len(port.shape) == array.ndim and all(a == b for a, b in fixed)


def _share_steps(first: Port, second: Port) -> bool:
    """TOSA and ONNX give an integer tensor no scale, so it is taken to have its twin's."""
    return first.dtype == second.dtype and not (is_quantized(first) and is_quantized(second))


def _on_one_scale(ours: Seen, theirs: Seen) -> tuple[Seen, Array]:
    if _share_steps(ours.port, theirs.port):
        return ours, theirs.array
    return ours._replace(array=to_real(ours.array, ours.port)), to_real(theirs.array, theirs.port)


def _like_layers(ours: Sequence[Seen], theirs: Sequence[Seen]) -> Iterator[tuple[Seen, Seen]]:
    """Converters rename tensors and add conversions, so layers are matched by kind and shape."""

    def likeness(seen: Seen) -> tuple[str, tuple[int, ...]]:
        return str(seen.operator).lower().removeprefix("tosa."), seen.array.shape

    def is_real(seen: Seen) -> bool:
        return is_quantized(seen.port) or not is_integer(seen.port.dtype)

    first, second = list(map(likeness, ours)), list(map(likeness, theirs))
    matcher = difflib.SequenceMatcher(None, first, second, autojunk=False)
    for start, other, length in matcher.get_matching_blocks():
        for a, b in zip(ours[start : start + length], theirs[other : other + length], strict=True):
            if a.port.dtype == b.port.dtype or is_real(a) == is_real(b):
                yield a, b
