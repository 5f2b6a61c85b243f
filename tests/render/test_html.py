"""The HTML report in a real browser."""

import re
from dataclasses import replace
from itertools import combinations

import pytest

from tests.support.reports import (
    finding,
    model,
    partial,
    quoting,
    show,
    tensor,
    with_outputs,
    with_tensors,
    without_source,
)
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
    """The first line of each cell."""
    return [text.partition("\n")[0] for text in page.locator(f"#tensor-table td:nth-child({number})").all_inner_texts()]


def test_variants_are_plotted_by_size_and_quality_with_labels_apart(visit):
    plot = visit(variants()).locator(".plot", has_text="Weight SQNR")
    points = {point.locator("text").text_content(): point for point in plot.locator(".point").all()}
    assert points.keys() == {"int8", "uint8", "quantized", "fp16", "q4"}
    half, eight = (points[name].locator("circle").bounding_box() for name in ("fp16", "int8"))
    assert half["x"] > eight["x"]
    assert half["y"] < eight["y"]
    assert_apart([point.locator("text").bounding_box() for point in points.values()])


def assert_apart(boxes):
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
    assert "onnx::" not in page.inner_text("#findings") + page.inner_text("#models")
    assert page.inner_text("#tensor-table td").split() == ["/encoder/layer.1/attention/key", "onnx::MatMul_11"]


def test_the_table_sorts_filters_and_pages_by_keyboard(visit):
    page = visit(variants())
    assert column(page, 2)[0] == "-3.0"
    page.focus("#search")
    page.keyboard.type("DENSE layer.")
    assert page.inner_text("#count") == "1 to 50 of 59"
    for key in ("Tab", "ArrowDown", "Tab", "Tab", "Tab", "Tab", "Enter"):  # choose the first model, then sort by layer
        page.keyboard.press(key)
    assert column(page, 1) == [f"/encoder/layer.{number}/output/dense" for number in range(1, 12)]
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


def test_the_worst_come_first_by_their_exact_figures_and_scalars_do_not_lead(visit):
    rows = [
        tensor("epsilon", -95.0, is_matrix=False),
        tensor("b", 21.24),
        tensor("a", 21.16),
        tensor("copied", None, "identical"),
        tensor("unknown", None, "unverified"),
        tensor("blk.3.nan", None, "wrong"),
    ]
    page = visit(Report((with_tensors(model(finding("blk.3.nan")), rows),)))
    assert column(page, 1) == ["blk.3.nan", "unknown", "a", "b", "epsilon", "copied"]
    assert page.locator(".map .wrong, .map .unverified").all_inner_texts() == ["?", "✕"]


def damaged(path, name, row):
    """A model of 200 tensors, one of which has a flipped bit in a cell that is no worse than its noise."""
    errors = ErrorMap(shape=(128, 64), cells=((0.01, 0.012), (0.011, 0.013)), worst=(row, 63), is_local=True)
    rows = [*(tensor(f"blk.{index}.up", 20 + index / 100) for index in range(199)), tensor(name, 44, "wrong")]
    rows[-1] = replace(rows[-1], error_map=errors)
    classes = {"wrong": {"count": 1}, "quantized": {"count": 199}}
    return with_tensors(model(finding(name), path=path, sqnr_db=21, classes=classes), rows)


@pytest.mark.parametrize("viewport", [DESKTOP, PHONE], ids=["desktop", "phone"])
def test_a_finding_leads_to_its_own_models_row_and_picture(visit, viewport):
    twins = (damaged("encoder/int8.onnx", "blk.1.key", 5), damaged("decoder/int8.onnx", "blk.2.value", 97))
    page = visit(Report(twins), viewport)
    second = page.locator("#findings .sighting").nth(1)
    assert second.locator("code").all_inner_texts() == ["decoder/int8.onnx", "blk.2.value"]
    second.get_by_text("Its row").click()
    assert page.inner_text(".sought td") == "blk.2.value"
    assert page.inner_text("#count") == "1 to 50 of 200"
    assert 0 < page.locator(".sought").bounding_box()["y"] < viewport["height"]

    page.evaluate("document.querySelectorAll('details').forEach(details => details.open = false)")
    second.get_by_text("Its picture").click()
    picture = page.locator(":target")
    assert "row 97, column 63" in picture.inner_text()
    assert picture.locator(".axes span").all_inner_texts() == ["column 0", "63", "row 0", "127"]
    frame, ring = (picture.locator(part).bounding_box() for part in ("svg", ".mark"))
    assert (ring["y"] + ring["height"] / 2 - frame["y"]) / frame["height"] == pytest.approx(97.5 / 128, abs=0.02)
    assert picture.locator("path").count() == 0


