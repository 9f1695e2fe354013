"""Write docs/core-operators.md from the operators' classes. A test checks that it is current."""

import dataclasses
import enum
import importlib
import inspect
import pkgutil
import re
import sys
import typing
from pathlib import Path

from ranvier import ops
from ranvier.graph.op import Op
from ranvier.ops import attention, elementwise

PAGE = Path(__file__).resolve().parents[1] / "docs" / "core-operators.md"

INTRODUCTION = """\
# Core operators

`python scripts/core_operators_page.py` generates this page from the code.

These are all that a [device](devices.md) is asked to run. `node.op` is an instance of one of these
classes, with the attributes listed, and `node.inputs` has its operands in order. A `Dim` is an
integer or an expression over symbols, and a `Shape` is a tuple of them. Images are NHWC. The exact
meaning of an operator is its NumPy code, `op.reference(*arrays)`, or `op.run` where it holds graphs
or binds symbols."""
# Classes that attributes and descriptions refer to.
PARTS = ops.Product, ops.RegionOp, ops.Window, ops.Rounding, attention.Operands


def operators():
    for module in pkgutil.iter_modules(ops.__path__):
        importlib.import_module(f"ranvier.ops.{module.name}")
    found, waiting = set(), [Op]
    while waiting:
        waiting += (kind := waiting.pop()).__subclasses__()
        is_core = kind.__module__.startswith(("ranvier.ops.", "ranvier.graph."))
        if is_core and hasattr(kind, "infer") and kind not in PARTS:
            found.add(kind)
    return sorted(found, key=lambda kind: kind.__name__)


def meaning(kind):
    text = inspect.cleandoc(vars(kind).get("__doc__") or "")
    if not text or text.startswith(f"{kind.__name__}("):
        raise ValueError(f"{kind.__name__} needs a docstring")
    return text


def members(kind):
    """Each field or member as its class declares it: the class, name, the rest, and its comment."""
    for owner in reversed(kind.__mro__):
        if owner.__module__.startswith("ranvier."):
            source = inspect.getsource(owner).replace(owner.__doc__ or "\0", "")
            pattern = r"^((?:    # .*\n)*)    (\w+)((?::| =) .*)$"
            for comment, name, rest in re.findall(pattern, source, re.M):
                yield owner, name, rest, " ".join(comment.replace("    # ", "").split())


def attributes(kind):
    is_enum = issubclass(kind, enum.Enum)
    if dataclasses.is_dataclass(kind):
        names = [field.name for field in dataclasses.fields(kind)]
    else:
        names = kind.__members__ if is_enum else kind._fields
    lines = {}
    for owner, name, rest, comment in members(kind):
        if name in names:
            alias = vars(sys.modules[owner.__module__]).get(rest[2:].split(" =")[0])
            if typing.get_origin(alias) is typing.Literal:
                choices = ", ".join(f"`{choice}`" for choice in typing.get_args(alias))
                comment = f"{comment} One of {choices}.".strip()
            lines[name] = f"- `{name}{'' if is_enum else rest}`" + (comment and f": {comment}")
    return "\n".join(lines[name] for name in names)


def section(kind):
    parts = [f"### {kind.__name__}", meaning(kind)]
    if hasattr(kind, "infer"):
        parameters = list(inspect.signature(kind.infer).parameters.values())[2:]
        names = [f"`{p.name}`" + " (several)" * (p.kind is p.VAR_POSITIONAL) for p in parameters]
        facts = [f"Operands: {', '.join(names) or 'none'}."]
        facts += [
            f"It is a [`{b.__name__}`](#{b.__name__.lower()})."
            for b in kind.__bases__
            if b in PARTS
        ]
        if issubclass(kind, ops.Elementwise):
            facts.append("It is [elementwise](#elementwise).")
        if kind.__name__ not in ops.__all__:
            facts.append(f"It is in `{kind.__module__}`.")
        parts.append(" ".join(facts))
    return "\n\n".join(filter(None, [*parts, attributes(kind)]))


def text():
    sections = [INTRODUCTION, "## Operators", *map(section, operators())]
    sections += ["## What they share", "### Elementwise", inspect.cleandoc(elementwise.__doc__)]
    return "\n\n".join([*sections, *map(section, PARTS)]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(text(), "utf-8")
