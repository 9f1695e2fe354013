"""Tokens a second, memory and the start, for the models in the folder that `--zoo` names.

The filter is matched against a model's name and its part, as in `smol_q4 loop`:

    generate   `LanguageModel` against GenAI and llama.cpp, after prompts of 128 and of 1,024
    loop       the plain loop in `ranvier.ort` against ONNX Runtime
    memory     the peak of a new process that reads 2,048 tokens
    start      a new process's time and memory to its second token, cold and warm
"""

import json
import re
import subprocess
import sys
import time
from functools import partial
from importlib.util import find_spec
from itertools import islice
from pathlib import Path

import numpy as np

import ranvier
from benchmarks.language import runtimes
from benchmarks.tables import PEER_TITLES, Column, Table, text
from ranvier.tools.measuring.startup import empty_cache
from ranvier.tools.measuring.timing import wait_for_idle_threads
from ranvier.tools.units import seconds, size

STEPS = 32
RANDOM_MODEL = "random_1b"
# A chosen token's logit may trail the best by this share of the best's lead over the mean.
NEAR_TIE = 0.05
FLOAT_TOLERANCE = 1e-4
_UNITS = {"tokens/s": lambda rate: f"{rate:,.1f}/s", "seconds": seconds, "bytes": size}
_TITLES = {"ranvier": "Ranvier", **{k: PEER_TITLES[k] for k in ("genai", "llama", "onnxruntime")}}


def _figure(name, row):
    return _UNITS[row["unit"]](row["figures"][name]) if name in row["figures"] else "-"


TABLE = Table(
    "Language and speech models",
    [
        text("Model", 15, "model"),
        text("Figure", 32, "figure"),
        text("Threads", 7, "threads"),
        *(Column(title, 12, partial(_figure, name)) for name, title in _TITLES.items()),
        Column("Gain", 6, lambda row: f"{row['gain']:.2f}×" if row["gain"] else "-"),
        Column(
            "Outputs", 7, lambda row: {True: "right", False: "WRONG"}.get(row.get("correct"), "-")
        ),
    ],
)


def measure(settings):
    if settings.zoo is None:
        print("\nThe suite `language` needs --zoo FOLDER.", file=sys.stderr)
        return
    parts = [
        ("smol_genai_int4", "generate", partial(_generate, lengths=(128, 1024))),
        (RANDOM_MODEL, "generate", partial(_generate, lengths=(128,))),
        *(
            (name, "loop", _loop)
            for name in ("smol", "smol_q4", "smol_genai_int4", "whisper", "t5")
        ),
        *((name, "memory", _memory) for name in ("smol_q4", "smol_genai_int4")),
        ("smol_q4", "start", _start),
    ]
    for name, part, rows in parts:
        if re.search(settings.filter, f"{name} {part}"):
            try:
                yield from (
                    {"model": name, **row} for row in rows(_folder(name, settings), settings)
                )
            except (ranvier.Error, OSError, subprocess.CalledProcessError) as error:
                yield {"model": name, "error": str(error)}


def _folder(name, settings):
    folder = settings.zoo.absolute() / name
    if name == RANDOM_MODEL and not (folder / "genai_config.json").exists():
        from benchmarks.language import models

        models.write_random(folder, models.BILLION)
    if not folder.is_dir():
        raise FileNotFoundError(f"there is no {folder}")
    return folder


def _row(figure, threads, unit, figures, **more):
    """The gain is over the best peer: how many times faster, or smaller."""
    ours, theirs = figures["ranvier"], [x for name, x in figures.items() if name != "ranvier"]
    gain = theirs and (ours / max(theirs) if unit == "tokens/s" else min(theirs) / ours)
    row = {"figure": figure, "threads": threads, "unit": unit, "figures": figures}
    return {**row, "gain": gain or None, **more}


def _has(peer, module, settings):
    if peer in settings.against and not find_spec(module):
        print(f"{PEER_TITLES[peer]} is not installed, and is left out.", file=sys.stderr)
    return peer in settings.against and find_spec(module)


def _prompt(length):
    return np.random.default_rng(length).integers(100, 300, length).tolist()


def _race(contestants, prompt, settings):
    """The least seconds to the first token and for each step after it, and each one's tokens.

    A contestant's name may have a variant after a space. The better variant counts.
    """
    firsts, steps, tokens = {}, {}, {}
    names, rounds = list(contestants), max(1, round(3 * settings.seconds))
    for generate in contestants.values():
        list(islice(generate(prompt[:8]), 3))
    for number in range(rounds):
        for name in names[number % len(names) :] + names[: number % len(names)]:
            stream, runtime = contestants[name](prompt), name.split()[0]
            wait_for_idle_threads()
            started, first = time.perf_counter(), next(stream)
            between, rest = time.perf_counter(), list(islice(stream, STEPS))
            step = (time.perf_counter() - between) / STEPS
            firsts[runtime] = min(firsts.get(runtime, np.inf), between - started)
            steps[runtime], tokens[name] = min(steps.get(runtime, np.inf), step), [first, *rest]
    return firsts, steps, tokens


