"""Transcribe a recording with Whisper (150 MB), as optimum exports it, 30 seconds at a time.

optimum-cli export onnx --model openai/whisper-tiny whisper
python examples/transcribe.py whisper speech.wav [LANGUAGE, by default en]
"""

import json
import sys
from pathlib import Path

import numpy as np
import soundfile
import soxr
from numpy.lib.stride_tricks import sliding_window_view
from tokenizers import Tokenizer

from ranvier import ort  # In place of onnxruntime.

# The features that the model was trained on.
RATE, WINDOW, FRAME, HOP = 16000, 30 * 16000, 400, 160


def mel_filters(bands):
    """Triangles of equal area on Slaney's scale: linear up to 15 mel at 1 kHz, then logarithmic."""
    step = np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(RATE / 2 / 1000) / step, bands + 2)
    edges = np.where(mels < 15, mels * 1000 / 15, 1000 * np.exp(step * (mels - 15)))
    hertz = np.fft.rfftfreq(FRAME, 1 / RATE)
    corners = sliding_window_view(edges, 3)
    return np.array([np.interp(hertz, at, [0, 2 / (at[2] - at[0]), 0]) for at in corners])


def log_mel(samples, bands):
    padded = np.pad(np.pad(samples, (0, WINDOW - len(samples))), FRAME // 2, "reflect")
    frames = sliding_window_view(padded, FRAME)[:WINDOW:HOP] * np.hanning(FRAME + 1)[:-1]
    levels = np.log10(np.maximum(mel_filters(bands) @ np.abs(np.fft.rfft(frames)).T ** 2, 1e-10))
    return np.float32([np.maximum(levels, levels.max() - 8) / 4 + 1])


def empty_cache(decoder):
    pasts = (x for x in decoder.get_inputs() if x.name.startswith("past_key_values"))
    return {x.name: np.zeros((1, x.shape[1], 0, x.shape[3]), np.float32) for x in pasts}


def greedy(decoder, states, ids, config):
    """Yields tokens. The first step also works out the keys and values of the sound."""
    cache = empty_cache(decoder)
    for step in range(config["max_length"] - len(ids)):
        pasts = [name for name in cache if step == 0 or ".decoder." in name]
        presents = [name.replace("past_key_values", "present") for name in pasts]
        new = {"input_ids": np.int64([ids]), "use_cache_branch": np.array([step > 0])}
        feeds = {"encoder_hidden_states": states, **cache, **new}
        logits, *updated = decoder.run(["logits", *presents], feeds)
        cache.update(zip(pasts, updated, strict=True))
        scores = logits[0, -1]
        scores[config["suppress_tokens"]] = -np.inf
        if (token := int(scores.argmax())) == config["eos_token_id"]:
            return
        ids = [token]
        yield token


def main(folder, sound_path, language="en"):
    config = json.loads((folder / "generation_config.json").read_text("utf-8"))
    bands = json.loads((folder / "config.json").read_text("utf-8"))["num_mel_bins"]
    tokenizer = Tokenizer.from_file(folder / "tokenizer.json").compile()
    task = []
    if config.get("is_multilingual"):
        task = [config["lang_to_id"][f"<|{language}|>"], config["task_to_id"]["transcribe"]]
    prompt = [config["decoder_start_token_id"], *task, config["no_timestamps_token_id"]]

    channels, rate = soundfile.read(sound_path, always_2d=True)
    samples = soxr.resample(channels.mean(axis=1), rate, RATE)
    graphs = folder / "onnx" if (folder / "onnx").is_dir() else folder  # As on Hugging Face.
    encoder = ort.InferenceSession(graphs / "encoder_model.onnx")
    decoder = ort.InferenceSession(graphs / "decoder_model_merged.onnx")
    for start in range(0, len(samples), WINDOW):
        features = log_mel(samples[start : start + WINDOW], bands)
        (states,) = encoder.run(["last_hidden_state"], {"input_features": features})
        print(tokenizer.decode(list(greedy(decoder, states, prompt, config))).strip())


if __name__ == "__main__":
    if len(sys.argv) not in (3, 4):
        sys.exit(__doc__)
    main(Path(sys.argv[1]), *sys.argv[2:])
