"""Small language models in folders, and the plain loop that runs one in ONNX Runtime."""

import json
import shutil

import numpy as np

from tests.support import needs
from tests.support.onnx_text import onnx, parse

TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role[0] }}:{{ m.content }}{{ eos_token }}"
    "{% endfor %}{% if add_generation_prompt %}a:{% endif %}"
)


def shared(name):
    return needs.shared("models", "decoders", name)


def copied(name, folder, in_floats=False):
    """With `in_floats`, products do not round their activations to bytes."""
    folder.mkdir(parents=True, exist_ok=True)
    for file in shared(name).glob("*.json"):
        shutil.copyfile(file, folder / file.name)
    model = onnx.load(shared(name) / "model.onnx")
    for attribute in (attribute for node in model.graph.node for attribute in node.attribute):
        if in_floats and attribute.name == "accuracy_level":
            attribute.i = 1
    onnx.save(model, folder / "model.onnx")
    return folder


def write(folder, name, **settings):
    (folder / name).write_text(json.dumps(settings))


def reciter(folder, text, **config):
    """A model that takes `text` and an end token from its position, whatever it has read.

    So the answer to a prompt of `n` tokens is `text[n:]`, counted in bytes.
    """
    tokenizers = needs.module("tokenizers", "tokenizers")
    folder.mkdir(parents=True, exist_ok=True)
    for name in "tokenizer.json", "tokenizer_config.json":
        shutil.copyfile(shared("llama_genai_fp32") / name, folder / name)
    ids = tokenizers.Tokenizer.from_file(folder / "tokenizer.json").compile().encode(text).ids
    script = np.full(256, 2)
    script[: len(ids) - 1] = list(ids)[1:]
    graph = """(int64[b, n] input_ids, int64[b, n] position_ids, int64[b, p] past_key)
        => (float[b, n, 320] logits, int64[b, t] present_key) {
        present_key = Concat<axis = 1>(past_key, input_ids)  logits = Gather(table, position_ids)
    }"""
    onnx.save(parse(graph, table=np.eye(320, dtype=np.float32)[script]), folder / "model.onnx")
    write(folder, "config.json", **{"eos_token_id": 2, "n_positions": 256, **config})
    return folder


class Loop:
    """Passes the cache back in, for ONNX Runtime or `ranvier.ort`."""

    def __init__(self, session, batch=1):
        self.session, self.mask = session, np.zeros((batch, 0), np.int64)
        self.names = [x.name for x in session.get_inputs()]
        self.past = {n: np.zeros((batch, 2, 0, 32), np.float32) for n in self.names if "past" in n}

    def logits(self, ids, mask=None):
        ids = np.array(ids, np.int64, ndmin=2)
        self.mask = np.hstack([self.mask, np.ones_like(ids) if mask is None else mask])
        positions = np.maximum(self.mask.cumsum(1) - 1, 0)[:, -ids.shape[1] :]
        feed = {"input_ids": ids, "attention_mask": self.mask, "position_ids": positions}
        presents = [name.replace("past_key_values", "present") for name in self.past]
        feed = {name: (feed | self.past)[name] for name in self.names}
        logits, *cache = self.session.run(["logits", *presents], feed)
        self.past = dict(zip(self.past, cache, strict=True))
        return logits
