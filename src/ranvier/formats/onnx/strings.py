"""Replaces a model's strings with integer codes, so that no lowering need know of them.

A classical model only moves strings, compares them and looks them up, and codes serve for that.
This also follows the maps that `ZipMap` makes, which can only be outputs.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from ranvier.formats.onnx.document import CLASSICAL, STRING, Body, Declaration, Document, Operator
from ranvier.graph.errors import Error, ModelError, UnsupportedError
from ranvier.graph.strings import Vocabulary
from ranvier.graph.types import Array, f32, i64

_STRING_CODE, _INT64_CODE = 8, 7
_FIRST, _ALL = slice(1), slice(None)
# The operands whose elements each of these passes on.
_MOVERS = {
    **dict.fromkeys(
        [
            "Compress", "Expand", "Flatten", "Gather", "GatherElements", "GatherND", "Identity",
            "Reshape", "Slice", "Split", "Squeeze", "Tile", "Transpose", "Unsqueeze",
            f"{CLASSICAL}.ArrayFeatureExtractor",
        ],
        _FIRST,
    ),
    "Concat": _ALL,
    "Where": slice(1, 3),
}  # fmt: skip
# The operands of these may be strings, though their results are not.
_READERS = {"Equal": _ALL, "Shape": _FIRST, "Size": _FIRST}
# Each list of strings, with the list of integers that its codes become.
_TWINS = {
    "classlabels_strings": "classlabels_int64s",
    "cats_strings": "cats_int64s",
    "string_vocabulary": "int64_vocabulary",
    "keys_strings": "keys_int64s",
    "values_strings": "values_int64s",
}
_REMEDY = "do that part of the work outside the model"


def without_strings(document: Document) -> Document:
    graph, declared = document.graph, (*document.inputs, *document.outputs)
    nested = [body for operator in graph.walk() for body in operator.bodies]
    if any(map(_has_strings, [*nested, *(each.body for each in document.functions.values())])):
        raise UnsupportedError("a function or a subgraph has strings or maps", remedy=_REMEDY)
    if not _has_strings(graph) and all(x.dtype != STRING and x.keys is None for x in declared):
        return document
    coder = _Coder(document.inputs)
    graph = coder.body(graph)
    vocabulary, typed = Vocabulary(tuple(coder.codes)), {x.name: x for x in document.outputs}
    outputs = (coder.output(name, typed.get(name)) for name in graph.outputs)

    def coded(each: Declaration) -> Declaration:
        return each._replace(vocabulary=vocabulary) if STRING in each.element_types else each

    return document._replace(
        graph=graph,
        inputs=tuple(map(coded, document.inputs)),
        outputs=tuple(map(coded, filter(None, outputs))),
        overridable=tuple(map(coded, document.overridable)),
        strings=tuple(coded(Declaration(name, STRING, None)) for name in sorted(coder.strings)),
    )


def _is_strings(value: object) -> bool:
    return isinstance(value, np.ndarray) and value.dtype == STRING


def _has_strings(body: Body) -> bool:
    return any(map(_is_strings, body.constants.values())) or any(
        _is_strings(value) or "string" in name or operator.type == "ZipMap"
        for operator in body.operators
        for name, value in operator.attributes.items()
    )


class _Coder:
    def __init__(self, inputs: tuple[Declaration, ...]) -> None:
        # The empty string is zero, which is what fills the gaps in a tensor.
        self.codes = {"": 0}
        # The names of tensors of strings, and of maps to strings.
        self.strings = {x.name for x in inputs if x.dtype == STRING}
        self._keyed_by_strings = {x.name for x in inputs if x.keys is not None and x.keys == STRING}
        # For what `ZipMap` makes.
        self._labels: dict[str, tuple[int | str, ...]] = {}

    def body(self, graph: Body) -> Body:
        constants, operators = dict(graph.constants), list(graph.operators)
        for name, array in graph.constants.items():
            if _is_strings(array):
                constants[name] = self._encode(array)
                self.strings.add(name)
        for position in graph.schedule:
            operator = operators[position]
            try:
                attributes, makes_strings = self._operator(operator)
            except Error as error:
                error.cause = f"operator {position} ({operator.type}): {error.cause}"
                error.args = (error.cause,)
                raise
            operators[position] = operator._replace(attributes=attributes)
            if makes_strings:
                self.strings.update(operator.outputs[: None if operator.type == "Split" else 1])
                self.strings.discard("")
        return replace(graph, constants=constants, operators=tuple(operators))

    def output(self, name: str, declared: Declaration | None) -> Declaration | None:
        if labels := self._labels.get(name):
            keys = STRING if isinstance(labels[0], str) else i64
            return Declaration(name, f32, (None, len(labels)), keys=keys, labels=labels)
        if declared is None:
            return Declaration(name, STRING, None) if name in self.strings else None
        if declared.keys is not None:
            raise UnsupportedError(f"the output {name!r} is a map that ZipMap does not make")
        if (declared.dtype == STRING) != (name in self.strings):
            raise ModelError(f"only one of the output {name!r} and its declaration has strings")
        return declared

    def _encode(self, strings: Any) -> Array:
        given = np.array(strings, object)
        if not all(isinstance(string, str) for string in given.flat):
            raise ModelError("an attribute that must hold strings does not")
        codes = [self.codes.setdefault(string, len(self.codes)) for string in given.flat]
        return np.array(codes, i64).reshape(given.shape)

    def _operator(self, operator: Operator) -> tuple[dict[str, Any], bool]:
        """Its new attributes, and whether it gives strings."""
        attributes, source = dict(operator.attributes), (*operator.inputs, "")[0]
        if operator.name == "Identity" and source in self._labels:
            self._labels.update(dict.fromkeys(operator.outputs, self._labels[source]))
        elif not self._labels.keys().isdisjoint(operator.reads):
            raise UnsupportedError("it reads what ZipMap makes", remedy="export without ZipMap")
        if operator.domain == CLASSICAL and operator.name not in _MOVERS:
            return self._classical(operator, source)
        if operator.name == "Constant":
            for name, value in operator.attributes.items():
                if _is_strings(value) or name.startswith("value_string"):
                    return {"value": self._encode(value)}, True
        to_strings = np.array_equal(attributes.get("to", 0), _STRING_CODE)
        if operator.name == "Cast" and (to_strings or source in self.strings):
            if to_strings != (source in self.strings):
                raise UnsupportedError("it converts between strings and numbers", remedy=_REMEDY)
            return attributes | {"to": _INT64_CODE}, True
        allowed = _MOVERS.get(operator.name) or _READERS.get(operator.name) or slice(0)
        kinds = [name in self.strings for name in operator.inputs[allowed]]
        is_misused = sum(name in self.strings for name in operator.reads) > sum(kinds)
        if is_misused or any(map(_is_strings, attributes.values())):
            raise UnsupportedError("it is not supported on strings", remedy=_REMEDY)
        if len(set(kinds)) > 1:
            raise ModelError("it mixes strings and numbers")
        return attributes, any(kinds) and operator.name in _MOVERS

    def _classical(self, operator: Operator, source: str) -> tuple[dict[str, Any], bool]:
        attributes = {k: v for k, v in operator.attributes.items() if not _is_empty_list(v)}
        is_string = source in self.strings
        if operator.type == "CategoryMapper" or "classes_strings" in attributes:
            attributes = _as_keys_and_values(attributes, from_strings=is_string)

        def has(*names: str) -> bool:
            return any(n in _TWINS or _is_strings(attributes[n]) for n in attributes.keys() & names)

        takes = has("keys_strings", "keys_tensor", "cats_strings")
        gives = has("values_strings", "values_tensor", "classlabels_strings")
        if operator.type == "DictVectorizer":
            if has("string_vocabulary") != (source in self._keyed_by_strings):
                raise ModelError("its vocabulary is not of the type of the map's keys")
            takes = gives = is_string
        elif operator.type == "CastMap":
            if is_string != (attributes.get("cast_to") == "TO_STRING"):
                raise UnsupportedError("it converts between strings and numbers", remedy=_REMEDY)
            if is_string and attributes.get("map_form") == "SPARSE":
                raise UnsupportedError("it pads a map of strings", remedy=_REMEDY)
            takes = gives = is_string
            attributes |= {"cast_to": "TO_INT64"} if is_string else {}
        elif operator.type == "ZipMap":
            labels = attributes.get("classlabels_strings", attributes.get("classlabels_int64s"))
            if not isinstance(labels, list):
                raise ModelError("it has no labels")
            self._labels.update(dict.fromkeys(operator.outputs, tuple(labels)))
            gives = False
        if takes != is_string or not self.strings.isdisjoint(operator.inputs[1:]):
            raise ModelError(
                f"it takes {'strings' if takes else 'numbers'}, but is given the other"
            )
        default = attributes.pop("default_string", "_Unused")
        if has("values_strings", "values_tensor"):
            attributes["default_int64"] = self._encode(default).ravel().tolist()[0]
        for name, value in list(attributes.items()):
            if name in _TWINS:
                attributes[_TWINS[name]] = self._encode(attributes.pop(name)).ravel().tolist()
            elif _is_strings(value):
                attributes[name] = self._encode(value)
        return attributes, gives


def _is_empty_list(value: object) -> bool:
    return isinstance(value, list) and not value


def _as_keys_and_values(attributes: dict[str, Any], from_strings: bool) -> dict[str, Any]:
    """Tables that work both ways, as the way that the input calls for. The last entry wins."""
    rest = dict(attributes)
    strings = rest.pop("classes_strings", None) or rest.pop("cats_strings", [])
    if not isinstance(strings, list):
        raise ModelError("its categories are not a list")
    numbers = rest.pop("cats_int64s", list(range(len(strings))))
    names = ("keys_strings", "values_int64s") if from_strings else ("values_strings", "keys_int64s")
    return rest | {names[0]: strings[::-1], names[1]: np.ravel(numbers).tolist()[::-1]}
