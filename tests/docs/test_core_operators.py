"""The page of core operators is current, and whole."""

from ranvier import ops
from scripts import core_operators_page as page


def test_the_page_is_current():
    assert page.PAGE.read_text("utf-8") == page.text(), "run scripts/core_operators_page.py"


def test_it_has_everything_that_a_device_can_import():
    text = page.text()
    assert [name for name in ops.__all__ if f"\n### {name}\n" not in text] == []
