"""The sampler, the stream of text, the chat template, and the last row."""

import json
from datetime import datetime
from pathlib import Path

import numpy as np
import pytest

import ranvier
from ranvier import ops
from ranvier.language.sampling import sampler
from ranvier.language.wiring import NextLogits
from ranvier.model import internals
from tests.support import needs
from tests.support.onnx_text import assert_agree, floats, load, oracle, parse

tokenizers = needs.module("tokenizers", "tokenizers")
needs.module("jinja2", "jinja2")

from ranvier.language.template import ChatTemplate  # noqa: E402
from ranvier.language.text import Text  # noqa: E402

HI = [{"role": "user", "content": "{{ <é> }}"}]


@pytest.mark.parametrize(("temperature", "top_p"), [(1, 1), (0.5, 0.9), (3, 0.45), (2, 1e-9)])
def test_samples_follow_the_nucleus(temperature, top_p):
    logits = np.full(1500, -np.inf, np.float32)
    logits[[1499, 0, 511, 512, 700, 3, 1024]] = 2, 1, 1, 1, 0.5, 0, -1
    chances = np.exp(logits.astype(float) / temperature)
    order = np.argsort(-chances, kind="stable")
    ahead = chances[order].cumsum() - chances[order]
    chances[order[ahead >= top_p * chances.sum()]] = 0
    choose = sampler(temperature, top_p, seed=0)
    shares = np.bincount([choose(logits) for _ in range(3000)], minlength=1500) / 3000
    np.testing.assert_array_equal(shares > 0, chances > 0)
    np.testing.assert_allclose(shares, chances / chances.sum(), atol=0.03)


@pytest.mark.parametrize("temperature", [0, 1e-300, 1e-29, 1e-4])
def test_a_cold_sample_is_the_likeliest(temperature):
    logits = np.float16([-6e4, 7, 6e4, 3])
    assert sampler(temperature, 0.5, None)(logits) == 2


@pytest.fixture
def sentencepiece(tmp_path):
    """As Llama 2's: a mark for spaces, of which the first is dropped, and bytes for the rest."""
    pieces = ["<s>", "▁", "▁a", "b", *(f"<0x{byte:02X}>" for byte in range(256))]
    steps = [
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
        {"type": "Strip", "content": " ", "start": 1, "stop": 0},
    ]
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    vocabulary = {piece: number for number, piece in enumerate(pieces)}
    settings = {
        "version": "1.0",
        "added_tokens": [{"id": 0, "content": "<s>", "special": True, **flags}],
        "decoder": {"type": "Sequence", "decoders": steps},
        "model": {"type": "BPE", "vocab": vocabulary, "merges": [], "byte_fallback": True},
    }
    (tmp_path / "tokenizer.json").write_text(json.dumps(settings))
    return Text(tmp_path / "tokenizer.json")


def test_spaces_and_bytes_of_sentencepiece(sentencepiece):
    smile, pieces = [4 + byte for byte in "🙂".encode()], sentencepiece.pieces
    assert list(pieces([2, 0, 2, 1, 1, 3])) == ["a", " a", " ", " ", "b"]
    assert list(pieces([2, *smile, *smile, 2], after=[0, 3])) == [" a", "🙂", "🙂", " a"]
    assert list(pieces(smile * 2, after=smile)) == ["🙂", "🙂"]
    assert list(pieces([*smile, smile[0], 3, 999, smile[0]])) == ["🙂", "\ufffdb", "\ufffd"]


def test_pieces_of_random_bytes_add_up_to_the_whole():
    path = needs.shared("models/decoders/llama_genai_fp32/tokenizer.json")
    text, whole = Text(path), tokenizers.Tokenizer.from_file(path).compile()
    for ids in np.random.default_rng(0).integers(320, size=(100, 30)).tolist():
        assert "".join(text.pieces(ids)) == whole.decode(ids)


def render(text):
    return ChatTemplate(text, Path("chat_template.jinja"), {"bos_token": "^"}).render(HI)


def test_the_helpers_that_templates_call():
    text = """{{ bos_token }}{{ pad_token }}{% set ns = namespace(n=0) %}
    {% for i in range(9) if tools is none %}
        {% if loop.index0 == 2 %}{% break %}{% endif %}{% set ns.n = ns.n + loop.length %}
    {% endfor %}
    {% generation %}{{ messages[0].content.strip('{ }') | tojson }}{% endgeneration %}
{{ ns.n }}{{ '-' * 2 }}{{ strftime_now('%Y') }}"""
    assert render(text) == f'^"<é>"18--{datetime.now().year}'


@pytest.mark.parametrize(
    ("text", "error"),
    [
        ("{{ raise_exception('roles must alternate') }}", ranvier.InputError),
        ("{{ messages.__class__.__mro__ }}", ranvier.ModelError),
        ("{{ messages.append(1) }}", ranvier.ModelError),
        ("{% include 'config.json' %}", ranvier.ModelError),
        ("{{ messages | unknown }}", ranvier.ModelError),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", ranvier.ModelError),
        ("{{ 'x' * 10 ** 12 }}", ranvier.LimitError),
        ("{{ 9 ** (9 ** 9) }}", ranvier.LimitError),
        ("{% set r = range(99999) %}" + "{% for a in r %}" * 2 + "{% endfor %}" * 2,
         ranvier.LimitError),
    ],
)  # fmt: skip
def test_a_template_that_refuses_fails_or_overreaches(text, error):
    with pytest.raises(error, match=r"chat_template\.jinja"):
        render(text)


@pytest.mark.parametrize(
    ("body", "whole_products"),
    [
        ("n = LayerNormalization(p, row)  s = Add(n, p)  r = Mul(s, x)", 0),
        ("f = Flatten<axis = 2>(p)  g = Gemm(f, w, row)  s = Shape(x)  r = Reshape(g, s)", 0),
        ("m = ReduceMax(p)  r = Div(p, m)", 1),
        ("c = CumSum(p, one)  r = Add(c, p)", 1),
        ("t = Transpose<perm = [0, 2, 1]>(p)  s = Shape(x)  r = Reshape(t, s)", 1),
    ],
)
def test_the_last_row_moves_up_only_where_rows_stay_apart(body, whole_products):
    text = f"(float[1, n, 4] x) => (float[] y) {{ p = MatMul(x, w)  {body}  y = MatMul(r, w) }}"
    model, x = parse(text, w=floats(4, 4), row=floats(4), one=1), floats(1, 5, 4)
    last = ranvier.Model(NextLogits(internals.source(load(model))))
    products = [n for n in internals.lower(last).nodes if isinstance(n.op, ops.MatMul)]
    assert sum(not node.output.type.is_static for node in products) == whole_products
    (expected,) = oracle(model).run(None, {"x": x})
    assert_agree(last.compile(["reference"]).run(x)[:1], [expected[:, -1:]])
