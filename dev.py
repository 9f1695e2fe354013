#!/usr/bin/env python3
"""Work in a checkout with nothing but Python. Each command first makes .venv if it needs to.

python3 dev.py demo           classify the sample picture
python3 dev.py test [ARGS]    run the tests; ARGS go to pytest
python3 dev.py oldest [ARGS]  run a sample of them on the oldest dependencies, in build/oldest
python3 dev.py check          run the linter, the type checker and the import rules
python3 dev.py setup          only install everything, the benchmarks' peers included
"""

import hashlib
import os
import re
import subprocess
import sys
import sysconfig
from pathlib import Path

if sys.version_info < (3, 11):  # noqa: UP036
    sys.exit("Ranvier needs Python 3.11 or later.")

import tomllib

ROOT = Path(__file__).resolve().parent
VENV = ROOT / ".venv"
OLDEST = ROOT / "build" / "oldest"
# "bin", or "Scripts" on Windows.
PROGRAMS = Path(sysconfig.get_path("scripts", "venv")).name
BIN = VENV / PROGRAMS
# The tests that `oldest` draws from, and how many it takes from each file.
SAMPLED = "ops", "recipes", "rewrites", "kernels", "tflite", "nnapi", "onnx", "litert", "ort"
SAMPLED += "cli/test_run.py", "cli/test_media.py"
SAMPLE_SIZE = 4


def call(*command):
    programs = Path(command[0]).parent
    environment = {**os.environ, "PATH": f"{programs}{os.pathsep}{os.environ.get('PATH', '')}"}
    if status := subprocess.call(command, cwd=ROOT, env=environment):
        sys.exit(status)


def install(*arguments, venv=VENV):
    """Run pip, unless it has run with these arguments since pyproject.toml last changed."""
    has_pip = any((venv / PROGRAMS).glob("pip*"))
    if not has_pip and subprocess.call([sys.executable, "-m", "venv", venv]):
        sys.exit("Could not make .venv. On Debian and Ubuntu, install python3-venv first.")
    request = repr((ROOT, arguments)).encode() + (ROOT / "pyproject.toml").read_bytes()
    stamp = venv / f"installed-{hashlib.sha256(request).hexdigest()[:16]}"
    if not stamp.exists():
        print(f"Installing into {venv.relative_to(ROOT)} ...", file=sys.stderr)
        call(
            venv / PROGRAMS / "python",
            "-m",
            "pip",
            "install",
            "-q",
            "--disable-pip-version-check",
            *arguments,
        )
        # Python 3.11 on Windows misreads the full path that pip records, if that has an accent.
        packages = Path(sysconfig.get_path("purelib", "venv", {"base": venv}))
        (packages / "ranvier-source.pth").write_text(os.path.relpath(ROOT / "src", packages))
        stamp.touch()


def install_everything():
    # The pip that comes with Python 3.11 cannot read dependency groups itself.
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))
    groups = project["dependency-groups"]
    extras = ",".join(project["project"]["optional-dependencies"])
    install("-e", f".[{extras}]", *groups["test"], *groups["lint"])
    install("--no-deps", *groups["without-dependencies"])


def test_on_oldest(*arguments):
    if sys.version_info >= (3, 13):
        print("Skipped: NumPy 1.26 was made for Python 3.11 and 3.12.", file=sys.stderr)
        return
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))
    project, peers = settings["project"], settings["dependency-groups"]["oldest"]
    allowed = *project["dependencies"], *project["optional-dependencies"]["onnx"]
    lowest = (re.sub(r">=([\d.]+).*", r"==\1", requirement) for requirement in allowed)
    install("-e", ".", *lowest, *peers, venv=OLDEST)
    folders = (f"tests/{folder}" for folder in SAMPLED)
    sample = f"--at-most={SAMPLE_SIZE}", "--ignore=tests/onnx/test_search.py"
    # A test that needs some other peer is skipped here, since the full run has had it.
    os.environ.pop("CI", None)
    call(
        OLDEST / PROGRAMS / "pytest",
        "-n",
        "auto",
        "--dist",
        "worksteal",
        *sample,
        *(arguments or folders),
    )


def main(command="", *arguments):
    if command == "demo":
        install("-e", ".")
        call(BIN / "ranvier", "run", "--demo", *arguments)
    elif command == "test":
        install_everything()
        call(BIN / "pytest", "-n", "auto", "--dist", "worksteal", *arguments)
    elif command == "oldest":
        test_on_oldest(*arguments)
    elif command == "check":
        install_everything()
        call(BIN / "ruff", "check", ".")
        call(BIN / "ruff", "format", "--check", ".")
        call(BIN / "mypy")
        call(BIN / "lint-imports")
    elif command == "setup":
        install_everything()
    else:
        sys.exit(__doc__)


if __name__ == "__main__":
    main(*sys.argv[1:])
