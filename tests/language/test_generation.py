"""Folders, stopping, text, templates and the command, on a model that recites a known text."""

import json
import os
import pty
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from click.testing import CliRunner

import ranvier
from ranvier import LanguageModel
from ranvier.cli import main
from tests.support import commands, decoders
from tests.support.decoders import TEMPLATE, reciter, write
from tests.support.onnx_text import onnx, parse

FAMILY = "👨\u200d👩\u200d👧"
TEXT = f"Once upon a time,\té {FAMILY} 天空\x1b[2J\r and so on."
SHOWN = TEXT.replace("\x1b", "\\x1b").replace("\r", "\\r")
HI = [{"role": "user", "content": "hi"}]


@pytest.fixture
def folder(tmp_path):
    path = reciter(tmp_path / "model", TEXT)
    (path / "chat_template.jinja").write_text(TEMPLATE)
    return path


@pytest.fixture(scope="module")
def llama():
    return LanguageModel(decoders.shared("llama_genai_fp32"), threads=1)


def take(model, ids, count=12):
    return list(model.tokens(ids, max_tokens=count, stop=()))


def spy(model, monkeypatch):
    """Collects the tokens that the model is given."""
    read, execution = [], model._decoder._execution
    bind = execution.set_input
    monkeypatch.setattr(execution, "set_input", lambda k, x: read.extend(x[0]) or bind(k, x))
    return read


def test_text_comes_in_whole_characters(folder):
    pieces = list(LanguageModel(folder).complete("Once"))
    assert pieces == list(TEXT[4:])


def test_limits_and_end_tokens(folder):
    model = LanguageModel(folder)
    everything = list(model.tokens([7], stop=()))
    assert (len(everything), everything[-1]) == (256, 2)
    assert list(model.tokens([7])) == everything[: everything.index(2)]
    assert list(model.tokens(np.array([7]), max_tokens=np.int64(3))) == everything[:3]
    assert list(model.tokens([7], max_tokens=0)) == []
    assert list(model.tokens([7], stop=[everything[2]])) == everything[:2]
    write(folder, "generation_config.json", eos_token_id=[300, everything[3]], bos_token_id=1)
    assert "".join(LanguageModel(folder).complete("")) == "nce"
    with pytest.raises(ranvier.LimitError, match="257 tokens, but the context holds 256"):
        model.complete("x" * 257)


def test_a_turn_of_a_chat_reads_only_what_is_new(folder, monkeypatch):
    model = LanguageModel(folder)
    read = spy(model, monkeypatch)
    answer = "".join(model.chat(HI, max_tokens=5))
    assert answer == TEXT[len("^u:hi$a:") :][:5]
    read.clear()
    list(model.chat([*HI, {"role": "assistant", "content": answer}, *HI], max_tokens=1))
    assert len(read) == len(f"{answer[-1]}$u:hi$a:")


def test_generators_may_be_abandoned_and_take_turns(llama):
    prompts = [5, 6, 7, 8], [5, 6, 9], [5, 6, 7, 8]
    expected = [take(llama, prompt) for prompt in prompts]
    assert expected[0] != expected[1]
    next(llama.tokens([5, 6, 7, 8, 9, 10]))
    together = zip(*(llama.tokens(p, max_tokens=12, stop=()) for p in prompts), strict=True)
    assert np.transpose(list(together)).tolist() == expected
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda prompt: take(llama, prompt), prompts)) == expected


@pytest.mark.parametrize("has_run", [False, True])
def test_an_interruption_leaves_it_usable(llama, monkeypatch, has_run):
    expected, execution = take(llama, [5, 6, 7]), llama._decoder._execution
    compute, tokens = execution.compute, llama.tokens([5, 6, 7], stop=())

    def interrupted():
        if has_run:
            compute()
        raise KeyboardInterrupt

    begun = [next(tokens), next(tokens)]
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(execution, "compute", interrupted)
        next(tokens)
    assert take(llama, [5, 6, 7, *begun], 10) == expected[2:]


def test_a_seed_repeats_a_sample(llama):
    def sample(seed):
        return list(llama.tokens([5], max_tokens=20, temperature=0.8, top_p=0.95, seed=seed))

    assert sample(1) == sample(1) != sample(2)


