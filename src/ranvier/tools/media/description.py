"""What a model's makers wrote down about its use: in its file, and in the files beside it."""

from __future__ import annotations

import math
import zipfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ranvier.graph.errors import InputError
from ranvier.model import Model, internals
from ranvier.tools.media.inputs import reading
from ranvier.tools.media.labels import Labels, from_document, parse_literal
from ranvier.tools.media.preparation import CENTRED, PLAIN, UNIT, Normalization, Preparation
from ranvier.tools.media.tables import read_text

_OWN = "from the model"
_CONFIG = "preprocessor_config.json"
_ONNX_RANGES = {"nominalrange_0_255": PLAIN, "normalized_0_1": UNIT, "normalized_1_1": CENTRED}
# Ultralytics' segmenters and pose models are detectors that give more for each box.
_TASKS = {"classify": "classify", "obb": "raw"} | dict.fromkeys(
    ("detect", "segment", "pose"), "detect"
)
_BICUBIC = 3
# ConvNeXt's processor crops only pictures that it makes smaller than this.
_LEAST_UNCROPPED = 384
_MOST_PROPERTY_BYTES = 1 << 22


class Description(NamedTuple):
    """A preparation for each input, and labels for each output."""

    preparations: list[Preparation]
    labels: list[Labels]
    task: str | None = None
    keypoints: tuple[int, ...] = ()


def describe(model: Model, path: Path) -> Description:
    preparations, labels = tflite_metadata(model, path)
    properties = _properties(model, path)
    stated = _from_properties(properties)
    names = Labels()
    # A config's other contents are no concern of ours, so it need not have labels.
    with suppress(InputError):
        listed = properties.get("names") or _beside(path, "config.json").get("id2label")
        names = from_document(listed)
    is_yolo = _is_ultralytics(properties)
    return Description(
        [own.over(stated) for own in preparations],
        [own if own.names else names for own in labels],
        _TASKS.get(str(properties.get("task"))) if is_yolo else None,
        _pair(properties.get("kpt_shape")) or (),
    )


def tflite_metadata(model: Model, path: Path) -> tuple[list[Preparation], list[Labels]]:
    preparations, labels = [Preparation()] * len(model.inputs), [Labels()] * len(model.outputs)
    # Asking for the source opens it, which for ONNX takes longer than a warm start does.
    if not _is_tflite(path):
        return preparations, labels
    from ranvier.formats.tflite.metadata import read_metadata
    from ranvier.formats.tflite.source import TfliteSource

    source = internals.source(model)
    if not isinstance(source, TfliteSource) or source.subgraph_index:
        return preparations, labels
    # The metadata follows the graph's order of tensors, and a signature has its own.
    found = read_metadata(source.file)
    for position, tensor in enumerate(source.input_indices):
        place = list(source.subgraph.inputs).index(tensor)
        mean, std = found.normalization.get(place, ((), ()))
        own = Normalization(tuple(mean), tuple(std), _OWN) if mean and std and all(std) else None
        rate = found.sample_rates.get(place)
        preparations[position] = Preparation(pixels=own, samples=own, rate=rate)
    named = {t: found.labels.get(place, ()) for place, t in enumerate(source.subgraph.outputs)}
    return preparations, [Labels(tuple(named.get(t, ()))) for t in source.output_indices]


