"""The manual's snippets run, its links lead somewhere, and its generated parts are current."""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from ranvier.cli import COMMANDS, main
from ranvier.graph import limits
from tests.support import needs
from tests.support.commands import DIGITS, ROOT, SEVEN, onnx_model, ranvier

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
TOSA = """
func.func @main(%x: tensor<1x4xf32>) -> tensor<1x4xf32> {
  %y = tosa.abs %x : (tensor<1x4xf32>) -> tensor<1x4xf32>
  return %y : tensor<1x4xf32>
}
"""


def read(page):
    return (ROOT / page).read_text("utf-8")


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", read(page), re.M | re.S)


def pages_with(language):
    pages = [page for page in PAGES if blocks(page, language)]
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


@pytest.fixture
def readers_folder(tmp_path, monkeypatch):
    """The files that snippets may name."""
    monkeypatch.chdir(tmp_path)
    Path("pictures").mkdir()
    for name in ("picture.png", "pictures/a.png"):
        shutil.copy(SEVEN, name)
    shutil.copy(DIGITS, "model.tflite")
    onnx_model("model.onnx", [("Relu", ["x"], "y")], {"x": ["batch", 4]}, {"y": ["batch", 4]})
    Path("model.mlir").write_text(TOSA)


@pages_with("python")
def test_python_snippets_run(page, readers_folder):
    """A page's blocks are one program. A fragment that cannot run is marked `py` instead."""
    Path("snippets.py").write_text("\n".join(blocks(page, "python")), "utf-8")
    subprocess.run([sys.executable, "snippets.py"], check=True)


@pages_with("console")
def test_commands_print_what_the_page_shows(page, readers_folder):
    """In what a command prints, `...` stands for anything."""
    for transcript in re.split(r"^\$ ", "".join(blocks(page, "console")), flags=re.M)[1:]:
        command, _, shown = transcript.partition("\n")
        program, *arguments = shlex.split(command)
        assert program == "ranvier"
        pattern = ".*".join(map(re.escape, re.split(r"\n?\.\.\.\n?", shown)))
        printed = ranvier(*arguments).stdout
        assert re.fullmatch(pattern, printed, re.S), f"{command} printed:\n{printed}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", read(page), flags=re.S)
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", read(target), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_the_readme_lists_every_page():
    listed = re.findall(r"\]\(docs/([\w-]+\.md)\)", read("README.md"))
    assert set(listed) == {page.name for page in ROOT.glob("docs/*.md")}


@pytest.mark.parametrize("name", COMMANDS)
def test_every_option_is_in_the_manual(name):
    manual = "".join(map(read, PAGES))
    assert f"`{name}`" in read("docs/commands.md")
    for parameter in main.get_command(None, name).params:
        if flags := [flag for flag in parameter.opts + parameter.secondary_opts if "--" in flag]:
            assert any(flag in manual for flag in flags), flags


def test_the_stated_limits_are_the_real_ones():
    rows = re.findall(r"\| ([\d,]+) \| `(\w+)` \|", read("docs/limits.md"))
    stated = {name: int(value.replace(",", "")) for value, name in rows}
    assert stated == {name: value for name, value in vars(limits).items() if name.isupper()}


def test_the_list_of_operators_is_current():
    needs.module("onnx", "onnx")
    from scripts import operators_page

    assert read("docs/operators.md") == operators_page.text(), "run scripts/operators_page.py"
