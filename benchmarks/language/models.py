"""Models that the zoo lacks: a large one with random weights, and copies for llama.cpp."""

import json
import re
from typing import NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

BLOCK = 32
CONTEXT = 4096


class Sizes(NamedTuple):
    layers: int
    width: int
    inner: int
    heads: int
    kv_heads: int
    vocabulary: int


# Those of Llama 3.2 1B, which has 1.24 billion parameters.
BILLION = Sizes(layers=16, width=2048, inner=8192, heads=32, kv_heads=8, vocabulary=128256)


class _Writer:
    """Writes the operators and the names that GenAI's builder gives a 4-bit Llama."""

    def __init__(self, sizes, data):
        self.sizes, self.data, self.nodes, self.weights = sizes, data, [], []
        self.head, self.random = sizes.width // sizes.heads, np.random.default_rng(0)

    def node(self, kind, *inputs, outputs=None, **attributes):
        outputs = outputs or [f"{kind}_{len(self.nodes)}"]
        is_standard = onnx.defs.has(kind) or kind == "SimplifiedLayerNormalization"
        domain = "" if is_standard else "com.microsoft"
        self.nodes.append(helper.make_node(kind, inputs, outputs, domain=domain, **attributes))
        return outputs[0]

    def weight(self, name, array):
        tensor = numpy_helper.from_array(array, name)
        if array.dtype != np.int64:
            place = "model.onnx.data", self.data.tell(), array.nbytes
            onnx.external_data_helper.set_external_data(tensor, *place)
            self.data.write(tensor.raw_data)
            tensor.ClearField("raw_data")
        self.weights.append(tensor)
        return name

    def matrix(self, name, depth, columns):
        grid = columns, depth // BLOCK
        codes = np.frombuffer(self.random.bytes(depth * columns // 2), np.uint8).reshape(*grid, -1)
        # Of either sign, as the builder's are, so that the weights average zero.
        scales = np.float16(self.random.uniform(-0.35, 0.35, grid) / depth**0.5).astype(np.float32)
        prefix = f"{name}.MatMul.weight"
        return self.weight(f"{prefix}_Q4", codes), self.weight(f"{prefix}_scales", scales)

    def product(self, x, matrix, depth, columns, **outputs):
        matrix = self.matrix(matrix, depth, columns) if isinstance(matrix, str) else matrix
        layout = {"K": depth, "N": columns, "bits": 4, "block_size": BLOCK, "accuracy_level": 4}
        return self.node("MatMulNBits", x, *matrix, **layout, **outputs)

    def normalized(self, name, total, addend):
        """The normalized sum, and the sum."""
        scale = self.weight(f"{name}_layernorm.weight", np.ones(self.sizes.width, np.float32))
        if addend is None:
            return self.node("SimplifiedLayerNormalization", total, scale, epsilon=1e-5), total
        kind, outputs = "SkipSimplifiedLayerNormalization", [name, "", "", f"{name}.sum"]
        return self.node(kind, total, addend, scale, outputs=outputs, epsilon=1e-5), outputs[-1]

    def layer(self, number, total, addend, shared):
        name, (_, width, inner, heads, kv_heads, _) = f"model.layers.{number}", self.sizes
        x, total = self.normalized(f"{name}.input", total, addend)
        x = self.product(x, f"{name}.attn.qkv_proj", width, width + 2 * kv_heads * self.head)
        pasts = (f"past_key_values.{number}.{kind}" for kind in ("key", "value"))
        outputs = [f"{name}.attn", f"present.{number}.key", f"present.{number}.value"]
        settings = {"num_heads": heads, "kv_num_heads": kv_heads, "do_rotary": 1}
        x = self.node(
            "GroupQueryAttention", x, "", "", *pasts, *shared, outputs=outputs, **settings
        )
        x = self.product(x, f"{name}.attn.o_proj", width, width)
        x, total = self.normalized(f"{name}.post_attention", total, x)
        gate, up = (self.product(x, f"{name}.mlp.{k}_proj", width, inner) for k in ("gate", "up"))
        x = self.node("Mul", self.node("Mul", gate, self.node("Sigmoid", gate)), up)
        return total, self.product(x, f"{name}.mlp.down_proj", inner, width)

    def whole(self):
        layers, width, *_, vocabulary = self.sizes
        node, weight, one = self.node, self.weight, self.weight("one", np.int64([1]))
        last = node("Sub", node("ReduceSum", "attention_mask", one, keepdims=0), one)
        length = node("Gather", node("Shape", "attention_mask"), weight("axis", np.array(1)))
        angles = np.outer(np.arange(CONTEXT), 1e4 ** -np.arange(0, 1, 2 / self.head))
        shared = [node("Cast", x, to=onnx.TensorProto.INT32) for x in (last, length)]
        shared += (weight(f"{f.__name__}_cache", np.float32(f(angles))) for f in (np.cos, np.sin))
        head = self.matrix("lm_head", width, vocabulary)
        table = node("Reshape", head[0], weight("rows", np.int64([vocabulary, width // 2])))
        total = node("GatherBlockQuantized", table, "input_ids", head[1], block_size=BLOCK)
        addend = None
        for number in range(layers):
            total, addend = self.layer(number, total, addend, shared)
        x, _ = self.normalized(f"model.layers.{layers}.final_norm", total, addend)
        self.product(x, head, width, vocabulary, outputs=["logits"])


def write_random(folder, sizes):
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "model.onnx.data").open("wb") as data:
        writer = _Writer(sizes, data)
        writer.whole()
    port, real = helper.make_tensor_value_info, onnx.TensorProto.FLOAT
    ids = {"input_ids": "new", "attention_mask": "total"}
    inputs = [port(name, onnx.TensorProto.INT64, ["batch", n]) for name, n in ids.items()]
    outputs = [port("logits", real, ["batch", "new", sizes.vocabulary])]
    for cache in (f"{n}.{kind}" for kind in ("key", "value") for n in range(sizes.layers)):
        past, total = (["batch", sizes.kv_heads, n, writer.head] for n in ("past", "total"))
        inputs.append(port(f"past_key_values.{cache}", real, past))
        outputs.append(port(f"present.{cache}", real, total))
    graph = helper.make_graph(writer.nodes, "random", inputs, outputs, writer.weights)
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=10), folder / "model.onnx")
    decoder = {
        "filename": "model.onnx", "head_size": writer.head, "hidden_size": sizes.width,
        "num_attention_heads": sizes.heads, "num_key_value_heads": sizes.kv_heads,
        "num_hidden_layers": sizes.layers,
    }  # fmt: skip
    model = {
        "type": "llama", "context_length": CONTEXT, "vocab_size": sizes.vocabulary,
        "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0, "decoder": decoder,
    }  # fmt: skip
    settings = {"model": model, "search": {"past_present_share_buffer": True}}
    (folder / "genai_config.json").write_text(json.dumps(settings))


_GGUF_NAMES = {
    "input_layernorm": "attn_norm", "post_attention_layernorm": "ffn_norm",
    "attn.o_proj": "attn_output", "mlp.gate_proj": "ffn_gate", "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}  # fmt: skip


def write_gguf(folder, path):
    """The same weights for llama.cpp. The builder's blocks of 32 are Q4_0, but for their order."""
    import gguf

    config = json.loads((folder / "genai_config.json").read_text())["model"]
    decoder, graph = config["decoder"], onnx.load(folder / "model.onnx").graph
    weights = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    head, width, layers = (decoder[k] for k in ("head_size", "hidden_size", "num_hidden_layers"))
    writer = gguf.GGUFWriter(unfinished := path.with_suffix(".part"), "llama")
    writer.add_context_length(config["context_length"])
    writer.add_embedding_length(width)
    writer.add_block_count(layers)
    writer.add_feed_forward_length(len(weights["model.layers.0.mlp.up_proj.MatMul.weight_Q4"]))
    writer.add_head_count(decoder["num_attention_heads"])
    writer.add_head_count_kv(decoder["num_key_value_heads"])
    epsilons = (a.f for node in graph.node for a in node.attribute if a.name == "epsilon")
    writer.add_layer_norm_rms_eps(next(epsilons))
    writer.add_rope_freq_base(np.arcsin(float(weights["sin_cache"][1, head // 4])) ** -2)
    writer.add_vocab_size(config["vocab_size"])
    writer.add_tokenizer_model("none")

    def add(name, array):
        kind = gguf.GGMLQuantizationType.Q4_0 if array.dtype == np.uint8 else None
        writer.add_tensor(f"{name}.weight", array, raw_dtype=kind)

    def paired(rows):
        """llama.cpp rotates neighbours, where the builder rotates the halves of a head."""
        return rows.reshape(-1, 2, head // 2, rows.shape[1]).swapaxes(1, 2).reshape(rows.shape)

    for name, array in weights.items():
        if name.endswith("_Q4"):
            array = _q4_0(array, weights[name.replace("_Q4", "_scales")])
        found = re.fullmatch(r"model\.layers\.(\d+)\.(.*?)(\.weight|\.MatMul\.weight_Q4)", name)
        if name == "lm_head.MatMul.weight_Q4":
            add("token_embd", array)
        elif found and int(found[1]) == layers:
            add("output_norm", array)
        elif found and found[2] == "attn.qkv_proj":
            queries, keys, values = np.split(array, [width, (width + len(array)) // 2])
            for letter, rows in zip("qkv", (paired(queries), paired(keys), values), strict=True):
                add(f"blk.{found[1]}.attn_{letter}", rows)
        elif found:
            add(f"blk.{found[1]}.{_GGUF_NAMES[found[2]]}", array)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    unfinished.rename(path)


def _q4_0(codes, scales):
    """A block is a float16 scale, then bytes that each hold the codes `i` and `i + 16`."""
    first, second = codes[..., :8], codes[..., 8:]
    mixed = np.stack([first & 15 | second << 4, first >> 4 | second & 240], -1)
    steps = scales.astype(np.float16).reshape(*codes.shape[:2], 1).view(np.uint8)
    return np.concatenate([steps, mixed.reshape(codes.shape)], -1).reshape(len(codes), -1)
