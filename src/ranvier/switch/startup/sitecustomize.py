"""Every Python under `ranvier exec` runs this as it starts, since its folder is on PYTHONPATH.

That may be any Python 3, with or without Ranvier, and most never run a model. So it imports
nothing until one of the runtimes is asked for. The folder must hold no other module.
"""

import os
import sys

PACKAGES = ("onnxruntime", "tflite_runtime", "ai_edge_litert", "tensorflow")


class RanvierFinder:
    has_warned = False

    def find_spec(self, name: str, path: "Any" = None, target: object = None) -> "Any":
        if name.partition(".")[0] not in PACKAGES:
            return None
        try:
            from ranvier.switch.finder import find_spec
        except (ImportError, SyntaxError):
            if not self.has_warned and sys.stderr:
                self.has_warned = True
                sys.stderr.write(
                    f"ranvier: {name} is not replaced: {sys.executable} does not have Ranvier\n"
                )
            return None
        return find_spec(name, path)

    def find_distributions(self, context: "Any" = None) -> "Any":
        wanted = (getattr(context, "name", None) or "").lower().replace("-", "_")
        # An installer looks in named folders, for what is really there.
        if wanted not in ("", *PACKAGES) or getattr(context, "path", sys.path) is not sys.path:
            return []
        try:
            from ranvier.switch.distributions import stand_ins
        except (ImportError, SyntaxError):
            return []
        return stand_ins(wanted)


def is_ours(finder: object) -> bool:
    """By name, since this file is imported under two."""
    return type(finder).__name__ == RanvierFinder.__name__


def is_installed() -> bool:
    return any(map(is_ours, sys.meta_path))


def install() -> None:
    if not is_installed():
        sys.meta_path.insert(0, RanvierFinder())


def _make_way() -> None:
    """Leave `sys.path`, and run the `sitecustomize` that this one hides."""
    folder = os.path.dirname(__file__)
    sys.path[:] = [entry for entry in sys.path if entry != folder]
    this = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, this)


TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

if __name__ == "sitecustomize":
    install()
    _make_way()