def test_steps_skip_the_search_for_room(llama, monkeypatch):
    take(llama, [5], 200)
    tokens = llama.tokens([5], max_tokens=200, stop=())
    [next(tokens) for _ in range(4)]
    monkeypatch.setattr(llama._decoder._execution, "_compute", None)
    assert len(list(tokens)) == 196


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: m.tokens([]), "empty"),
        (lambda m: m.tokens([1, 320]), "token 320"),
        (lambda m: m.tokens([-1]), "token -1"),
        (lambda m: m.tokens("text"), "list of token ids"),
        (lambda m: m.tokens([1], stop=["."]), "stop must be"),
        (lambda m: m.tokens([1], max_tokens=-1), "max_tokens"),
        (lambda m: m.tokens([1], temperature=float("nan")), "temperature"),
        (lambda m: m.tokens([1], top_p=95), "top_p"),
        (lambda m: m.tokens([1], seed="1"), "seed"),
        (lambda m: m.complete(HI), "not text"),
        (lambda m: m.complete("\udcff"), "not Unicode"),
        (lambda m: m.chat("hi"), "list of at least one"),
        (lambda m: m.chat([{"role": "user"}]), "message 0"),
    ],
)
def test_a_wrong_argument_is_refused_at_the_call(folder, call, message):
    with pytest.raises(ranvier.InputError, match=message):
        call(LanguageModel(folder))


@pytest.mark.parametrize(
    "name", ["model.onnx", "config.json", "tokenizer.json", "chat_template.jinja"]
)
def test_a_missing_or_damaged_file_is_named(folder, name):
    for damage in lambda path: path.write_text("{% ["), os.remove:
        damage(folder / name)
        with pytest.raises(ranvier.ModelError, match=name):
            LanguageModel(folder).chat(HI)
    assert name in commands.failure("generate", folder)


def test_missing_weights_are_named(tmp_path):
    for file in decoders.shared("llama_genai_fp32").iterdir():
        if file.suffix != ".data":
            (tmp_path / file.name).write_bytes(file.read_bytes())
    with pytest.raises(ranvier.ModelError, match=r"model\.onnx\.data"):
        LanguageModel(tmp_path)


def test_a_graph_in_a_subfolder_and_a_template_among_the_settings(folder):
    (folder / "chat_template.jinja").unlink()
    named = [{"name": "tools", "template": "?"}, {"name": "default", "template": TEMPLATE}]
    tokens = {"bos_token": {"content": "<s>"}, "eos_token": "</s>"}
    text = json.dumps({"chat_template": named, **tokens})
    (folder / "tokenizer_config.json").write_text(text, "utf-8-sig")
    (folder / "onnx").mkdir()
    graph = (folder / "model.onnx").rename(folder / "onnx" / "model_q4.onnx")
    for path in folder, folder / "onnx", graph:
        assert "".join(LanguageModel(path).chat(HI)) == TEXT[8:]
    (folder / "onnx" / "model_fp16.onnx").touch()
    with pytest.raises(ranvier.ModelError, match=r"one of onnx/model_fp16\.onnx, onnx/model_q4"):
        LanguageModel(folder)


def summing(folder, file, inputs, outputs, body):
    """Its next token is the sum of all before, modulo 320, if `body` gives those as `seen`."""
    text = f"""({inputs}) => (float[b, 1, 320] logits {outputs}) {{
        {body}  total = ReduceSum(seen, one)  next = Mod(total, size)  logits = Gather(table, next)
    }}"""
    model = parse(
        text, table=np.eye(320, dtype=np.float32), one=[1], size=320, last=[-1], end=[999]
    )
    (folder / "model.onnx").unlink()
    onnx.save(model, folder / file)
    model = LanguageModel(folder)
    assert take(model, [3, 4, 5], 3) == [12, 24, 48]
    assert take(model, [3, 4, 6, 7], 2) == [20, 40]
    assert take(model, [3, 4, 6, 7, 20, 1, 2], 1) == [43]


def test_a_graph_without_a_cache(folder):
    summing(folder, "model.onnx", "int64[b, n] input_ids", "", "seen = Identity(input_ids)")


def test_a_state_that_keeps_its_size(folder):
    inputs = "int64[b, n] input_ids, int64[b, 1] past_conv"
    body = "seen = Concat<axis = 1>(past_conv, input_ids)  present_conv = ReduceSum(seen, one)"
    summing(folder, "model.onnx", inputs, ", int64[b, 1] present_conv", body)


