"""Compare the kernels that two commits generate for every benchmark model.

    python -m benchmarks.kernels OLD [NEW] [--filter PATTERN] [--threads N] [--keep FOLDER]

NEW is the working tree unless it is given. The exit status is 1 if any kernel differs, so a change
that only moves code can prove it. Each side compiles through the public API, in its own process,
and what it hands to LLVM is recorded.
"""

import argparse
import hashlib
import io
import os
import re
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from benchmarks import cases

ROOT = Path(__file__).resolve().parents[1]
# A kernel's name is a digest of the objects that describe it, which a refactoring may rename.
KERNEL_NAME = re.compile(r"\b[a-z0-9]+_[0-9a-f]{24}\b")

RECORDER = """
import sys
from pathlib import Path

import ranvier
from llvmlite import binding

# With no interpreter to start, no other process compiles a kernel unseen.
sys.executable = ""
folder, threads, *models = sys.argv[1:]
parse, modules = binding.parse_assembly, []
binding.parse_assembly = lambda text, *context: modules.append(text) or parse(text, *context)
for model in map(Path, models):
    ranvier.load(model).compile(["cpu", "reference"], int(threads), fallback=False)
    Path(folder, model.parent.name + "-" + model.stem).write_text("\\0".join(modules), "utf-8")
    modules.clear()
"""


def source_of(commit, folder):
    if commit is None:
        return ROOT / "src"
    archive = subprocess.check_output(["git", "archive", commit, "src"], cwd=ROOT)
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder, filter="data")
    return folder / "src"


def record(commit, models, threads, folder):
    """For each model, the modules that it was the first to need, by their digests."""
    recorded = folder / "modules"
    recorded.mkdir(parents=True)
    source = source_of(commit, folder)
    settings = {"PYTHONPATH": str(source), "RANVIER_CACHE_MB": "0"}
    command = [sys.executable, "-c", RECORDER, recorded, str(threads), *models]
    subprocess.run(command, env=os.environ | settings, check=True)
    found = {}
    for file in sorted(recorded.iterdir()):
        modules = KERNEL_NAME.sub("kernel", file.read_text("utf-8")).split("\0")
        found[file.name] = {hashlib.sha256(m.encode()).hexdigest()[:12]: m for m in modules}
    return found


def keep(modules, digests, folder):
    folder.mkdir(parents=True, exist_ok=True)
    for digest in digests:
        (folder / f"{digest}.ll").write_text(modules[digest], "utf-8")


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.kernels", description=__doc__)
    parser.add_argument("old")
    parser.add_argument("new", nargs="?")
    parser.add_argument("--filter", default="", help="a regular expression for the models' names")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--keep", type=Path, help="write the modules that differ into this folder")
    settings = parser.parse_args()
    models = cases.matching("tflite", ".tflite", settings.filter)
    models += [case.path for case in cases.onnx_cases(settings.filter)]
    with tempfile.TemporaryDirectory() as scratch:
        old = record(settings.old, models, settings.threads, Path(scratch, "old"))
        new = record(settings.new, models, settings.threads, Path(scratch, "new"))
    changed = 0
    for name in old:
        gone, added = old[name].keys() - new[name].keys(), new[name].keys() - old[name].keys()
        changed += bool(gone or added)
        verdict = f"{len(gone)} gone, {len(added)} new" if gone or added else "same"
        print(f"{name:48} {len(old[name]):4} modules  {verdict}")
        if settings.keep and (gone or added):
            keep(old[name], gone, settings.keep / name / "old")
            keep(new[name], added, settings.keep / name / "new")
    print(f"{changed} of {len(old)} models changed")
    return bool(changed)


if __name__ == "__main__":
    sys.exit(main())
