"""Whatever happened between two batches, the folder ends as a fresh one would."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from ranvier.tools.batch import seals, store, work
from tests.cli.test_batch import JOURNAL, negation, pictures, records
from tests.support.commands import DIGITS, failure, ranvier, report

VERSION_1 = Path(__file__).with_name("version1")
BATCH = "batch", DIGITS, "in", "--output", "out"


def contents(folder):
    files = (p for p in Path(folder).rglob("[!.]*") if p.is_file() and p.name != "job.json")
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def assert_as_fresh(*arguments, status=0):
    """The result is the summary of the resumed batch."""
    summary = report(*arguments, status=status)
    ranvier(*arguments, "--output", "fresh", status=status)
    assert contents("out") == contents("fresh")
    shutil.rmtree("fresh")
    assert report(*arguments, status=status)["ran"] == 0
    return summary


def blacken(path):
    Image.new("L", (28, 28)).save(path)


def overwrite_keeping_size_and_date(path):
    before = os.stat(path)
    blacken(path)
    os.truncate(path, before.st_size)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def edit_lines(change):
    JOURNAL.write_bytes(b"".join(change(JOURNAL.read_bytes().splitlines(keepends=True))))


# What happens, and how many inputs must then run.
MISHAPS = {
    "nothing": (lambda: None, 0),
    "touched": (lambda: os.utime("in/a.png"), 0),
    "replaced": (lambda: blacken("in/a.png"), 1),
    "replaced unseen": (lambda: overwrite_keeping_size_and_date("in/a.png"), 1),
    "added": (lambda: blacken("in/0.png"), 1),
    "removed": (lambda: shutil.rmtree("in/deep"), 0),
    "renamed": (lambda: os.rename("in/a.png", "in/z.png"), 1),
    "arrays deleted": (lambda: shutil.rmtree("out/arrays"), 3),
    "array altered": (lambda: np.save("out/arrays/b.png.npy", np.zeros((1, 10), np.int8)), 1),
    "table spoilt": (lambda: Path("out/results.csv").write_text("input"), 0),
    "lines deleted": (JOURNAL.unlink, 3),
    "line deleted": (lambda: edit_lines(lambda lines: lines[1:]), 1),
    "line altered": (lambda: edit_lines(lambda x: [x[0].replace(b"seven", b"eight"), *x[1:]]), 1),
    "junk": (lambda: edit_lines(lambda x: [b"\xff\n", b'{"input": "../../in/a"}\n', *x]), 0),
    "ledger deleted": (lambda: os.unlink("out/.ledger.jsonl"), 3),
    "ledger torn": (lambda: os.truncate(f := "out/.ledger.jsonl", os.path.getsize(f) - 9), 1),
}


@pytest.mark.parametrize("is_settled", [False, True])
@pytest.mark.parametrize("mishap", MISHAPS)
def test_files(mishap, is_settled, monkeypatch):
    if is_settled:
        monkeypatch.setattr(seals, "_TICK_NS", 0)
    pictures("in/a.png", "in/b.png", "in/deep/c.png")
    ranvier(*BATCH)
    happen, ran = MISHAPS[mishap]
    happen()
    assert assert_as_fresh(*BATCH)["ran"] == ran


def test_unchanged_files_are_not_read(monkeypatch):
    monkeypatch.setattr(seals, "_TICK_NS", 0)
    pictures("in/a.png")
    ranvier(*BATCH)
    monkeypatch.setattr(seals, "digest_at", pytest.fail)
    assert report(*BATCH)["resumed"] == 1


def test_an_input_that_is_spoilt_and_repaired():
    pictures("in/a.png", "in/b.png")
    ranvier(*BATCH)
    Path("in/a.png").write_text("no picture")
    assert assert_as_fresh(*BATCH, status=1)["redone"] == 1
    assert report(*BATCH, "--retry", status=1)["ran"] == 1
    pictures("in/a.png")
    assert assert_as_fresh(*BATCH)["failed"] == 0


@pytest.mark.parametrize("error", [MemoryError(), OSError(5, "Input/output error")])
def test_a_failure_that_was_not_the_inputs_fault_is_tried_again(error, monkeypatch):
    def fail(*arguments):
        raise error

    pictures("in/a.png")
    with monkeypatch.context() as patch:
        patch.setattr(work, "runs", fail)
        ranvier(*BATCH, status=1)
    assert assert_as_fresh(*BATCH)["failed"] == 0


def test_another_format_leaves_nothing_behind():
    pictures("in/a.png")
    ranvier(*BATCH)
    assert assert_as_fresh(*BATCH, "--format", "jsonl")["ran"] == 0
    assert assert_as_fresh(*BATCH)["ran"] == 0


def test_a_moved_folder_resumes_but_another_is_refused():
    pictures("old/a.png", "old/b.png", "other/b.png")
    blacken("other/b.png")
    ranvier("batch", DIGITS, "old", "--output", "out")
    before = contents("out")
    assert "other inputs" in failure("batch", DIGITS, "other", "--output", "out")
    assert contents("out") == before
    shutil.copytree("old", "in")
    shutil.rmtree("old")
    assert assert_as_fresh(*BATCH)["ran"] == 0


def test_naming_fewer_files_loses_no_result():
    pictures("in/a.png", "in/b.png")
    ranvier(*BATCH)
    blacken("in/b.png")
    assert report("batch", DIGITS, "in/a.png", "--output", "out")["ran"] == 1
    assert assert_as_fresh(*BATCH)["ran"] == 0


ROW_MISHAPS = {
    "saved again": (lambda x: np.save("rows.npy", x), 0),
    "one changed": (lambda x: np.save("rows.npy", np.vstack([x[:3], -x[3:4], x[4:]])), 1),
    "longer": (lambda x: np.save("rows.npy", np.vstack([x, x[:2]])), 2),
    "shorter": (lambda x: np.save("rows.npy", x[:5]), 0),
    "arrays deleted": (lambda x: shutil.rmtree("out/arrays"), 100),
    "stack cut": (lambda x: os.truncate("out/arrays/output_0.npy", 200), 100),
    "stack zeroed": (lambda x: np.save("out/arrays/output_0.npy", 0 * x), 100),
}


@pytest.mark.parametrize("mishap", ROW_MISHAPS)
def test_rows(mishap):
    arguments, expected = negation(rows=100)
    ranvier(*arguments)
    happen, ran = ROW_MISHAPS[mishap]
    happen(-expected)
    assert assert_as_fresh(*arguments)["ran"] == ran


def test_a_later_version_is_left_alone():
    pictures("in/a.png")
    Path("out").mkdir()
    Path("out/job.json").write_text('{"version": 3}')
    assert "later release" in failure(*BATCH)


RELEASED = {
    "digits": (DIGITS, "pictures", "--top", 2),
    "unfinished": (DIGITS, "pictures", "--top", 10),
    "guessed": ("picture.mlir", "pictures"),
    "given": ("picture.mlir", "pictures", "--std", 255, "--format", "jsonl", "--no-arrays"),
    "heard": ("sound.mlir", "sounds", "--top", 2),
    "stacked": ("sound.mlir", "rows.npy", "--top", 2),
}


def released(name):
    """The arguments that resume a copy of this folder, and their exit status."""
    shutil.copytree(VERSION_1, ".", dirs_exist_ok=True)
    os.rename(name, "out")
    return ("batch", *RELEASED[name], "--output", "out"), int("pictures" in RELEASED[name])


def assert_holds_the_released_results(name):
    lines = (VERSION_1 / name / "results.jsonl").read_text().split("\n")[:-1]
    found = {record["input"]: record.get("top") for record in records()}
    assert len(found) == len(records())
    for record in map(json.loads, lines):
        assert found[record["input"]] == record.get("top")
    for path, data in contents(VERSION_1 / name / "arrays").items():
        assert Path("out/arrays", path).read_bytes() == data
    assert json.loads(Path("out/job.json").read_text())["version"] == 2
    assert not Path("out/results.v1.jsonl").exists()


@pytest.mark.parametrize("name", RELEASED)
def test_version_1_resumes_with_the_preparation_that_it_recorded(name):
    arguments, status = released(name)
    assert report(*arguments, status=status)["rechecked"]
    assert_holds_the_released_results(name)
    assert report(*arguments, status=status)["ran"] == 0


def test_version_1_keeps_its_guess_for_new_files_and_refuses_another():
    arguments, _ = released("guessed")
    before = contents("out")
    assert "another preparation" in failure(*arguments, "--std", 255)
    assert "another --precision" in failure(*arguments, "--precision", "fast")
    assert contents("out") == before
    ranvier(*arguments, status=1)
    shutil.copy("pictures/a.png", "pictures/z.png")
    assert report(*arguments, "--mean", 127.5, "--std", 127.5, status=1)["ran"] == 1
    assert records()[-1]["top"] == records()[0]["top"]


def test_version_1_gives_no_stale_answer():
    arguments, _ = released("digits")
    overwrite_keeping_size_and_date("pictures/a.png")
    shutil.copy("pictures/b.png", "pictures/broken.png")
    shutil.rmtree("pictures/deep")
    summary = report(*arguments)
    assert (summary["resumed"], summary["dropped"]) == (2, 1)
    # It has the only copy of the answer for the picture that is gone.
    aside = Path("out/results.v1.jsonl")
    assert aside.read_bytes() == (VERSION_1 / "digits/results.jsonl").read_bytes()
    aside.unlink()
    assert_as_fresh(*arguments)


@pytest.mark.parametrize("name", ["digits", "stacked"])
def test_a_kill_at_any_step_of_migrating_loses_nothing(name, monkeypatch):
    old, steps_left = contents(VERSION_1 / name), 0
    old.pop("results.csv")
    lines = old.pop("results.jsonl")

    def mortal(function):
        def call(*arguments, **options):
            nonlocal steps_left
            steps_left -= 1
            if steps_left == -1:
                raise SystemExit(9)
            return function(*arguments, **options)

        return call

    for owner, function in ((os, "replace"), (store.Journal, "append"), (store.Store, "finish")):
        monkeypatch.setattr(owner, function, mortal(getattr(owner, function)))
    for step in range(100):
        shutil.rmtree("out", ignore_errors=True)
        arguments, status = released(name)
        steps_left = step
        try:
            ranvier(*arguments, status=9)
        except AssertionError:
            break
        left = contents("out")
        assert lines in (left.get("results.jsonl"), left.get("results.v1.jsonl"))
        assert old.items() <= left.items()
        ranvier(*arguments, status=status)
        assert_holds_the_released_results(name)
    assert step > 5 and steps_left >= 0
