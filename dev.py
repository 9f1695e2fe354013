#!/usr/bin/env python3
"""Work in a checkout with nothing but Python. Each command first makes .venv if it needs to.

python3 dev.py demo           classify the sample picture
python3 dev.py test [ARGS]    run the tests; ARGS go to pytest
python3 dev.py check          run the linter, the type checker and the import rules
python3 dev.py setup          only install everything, the benchmarks' peers included
"""

import hashlib
import os
import subprocess
import sys
from pathlib import Path

if sys.version_info < (3, 11):  # noqa: UP036
    sys.exit("Ranvier needs Python 3.11 or later.")

import tomllib

ROOT = Path(__file__).resolve().parent
VENV = ROOT / ".venv"
BIN = VENV / "bin"


def call(*command):
    environment = {**os.environ, "PATH": f"{BIN}{os.pathsep}{os.environ.get('PATH', '')}"}
    if status := subprocess.call(command, cwd=ROOT, env=environment):
        sys.exit(status)


def install(*arguments):
    """Run pip, unless it has run with these arguments since pyproject.toml last changed."""
    if not (BIN / "pip").exists() and subprocess.call([sys.executable, "-m", "venv", VENV]):
        sys.exit("Could not make .venv. On Debian and Ubuntu, install python3-venv first.")
    request = repr((ROOT, arguments)).encode() + (ROOT / "pyproject.toml").read_bytes()
    stamp = VENV / f"installed-{hashlib.sha256(request).hexdigest()[:16]}"
    if not stamp.exists():
        print("Installing into .venv ...", file=sys.stderr)
        call(
            BIN / "python", "-m", "pip", "install", "-q", "--disable-pip-version-check", *arguments
        )
        stamp.touch()


def install_everything():
    # The pip that comes with Python 3.11 cannot read dependency groups itself.
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))
    groups = project["dependency-groups"]
    extras = ",".join(project["project"]["optional-dependencies"])
    install("-e", f".[{extras}]", *groups["test"], *groups["lint"])
    install("--no-deps", *groups["without-dependencies"])


def main(command="", *arguments):
    if command == "demo":
        install("-e", ".")
        call(BIN / "ranvier", "run", "--demo", *arguments)
    elif command == "test":
        install_everything()
        call(BIN / "pytest", "-n", "auto", "--dist", "worksteal", *arguments)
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
