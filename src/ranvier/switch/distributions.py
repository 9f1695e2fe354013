"""What `importlib.metadata` says of a package that is not installed, since Ranvier stands in."""

from __future__ import annotations

import os
from importlib.metadata import Distribution
from pathlib import Path

from ranvier.switch import originals
from ranvier.switch.finder import VERSIONS, is_offered


class _StandIn(Distribution):
    def __init__(self, package: str) -> None:
        fields = {
            "Metadata-Version": "2.1",
            "Name": package.replace("_", "-"),
            "Version": VERSIONS[package],
            "Summary": "Ranvier stands in for this package",
        }
        metadata = "".join(f"{key}: {value}\n" for key, value in fields.items())
        self._texts = {"METADATA": metadata, "top_level.txt": f"{package}\n", "RECORD": ""}

    def read_text(self, filename: str) -> str | None:
        return self._texts.get(filename)

    def locate_file(self, path: str | os.PathLike[str]) -> Path:
        return Path(__file__).parent / path


def stand_ins(wanted: str) -> list[Distribution]:
    """That of this name, or all of them if it is empty."""
    return [
        _StandIn(package)
        for package in VERSIONS
        if wanted in ("", package) and not originals.find(package, None) and is_offered(package)
    ]
