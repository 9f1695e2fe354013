"""Turns a recording into a model's inputs, a window at a time."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import IO, NamedTuple

import numpy as np
import soundfile

from ranvier.graph.errors import InputError
from ranvier.graph.source import Port
from ranvier.graph.types import Array, integer_range, is_integer, show_shape
from ranvier.tools.media.preparation import Preparation, UnpreparedError, listing
from ranvier.tools.media.streaming import waveform_shape
from ranvier.tools.quantized import is_quantized, to_stored

_USUAL_RATES = (16000, 22050, 32000, 44100, 48000)
_COARSEST_STEP = 1 / 16
_BLOCK_SAMPLES = 1 << 18


class Window(NamedTuple):
    """The times are in seconds. Silence that fills the last window does not count."""

    start: float
    end: float
    array: Array
    note: str


class _Stream(soundfile.SoundFile):  # type: ignore[misc]
    def seekable(self) -> bool:
        """soundfile would seek after each read, which makes an MP3 decoder lose its place."""
        return False


def windows(file: IO[bytes], port: Port, how: Preparation) -> Iterator[Window]:
    """An input of any length takes the whole recording at once, unless there is a hop."""
    shape = waveform_shape(port)
    if shape is None:
        raise InputError(
            f"input {port.name!r} has the shape {show_shape(port.shape)}, which holds no waveform",
            remedy="compute the features that the model takes, and give them in a .npy file",
        )
    _expect_fine_steps(port, how)
    length = None if -1 in shape else max(shape)
    try:
        with _Stream(file) as sound:
            if not sound.frames:
                raise _no_samples()
            rate = how.rate or _fitting_rate(sound, length, port)
            hop = max(round(how.hop * rate), 1) if how.hop else length
            length = length or hop
            note = _note(sound, port, how, rate, length, hop)
            for start, samples in _cut(_blocks(sound, rate), length, hop):
                array = _stored(samples, length or len(samples), port, how).reshape(shape)
                yield Window(start / rate, (start + len(samples)) / rate, array, note)
                if how.first_window:
                    return
    except soundfile.LibsndfileError as error:
        cause = f"the sound cannot be decoded: {error.error_string}"
        raise InputError(cause, remedy="save it again, as WAV or FLAC") from None


def _expect_fine_steps(port: Port, how: Preparation) -> None:
    step = port.quantization.scale if port.quantization and is_quantized(port) else 0
    if step > _COARSEST_STEP and not how.samples:
        raise InputError(
            f"input {port.name!r} has steps of {step:.3g}, too coarse for samples in -1..1",
            remedy="give its features in a .npy file, or scale the samples with --std",
        )


def _no_samples() -> InputError:
    return InputError("the recording has no samples", remedy="record or save it again")


def _fitting_rate(sound: _Stream, length: int | None, port: Port) -> int:
    if sound.frames == length:
        return int(sound.samplerate)
    choices = []
    for rate in sorted({*_USUAL_RATES, sound.samplerate}):
        meaning = f"windows of {length / rate:.4g} s" if length else f"{rate / 1000:g} kHz"
        own = ", at the recording's own rate" if rate == sound.samplerate else ""
        choices.append((f"--rate {rate}", meaning + own))
    raise UnpreparedError(
        f"nothing says what sample rate input {port.name!r} was trained on",
        remedy=listing("add the flag for the rate that it was trained on, such as:", choices),
    )


def _blocks(sound: _Stream, rate: int) -> Iterator[Array]:
    """The recording in mono at this rate."""
    resampler = None
    if rate != sound.samplerate:
        import soxr

        resampler = soxr.ResampleStream(sound.samplerate, rate, 1, "float32")
    frames = max(_BLOCK_SAMPLES // max(sound.channels, rate // sound.samplerate), 1)
    mixing = np.full(sound.channels, 1 / sound.channels, np.float32)
    while len(block := sound.read(frames, "float32", always_2d=True)):
        mono = np.einsum("tc,c->t", block, mixing)
        yield resampler.resample_chunk(mono) if resampler else mono
    if resampler:
        yield resampler.resample_chunk(np.zeros(0, np.float32), last=True)


def _cut(
    blocks: Iterable[Array], length: int | None, hop: int | None
) -> Iterator[tuple[int, Array]]:
    """Each window's first sample, and its samples. The last may be short."""
    held, offset = np.zeros(0, np.float32), 0
    start = heard = 0
    if length is None or hop is None:
        held = np.concatenate([held, *blocks])
    else:
        for block in blocks:
            held = np.concatenate([held, block])
            while start + length <= offset + len(held):
                yield start, held[start - offset :][:length]
                heard, start = start + length, start + hop
            passed = min(start - offset, len(held))
            held, offset = held[passed:], offset + passed
    if offset + len(held) > max(start, heard):
        yield start, held
    elif not heard:
        raise _no_samples()


def _stored(samples: Array, length: int, port: Port, how: Preparation) -> Array:
    if how.standardize:
        samples = (samples - samples.mean()) / np.sqrt(samples.var() + 1e-7)
    if len(samples) < length:
        samples = np.pad(samples, (0, length - len(samples)))
    if how.samples:
        samples = (samples - how.samples.mean[0]) / how.samples.std[0]
    elif _is_pcm(port):
        low, high = integer_range(port.dtype)
        samples = (samples.astype(np.float64) + 1) * ((high - low + 1) / 2) + low
    return to_stored(samples, port)


def _is_pcm(port: Port) -> bool:
    return is_integer(port.dtype) and not is_quantized(port)


def _note(
    sound: _Stream, port: Port, how: Preparation, rate: int, length: int | None, hop: int | None
) -> str:
    notes = [f"sound as mono at {rate} Hz" + ("" if how.rate else " (it fits the input exactly)")]
    if length and sound.frames * rate < length * sound.samplerate:
        notes.append(f"padded with silence to {length / rate:.4g} s")
    elif length and hop and sound.frames * rate > length * sound.samplerate:
        which = "the first window" if how.first_window else "windows"
        every = f", one every {hop / rate:.4g} s" if hop != length else ""
        notes.append(f"{which} of {length / rate:.4g} s{every}")
    if how.standardize:
        notes.append("samples with mean 0 and variance 1")
    elif how.samples:
        notes.append(how.samples.describe("sample"))
    else:
        notes.append(
            f"samples span the {port.dtype} range" if _is_pcm(port) else "samples in -1..1"
        )
    return "; ".join(notes)
