"""What a model's folder says about it."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

from ranvier.graph.errors import InputError, ModelError
from ranvier.graph.limits import MAX_EXTENT

# As optimum names a decoder, the best first.
_MODEL_FILES = (
    "model.onnx",
    "decoder_model_merged.onnx",
    "decoder_with_past_model.onnx",
    "decoder_model.onnx",
)
_CONTEXT_KEYS = (
    "context_length",
    "max_position_embeddings",
    "n_positions",
    "max_seq_len",
    "seq_length",
)
_WHOLE_FOLDER = "copy or download the model's whole folder"
_MOST_LISTED = 8


class Folder:
    """`path` holds the settings and the tokenizer. The graph may be in its subfolder `onnx`."""

    def __init__(self, given: str | os.PathLike[str]) -> None:
        if not isinstance(given, str | os.PathLike):
            cause = f"a language model cannot be loaded from a {type(given).__name__}"
            raise InputError(cause, remedy="give the path of its folder")
        path = Path(os.fsdecode(given)).absolute()
        is_graph = os.path.isfile(path) and path.suffix.lower() == ".onnx"
        if not is_graph and not os.path.isdir(path):
            cause = "this is not a folder" if os.path.exists(path) else "there is no such folder"
            raise ModelError(cause, where=given, remedy="give the folder of an ONNX language model")
        self.path = path.parent if is_graph else path
        if self.path.name == "onnx" and not self._has("config.json", "genai_config.json"):
            self.path = self.path.parent
        genai, config = _part(self._json("genai_config.json"), "model"), self._json("config.json")
        self._decoder = _part(genai, "decoder")
        self.graph = path if is_graph else self._find_graph()
        if not self._has("config.json", "genai_config.json"):
            raise self._lacks("config.json or genai_config.json")
        generation = self._json("generation_config.json")
        self._settings = genai, generation, config, _part(config, "text_config")
        sizes = (settings.get(key) for key in _CONTEXT_KEYS for settings in self._settings)
        self.context = next((n for n in sizes if isinstance(n, int) and n > 0), MAX_EXTENT)
        self.end_tokens = frozenset(self._tokens("eos_token_id"))
        self.start_tokens = self._tokens("bos_token_id")[:1]

    def file(self, name: str) -> Path:
        if not self._has(name):
            raise self._lacks(name)
        return self.path / name

    def tensor_name(self, role: str) -> str:
        """What the graph calls an input or an output. That of a layer has `%d` for its number."""
        names = _part(self._decoder, "inputs") | _part(self._decoder, "outputs")
        return str(names.get(role, role))

    @property
    def has_chat_template(self) -> bool:
        return self._find_chat_template() is not None

    def chat_template(self) -> tuple[str, Path]:
        """Its text, and the file that has it."""
        if found := self._find_chat_template():
            return found
        raise ModelError(
            "there is no chat_template.jinja, and no chat_template in tokenizer_config.json",
            where=self.path,
            remedy="use a model that was tuned for chat, or give this one a text to continue",
        )

    def special_tokens(self) -> dict[str, str]:
        """Such as `bos_token`, for the chat template."""
        files = map(self._json, ("special_tokens_map.json", "tokenizer_config.json"))
        settings = (pair for file in files for pair in file.items())
        texts = ((k, v.get("content") if isinstance(v, dict) else v) for k, v in settings)
        return {k: text for k, text in texts if k.endswith("_token") and isinstance(text, str)}

    def _find_chat_template(self) -> tuple[str, Path] | None:
        if self._has(name := "chat_template.jinja"):
            return read_text(self.path / name), self.path / name
        for name in "tokenizer_config.json", "chat_template.json":
            template = self._json(name).get("chat_template")
            if isinstance(template, list):
                named = (entry for entry in template if isinstance(entry, dict))
                template = next((e.get("template") for e in named if e.get("name") == "default"), 0)
            if template and isinstance(template, str):
                return template, self.path / name
        return None

    def _find_graph(self) -> Path:
        if name := self._decoder.get("filename"):
            return self.file(str(name))
        near = [*self.path.glob("*.onnx"), *self.path.glob("onnx/*.onnx")]
        usual = [path for name in _MODEL_FILES for path in near if path.name == name]
        if usual or len(near) == 1:
            return (usual or near)[0]
        others = near or [*self.path.glob("*/*.onnx"), *self.path.glob("*/*/*.onnx")]
        if not others:
            raise self._lacks("model.onnx", "download the model's ONNX export, or make one")
        listed = sorted(str(path.relative_to(self.path)) for path in others)[:_MOST_LISTED]
        raise self._lacks("model.onnx", f"give the path of one of {', '.join(listed)}")

    def _tokens(self, key: str) -> list[int]:
        given = (settings.get(key) for settings in self._settings)
        listed = (token for ids in given for token in (ids if isinstance(ids, list) else [ids]))
        return [token for token in listed if isinstance(token, int)]

    def _has(self, *names: str) -> bool:
        return any(os.path.isfile(self.path / name) for name in names)

    def _lacks(self, name: str, remedy: str = _WHOLE_FOLDER) -> ModelError:
        return ModelError(f"the folder has no {name}", where=self.path, remedy=remedy)

    def _json(self, name: str) -> dict[str, Any]:
        """Empty if there is no such file."""
        try:
            settings = json.loads(read_text(self.path / name)) if self._has(name) else {}
        except (ValueError, RecursionError) as error:
            raise ModelError(f"this is not JSON: {error}", where=self.path / name) from None
        if not isinstance(settings, dict):
            raise ModelError("this is not a JSON object", where=self.path / name)
        return settings


def read_text(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise ModelError(f"the file cannot be read: {error}", where=path) from None


def _part(settings: dict[str, Any], key: str) -> dict[str, Any]:
    part = settings.get(key)
    return part if isinstance(part, dict) else {}