def _rates(prefix, length, threads, firsts, steps, correct):
    for figure, times, tokens in ("a prompt of", firsts, length), ("decoding after", steps, 1):
        rates = {name: tokens / taken for name, taken in times.items()}
        yield _row(f"{prefix}{figure} {length:,}", threads, "tokens/s", rates, correct=correct)


def _judge(oracle, prompt):
    """Tells whether each of some tokens was ONNX Runtime's best, or nearly tied with it."""
    logits, feeds = oracle.step(oracle.empty, prompt)
    first = logits[-1:].copy()

    def is_greedy(tokens):
        rows = np.vstack([first, oracle.step(feeds, tokens[:-1])[0]])
        best, chosen = rows.max(1), rows[np.arange(len(tokens)), tokens]
        return bool((best - chosen <= NEAR_TIE * (best - rows.mean(1))).all())

    return is_greedy


def _generate(folder, settings, lengths):
    oracle = runtimes.PlainLoop("onnxruntime", folder, max(settings.threads))
    judges = {length: _judge(oracle, _prompt(length)) for length in lengths}
    has_genai = _has("genai", "onnxruntime_genai", settings)
    has_llama, copy = _has("llama", "llama_cpp", settings), folder.with_suffix(".gguf")
    if has_llama and not copy.exists():
        from benchmarks.language import models

        models.write_gguf(folder, copy)
    for threads in settings.threads:
        contestants = {"ranvier": runtimes.ranvier_generator(folder, threads)}
        if has_genai:
            contestants["genai"] = runtimes.genai_generator(folder, threads)
        for flash in (False, True) if has_llama else ():
            llama = runtimes.LlamaGenerator(copy, threads, max(lengths), flash)
            contestants[f"llama flash={flash}"] = llama
        for length in lengths:
            firsts, steps, tokens = _race(contestants, _prompt(length), settings)
            wrong = [name for name in tokens if not judges[length](tokens[name])]
            if wrong:
                print(f"Tokens that ONNX Runtime would not choose: {wrong}", file=sys.stderr)
            yield from _rates("", length, threads, firsts, steps, not wrong)


def _loop(folder, settings):
    has_encoder = (folder / "encoder_model.onnx").exists()
    kind, prompt = runtimes.EncodingLoop if has_encoder else runtimes.PlainLoop, _prompt(128)
    for threads in settings.threads:
        loops = {name: kind(name, folder, threads) for name in ("ranvier", "onnxruntime")}
        firsts, steps, tokens = _race(loops, prompt, settings)
        if re.search("q4|int4", folder.name):
            correct = _judge(loops["onnxruntime"], prompt)(tokens["ranvier"])
        else:
            ours, theirs = (np.array([*islice(x.logits(prompt), 21)]) for x in loops.values())
            is_close = abs(ours - theirs).max() <= FLOAT_TOLERANCE * abs(theirs).max()
            correct = bool(is_close) and tokens["ranvier"] == tokens["onnxruntime"]
        if has_encoder:
            rates = {name: 1 / taken for name, taken in steps.items()}
            yield _row("ort: the first token", threads, "seconds", firsts, correct=correct)
            yield _row("ort: decoding", threads, "tokens/s", rates, correct=correct)
        else:
            yield from _rates("ort: ", len(prompt), threads, firsts, steps, correct)


def _process(face, runtime, folder, length, threads):
    arguments = map(str, (face, runtime, folder, length, threads))
    command = [sys.executable, "-m", "benchmarks.language.start", *arguments]
    root = Path(__file__).parents[2]
    return json.loads(subprocess.run(command, cwd=root, stdout=subprocess.PIPE, check=True).stdout)


def _memory(folder, settings):
    threads, faces = max(settings.threads), {"ort: ": ("loop", ["onnxruntime"])}
    if (folder / "genai_config.json").exists():
        faces[""] = "generate", ["genai"] if _has("genai", "onnxruntime_genai", settings) else []
    for prefix, (face, peers) in faces.items():
        _process(face, "ranvier", folder, 8, threads)  # Compiling is counted under `start`.
        peaks = {n: _process(face, n, folder, 2048, threads)["bytes"] for n in ("ranvier", *peers)}
        yield _row(f"{prefix}memory at 2,048", threads, "bytes", peaks)


def _start(folder, settings):
    threads = max(settings.threads)
    with empty_cache():
        for cache in "cold", "warm":
            found = {n: _process("loop", n, folder, 8, threads) for n in ("ranvier", "onnxruntime")}
            for unit, title in ("seconds", "time"), ("bytes", "memory"):
                figures = {name: costs[unit] for name, costs in found.items()}
                yield _row(f"ort: a {cache} start's {title}", threads, unit, figures)
