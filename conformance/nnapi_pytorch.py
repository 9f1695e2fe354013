"""Runs networks through PyTorch's NNAPI client on libneuralnetworks.so, and checks the results.

    python conformance/nnapi_pytorch.py [--python PATH]

`--python` names a Python of this version that has PyTorch. The program that it runs,
programs/with_pytorch_nnapi.py, knows nothing of Ranvier.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from ranvier.tools.nnapi_library import write_library

PROGRAM = Path(__file__).parent / "programs" / "with_pytorch_nnapi.py"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--python", default=sys.executable, help="default: this one")
    python = parser.parse_args().python
    with tempfile.TemporaryDirectory() as folder:
        write_library(Path(folder))
        paths = os.pathsep.join(filter(None, [folder, os.environ.get("LD_LIBRARY_PATH")]))
        environment = os.environ | {"LD_LIBRARY_PATH": paths, "RANVIER_NNAPI_LOG": "1"}
        return subprocess.run([python, PROGRAM], env=environment).returncode


if __name__ == "__main__":
    sys.exit(main())
