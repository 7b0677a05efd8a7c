"""Tests of the HTML page in headless Chromium."""

import itertools
import shutil
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from amcbench.leaderboard.load import load_leaderboard
from amcbench.records.record import Cost
from amcbench.report.html import to_html
from report.factory import make_record, make_seed_records, make_timing, save_results

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
CHROMIUM_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
MARKUP = ["</script><!--<script>", "<b>a</b> &amp; %{x} $data", '<a href="#x">b</a><br>网']
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="chromium is not installed")

BIG = make_seed_records("big", [0.7, 0.8], cost=Cost(1_200_000, 9_000_000, ()))
SMALL = make_record("small", 0.6, cost=Cost(900, 1_000_000, ()))
WASTE = make_record("waste", 0.09, cost=Cost(30_000, 20_000_000, ()))
OTHER = [
    make_record(name, 0.9 - index / 10, dataset="<i>mine</i>", classes=tuple(MARKUP))
    for index, name in enumerate(MARKUP[:2])
]
MANY = [
    make_record(
        f"{'long_name_' * (index % 4 == 0) * 2}{'tcn' if index % 10 == 9 else 'net'}{index}",
        0.9 - index**2 / 2000,
        dataset="many",
        classes=tuple(f"CLASS{label}" for label in range(11)),
        frames_per_cell=5,
        per_cell=50,
        cost=Cost(round(5e6 / 1.3**index) if index % 4 == 0 else 10**7 + index, 10**6, ()),
    )
    for index in range(33)
]
DESKTOP, PHONE = {"width": 1280, "height": 720}, {"width": 390, "height": 800}
BARE = make_record("bare", dataset="bare", snrs=(), cost=Cost(0, None, ()))


@pytest.fixture(scope="module")
def browser_page(tmp_path_factory):
    """The page, opened offline. A page error or a network request fails the teardown."""
    playwright = pytest.importorskip("playwright.sync_api")
    directory = tmp_path_factory.mktemp("html")
    records = [*BIG, SMALL, WASTE, *OTHER, BARE, *MANY]
    board = load_leaderboard(save_results(directory / "out", records, [make_timing(SMALL)]))
    first = board.tables[0]
    ablation = replace(first, name="ablation", baseline=first.rows[1])
    (directory / "page.html").write_text(
        to_html(replace(board, tables=(*board.tables, ablation))), encoding="utf-8"
    )
    urls = set()
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=CHROMIUM, args=CHROMIUM_FLAGS)
        page, errors = browser.new_page(offline=True, viewport=DESKTOP, has_touch=True), []
        page.set_default_timeout(120_000)
        page.on("pageerror", errors.append)
        page.on("console", lambda line: line.type == "error" and errors.append(line.text))
        page.on("request", lambda request: urls.add(request.url.partition("#")[0]))
        page.goto((directory / "page.html").as_uri())
        yield page
        browser.close()
    assert not errors
    assert {url for url in urls if not url.startswith("blob:")} == {
        (directory / "page.html").as_uri()
    }


@pytest.fixture
def page(browser_page):
    """The page in its default view, reset through the hash rather than by a slow reload."""
    browser_page.set_viewport_size(DESKTOP)
    browser_page.evaluate(
        """() => new Promise(resolve => {
            addEventListener("hashchange", resolve, {once: true});
            location.hash = `table=unknown&sort=-5&model=${Math.random()}`;
        })"""
    )
    return browser_page


def set_viewport(page, size):
    page.set_viewport_size(size)
    page.evaluate("new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))")


def get_boxes(page, selector):
    script = "elements => elements.map(element => element.getBoundingClientRect().toJSON())"
    return [box for box in page.eval_on_selector_all(selector, script) if box["width"]]


def has_overlap(boxes):
    return any(
        a["left"] < b["right"]
        and b["left"] < a["right"]
        and a["top"] < b["bottom"]
        and b["top"] < a["bottom"]
        for a, b in itertools.combinations(boxes, 2)
    )


def get_model_names(page):
    return page.locator("#rows td:nth-child(3)").all_text_contents()


def get_legend_labels(page):
    return page.locator("#snr .legendtext").all_text_contents()


def get_traces(page, figure_id):
    return page.evaluate("id => document.getElementById(id).data", figure_id)