def test_a_merged_decoder_whose_steps_take_one_token(folder):
    inputs = "int64[b, n] input_ids, int64[b, p] past_key_values_0, bool[1] use_cache_branch"
    body = """present_0 = If(use_cache_branch) <
        then_branch = step () => (int64[] a) {
            new = Slice(input_ids, last, end, one)  a = Concat<axis = 1>(past_key_values_0, new)
        },
        else_branch = first () => (int64[] c) { c = Identity(input_ids) }
    >  seen = Identity(present_0)"""
    summing(folder, "decoder_model_merged.onnx", inputs, ", int64[b, t] present_0", body)


def test_a_text_is_read_again_where_its_length_changes_the_graph(folder, monkeypatch):
    """As LongRoPE turns keys by other angles, this doubles them in a text of over 5 tokens."""
    monkeypatch.setattr("ranvier.language.decoder._CHUNK", 2)
    text = """(int64[b, n] input_ids, int64[b, t] attention_mask, int64[b, p] past_key)
        => (float[b, 1, 320] logits, int64[b, t] present_key) {
        length = Shape<start = 1>(attention_mask)  is_long = Greater(length, five)
        twice = Add(input_ids, input_ids)  new = Where(is_long, twice, input_ids)
        present_key = Concat<axis = 1>(past_key, new)
        total = ReduceSum(present_key, one)  logits = Gather(table, total)
    }"""
    graph = parse(text, table=np.eye(320, dtype=np.float32), one=[1], five=5)
    onnx.save(graph, folder / "model.onnx")
    model = LanguageModel(folder)
    assert take(model, [1] * 4, 4) == [4, 8, 32, 96]
    assert take(model, [1] * 5, 1) == [5]
    assert take(model, [1] * 9, 1) == [18]
    assert take(model, [1, 2, 1, 1, 1, 1], 1) == [14]


def test_names_from_the_builders_settings(folder):
    names = {"input_ids": "x", "past_names": "old_%d"}, {"present_names": "new_%d"}
    settings = {"filename": "other.onnx", "inputs": names[0], "outputs": names[1]}
    write(folder, "genai_config.json", model={"decoder": settings})
    body = "new_0 = Concat<axis = 1>(old_0, x)  seen = Cast<to = 7>(new_0)"
    summing(folder, "other.onnx", "int32[b, n] x, int32[b, p] old_0", ", int32[b, t] new_0", body)


def test_an_input_that_nothing_can_supply_is_named(folder):
    with pytest.raises(ranvier.UnsupportedError, match="takes 'picture'"):
        summing(folder, "model.onnx", "int64[b, n] input_ids, int64[b, n] picture", "",
                "seen = Add(input_ids, picture)")  # fmt: skip


def test_the_command(folder):
    def printed(*arguments, given=None):
        result = CliRunner().invoke(main, ["generate", str(folder), *arguments], input=given)
        assert result.exit_code == 0, result.output
        return result.stdout

    assert printed("hi") == printed("-", given="hi\n") == SHOWN[8:] + "\n"
    assert printed("hi", "--raw", "--max-tokens", "2") == "ce\n"
    assert printed("hi", "--system", "x", "--max-tokens", "4") == "time\n"
    assert printed("--max-tokens", "1", given="hi\n\nhi\n") == "n\n\t\n"
    assert "holds 256" in commands.failure("generate", folder, "x" * 300)
    assert "UTF-8" in CliRunner().invoke(main, ["generate", str(folder)], input=b"\xe9\n").stderr
    (folder / "chat_template.jinja").unlink()
    assert printed("hi") == SHOWN[2:] + "\n"


def test_a_chat_at_a_terminal_outlives_a_refusal(folder):
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "ranvier", "generate", folder, "--max-tokens", "1"]
    with subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs) as chat:
        os.close(theirs)

        def answer(line):
            os.write(ours, line)
            shown = b""
            while not shown.endswith(b"> "):
                shown += os.read(ours, 4096)
            return shown.decode()

        try:
            answer(b"")
            assert "LimitError" in answer(b"x" * 300 + b"\n")
            assert "\nn\r\n" in answer(b"hi\n").replace("\x1b[?2004l\r", "")
            os.write(ours, b"\x04")
            assert chat.wait(30) == 0
        finally:
            chat.send_signal(signal.SIGKILL)
            os.close(ours)
