"""Each runtime's way to generate. A function here loads a model, and returns `generate(prompt)`,
which starts from an empty cache and yields greedy tokens without end."""

import json
import os
from itertools import count

import numpy as np

MOST_STEPS = 64


def ranvier_generator(folder, threads):
    import ranvier

    model = ranvier.LanguageModel(folder, threads=threads)

    def generate(prompt):
        # Or the model would keep what this prompt shares with the last.
        next(model.tokens([prompt[0] ^ 1], stop=()))
        return model.tokens(prompt, stop=())

    return generate


def genai_generator(folder, threads):
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime_genai as genai

    config, options = genai.Config(str(folder)), {"intra_op_num_threads": threads}
    # It cannot go on past an end token, so it gets one that no prompt here leads to.
    last = json.loads((folder / "genai_config.json").read_text())["model"]["vocab_size"] - 1
    changes = {"decoder": {"session_options": options}, "eos_token_id": last}
    config.overlay(json.dumps({"model": changes}))
    model = genai.Model(config)

    def tokens(generator, prompt):
        generator.append_tokens(prompt)
        while True:
            generator.generate_next_token()
            yield int(generator.get_next_tokens()[0])

    def generate(prompt):
        settings = genai.GeneratorParams(model)
        settings.set_search_options(max_length=len(prompt) + MOST_STEPS, do_sample=False)
        return tokens(genai.Generator(model, settings), prompt)

    return generate


class LlamaGenerator:
    """llama.cpp, with flash attention or without."""

    def __init__(self, path, threads, longest, flash):
        import llama_cpp as llama

        llama.llama_backend_init()
        self.llama, settings = llama, llama.llama_context_default_params()
        llama.set_verbose(False)
        self.model = llama.llama_model_load_from_file(
            bytes(path), llama.llama_model_default_params()
        )
        settings.n_ctx, settings.n_batch = longest + MOST_STEPS, longest
        settings.n_threads = settings.n_threads_batch = threads
        settings.flash_attn_type = int(flash)
        self.context = llama.llama_init_from_model(self.model, settings)
        self.vocabulary = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(self.model))

    def __call__(self, prompt):
        self.llama.llama_memory_clear(self.llama.llama_get_memory(self.context), False)
        return self._tokens(prompt)

    def _tokens(self, ids):
        llama = self.llama
        while True:
            given = (llama.llama_token * len(ids))(*ids)
            if llama.llama_decode(self.context, llama.llama_batch_get_one(given, len(ids))):
                raise RuntimeError("llama.cpp failed to decode")
            logits = llama.llama_get_logits_ith(self.context, -1)
            ids = [int(np.ctypeslib.as_array(logits, [self.vocabulary]).argmax())]
            yield ids[0]

    def __del__(self):
        self.llama.llama_free(self.context)
        self.llama.llama_model_free(self.model)


def session(runtime, path, threads):
    if runtime == "ranvier":
        from ranvier import ort
    else:
        import onnxruntime as ort
    ort.disable_telemetry_events()
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    return ort.InferenceSession(str(path), options)


class PlainLoop:
    """The loop that passes a decoder's cache back in, for `ranvier.ort` or ONNX Runtime."""

    def __init__(self, runtime, folder, threads, file="model.onnx"):
        self.decoder = session(runtime, folder / file, threads)
        self.inputs = {x.name: x.shape for x in self.decoder.get_inputs()}
        self.empty = {
            name: np.zeros((1, shape[1], 0, _head_size(folder, shape[3])), np.float32)
            for name, shape in self.inputs.items()
            if name.startswith("past")
        }

    def __call__(self, prompt):
        return (int(logits.argmax()) for logits in self.logits(prompt))

    def logits(self, prompt, forced=()):
        """Those of each next token. The first tokens are `forced`, and the rest greedy."""
        feeds, ids = self.begin(prompt)
        for step in count():
            logits, feeds = self.step(feeds, ids)
            yield logits[-1]
            ids = [forced[step] if step < len(forced) else logits[-1].argmax()]

    def begin(self, prompt):
        return self.empty, prompt

    def step(self, feeds, ids):
        """The logits of each of the tokens, and the feeds for the next step."""
        length = feeds[next(iter(self.empty))].shape[2]
        new = {
            "input_ids": np.int64([ids]),
            "attention_mask": np.ones((1, length + len(ids)), np.int64),
            "position_ids": np.arange(length, length + len(ids))[None],
            "use_cache_branch": np.array([length > 0]),
        }
        # An encoder's keys and values are worked out once.
        pasts = [name for name in self.empty if not length or ".encoder." not in name]
        presents = [name.replace("past_key_values", "present") for name in pasts]
        given = feeds | {name: array for name, array in new.items() if name in self.inputs}
        logits, *cache = self.decoder.run(["logits", *presents], given)
        return logits[0], feeds | dict(zip(pasts, cache, strict=True))


class EncodingLoop(PlainLoop):
    """The prompt goes to an encoder. One that takes a sound gets noise instead."""

    def __init__(self, runtime, folder, threads):
        super().__init__(runtime, folder, threads, "decoder_model_merged.onnx")
        self.encoder = session(runtime, folder / "encoder_model.onnx", threads)
        self.start = json.loads((folder / "config.json").read_text())["decoder_start_token_id"]
        first, *_ = self.encoder.get_inputs()
        self.sound = None
        if first.name == "input_features":
            self.sound = np.random.default_rng(0).random((1, *first.shape[1:]), np.float32) - 0.5

    def begin(self, prompt):
        mask = np.ones((1, len(prompt)), np.int64)
        text = {"input_ids": np.int64([prompt]), "attention_mask": mask}
        given = text if self.sound is None else {"input_features": self.sound}
        feeds = {"encoder_hidden_states": self.encoder.run(None, given)[0]}
        feeds |= {"encoder_attention_mask": mask} if self.sound is None else {}
        return self.empty | feeds, [self.start]


def _head_size(folder, declared):
    if isinstance(declared, int):
        return declared
    return json.loads((folder / "genai_config.json").read_text())["model"]["decoder"]["head_size"]
