"""Slide MLPerf Tiny's keyword spotter along a 16 kHz recording, with one reused execution.

python examples/spot_keyword.py mlperf_kws_int8.tflite yes.wav
"""

import sys

import numpy as np
import soundfile
from numpy.lib.stride_tricks import sliding_window_view

import ranvier

WORDS = ("down", "go", "left", "no", "off", "on", "right", "stop", "up", "yes")
RATE, STEP, THRESHOLD = 16000, 4000, 0.8
# The features that the model was trained on.
FRAME, HOP, FFT, BANDS, COEFFICIENTS = 480, 320, 512, 40, 10


def mel(hertz):
    return 1127 * np.log1p(hertz / 700)


def cepstrum(second):
    """Mel-frequency cepstral coefficients, for 49 frames."""
    frames = sliding_window_view(second / max(second.max(), 0.01), FRAME)[::HOP]
    spectrum = np.abs(np.fft.rfft(frames * np.hanning(FRAME + 1)[:-1], FFT))
    edges, spacing = np.linspace(mel(20), mel(4000), BANDS + 2, retstep=True)
    distance = np.abs(mel(np.fft.rfftfreq(FFT, 1 / RATE))[:, None] - edges[1:-1])
    bands = np.log(spectrum @ np.maximum(1 - distance / spacing, 0) + 1e-6)
    cosines = np.cos(np.pi / BANDS * np.outer(np.arange(BANDS) + 0.5, np.arange(COEFFICIENTS)))
    return bands @ cosines * np.sqrt(2 / BANDS)


def main(model_path, sound_path):
    channels, rate = soundfile.read(sound_path, always_2d=True)
    if rate != RATE:
        sys.exit(f"The recording must be at {RATE} Hz, not {rate} Hz.")
    samples = np.pad(channels.mean(axis=1), (0, max(RATE - len(channels), 0)))

    model = ranvier.load(model_path)
    entry, result = model.inputs[0].quantization, model.outputs[0].quantization
    features = np.zeros((1, 49, COEFFICIENTS, 1), np.int8)
    execution = model.compile().execution()
    execution.set_input(0, features)  # Bound once, and read anew by each compute().

    for start in range(0, len(samples) - RATE + 1, STEP):
        steps = np.round(cepstrum(samples[start : start + RATE]) / entry.scale) + entry.zero_point
        features[0, :, :, 0] = steps.clip(-128, 127)
        execution.compute()
        # The last two classes are silence and any other word.
        scores = (execution.output(0)[0, : len(WORDS)] - float(result.zero_point)) * result.scale
        if scores.max() >= THRESHOLD:
            print(f"{start / RATE:.2f} s  {WORDS[scores.argmax()]}  {scores.max():.2f}")


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(*sys.argv[1:])
