"""Translate English with T5 (240 MB), as optimum exports it: an encoder and a merged decoder.

optimum-cli export onnx --model google-t5/t5-small t5
python examples/translate.py t5 German "The house is wonderful."
"""

import json
import sys
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

from ranvier import ort  # In place of onnxruntime.

MOST_TOKENS = 256


def empty_cache(decoder):
    pasts = (x for x in decoder.get_inputs() if x.name.startswith("past_key_values"))
    return {x.name: np.zeros((1, x.shape[1], 0, x.shape[3]), np.float32) for x in pasts}


def greedy(decoder, feeds, start, end):
    """Yields tokens. The first step also works out the keys and values of the encoder's text."""
    cache, token = empty_cache(decoder), start
    for step in range(MOST_TOKENS):
        pasts = [name for name in cache if step == 0 or ".decoder." in name]
        presents = [name.replace("past_key_values", "present") for name in pasts]
        new = {"input_ids": np.int64([[token]]), "use_cache_branch": np.array([step > 0])}
        logits, *updated = decoder.run(["logits", *presents], feeds | cache | new)
        cache.update(zip(pasts, updated, strict=True))
        if (token := int(logits[0, -1].argmax())) == end:
            return
        yield token


def main(folder, language, text):
    config = json.loads((folder / "config.json").read_text("utf-8"))
    tokenizer = Tokenizer.from_file(folder / "tokenizer.json").compile()
    ids = np.int64([tokenizer.encode(f"translate English to {language}: {text}").ids])
    mask = np.ones_like(ids)

    encoder = ort.InferenceSession(folder / "encoder_model.onnx")
    (states,) = encoder.run(None, {"input_ids": ids, "attention_mask": mask})

    decoder = ort.InferenceSession(folder / "decoder_model_merged.onnx")
    feeds = {"encoder_hidden_states": states, "encoder_attention_mask": mask}
    tokens = greedy(decoder, feeds, config["decoder_start_token_id"], config["eos_token_id"])
    print(tokenizer.decode(list(tokens)))


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    main(Path(sys.argv[1]), *sys.argv[2:])
