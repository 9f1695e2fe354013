"""Rank sentences by their likeness to the first, with MiniLM from Hugging Face (90 MB).

pip install onnx "tokenizers>=1" huggingface-hub
python examples/embed_text.py "How do I bake bread?" "Knead the dough." "Restart the router."
"""

import sys

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Padding, Tokenizer

from ranvier import ort  # In place of onnxruntime.

REPOSITORY = "Xenova/all-MiniLM-L6-v2"


def main(*sentences):
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    tokenizer.padding = Padding()  # To the longest sentence.
    encodings = tokenizer.compile().encode_batch(list(sentences))
    ids = np.array([encoding.ids for encoding in encodings], np.int64)
    mask = np.array([encoding.attention_mask for encoding in encodings], np.int64)

    session = ort.InferenceSession(hf_hub_download(REPOSITORY, "onnx/model.onnx"))
    feeds = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
    (tokens,) = session.run(None, feeds)

    embeddings = (tokens * mask[..., None]).sum(axis=1)
    embeddings /= np.linalg.norm(embeddings, axis=1, keepdims=True)
    likeness = embeddings[1:] @ embeddings[0]
    for position in np.argsort(-likeness):
        print(f"{likeness[position]:5.2f}  {sentences[1 + position]}")


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    main(*sys.argv[1:])
