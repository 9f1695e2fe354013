"""The benchmark's suite `language`, on a small model. Nothing here depends on speed."""

from argparse import Namespace

from tests.support import needs

needs.module("onnxruntime", "onnxruntime")

from benchmarks.language import models, runtimes, suite  # noqa: E402


def test_it_measures_and_notices_wrong_tokens(tmp_path, monkeypatch):
    sizes = models.Sizes(layers=1, width=64, inner=64, heads=2, kv_heads=1, vocabulary=320)
    models.write_random(tmp_path / suite.RANDOM_MODEL, sizes)
    against = ["genai", "llama"]
    settings = Namespace(zoo=tmp_path, filter="random", threads=[1], against=against, seconds=0)
    rows = list(suite.measure(settings))
    assert [(row["figure"], row["correct"]) for row in rows] == [
        ("a prompt of 128", True),
        ("decoding after 128", True),
    ]
    assert suite.TABLE.cells(rows[0])[-1] == "right"
    monkeypatch.setattr(runtimes, "ranvier_generator", lambda *_: lambda ids: iter(range(99)))
    assert not any(row["correct"] for row in suite.measure(settings))
