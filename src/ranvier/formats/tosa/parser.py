"""Reads the operations of MLIR text, in the generic syntax and in each custom one."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from ranvier.formats.tosa.literals import ALIAS, FunctionType, Literals
from ranvier.formats.tosa.program import (
    CONTROL_FLOW,
    Block,
    Name,
    Operation,
    Type,
    check_operator_count,
    region_title,
)
from ranvier.graph.origin import Origin

_DEFINITION = re.compile(r"%([\w$.-]+)(?::([0-9]{1,6}))?")
_VALUE = re.compile(r"%([\w$.-]+)")
_USE = re.compile(r"%([\w$.-]+)(?:#([0-9]{1,6}))?")
_USE_AND_COMMA = re.compile(_USE.pattern + ",")
_LABEL = re.compile(r"\^[\w$.-]+")
_VISIBILITY = re.compile(r"(public|private|nested)\b")
_KEYWORD_ATTRIBUTE = re.compile(r"(?!loc\b)([a-z_]\w*)\s*([(<])")
_METADATA_END = re.compile(r'(?:"[^"]*+"|[^"#]++|#(?!-\}))*+#-\}')
_KINDS = {
    "builtin.module": "module",
    "builtin.func": "func",
    "func.func": "func",
    "func.call": "call",
    "std.call": "call",
    "func.return": "yield",
    "std.return": "yield",
    "return": "yield",
    "arith.constant": "const",
    "tosa.variable.read": "variable_read",
    "tosa.variable.write": "variable_write",
}

Parameter = tuple[re.Match[str], Type]


@dataclass
class _Draft:
    """What has been read of one operation."""

    operands: list[Name] = field(default_factory=list)
    result_types: list[Type] = field(default_factory=list)
    attributes: dict[str, Any] = field(default_factory=dict)
    spellings: dict[str, str] = field(default_factory=dict)
    regions: list[Block] = field(default_factory=list)

    def add(self, attributes: dict[str, Any], spellings: dict[str, str]) -> None:
        self.attributes.update(attributes)
        self.spellings.update(spellings)


class Parser(Literals):
    def __init__(self, text: str, name: str) -> None:
        super().__init__(text, name)
        self.alias_definitions: list[str] = []
        # The values of each open region, innermost first.
        self._scopes: list[dict[str, Sequence[Name]]] = [{}]
        self._count = 0
        self._subgraph = ""

    def file(self) -> list[Operation]:
        operations: list[Operation] = []
        while not self.at_end:
            if self.accept("{-#"):
                self.take(_METADATA_END, "'#-}' after these resources")
            elif self.sees(("#", "!")):
                self._alias()
            else:
                operations.append(self._operation(len(operations)))
        return operations

    def _alias(self) -> None:
        start = self.position
        alias = self.take(ALIAS, "an alias")[0]
        self.expect("=")
        if self.sees("loc"):
            self.location()
            return
        is_element = alias[0] == "!" and not self.sees(("tensor", "!tosa"))
        is_constant = self.sees("dense")
        self.is_in_alias = True
        self.aliases[alias] = self.element() if is_element else self.attribute()
        self.is_in_alias = False
        if not is_constant:
            self.alias_definitions.append(self.since(start))

    def _operation(self, position: int) -> Operation:
        self._count += 1
        check_operator_count(self._count)
        start, definitions = self.position, []
        if self.sees("%"):
            definitions = self.separated(lambda: self.take(_DEFINITION, "a value's name"))
            self.expect("=")
        is_generic = self.sees('"')
        name = self.word_or_string("an operator")
        kind = _KINDS.get(name) or name.removeprefix("tosa.")
        draft, subgraph = _Draft(), self._subgraph
        if kind in CONTROL_FLOW:
            self._subgraph = region_title(name, position, subgraph)
        if is_generic:
            self._generic(draft)
        else:
            _CUSTOM_SYNTAX.get(kind, Parser._plain)(self, draft)
        self.location()
        self._subgraph = subgraph

        counts = [int(definition[2] or 1) for definition in definitions]
        if definitions and sum(counts) != len(draft.result_types):
            cause = f"{sum(counts)} results are named, but {name} has {len(draft.result_types)}"
            raise self.error(cause, start)
        label = f"%{definitions[0][1]}" if definitions else ""
        results = [Name(label[1:], type) for type in draft.result_types]
        taken = 0
        for definition, count in zip(definitions, counts, strict=True):
            self._define(definition, results[taken : taken + count])
            taken += count
        return Operation(
            kind,
            Origin(self.name, position, name, label, subgraph),
            tuple(draft.operands),
            tuple(results),
            draft.attributes,
            tuple(draft.regions),
            draft.spellings,
        )

    def _define(self, definition: re.Match[str], names: Sequence[Name]) -> None:
        if definition[1] in self._scopes[0]:
            raise self.error(f"%{definition[1]} is defined twice", definition.start())
        self._scopes[0][definition[1]] = names

    def _use(self) -> Name:
        return self._named(self.take(_USE, "a value"))

    def _uses(self) -> list[Name]:
        """One or more values. Taking them with their commas saves most of the steps."""
        names = []
        while use := self.match(_USE_AND_COMMA):
            names.append(self._named(use))
        return names + self.separated(self._use)

    def _named(self, use: re.Match[str]) -> Name:
        name, index = use[1], int(use[2] or 0)
        for scope in self._scopes:
            if index < len(scope.get(name, ())):
                return scope[name][index]
        raise self.error(f"{use[0].rstrip(',')} is not defined", use.start())

    def _parameter(self) -> Parameter:
        definition = self.take(_VALUE, "a parameter")
        self.expect(":")
        return definition, self.type()

    def _located_parameter(self) -> Parameter:
        parameter = self._parameter()
        self.location()
        return parameter

    def _region(self, parameters: Sequence[Parameter] = ()) -> Block:
        """A region of one block. The block's own list of parameters replaces the given one."""
        self.expect("{")
        if self.match(_LABEL):
            if self.sees("("):
                parameters = self.enclosed("(", self._located_parameter, ")")
            self.expect(":")
        self._scopes.insert(0, {})
        names = tuple(Name(definition[1], type) for definition, type in parameters)
        for (definition, _), name in zip(parameters, names, strict=True):
            self._define(definition, [name])
        operations: list[Operation] = []
        results: tuple[Name, ...] = ()
        with self.nested():
            while not self.sees("}"):
                operation = self._operation(len(operations))
                if operation.kind == "yield":
                    results = operation.operands
                    break
                operations.append(operation)
        self.expect("}")
        del self._scopes[0]
        return Block(names, tuple(operations), results)

    def _dictionaries(self, draft: _Draft) -> None:
        if self.accept("<"):
            draft.add(*self.dictionary())
            self.expect(">")
        if self.sees("{") and not self.sees("{-#"):
            draft.add(*self.dictionary())

    def _keyword_dictionary(self, draft: _Draft) -> None:
        if self.accept("attributes"):
            draft.add(*self.dictionary())

    def _check_operands(self, operands: Sequence[Name], types: Sequence[Type], start: int) -> None:
        if len(types) != len(operands):
            raise self.error(f"there are {len(operands)} operands, but {len(types)} types", start)
        for operand, type in zip(operands, types, strict=True):
            known = operand.type
            if known != type and not known.fits(type):
                raise self.error(f"%{operand.text} is a {known}, but is used as a {type}", start)

    def _signature(self, draft: _Draft) -> None:
        self.expect(":")
        start = self.position
        operands, draft.result_types = self.function_type()
        self._check_operands(draft.operands, operands, start)

    def _generic(self, draft: _Draft) -> None:
        self.expect("(")
        draft.operands = [] if self.sees(")") else self._uses()
        self.expect(")")
        self._dictionaries(draft)
        if self.sees("("):
            draft.regions = self.enclosed("(", self._region, ")")
            self._dictionaries(draft)
        self._signature(draft)

    def _plain(self, draft: _Draft) -> None:
        if self.sees("%"):
            draft.operands = self._uses()
        while keyword := self.match(_KEYWORD_ATTRIBUTE):
            draft.attributes[keyword[1]] = self.attribute()
            self.expect(")" if keyword[2] == "(" else ">")
        self._dictionaries(draft)
        self._signature(draft)

    def _constant_operation(self, draft: _Draft) -> None:
        if not self.sees("dense"):
            self._plain(draft)
            return
        draft.attributes["value"], type = self.constant()
        draft.result_types = [type]

    def _yield(self, draft: _Draft) -> None:
        self._dictionaries(draft)
        if self.sees("%"):
            draft.operands = self._uses()
            self._dictionaries(draft)
            self.expect(":")
            start = self.position
            self._check_operands(draft.operands, self.separated(self.type), start)

    def _cast(self, draft: _Draft) -> None:
        self._yield(draft)
        self.expect("to")
        draft.result_types = [self.type()]

    def _symbol(self) -> str:
        self.expect("@")
        return self.word_or_string("a name")

    def _call(self, draft: _Draft) -> None:
        draft.attributes["callee"] = self._symbol()
        self._generic(draft)

    def _module(self, draft: _Draft) -> None:
        if self.sees("@"):
            self._symbol()
        self._keyword_dictionary(draft)
        draft.regions = [self._region()]

    def _function(self, draft: _Draft) -> None:
        def annotated(annotations: list[dict[str, Any]]) -> None:
            annotations.append(self.attribute() if self.sees("{") else {})
            self.location()

        def parameter() -> None:
            if self.sees("%"):
                parameters.append(self._parameter())
            else:
                self.type()
            annotated(draft.attributes["arg_attrs"])

        def result() -> None:
            results.append(self.type())
            annotated(draft.attributes["res_attrs"])

        parameters: list[Parameter] = []
        results: list[Type] = []
        if visibility := self.match(_VISIBILITY):
            draft.attributes["sym_visibility"] = visibility[0]
        draft.attributes.update(sym_name=self._symbol(), arg_attrs=[], res_attrs=[])
        self.enclosed("(", parameter, ")")
        if self.accept("->"):
            if self.sees("("):
                self.enclosed("(", result, ")")
            else:
                results.append(self.type())
        draft.attributes["function_type"] = FunctionType([t for _, t in parameters], results)
        self._keyword_dictionary(draft)
        if self.sees("{"):
            draft.regions = [self._region(parameters)]

    def _assignments(self, draft: _Draft) -> list[re.Match[str]]:
        """`(%inner = %outer, ...)`, which adds operands and names the parameters of a region."""

        def assignment() -> re.Match[str]:
            definition = self.take(_VALUE, "a parameter")
            self.expect("=")
            draft.operands.append(self._use())
            return definition

        return self.enclosed("(", assignment, ")") if self.sees("(") else []

    def _branch(self, draft: _Draft) -> None:
        draft.operands = [self._use()]
        definitions = self._assignments(draft)
        if self.accept(":"):
            start = self.position
            types = [self.type(), *(self.types() if self.sees("(") else ())]
            self._check_operands(draft.operands, types, start)
        if self.accept("->"):
            draft.result_types = self.types()
        pairs = zip(definitions, draft.operands[1:], strict=True)
        parameters = [(definition, operand.type) for definition, operand in pairs]
        draft.regions = [self._region(parameters)]
        if self.accept("else"):
            draft.regions.append(self._region(parameters))
        self._dictionaries(draft)

    def _loop(self, draft: _Draft) -> None:
        definitions = self._assignments(draft)
        self._signature(draft)
        pairs = zip(definitions, draft.operands, strict=True)
        draft.regions = [self._region([(definition, x.type) for definition, x in pairs])]
        self.expect("do")
        draft.regions.append(self._region())
        self._keyword_dictionary(draft)

    def _variable(self, draft: _Draft) -> None:
        draft.attributes["sym_name"] = self._symbol()
        self._dictionaries(draft)
        if self.accept("="):
            draft.attributes["initial_value"], draft.attributes["type"] = self.constant()
        else:
            self.expect(":")
            draft.attributes["type"] = self.type()

    def _variable_read(self, draft: _Draft) -> None:
        draft.attributes["name"] = self._symbol()
        self._dictionaries(draft)
        self.expect(":")
        draft.result_types = [self.type()]

    def _variable_write(self, draft: _Draft) -> None:
        draft.attributes["name"] = self._symbol()
        self._dictionaries(draft)
        self.expect(",")
        self._yield(draft)


_CUSTOM_SYNTAX = {
    "module": Parser._module,
    "func": Parser._function,
    "call": Parser._call,
    "yield": Parser._yield,
    "const": Parser._constant_operation,
    "tensor.cast": Parser._cast,
    "cond_if": Parser._branch,
    "while_loop": Parser._loop,
    "variable": Parser._variable,
    "variable_read": Parser._variable_read,
    "variable_write": Parser._variable_write,
}