def _is_tflite(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(8)[4:] == b"TFL3"


def _properties(model: Model, path: Path) -> dict[str, Any]:
    """ONNX's free-form metadata, or what Ultralytics appends to a TFLite file in its place."""
    if not _is_tflite(path):
        texts = internals.metadata(model).get("properties", {}).get("custom_metadata_map", {})
        parsed = ("names", "imgsz", "kpt_shape", "sample_rate", "sampling_rate")
        return {key: parse_literal(text) if key in parsed else text for key, text in texts.items()}
    # Most files have no archive, and a damaged one fails in as many ways as it has codecs.
    with suppress(Exception), zipfile.ZipFile(path) as archive:
        for name in {"metadata.json", "temp_meta.txt"}.intersection(archive.namelist()):
            with archive.open(name) as member:
                found = parse_literal(member.read(_MOST_PROPERTY_BYTES).decode())
            return found if isinstance(found, dict) else {}
    return {}


def _is_ultralytics(properties: Mapping[str, Any]) -> bool:
    is_signed = "ultralytics" in str(properties.get("author")).lower()
    return is_signed or {"stride", "names"} <= set(properties)


def _from_properties(properties: Mapping[str, Any]) -> Preparation:
    if _is_ultralytics(properties):
        fit = "crop" if properties.get("task") == "classify" else "letterbox"
        return Preparation(UNIT.because(_OWN), fit=fit, size=_pair(properties.get("imgsz")))
    lowered = {str(key).lower(): str(value).lower() for key, value in properties.items()}
    pixels = _ONNX_RANGES.get(lowered.get("image.nominalpixelrange", ""))
    rate = properties.get("sample_rate") or properties.get("sampling_rate")
    return Preparation(
        pixels=pixels and pixels.because(_OWN),
        bgr=lowered.get("image.bitmappixelformat", "").startswith("bgr") or None,
        rate=rate if isinstance(rate, int) and 0 < rate <= 1_000_000 else None,
    )


def _pair(value: object) -> tuple[int, int] | None:
    match value:
        case [int(first), int(second)] if first > 0 and second > 0:
            return first, second
    return None


def _beside(model: Path, name: str) -> dict[str, Any]:
    """Hugging Face keeps exported models in a folder called onnx, below their configs."""
    folder = model.absolute().parent
    for path in (folder / name, *([folder.parent / name] if folder.name == "onnx" else [])):
        if path.is_file():
            with reading(path) as file:
                document = parse_literal(read_text(file, "the settings are"))
                if not isinstance(document, dict):
                    raise InputError("the file is not a JSON object", remedy="download it again")
            return document
    return {}


def configured(model: Path) -> Preparation:
    """What a Hugging Face processor would do."""
    config = _beside(model, _CONFIG)
    try:
        if "sampling_rate" in config:
            rate, standardize = _positive(config["sampling_rate"]), bool(config.get("do_normalize"))
            return Preparation(rate=rate, standardize=standardize)
        flips = config.get("do_flip_channel_order") or config.get("do_flip_channels")
        return _sizing(config)._replace(
            pixels=_normalization(config),
            bgr=bool(flips) or None,
            bicubic=config.get("resample") == _BICUBIC,
        )
    except (TypeError, ValueError, KeyError, ArithmeticError) as error:
        raise InputError(
            f"a setting cannot be used: {error}",
            where=model.with_name(_CONFIG),
            remedy="correct the file, or download it again",
        ) from None


def _normalization(config: Mapping[str, Any]) -> Normalization | None:
    has_statistics = config.get("image_mean") is not None and config.get("image_std") is not None
    normalizes = config.get("do_normalize", has_statistics)
    says_anything = {"do_rescale", "rescale_factor", "do_normalize"} & set(config)
    if not has_statistics and (normalizes or not says_anything):
        return None
    factor = float(config.get("rescale_factor", 1 / 255)) if config.get("do_rescale", True) else 1
    mean, std = (config["image_mean"], config["image_std"]) if normalizes else (0, 1)
    mean, std = np.atleast_1d(np.array(mean, float)), np.atleast_1d(np.array(std, float))
    # These two are EfficientNet's.
    if config.get("rescale_offset"):
        mean = mean + 1
    if config.get("include_top") and has_statistics:
        std = std * np.array(config["image_std"], float)
    if not (factor > 0 and std.all() and math.isfinite(mean.sum() + std.sum())):
        raise ValueError("the mean, the deviation or the factor is zero or not finite")
    means, stds = (tuple(round(float(n) / factor, 6) for n in numbers) for numbers in (mean, std))
    return Normalization(means, stds, f"from {_CONFIG}")


def _sizing(config: Mapping[str, Any]) -> Preparation:
    size = config.get("size") if config.get("do_resize", True) else None
    crop = config.get("crop_size") if config.get("do_center_crop", "crop_size" in config) else None
    if size is None:
        return Preparation()
    edge = size if isinstance(size, int) else dict(size).get("shortest_edge")
    if crop is not None:
        kept = min(_extents(crop)) / (_positive(edge) if edge else min(_extents(size)))
        return Preparation(fit="crop", crop=min(kept, 1), size=_extents(crop))
    if edge and config.get("crop_pct") and edge < _LEAST_UNCROPPED:
        kept = edge / _positive(int(edge / config["crop_pct"]))
        return Preparation(fit="crop", crop=min(kept, 1), size=_extents(edge))
    if isinstance(size, int) or (edge and config.get("crop_pct")):
        return Preparation(size=_extents(edge))
    if edge or "longest_edge" in size:
        longest = _positive(size.get("longest_edge") or 1_000_000)
        return Preparation(edges=(_positive(edge or longest), longest))
    return Preparation(size=_extents(size))


def _extents(size: Any) -> tuple[int, int]:
    if isinstance(size, dict):
        size = size["height"], size["width"]
    height, width = size if isinstance(size, list | tuple) else (size, size)
    return _positive(height), _positive(width)


def _positive(number: Any) -> int:
    if not 1 <= number <= 1_000_000:
        raise ValueError(f"{number} is not from 1 to 1,000,000")
    return int(number)