def test_table_sorts_by_number_and_filters_by_name(page):
    assert get_model_names(page) == ["big", "small", "waste"]
    page.click("text='Parameters'")
    assert get_model_names(page) == ["small", "waste", "big"]
    page.click("text='Parameters'")
    assert get_model_names(page) == ["big", "waste", "small"]
    for _ in range(2):
        page.locator("th button").last.press("Enter")
        assert get_model_names(page)[0] == "small"  # the only one that was timed
    page.locator("#filter").press_sequentially("WAS")
    assert get_model_names(page) == ["waste"]


def test_curves_follow_checkboxes_and_keep_their_colors(page):
    def get_colors():
        return {
            trace["name"]: trace["line"]["color"]
            for trace in get_traces(page, "snr")
            if "name" in trace
        }

    before = get_colors()
    assert len(set(before.values())) == 3
    page.get_by_role("checkbox", name="big").uncheck()
    assert get_legend_labels(page) == ["small", "waste"]
    assert get_colors().items() < before.items()
    by_snr = [100 * np.trace(matrix) / np.sum(matrix) for matrix in SMALL.confusion]
    assert get_traces(page, "snr")[0]["y"] == pytest.approx(by_snr, abs=1e-3)


def test_pareto_front_and_confusion_follow_their_menus(page):
    assert page.locator("#cost .textpoint").all_text_contents() == ["small", "big", "waste"]
    page.select_option("#against", "MFLOPs")
    assert get_traces(page, "cost")[0]["x"] == [2, 18]
    page.select_option("#against", "Parameters")
    assert get_traces(page, "cost")[0]["x"] == [900, 1_200_000]
    page.select_option("#model", "small")
    page.select_option("#at", "-4 dB")
    assert get_traces(page, "confusion")[0]["z"] == (4 * np.array(SMALL.confusion[1])).tolist()


def test_names_are_escaped_everywhere(page):
    page.select_option("#table", index=1)
    assert get_model_names(page) == get_legend_labels(page) == MARKUP[:2]
    assert page.locator("#cost .textpoint").all_text_contents() == MARKUP[:2]
    assert page.locator("#confusion .ytick").all_text_contents() == MARKUP
    assert "<i>mine</i>" in page.inner_text("#facts")
    page.locator("#confusion .nsewdrag").hover(position={"x": 5, "y": 5})
    assert page.text_content("#confusion .hovertext").startswith(f"{MARKUP[0]} as {MARKUP[0]}")
    page.locator("#snr .nsewdrag").hover(position={"x": 30, "y": 30})
    assert MARKUP[1] in page.text_content("#snr .hoverlayer .legend")


def test_confusion_is_shown_without_snr_labels_or_costs(page):
    page.select_option("#table", index=2)
    assert page.is_hidden("#snr")
    assert get_traces(page, "confusion")[0]["z"] == (4 * np.array(BARE.confusion[0])).tolist()


def test_view_survives_back_and_is_restored_from_the_address_alone(page):
    def get_view():
        values = [page.input_value(f"#{name}") for name in ("table", "filter", "model", "at")]
        figures = [get_traces(page, name) for name in ("snr", "cost", "confusion")]
        return values, figures, page.inner_text("#title"), get_model_names(page)

    page.select_option("#table", index=3)
    page.fill("#filter", "tcn")
    page.select_option("#model", "tcn19")
    page.select_option("#at", "-4 dB")
    page.select_option("#against", "MFLOPs")
    page.get_by_role("checkbox", name="tcn9").uncheck()
    page.click("text='Model'")
    expected = get_view()
    assert expected[1][2][0]["z"] == (20 * np.array(MANY[19].confusion[1])).tolist()
    page.evaluate("window.isSameDocument = true")
    page.goto("about:blank")
    page.go_back()
    assert page.evaluate("window.isSameDocument") is None
    assert get_view() == expected


def test_filter_applies_to_figures_and_pickers(page):
    page.select_option("#table", index=3)
    page.fill("#filter", "tcn")
    expected = ["tcn9", "tcn19", "tcn29"]
    assert get_legend_labels(page) == page.locator("#model option").all_text_contents() == expected
    assert [trace["hovertext"] for trace in get_traces(page, "cost")] == [
        expected[:1],
        expected[1:],
    ]
    assert get_traces(page, "confusion")[0]["z"] == (5 * np.sum(MANY[9].confusion, 0)).tolist()
    page.fill("#filter", "absent")
    assert "No model matches" in page.inner_text("#status")
    assert not get_boxes(page, ".js-plotly-plot")


