"""The HTML page, in a real browser."""

from pathlib import Path

import pytest

from tests.support import needs
from tests.support.commands import DIGITS, onnx_model, ranvier, tflite

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-gpu"]
MARKUP = [
    "</script><script>window.hacked = 1</script>",
    '<img src=x onerror="window.hacked = 1">',
    "<!-- {data} &amp; \u2028",
]


@pytest.fixture(scope="module")
def browser():
    api = needs.module("playwright.sync_api", "playwright")
    with api.sync_playwright() as playwright:
        chromium = needs.program("chromium", "chromium")
        yield playwright.chromium.launch(executable_path=chromium, args=QUIET)


@pytest.fixture
def show(browser):
    """Runs a command and opens its page, which must raise no error and load nothing else."""
    context = browser.new_context(offline=True)
    page, errors, requests = context.new_page(), [], []
    page.on("pageerror", errors.append)
    page.on("console", errors.append)
    page.on("request", lambda request: requests.append(request.url))

    def open_page(*arguments):
        ranvier(*arguments, "--html", "page.html")
        page.goto(Path("page.html").resolve().as_uri())
        return page

    yield open_page
    context.close()
    assert (errors, len(requests)) == ([], 1)


def fills(page):
    return page.eval_on_selector_all(".box rect", "all => all.map(r => r.getAttribute('fill'))")


def test_names_stay_text_and_refusals_show(show, picky):
    a, b, c = MARKUP
    nodes = [("Relu", [a], b), ("Add", [b, a], c), ("Neg", [c], "y")]
    page = show("explain", onnx_model("<i>m.onnx", nodes, {a: [4]}, {"y": [4]}), "--device", picky)
    assert page.inner_text("h1") == "<i>m.onnx"
    assert (page.locator(".box").count(), page.locator(".edge").count()) == (4, 4)
    assert page.locator(".box.refused .title").text_content() == "1 Add"
    for text in ("Refused by picky", "<b>no sums</b>", "subtract instead", "float32[4]"):
        assert text in page.inner_text("#details")
    for position, name in enumerate(MARKUP):
        page.locator(".box").nth(position).click()
        assert name in page.text_content("#details")
    assert page.evaluate("[window.hacked, document.querySelectorAll('img, b').length]") == [None, 0]


def test_a_profile_is_coloured_by_time_or_by_device(show):
    page = show("profile", DIGITS, "--seconds", 0)
    assert len(set(fills(page))) > 2
    assert "of the roofline" in page.inner_text("#details")
    page.select_option("#colour", "device")
    assert len(set(fills(page)[1:])) == 1
    assert page.inner_text("#legend") == "cpu"


def test_operators_listed_before_their_sources_are_drawn_below_them(show):
    nodes = [("Neg", ["b"], "y"), ("Identity", ["a"], "b"), ("Relu", ["x"], "a")]
    page = show("explain", onnx_model("m.onnx", nodes, {"x": [4]}, {"y": [4]}))
    entry, neg, identity, relu = (box.bounding_box()["y"] for box in page.locator(".box").all())
    assert entry < relu < min(identity, neg)


def test_a_loop_is_given_the_time_of_its_body(show):
    page = show("profile", tflite("precise_gru_while_f32"), "--seconds", 0)
    page.get_by_role("button", name="10 WHILE").click()
    assert "57.4 k" in page.inner_text("#details")
    assert "for subgraph 2: 8 FULLY_CONNECTED" in page.inner_text("#details")


def test_two_thousand_operators_can_be_searched_and_zoomed(show):
    nodes = [
        ("Add", [f"t{n}", f"t{n - 3}"], f"t{n + 1}")
        if n % 4 == 3
        else ("Tanh", [f"t{n}"], f"t{n + 1}")
        for n in range(2000)
    ]
    model = onnx_model("long.onnx", nodes, {"t0": [4]}, {"t2000": [4]})
    page = show("explain", model, "--device", "reference")
    corners = page.eval_on_selector_all(".box", "all => all.map(b => b.getAttribute('transform'))")
    assert len(set(corners)) == 2001

    page.keyboard.press("/")
    page.keyboard.type("t1234")
    page.keyboard.press("Enter")
    assert page.inner_text("#count") == "1 of 2001"
    assert page.inner_text("#details h2") == "1233 Tanh"
    found, window = page.locator(".box.selected"), page.locator("#graph").bounding_box()
    near = found.bounding_box()
    assert near["width"] > 150
    assert window["x"] < near["x"] < window["x"] + window["width"] - near["width"]

    found.hover()
    page.mouse.down()
    page.mouse.move(near["x"] + near["width"] / 2 + 50, near["y"] + near["height"] / 2, steps=2)
    page.mouse.up()
    assert found.bounding_box()["x"] == pytest.approx(near["x"] + 50, abs=2)
    page.mouse.wheel(0, -200)
    page.wait_for_function("() => camera.scale > 1")
    page.click("#fit")
    assert page.locator("#view").bounding_box()["width"] <= window["width"]
