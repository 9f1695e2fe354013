"""Write docs/operators.md from the formats' own tables. A test checks that the page is current."""

from pathlib import Path

from ranvier.formats import nnapi, tosa
from ranvier.formats.onnx.translate import supported_operators, unsupported_operators
from ranvier.formats.tflite import registry, schema

PAGE = Path(__file__).resolve().parents[1] / "docs" / "operators.md"

INTRODUCTION = """\
# Operators

`python scripts/operators_page.py` generates this page from the code.

Every operator here also runs on `reference`. The types are those of its main operand. A device may
refuse a particular use of an operator, and `ranvier explain` then says why. A model with operators
that are not here gets one error that names them all."""


def devices(name):
    """TFLite and NNAPI share their lowerings, and so do their operators of one name."""
    return "reference only" if name in nnapi.ON_REFERENCE else "cpu"


def table(operators):
    rows = (f"| `{name}` | {operators[name]} | {devices(name)} |" for name in sorted(operators))
    return "\n".join(["| Operator | Types | Devices |", "| --- | --- | --- |", *rows])


def section(title, operators, refused=()):
    parts = [f"## {title}", f"{len(operators)} operators.", table(operators)]
    if refused:
        parts.append("Not supported: " + ", ".join(f"`{name}`" for name in sorted(refused)) + ".")
    return "\n\n".join(parts)


def listed(operators):
    """NNAPI's prefix only makes the table wider."""
    return {
        name: ", ".join(type.removeprefix("TENSOR_") for type in types) or "any"
        for name, types in operators.items()
    }


def text():
    missing = set(schema.BUILTINS) - set(registry.OPERATORS) - {"CUSTOM", "DELEGATE"}
    onnx = dict.fromkeys(supported_operators(), "the standard's real and boolean types")
    onnx |= {name: "the standard's types" for name in onnx if name.startswith("ai.onnx.ml.")}
    sections = [
        section("TFLite", registry.OPERATORS, [n for n in missing if "PLACEHOLDER" not in n]),
        section("NNAPI", listed(nnapi.OPERATORS)),
        section("TOSA", listed(tosa.OPERATORS)),
        section("ONNX", onnx, unsupported_operators()),
    ]
    return "\n\n".join([INTRODUCTION, *sections]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(text(), "utf-8")