def test_only_the_worst_failures_are_drawn_and_the_page_says_so(visit):
    errors = ErrorMap(shape=(2, 2), cells=((1.0,),))
    rows = [tensor(f"w{index}", 60 - index, "wrong", error_map=errors if index >= 40 else None) for index in range(60)]
    page = visit(Report((with_tensors(model(finding("w0")), rows),)))
    assert page.locator(".error-picture code").all_inner_texts()[:2] == ["w59", "w58"]
    assert "Of 60 that failed, the worst 20" in page.inner_text("#model-0")


def test_models_of_one_file_name_stay_apart_in_the_table(visit):
    parts = [model(path=f"{part}/model_int8.onnx", source=f"{part}/model.onnx") for part in ("encoder", "decoder")]
    page = visit(Report(tuple(with_tensors(part, [tensor(part.source)]) for part in parts)))
    page.select_option("#model", label="decoder/model_int8.onnx")
    assert column(page, 1) == ["decoder/model.onnx"]


def test_one_layer_can_be_picked_however_it_is_spelt(visit):
    names = ["layers.1.up", "/layers.1/down", "layers.10.up", "layers.11.experts.1.up"]
    page = visit(Report((with_tensors(model(), map(tensor, names)),)))
    page.fill("#search", "layers/1")
    assert column(page, 1) == names[:2]
    page.fill("#search", "")
    page.select_option("#number", "1")
    assert column(page, 1) == names[:2]


def test_after_back_the_controls_and_the_table_agree(visit):
    page = visit(variants())
    page.fill("#search", "layer.7/output")
    page.goto("about:blank")
    page.go_back()
    page.wait_for_function("() => document.querySelectorAll('#tensor-table tbody tr').length === 5")
    assert page.input_value("#search") == "layer.7/output"


def test_a_link_from_outside_unfolds_its_model(visit):
    page = visit(variants())
    address = page.url
    page.goto("about:blank")
    page.goto(f"{address}#model-3")
    page.wait_for_selector("#model-3[open]")


def test_on_a_phone_next_shows_the_top_of_the_page_and_names_are_whole(visit):
    page = visit(variants(), PHONE)
    page.click("#next")
    assert 0 <= page.locator("#tensor-table tbody tr").first.bounding_box()["y"] < PHONE["height"]
    cut = "elements => elements.filter(element => element.scrollWidth > element.clientWidth + 1).length"
    assert page.eval_on_selector_all(".map th, .steps .badge", cut) == 0
    assert page.locator("#model-0 .steps .badge", has_text="skipped").bounding_box()["height"] < 30


def test_a_failed_or_partial_variant_is_never_drawn_like_a_sound_one(visit):
    sound = model(path="q8_0.gguf", sqnr_db=44)
    flipped = model(finding(), path="flip.gguf", sqnr_db=44, classes={"wrong": {"count": 1}})
    renamed = model(finding(), path="keys.gguf", sqnr_db=44)
    tenth = partial(model(path="tenth.gguf", sqnr_db=60, verified_fraction=0.1))
    plot = visit(Report((sound, flipped, renamed, tenth))).locator(".plot")
    points = {point.locator("text").text_content(): point for point in plot.locator(".point").all()}
    assert list(points) == ["q8_0", "tenth", "flip", "keys"]  # the last lie on top
    dot = points["q8_0"].locator("circle").bounding_box()
    assert points["keys"].locator(".cross").bounding_box()["width"] > dot["width"]
    assert points["flip"].locator(".cross").bounding_box()["y"] > dot["y"] + 100
    assert points["tenth"].locator(".diamond").bounding_box()["y"] > dot["y"] + 100
    assert plot.locator(".symbols span").all_inner_texts() == [" passed", " partly checked", " failed"]


@pytest.mark.parametrize("viewport", [DESKTOP, PHONE], ids=["desktop", "phone"])
def test_twenty_five_variants_are_all_drawn_with_labels_apart_and_inside(visit, viewport):
    models = [
        model(
            path=f"Name-{index}-bits-with-embeddings-in-Q8_{index}.gguf",
            quantized_bytes=10**6 + 9000 * index,
            sqnr_db=20 + index / 9,
        )
        for index in range(25)
    ]
    page = visit(Report(tuple(models)), viewport)
    frame = page.locator(".plot > svg").bounding_box()
    boxes = [label.bounding_box() for label in page.locator(".point text").all()]
    assert len(boxes) == page.locator(".plot li").count() == 25
    assert all(frame["x"] <= box["x"] <= frame["x"] + frame["width"] - box["width"] for box in boxes)
    assert_apart(boxes)


def test_backticks_in_a_name_stay(visit):
    page = visit(Report((model(finding("`a`"), replace(finding("w", "other"), message="it reads x`y`z")),)))
    assert "the scale of `a` is" in page.inner_text("#findings")
    assert "it reads x`y`z" in page.inner_text("#findings")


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
        """A plot lists names only if they are long."""
        found = "document.querySelectorAll(':not(.plot ol, .plot li)')"
        return page.evaluate(f"[...{found}].map(e => [e.tagName, e.getAttributeNames()])")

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
