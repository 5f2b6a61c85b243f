"""The HTML report in a real browser."""

import re
from dataclasses import replace
from itertools import combinations

import pytest

from tests.support.reports import finding, model, quoting, show, tensor, with_outputs, with_tensors, without_source
from tests.support.tools import CHROMIUM, needs_chromium
from validator.report import Report
from validator.report.facts.weights import ErrorMap

pytestmark = needs_chromium
DESKTOP = {"width": 1200, "height": 800}
PHONE = {"width": 360, "height": 740}
KINDS = ("attention/query", "attention/key", "output/dense")


@pytest.fixture(scope="module")
def tab():
    """The one page that all tests use, and what it complained of or asked for."""
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=CHROMIUM).new_page(offline=True)
        page.set_default_timeout(120_000)
        problems = []
        for event in ("pageerror", "console", "dialog"):
            page.on(event, lambda problem: problems.append(problem))
        page.on("request", lambda request: request.url.endswith("/report.html") or problems.append(request))
        yield page, problems


@pytest.fixture
def visit(tab, tmp_path):
    """Opens a report from a file. No page may raise an error, break its own policy or ask for anything."""
    page, problems = tab

    def visit(report, viewport=DESKTOP, color_scheme="light"):
        (tmp_path / "report.html").write_text(show(report, "html"), "utf-8")
        page.set_viewport_size(viewport)
        page.emulate_media(color_scheme=color_scheme)
        page.goto((tmp_path / "report.html").as_uri())
        return page

    problems.clear()
    yield visit
    assert problems == []


def layers(sqnr_db):
    return [
        tensor(f"onnx::MatMul_{number}{index}", sqnr_db - number - index, layer=f"/encoder/layer.{number}/{kind}")
        for number in range(12)
        for index, kind in enumerate(KINDS)
    ]


def variants():
    sound = {"int8": (1_050_000, 40), "uint8": (1_050_100, 40), "quantized": (1_050_000, 39.9), "fp16": (2_000_000, 74)}
    models = [
        with_outputs(
            with_tensors(model(path=f"fp32/model_{name}.onnx", quantized_bytes=size, sqnr_db=sqnr), layers(sqnr)),
            sqnr_db=sqnr - 20,
            cosine=0.99,
        )
        for name, (size, sqnr) in sound.items()
    ]
    last_column_wrong = ErrorMap(shape=(64, 128), cells=((0.0, 0.0, 0.0, 1.5), (None, 0.0, 0.0, 1.5)))
    wrong = replace(layers(20)[4], sqnr_db=-3.0, verdict="wrong", error_map=last_column_wrong)
    broken = model(finding(wrong.name), path="fp32/model_q4.onnx", quantized_bytes=600_000, sqnr_db=9)
    return Report((*models, with_tensors(broken, [wrong, *layers(20)[5:]]), without_source()))


def column(page, number):
    return page.locator(f"#tensor-table td:nth-child({number})").all_inner_texts()


def test_variants_are_plotted_by_size_and_quality_with_labels_apart(visit):
    plot = visit(variants()).locator(".plot", has_text="Weight SQNR")
    points = {point.locator("text").text_content(): point for point in plot.locator(".point").all()}
    assert points.keys() == {"int8", "uint8", "quantized", "fp16", "q4"}
    half, eight = (points[name].locator("circle").bounding_box() for name in ("fp16", "int8"))
    assert half["x"] > eight["x"]
    assert half["y"] < eight["y"]
    boxes = [point.locator("text").bounding_box() for point in points.values()]
    for one, other in combinations(boxes, 2):
        left, right = sorted((one, other), key=lambda box: box["x"])
        assert left["x"] + left["width"] <= right["x"] or abs(one["y"] - other["y"]) > 0.8 * one["height"]


def test_a_failed_tensor_is_marked_in_the_map_and_its_error_drawn(visit):
    page = visit(variants())
    failed = page.locator("#model-0")
    assert failed.locator(".map tbody th").all_inner_texts() == ["attention/key", "output/dense", "attention/query"]
    assert failed.locator(".map tbody tr").first.locator("td").all_inner_texts()[:2] == ["✕ -3", "17"]
    frame = failed.locator(".error-picture svg").bounding_box()
    stripe = failed.locator(".error-picture path:not(.not-finite)").bounding_box()
    assert (stripe["x"] - frame["x"]) / frame["width"] == pytest.approx(0.75, abs=0.02)
    assert failed.locator(".not-finite").count() == 1
    assert "onnx::" not in page.inner_text("main")