def test_untick_all_empties_the_curves(page):
    page.click("text='Untick all'")
    assert get_traces(page, "snr") == []
    assert page.locator("#rows :checked").count() == 0
    page.get_by_role("checkbox", name="waste").check()
    assert get_legend_labels(page) == ["waste"]


def test_sort_and_table_change_show_the_best_row_at_the_top(page):
    page.select_option("#table", index=3)
    for action in (
        lambda: page.click("text=/^Accuracy.%$/"),
        lambda: page.select_option("#table", index=4),
    ):
        page.eval_on_selector("#scroller", "element => element.scrollTop = 300")
        action()
        assert page.eval_on_selector("#scroller", "element => element.scrollTop") == 0
        assert page.text_content("#rows td:nth-child(2)") == "1"
    page.click("text='Difference'")
    assert get_model_names(page) == ["big", "small", "waste"]  # small is the baseline


@pytest.mark.parametrize("size", [DESKTOP, PHONE], ids=["desktop", "phone"])
def test_figures_refit_with_whole_labels(page, size):
    page.select_option("#table", index=3)
    page.get_by_role("checkbox", name="tcn9").check()
    set_viewport(page, size)
    figures = get_boxes(page, ".js-plotly-plot .main-svg:first-child")
    assert [box["height"] > 300 and box["right"] <= size["width"] for box in figures] == [True] * 3
    assert not has_overlap(figures)
    labels = get_boxes(page, "#cost .textpoint")
    ticks = get_boxes(page, "#cost .xtick text")
    assert len(labels) >= 9
    assert len(ticks) >= 3
    assert not has_overlap(ticks)
    for box in (*labels, *get_boxes(page, "#cost .xtitle")):
        assert figures[1]["left"] <= box["left"] < box["right"] <= figures[1]["right"]


def test_phone_keeps_names_in_view_and_scrolls_over_figures(page):
    page.select_option("#table", index=3)
    set_viewport(page, PHONE)
    page.eval_on_selector("#scroller", "element => element.scrollLeft = 1000")
    assert all(0 <= box["left"] < box["right"] < 200 for box in get_boxes(page, "td.model"))
    assert min(box["height"] for box in get_boxes(page, "#confusion .heatmap-label text")) >= 11
    page.locator("#cost").scroll_into_view_if_needed()
    (box,), start = get_boxes(page, "#cost"), page.evaluate("scrollY")
    session, y = page.context.new_cdp_session(page), box["top"] + 100
    for phase, offset in ("Start", 0), ("Move", 50), ("Move", 150), ("End", None):
        points = [] if offset is None else [{"x": 200, "y": y + offset}]
        session.send("Input.dispatchTouchEvent", {"type": f"touch{phase}", "touchPoints": points})
    page.wait_for_function("start => scrollY < start - 50", arg=start)


def test_saved_figure_is_large_and_names_its_model_snr_and_data(page):
    page.select_option("#model", "small")
    page.select_option("#at", "4 dB")
    page.evaluate(
        """() => {
            const download = Plotly.downloadImage;
            Plotly.downloadImage = (figure, options) => {
                window.savedTitle = figure.layout.title;
                return download(figure, options);
            };
        }"""
    )
    with page.expect_download() as download:
        page.click("#save-confusion")
    assert download.value.suggested_filename == "synth10a-short-generated-confusion-small-4-dB.png"
    with Image.open(download.value.path()) as image:
        assert image.size == (1920, 1080)
    title = page.evaluate("savedTitle")
    assert title["text"] == "Confusion of small at 4 dB"
    assert "generated data, not RadioML" in title["subtitle"]["text"]


def test_print_shows_every_row(page):
    page.select_option("#table", index=3)
    page.emulate_media(media="print")
    rows, (scroller,) = get_boxes(page, "#rows tr"), get_boxes(page, "#scroller")
    page.emulate_media(media="screen")
    assert len(rows) == len(MANY)
    assert rows[-1]["bottom"] <= scroller["bottom"]
