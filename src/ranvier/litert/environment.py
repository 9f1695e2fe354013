"""As `ai_edge_litert.environment`. Its paths are of LiteRT's plug-ins, so they have no effect."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Self

from ranvier.litert.errors import InterpreterValueError


@dataclass(frozen=True)
class EnvironmentOptions:
    runtime_path: str | None = None
    compiler_plugin_path: str = ""
    dispatch_library_path: str = ""
    compiler_cache_dir: str = ""


class Environment:
    def __init__(self, options: EnvironmentOptions) -> None:
        self.options = options

    @classmethod
    def create(cls, options: EnvironmentOptions | str | None = None, **paths: Any) -> Self:
        """`paths` are the fields of the options. A string is the `runtime_path`."""
        if isinstance(options, str) and paths.get("runtime_path") is None:
            options, paths = None, paths | {"runtime_path": options}
        if options is None:
            return cls(EnvironmentOptions(**paths))
        if isinstance(options, str) or any(paths.values()):
            raise InterpreterValueError("give either options or paths")
        return cls(options)

    def close(self) -> None:
        """It holds nothing."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.close()