def test_the_table_sorts_filters_and_pages_by_keyboard(visit):
    page = visit(variants())
    assert column(page, 2)[0] == "-3.0"
    page.focus("#search")
    page.keyboard.type("DENSE layer.1")
    assert page.inner_text("#count") == "1 to 15 of 15"
    for key in ("Tab", "ArrowDown", "Tab", "Tab", "Tab", "Enter"):  # choose the first model, then sort by layer
        page.keyboard.press(key)
    assert column(page, 1) == [f"/encoder/layer.{number}/output/dense" for number in (1, 10, 11)]
    page.keyboard.press("Space")
    assert column(page, 1)[0] == "/encoder/layer.11/output/dense"
    assert page.inner_text("th[aria-sort=descending]").strip() == "Layer"
    page.fill("#search", "nothing is called this")
    assert page.inner_text("#count") == "No tensor matches"


def test_a_variants_link_opens_its_section(visit):
    page = visit(variants())
    page.get_by_role("link", name="model_uint8.onnx").press("Enter")
    assert page.locator("details.model", has_text="model_uint8.onnx").get_attribute("open") is not None


def test_a_hundred_thousand_tensors_keep_the_page_small(visit):
    rows = [tensor(f"layers.{index // 100}.experts.{index % 100}.w", 60 - index / 2000) for index in range(100_000)]
    page = visit(Report((with_tensors(model(), rows),)))
    assert page.locator("*").count() < 2000
    assert column(page, 2)[0] == "10.0"
    page.click("#next")
    assert page.inner_text("#count") == "51 to 100 of 100,000"
    page.click("button[data-key=layer]")
    assert column(page, 1)[:11:10] == ["layers.0.experts.0.w", "layers.0.experts.10.w"]
    page.fill("#search", "layers.999.")
    assert page.inner_text("#count") == "1 to 50 of 100"


HOSTILE = [
    "</script><script>alert(1)</script>",
    '"><img src=x onerror=alert(1)>',
    "' onfocus='alert(1)' autofocus='",
    "</title></style></svg></pre><!--<script>",
    "{{ 7 * 7 }} {% raw %} &lt;",
]


@pytest.mark.parametrize("name", [" ".join(HOSTILE), " ".join(reversed(HOSTILE))], ids=["forward", "backward"])
def test_hostile_names_stay_text(visit, name):
    def elements(page):
        return page.evaluate("[...document.querySelectorAll('*')].map(e => [e.tagName, e.getAttributeNames()])")

    expected = elements(visit(quoting("word", 2)))
    page = visit(quoting(name, 2))
    assert elements(page) == expected
    assert column(page, 1) == [f"{name}.1"] * 2
    assert page.locator("#findings code").all_inner_texts()[1] == f"{name}0"


def test_invisible_characters_are_spelled_out(visit):
    assert column(visit(quoting("a\u202eb\ud800", 1)), 1) == [r"a\u202eb\ud800.1"]


@pytest.mark.parametrize("report", [variants(), quoting("long" * 60, 2)], ids=["variants", "long names"])
def test_nothing_is_wider_than_a_phone(visit, report):
    page = visit(report, viewport=PHONE)
    page.evaluate("document.querySelectorAll('details').forEach(details => details.open = true)")
    assert page.evaluate("document.documentElement.scrollWidth") == PHONE["width"]


COLOURS_OF_ALL_TEXT = """[...document.querySelectorAll('body :not(svg *, script, option)')]
    .filter(e => [...e.childNodes].some(node => node.nodeType === Node.TEXT_NODE && node.data.trim()))
    .map(e => {
        let behind = e;
        while (getComputedStyle(behind).backgroundColor === 'rgba(0, 0, 0, 0)') behind = behind.parentElement;
        return [getComputedStyle(e).color, getComputedStyle(behind).backgroundColor];
    })"""


def luminance(colour):
    """WCAG 2's relative luminance."""
    channels = [int(number) / 255 for number in re.findall(r"\d+", colour)]
    linear = [value / 12.92 if value <= 0.04045 else ((value + 0.055) / 1.055) ** 2.4 for value in channels]
    return 0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2]


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_all_text_has_contrast(visit, scheme):
    pairs = {tuple(pair) for pair in visit(variants(), color_scheme=scheme).evaluate(COLOURS_OF_ALL_TEXT)}
    assert len(pairs) > 10
    for text, background in pairs:
        darker, lighter = sorted((luminance(text), luminance(background)))
        assert (lighter + 0.05) / (darker + 0.05) >= 4.5, (text, background)
        assert (luminance(text) > luminance(background)) == (scheme == "dark")
