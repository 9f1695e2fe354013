"""Python environments that borrow installed packages through links, and so cost no install."""

import re
import sysconfig
import venv
from pathlib import Path

RUNTIMES = ("onnxruntime", "ai_edge_litert", "tflite_runtime", "tensorflow")


def environment(folder, sources, hidden=()):
    """The Python of a new environment with what is in the `sources`, less the `hidden` packages.

    The sources are folders such as those of `sys.path`. The first that has a name gives it.
    """
    venv.create(folder, clear=True, symlinks=True)
    paths = sysconfig.get_paths("venv", {"base": folder, "platbase": folder})
    packages, others = Path(paths["purelib"]), []
    for source in (Path(each).resolve() for each in sources if each):
        if not any(source.glob("*.dist-info")):
            others.append(f"{source}\n")
            continue
        taken = {_project(entry) for entry in packages.iterdir()}
        for entry in source.iterdir():
            if _project(entry) not in {*taken, *hidden} and entry.suffix != ".pth":
                (packages / entry.name).symlink_to(entry)
    (packages / "others.pth").write_text("".join(others))
    return str(Path(paths["scripts"], "python"))


def _project(entry):
    return re.sub(r"-.*", "", entry.name).lower()
