"""Turns a recording into a model's input."""

from __future__ import annotations

from typing import IO

import numpy as np
import soundfile

from ranvier.graph.errors import InputError
from ranvier.graph.source import Port
from ranvier.graph.types import Array, integer_range, is_integer, show_shape
from ranvier.tools.media.hints import Normalization
from ranvier.tools.quantized import is_quantized, to_stored

_USUAL_RATE = 16000


def fit(
    file: IO[bytes], port: Port, rate: int | None, normalization: Normalization | None
) -> tuple[Array, str]:
    """The input for this recording, and a note of what was done to it."""
    shape = _shape(port)
    length = max(shape) if min(shape) > 0 else None
    wanted_rate = rate or _USUAL_RATE
    try:
        with soundfile.SoundFile(file) as sound:
            own_rate, duration = sound.samplerate, sound.frames / sound.samplerate
            # One second more than the model takes keeps the resampler's edge out of the input.
            frames = sound.frames if length is None else (length // wanted_rate + 2) * own_rate
            channels = sound.read(frames, "float32", always_2d=True)
    except (soundfile.LibsndfileError, ValueError) as error:
        reason = getattr(error, "error_string", "its header gives no length")
        cause = f"the sound cannot be decoded: {reason}"
        raise InputError(cause, remedy="save it again, as WAV or FLAC") from None
    if not len(channels):
        raise InputError("the recording has no samples", remedy="record or save it again")
    samples = _resample(channels.mean(axis=1), wanted_rate / own_rate)
    notes = [f"{duration:.3g} s of sound as mono at {wanted_rate} Hz"]
    if rate is None:
        notes[0] += " (assumed; see --rate)"
    if length is not None and len(samples) != length:
        change = "cut" if len(samples) > length else "padded with silence"
        notes.append(f"{change} to {length / wanted_rate:.3g} s")
        samples = np.pad(samples[:length], (0, max(length - len(samples), 0)))
    if normalization:
        samples = (samples - normalization.mean[0]) / normalization.std[0]
        notes.append(normalization.describe("sample"))
    elif is_integer(port.dtype) and not is_quantized(port):
        low, high = integer_range(port.dtype)
        samples = (samples.astype(np.float64) + 1) * ((high - low + 1) / 2) + low
        notes.append(f"samples span the {port.dtype} range")
    else:
        notes.append("samples in -1..1")
    return to_stored(samples, port).reshape(shape), "; ".join(notes)


def _shape(port: Port) -> list[int]:
    """The input's shape for one recording, with -1 if any length will do."""
    declared = port.shape or ()
    shape = [dim if isinstance(dim, int) else 1 for dim in declared]
    long_axes = sum(extent > 1 for extent in shape)
    open_axes = [axis for axis, dim in enumerate(declared) if not isinstance(dim, int)]
    if not long_axes and open_axes:
        shape[open_axes[-1]] = -1
    elif long_axes != 1:
        raise InputError(
            f"input {port.name!r} has the shape {show_shape(port.shape)}, which holds no waveform",
            remedy="compute the features that the model takes, and give them in a .npy file",
        )
    return shape


def _resample(samples: Array, factor: float) -> Array:
    """Band-limited: the spectrum is cut off, or extended with zeros."""
    if factor == 1:
        return samples
    count = max(round(len(samples) * factor), 1)
    return np.fft.irfft(np.fft.rfft(samples), count) * (count / len(samples))
