"""Reads the operations of MLIR text, in the generic syntax and in each custom one."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ranvier.formats.tosa.mlir.attributes import CONSTANT
from ranvier.formats.tosa.mlir.foreign import parts
from ranvier.formats.tosa.mlir.scanner import Span
from ranvier.formats.tosa.mlir.types import FunctionType
from ranvier.formats.tosa.mlir.values import UNDECLARED, VALUE, Parameter, Values
from ranvier.formats.tosa.module import (
    CONTROL_FLOW,
    FOREIGN,
    Block,
    Name,
    Operation,
    Type,
    check_operator_count,
    region_title,
)
from ranvier.graph.origin import Origin

# The kind of an operation that holds every block of a region but the first.
LATER_BLOCKS = "later blocks"
# Foreign operators that only look at their first operand, and take it in any shape.
TAKE_ANY_SHAPE = ("tensor.cast", "tensor.dim", "tensor.extract", "tensor.rank")

_DEFINITION = re.compile(r"%([\w$.-]+)(?::([0-9]{1,6}))?")
_LABEL = re.compile(r"\^[\w$.-]+")
_VISIBILITY = re.compile(r"(public|private|nested)\b")
_KEYWORD_ATTRIBUTE = re.compile(r"(?!loc\b)([a-z_]\w*)\s*([(<])")
_INDEX_PUNCTUATION = re.compile(r"[][,]")
_METADATA_END = re.compile(r'(?:"[^"]*+"|[^"#]++|#(?!-\}))*+#-\}')
_KINDS = {
    **dict.fromkeys(["module", "builtin.module"], "module"),
    **dict.fromkeys(["func", "builtin.func", "func.func"], "func"),
    **dict.fromkeys(["call", "func.call", "std.call"], "call"),
    **dict.fromkeys(["return", "func.return", "std.return"], "yield"),
    "arith.constant": "const",
    "tensor.cast": "tensor.cast",
    "tosa.variable.read": "variable_read",
    "tosa.variable.write": "variable_write",
}


@dataclass
class _Draft:
    """What has been read of one operation. Custom syntax may not tell its `results`."""

    kind: str
    name: str
    operands: list[Name] = field(default_factory=list)
    results: list[Name] | None = field(default_factory=list)
    attributes: dict[str, Any] = field(default_factory=dict)
    regions: list[Block] = field(default_factory=list)


class Parser(Values):
    def __init__(self, text: str, name: str) -> None:
        super().__init__(text, name)
        self._count = 0
        self._subgraph = ""
        # In its own regions a dialect may leave its name out of its operators'.
        self._is_in_foreign_region = False

    def file(self) -> list[Operation]:
        operations: list[Operation] = []
        while not self.at_end:
            if self.accept("{-#"):
                self.take(_METADATA_END, "'#-}' after these resources")
            elif self.sees(("#", "!")):
                self.alias_definition()
            else:
                operations.append(self._operation(len(operations)))
        return operations

    def _operation(self, position: int) -> Operation:
        start, definitions = self.position, []
        if self.sees("%"):
            definitions = self.separated(lambda: self.take(_DEFINITION, "a value's name"))
            self.expect("=")
        counts = [int(definition[2] or 1) for definition in definitions]
        self._count += max(sum(counts), 1)
        check_operator_count(self._count)
        is_generic = self.sees('"')
        name = self.word_or_string("an operator")
        kind = _KINDS.get(name) or (name[5:] if name.startswith("tosa.") else FOREIGN)
        draft, subgraph = _Draft(kind, name), self._subgraph
        if kind in (*CONTROL_FLOW, FOREIGN):
            self._subgraph = region_title(name, position, subgraph)
        if is_generic:
            self._generic(draft)
        elif kind != FOREIGN:
            _CUSTOM_SYNTAX.get(kind, Parser._plain)(self, draft)
        elif "." in name or definitions or name == "call_indirect" or self._is_in_foreign_region:
            self._foreign(draft)
        else:
            raise self.error(f"expected an operator, but found {name!r}", start)
        self.location()
        self._subgraph = subgraph
        if name == "arith.constant":
            _settle_constant(draft)

        results = draft.results
        if results is None:
            results = [Name("", UNDECLARED) for _ in range(sum(counts))]
        if definitions and sum(counts) != len(results):
            raise self.error(
                f"{sum(counts)} results are named, but {name} has {len(results)}", start
            )
        label = f"%{definitions[0][1]}" if definitions else ""
        for result in results:
            result.text = label[1:]
        taken = 0
        for definition, count in zip(definitions, counts, strict=True):
            self.define(definition, results[taken : taken + count])
            taken += count
        return Operation(
            draft.kind,
            Origin(self.name, position, name, label, subgraph),
            tuple(draft.operands),
            tuple(results),
            draft.attributes,
            tuple(draft.regions),
        )

    def _region(self, draft: _Draft, given: Sequence[Parameter] = ()) -> None:
        """A region is read as one block, whose last operation holds any others, run together."""
        self.expect("{")
        outer_is_foreign = self._is_in_foreign_region
        self._is_in_foreign_region |= draft.kind == FOREIGN
        with self.scope(is_function=draft.kind == "func"):
            parameters: list[Name] = []
            if draft.kind in (FOREIGN, "module"):
                self.loose_parameters = parameters
            operations: list[Operation] = []
            results = self._block(given, parameters, operations)
            if self.sees("^"):
                name = operations[-1].origin.operator if operations else draft.name
                origin = Origin(self.name, len(operations), name, "", self._subgraph)
                self._subgraph, outer = LATER_BLOCKS, self._subgraph
                later = (self._later_blocks(),)
                operations.append(Operation(LATER_BLOCKS, origin, results, regions=later))
                self._subgraph, results = outer, ()
        self.expect("}")
        self._is_in_foreign_region = outer_is_foreign
        draft.regions.append(Block(tuple(parameters), tuple(operations), results))

    def _later_blocks(self) -> Block:
        parameters: list[Name] = []
        operations: list[Operation] = []
        results: list[Name] = []
        self.loose_parameters = parameters
        while self.sees("^"):
            results += self._block((), parameters, operations)
        return Block(tuple(parameters), tuple(operations), tuple(results))

    def _block(
        self, given: Sequence[Parameter], parameters: list[Name], operations: list[Operation]
    ) -> tuple[Name, ...]:
        """Add to the two lists, and return what is yielded. A label may replace `given`."""

        def located_parameter() -> Parameter:
            parameter = self.parameter()
            self.location()
            return parameter

        if self.sees("^"):
            self.take(_LABEL, "a block's label")
            if self.sees("("):
                given = self.enclosed("(", located_parameter, ")")
            self.expect(":")
        for definition, name in given:
            self.define(definition, [name])
            parameters.append(name)
        while not self.sees(("}", "^")):
            operation = self._operation(len(operations))
            if operation.kind == "yield":
                return operation.operands
            operations.append(operation)
        return ()

    def _dictionaries(self, draft: _Draft) -> None:
        if draft.kind == FOREIGN:
            while self.sees(("[", "<", "{")) and not self.sees("{-#"):
                self.bracketed()
            return
        if self.accept("<"):
            draft.attributes.update(self.dictionary())
            self.expect(">")
        if self.sees("{") and not self.sees("{-#"):
            draft.attributes.update(self.dictionary())

    def _keyword_dictionary(self, draft: _Draft) -> None:
        if self.accept("attributes"):
            draft.attributes.update(self.dictionary())

    def _generic(self, draft: _Draft) -> None:
        self.expect("(")
        draft.operands = [] if self.sees(")") else self.uses()
        self.expect(")")
        self._dictionaries(draft)
        if self.sees("("):
            self.enclosed("(", lambda: self._region(draft), ")")
            self._dictionaries(draft)
        draft.results = self.signature(draft.operands)

    def _plain(self, draft: _Draft) -> None:
        if self.sees("%"):
            draft.operands = self.uses()
        while keyword := self.match(_KEYWORD_ATTRIBUTE):
            value = self.attribute()
            draft.attributes[keyword[1]] = list(value) if isinstance(value, list) else value
            self.expect(")" if keyword[2] == "(" else ">")
        self._dictionaries(draft)
        draft.results = self.signature(draft.operands)

    def _foreign(self, draft: _Draft) -> None:
        if draft.name in TAKE_ANY_SHAPE:
            self._query(draft)
            return
        # A value that is not defined yet, such as a loop's counter, is a parameter of the regions.
        unknown: dict[str, re.Match[str]] = {}
        draft.results = None
        for use in parts(self):
            if use is None:
                self._region(draft, [(new, Name(new[1], UNDECLARED)) for new in unknown.values()])
            elif operand := self.find(use):
                draft.operands.append(operand)
            else:
                unknown.setdefault(use[1], use)
        if not draft.regions:
            draft.operands += map(self.named, unknown.values())

    def _query(self, draft: _Draft) -> None:
        while self.match(_INDEX_PUNCTUATION) or self.sees(("%", "{")):
            if self.sees("%"):
                draft.operands.append(self.use())
            elif self.sees("{"):
                self.bracketed()
        self.expect(":")
        self.typed(draft.operands[:1], [self.located_type()])
        draft.results = None

    def _constant(self, draft: _Draft) -> None:
        if draft.name == "tosa.const":
            self._plain(draft)
            return
        self._dictionaries(draft)
        if CONSTANT.match(self.text, self.position):
            draft.attributes["value"], type = self.constant()
            draft.results = [Name("", type)]
        else:
            self.attribute()
            draft.results = None

    def _yield(self, draft: _Draft) -> None:
        self._dictionaries(draft)
        if self.sees("%"):
            draft.operands = self.uses()
            self._dictionaries(draft)
            self.expect(":")
            self.typed(draft.operands, self.separated(self.located_type))

    def _cast(self, draft: _Draft) -> None:
        self._yield(draft)
        self.expect("to")
        draft.results = self.declared([self.located_type()])

    def _call(self, draft: _Draft) -> None:
        draft.attributes["callee"] = self.reference()
        self._generic(draft)

    def _module(self, draft: _Draft) -> None:
        if self.sees("@"):
            self.symbol()
        self._keyword_dictionary(draft)
        self._region(draft)

    def _function(self, draft: _Draft) -> None:
        def annotated(annotations: list[dict[str, Any]]) -> None:
            annotations.append(self.attribute() if self.sees("{") else {})
            self.location()

        def parameter() -> None:
            if self.sees("%"):
                parameters.append(self.parameter())
            else:
                self.type()
            annotated(draft.attributes["arg_attrs"])

        def result() -> None:
            results.append(self.located_type())
            annotated(draft.attributes["res_attrs"])

        parameters: list[Parameter] = []
        results: list[tuple[Type, Span]] = []
        if visibility := self.match(_VISIBILITY):
            draft.attributes["sym_visibility"] = visibility[0]
        draft.attributes.update(sym_name=self.symbol(), arg_attrs=[], res_attrs=[])
        self.enclosed("(", parameter, ")")
        if self.accept("->"):
            if self.sees("("):
                self.enclosed("(", result, ")")
            else:
                results.append(self.located_type())
        # The parameters' types are those of the body, and are noted already.
        types, spans = [type for type, _ in results], tuple(span for _, span in results)
        draft.attributes["function_type"] = FunctionType([], types, spans)
        self._keyword_dictionary(draft)
        if self.sees("{") and not self.sees("{-#"):
            self._region(draft, parameters)

    def _assignments(self, draft: _Draft) -> list[re.Match[str]]:
        """`(%inner = %outer, ...)`, which adds operands and names the parameters of a region."""

        def assignment() -> re.Match[str]:
            definition = self.take(VALUE, "a parameter")
            self.expect("=")
            draft.operands.append(self.use())
            return definition

        return self.enclosed("(", assignment, ")") if self.sees("(") else []

    def _assigned_region(self, draft: _Draft, definitions: Sequence[re.Match[str]]) -> None:
        """Its parameters have no types of their own, but those of the last operands."""
        operands = draft.operands[len(draft.operands) - len(definitions) :]
        names = [Name(new[1], x.type) for new, x in zip(definitions, operands, strict=True)]
        self._region(draft, list(zip(definitions, names, strict=True)))
        read = set(replace(draft.regions[-1], parameters=()).captured)
        for name, operand in zip(names, operands, strict=True):
            if name in read:
                self.notes.twins.append((name, operand))
            elif name.type.element != "shape" and name.type.is_tensor:
                # MLIR prints a loop so even where the value grows, and its first shape is wrong.
                name.type = name.type._replace(shape=None)

    def _branch(self, draft: _Draft) -> None:
        draft.operands = [self.use()]
        definitions = self._assignments(draft)
        if self.accept(":"):
            types = [self.located_type(), *(self.located_types() if self.sees("(") else ())]
            self.typed(draft.operands, types)
        elif draft.operands[0].type is UNDECLARED:
            draft.operands[0].type = Type("i1", None)
        if self.accept("->"):
            draft.results = self.declared(self.located_types())
        self._assigned_region(draft, definitions)
        if self.accept("else"):
            self._assigned_region(draft, definitions)
        self._dictionaries(draft)

    def _loop(self, draft: _Draft) -> None:
        definitions = self._assignments(draft)
        draft.results = self.signature(draft.operands)
        self._assigned_region(draft, definitions)
        self.expect("do")
        self._region(draft)
        self._keyword_dictionary(draft)

    def _variable(self, draft: _Draft) -> None:
        draft.attributes["sym_name"] = self.symbol()
        self._dictionaries(draft)
        if self.accept("="):
            draft.attributes["initial_value"], draft.attributes["type"] = self.constant()
        else:
            self.expect(":")
            draft.attributes["type"] = self.type()

    def _variable_read(self, draft: _Draft) -> None:
        draft.attributes["name"] = self.symbol()
        self._dictionaries(draft)
        self.expect(":")
        draft.results = self.declared([self.located_type()])

    def _variable_write(self, draft: _Draft) -> None:
        draft.attributes["name"] = self.symbol()
        self._dictionaries(draft)
        self.expect(",")
        self._yield(draft)


def _settle_constant(draft: _Draft) -> None:
    """`arith.constant` is `tosa.const` if it makes a tensor, and otherwise foreign."""
    if draft.results and draft.results[0].type.is_tensor and "value" in draft.attributes:
        draft.attributes["values"] = draft.attributes.pop("value")
    else:
        draft.kind = FOREIGN


_CUSTOM_SYNTAX = {
    "module": Parser._module,
    "func": Parser._function,
    "call": Parser._call,
    "yield": Parser._yield,
    "const": Parser._constant,
    "tensor.cast": Parser._cast,
    "cond_if": Parser._branch,
    "while_loop": Parser._loop,
    "variable": Parser._variable,
    "variable_read": Parser._variable_read,
    "variable_write": Parser._variable_write,
}
