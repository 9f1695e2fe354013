"""The parts that a sound model's inputs play: the waveform, the sample rate, and state."""

from __future__ import annotations

import re
from collections.abc import Sequence

from ranvier.graph.source import Port
from ranvier.graph.types import is_float, is_integer

# So many values are a frame of cepstra, mel bands or Fourier bins, and never a window of sound.
_BANDS = (13, 40, 80, 257, 513)
_MOST_BANDS = 128
_FEATURES = {"mel", "mels", "logmel", "mfcc", "mfccs", "fbank", "features", "feats", "spectrogram"}
_STATE = {"state", "states", "cache", "hidden", "cell", "memory", "h", "c"}
_DIRECTIONS = {"in", "input", "out", "output", "new", "next", "prev", "serving", "default"}


def waveform_shape(port: Port) -> list[int] | None:
    """The input's shape for one mono window, with -1 if any length will do. None if it has none."""
    declared = port.shape or ()
    shape = [dim if isinstance(dim, int) else 1 for dim in declared]
    lengths = [extent for extent in shape if extent != 1]
    open_axes = [axis for axis, dim in enumerate(declared) if not isinstance(dim, int)]
    if _words(port) & _FEATURES:
        return None
    if not lengths and open_axes:
        shape[open_axes[-1]] = -1
        return shape
    # An open axis beside a long one counts frames of features, unless it is the batch.
    if len(lengths) != 1 or not lengths[0] or lengths[0] in _BANDS or any(open_axes):
        return None
    return None if open_axes and lengths[0] <= _MOST_BANDS else shape


def takes_rate(port: Port) -> bool:
    is_single = all(dim == 1 for dim in port.shape or ())
    is_number = is_integer(port.dtype) or is_float(port.dtype)
    return is_single and is_number and bool(_words(port) & {"sr", "rate", "samplerate"})


def is_called_state(port: Port) -> bool:
    return bool({word.rstrip("0123456789") for word in _words(port)} & _STATE)


def sound_input(ports: Sequence[Port], free: Sequence[int], outputs: Sequence[Port]) -> int:
    """Which of the free inputs a recording is for."""

    def doubts(position: int) -> tuple[bool, ...]:
        port = ports[position]
        comes_back = any(_alike(port, output) for output in outputs)
        return waveform_shape(port) is None, is_called_state(port), comes_back

    return min(free, key=doubts)


def partners(
    ports: Sequence[Port], states: Sequence[int], outputs: Sequence[Port]
) -> dict[int, int]:
    """For each of these inputs that has one, the output that holds its next value."""
    found: dict[int, int] = {}
    # A model lists its state after its answer, so pairs that no name decides form from the end.
    for by_name in (True, False):
        for position in reversed(states):
            port = ports[position]
            fitting = [
                number
                for number, output in enumerate(outputs)
                if number not in found.values() and _alike(port, output)
                if not by_name or _words(port) - _DIRECTIONS == _words(output) - _DIRECTIONS
            ]
            if fitting:
                found.setdefault(position, fitting[-1])
    return found


def _alike(port: Port, output: Port) -> bool:
    if port.shape is None or (port.dtype, port.quantization) != (output.dtype, output.quantization):
        return False
    if output.shape is None:
        return is_called_state(output)
    return len(port.shape) == len(output.shape) and all(
        a == b or not (isinstance(a, int) and isinstance(b, int))
        for a, b in zip(port.shape, output.shape, strict=True)
    )


def _words(port: Port) -> set[str]:
    return set(re.findall(r"[a-z0-9]+", re.sub(r":\d+$", "", port.name.lower())))
