import csv
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from tests.support import needs
from tests.support.commands import DIGITS, SEVEN, failure, onnx_model, ranvier, report

JOURNAL = Path("out/results.jsonl")


def records():
    return [json.loads(line) for line in JOURNAL.read_text().splitlines()]


def table():
    with open("out/results.csv", newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def pictures(*names):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(SEVEN, name)


def negation(rows, width=4):
    """The arguments of a batch over the rows of an array, and the outputs that it must give."""
    x = np.random.default_rng(0).normal(size=(rows, width)).astype(np.float32)
    np.save("rows.npy", x)
    model = onnx_model("m.onnx", [("Neg", ["x"], "y")], {"x": [1, width]}, {"y": [1, width]})
    return ["batch", model, "rows.npy", "--output", "out", "--top", "1"], -x


def assert_each_row_once(expected):
    assert [record["input"] for record in records()] == list(range(len(expected)))
    assert [record["top"][0]["number"] for record in records()] == expected.argmax(1).tolist()
    np.testing.assert_array_equal(np.load("out/arrays/output_0.npy"), expected, strict=True)


def peak_bytes(*arguments, status=0):
    tracemalloc.start()
    try:
        ranvier(*arguments, status=status)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def wait_for_results(more_than=0):
    deadline = time.monotonic() + 120
    while not JOURNAL.exists() or JOURNAL.stat().st_size <= more_than:
        assert time.monotonic() < deadline
        time.sleep(0.002)


def test_a_folder_with_bad_inputs():
    good = ["=1+1.png", 'a, "b".png', "deep/a.jpg", "deep/a.png", "é\nè.png", "猫" * 82]
    pictures(*(f"in/{name}" for name in good), "in/.DS_Store")
    Path("in/broken.png").write_bytes(SEVEN.read_bytes()[:500])
    Path("in/dangling.png").symlink_to("nowhere")
    os.mkfifo("in/pipe")
    summary = report("batch", DIGITS, "in", "--output", "out", "--top", 2, status=1)
    assert (summary["inputs"], summary["failed"]) == (8, 2)
    assert [r["input"] for r in records() if "error" in r] == ["broken.png", "dangling.png"]
    assert [r["input"] for r in table() if r["error"]] == ["broken.png", "dangling.png"]
    firsts = [(row["input"], row["label"]) for row in table() if row["rank"] == "1"]
    assert firsts == [(name, "seven") for name in ["'=1+1.png", *good[1:]]]
    ranvier("run", DIGITS, SEVEN, "--output", "y.npy")
    for name in good:
        np.testing.assert_array_equal(np.load(f"out/arrays/{name}.npy"), np.load("y.npy"))


def test_a_pattern_and_json_lines_only():
    pictures("in/a.png", "in/b.jpg", "in/deep/c.png")
    ranvier("batch", DIGITS, "in/**/*.png", "-o", "out", "--format", "jsonl", "--no-arrays")
    assert [record["input"] for record in records()] == ["a.png", "deep/c.png"]
    assert sorted(path.name for path in Path("out").glob("[!.]*")) == ["job.json", "results.jsonl"]


def test_files_that_the_shell_matched_and_links_in_a_circle():
    pictures("in/[a].png", "in/deep/b.png", "elsewhere/c.png")
    Path("in/deep/up").symlink_to(".")
    Path("in/deep/other").symlink_to("../../elsewhere")
    ranvier("batch", DIGITS, "in/[a].png", "in/deep", "--output", "out")
    assert [r["input"] for r in records()] == ["[a].png", "deep/b.png", "deep/other/c.png"]


def test_a_job_that_never_began_can_be_corrected():
    Path("labels.txt").write_text("too\nfew\n")
    assert "2 labels" in failure("batch", DIGITS, SEVEN, "-o", "out", "--labels", "labels.txt")
    assert report("batch", DIGITS, SEVEN, "--output", "out")["failed"] == 0


def test_a_job_in_which_all_failed_says_why_and_can_be_corrected():
    arguments = "batch", DIGITS, SEVEN, "--output", "out"
    assert "'seven.png': the mean and std" in ranvier(*arguments, "--mean", "1,2", status=1).stdout
    assert report(*arguments)["failed"] == 0
    assert [row["error"] for row in table()] == [""] * 5


def test_names_whose_arrays_clash_do_not_stop_the_rest():
    pictures("in/a", "in/a.npy/b", "in/c")
    summary = report("batch", DIGITS, "in", "--output", "out", status=1)
    assert (summary["inputs"], summary["failed"]) == (3, 1)
    assert summary["first_failure"]["input"] == "a.npy/b"


def test_a_film_among_the_pictures_is_not_read_whole():
    pictures("in/a.png")
    with open("in/film.mp4", "wb") as film:
        film.write(b"\0\0\0\x20ftypisom")
        film.truncate(1 << 28)
    arguments = "batch", DIGITS, "in", "--output", "out", "--device", "reference"
    assert peak_bytes(*arguments, status=1) < 1 << 26
    assert ["error" in record for record in records()] == [False, True]


def test_changed_external_weights_make_another_job():
    onnx = needs.module("onnx", "onnx")
    np.save("x.npy", np.ones((1, 2), np.float32))
    onnx_model("m.onnx", [("Mul", ["x", "w"], "y")], {"x": [2]}, {"y": [2]}, {"w": np.ones(2, "f")})
    apart = {"save_as_external_data": True, "location": "weights", "size_threshold": 0}
    onnx.save(onnx.load("m.onnx"), "m.onnx", **apart)
    ranvier("batch", "m.onnx", "x.npy", "--output", "out")
    Path("weights").write_bytes(bytes(8))
    assert "another model" in failure("batch", "m.onnx", "x.npy", "--output", "out")


def test_resuming_takes_new_files_and_a_torn_line_but_not_its_own_results():
    pictures("a.png", "c.png")
    ranvier("batch", DIGITS, ".", "--output", "out")
    JOURNAL.write_bytes(JOURNAL.read_bytes()[:-10])
    pictures("b.png")
    assert report("batch", DIGITS, ".", "--output", "out")["resumed"] == 1
    assert [record["input"] for record in records()] == ["a.png", "b.png", "c.png"]
    assert len(table()) == 3 * 5


def test_other_results_are_never_overwritten():
    pictures("in/a.png")
    ranvier("batch", DIGITS, "in", "--output", "out")
    assert "another preparation" in failure("batch", DIGITS, "in", "-o", "out", "--std", 255)
    Path("out/job.json").unlink()
    assert "no batch of Ranvier's" in failure("batch", DIGITS, "in", "--output", "out")
    assert len(records()) == 1
    assert "would mix" in failure("batch", DIGITS, "in", "--output", "in")
    assert "cannot be written" in failure("batch", DIGITS, "in", "--output", "in/a.png/out")
    assert "no inputs" in failure("batch", DIGITS, "in/*.gif", "--output", "other")


def test_after_kill_9_nothing_is_lost_or_repeated():
    arguments, expected = negation(rows=6000)
    for _ in range(2):
        before = JOURNAL.stat().st_size if JOURNAL.exists() else 0
        with subprocess.Popen([sys.executable, "-m", "ranvier", *arguments]) as process:
            wait_for_results(more_than=before)
            process.send_signal(signal.SIGSTOP)
            try:
                assert "another batch is writing" in failure(*arguments)
            finally:
                process.kill()
    summary = report(*arguments)
    assert 0 < summary["resumed"] < summary["inputs"]
    assert_each_row_once(expected)


def test_memory_does_not_grow_with_the_array():
    arguments, expected = negation(rows=1000, width=32768)
    assert peak_bytes(*arguments, "--jobs", 1, "--device", "reference") < expected.nbytes / 2
    assert_each_row_once(expected)


def test_a_cluster_outlives_a_worker():
    distributed = needs.module("distributed", "dask[distributed]")
    arguments, expected = negation(rows=6000)
    settings = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": 60}
    with (
        distributed.LocalCluster(n_workers=2, threads_per_worker=1, **settings) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        victim, finished_before = min(client.run(os.getpid).values()), []

        def kill_part_way():
            wait_for_results()
            os.kill(victim, signal.SIGKILL)
            finished_before.append(JOURNAL.read_bytes().count(b"\n"))

        killer = threading.Thread(target=kill_part_way)
        killer.start()
        ranvier(*arguments, "--scheduler", cluster.scheduler_address)
        killer.join()
    assert 0 < finished_before[0] < len(expected)
    assert_each_row_once(expected)


@pytest.mark.parametrize("has_dask", [True, False])
def test_a_cluster_that_cannot_be_used_is_explained(monkeypatch, has_dask):
    needs.module("distributed", "dask[distributed]")
    if not has_dask:
        monkeypatch.setitem(sys.modules, "distributed", None)
    message = failure("batch", DIGITS, SEVEN, "-o", "out", "--scheduler", "nonsense://127.0.0.1")
    assert ("cannot be reached" if has_dask else "needs Dask") in message
