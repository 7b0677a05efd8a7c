import posixpath
import re
from html import unescape

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from sklearn.metrics import f1_score

from amcbench import Metric, Paper, PaperTable, Sweep
from amcbench.leaderboard.papers import compute_metric
from amcbench.records.record import Scores
from amcbench.report import layout, markdown
from amcbench.report.figures import list_charts, list_front_figures
from amcbench.report.pages.site import filter_page_figures, render_pages
from amcbench.report.text import TextTable
from amcbench.utils.logging import sanitize_text
from report.factory import make_leaderboard, make_record, make_timing

METRICS = (Metric("Accuracy", "accuracy"), Metric("Time (ms)", "prediction_ms"))
PAPER = Paper(
    "paper",
    "A paper",
    ("net",),
    tables=(
        PaperTable("First table", "rml10a", METRICS, {"net": (0.6156, 136.1)}),
        PaperTable("Second table", "rml10b", METRICS, {"net": (0.6466, None)}),
    ),
    sweeps=(Sweep("Kernels", "rml10a", "net", {"kernel": (3, 5, 7, 11)}),),
)
GITHUB_MARKDOWN = MarkdownIt("commonmark").enable(["table", "strikethrough"])


def render_page(topic, records, timings=()):
    leaderboard = make_leaderboard(records, timings, [PAPER])
    return render_pages(leaderboard)[layout.get_page_path(leaderboard.tables[0], topic)]


def make_variant(**changed):
    label = "net" + "".join(f":{option}={value}" for option, value in changed.items())
    options = {"kernel": 7, "width": 64}
    return make_record(label, 0.87, name="net", options=options, changed=changed)


def test_front_page_starts_with_provenance():
    record = make_record(per_cell=250)
    front_page = render_pages(make_leaderboard([record], [make_timing(record)], [PAPER]))[
        "README.md"
    ]
    top = front_page[: front_page.index("| ")]
    for fact in ("not RadioML", "--models all --dataset rml10a", "5 epochs", "250", "Test CPU"):
        assert fact in top
    assert "GPU" not in front_page
    assert front_page.count(".png") == 2


def test_front_page_contents_link_to_every_table():
    records = [make_record("a", per_cell=250), make_record("b", per_cell=250)]
    front_page = render_pages(make_leaderboard([*records, make_record("a", recipe="strong")]))[
        "README.md"
    ]
    top, rest = GITHUB_MARKDOWN.render(front_page).split("<p><a id", 1)
    assert "250 frames per class and SNR, split 8:1:1</a>: 2 models trained on 2,400 frames" in top
    assert "4 epochs, split 8:1:1</a>: 1 model trained on 2,400 frames, on CPU: Test CPU" in top
    linked = re.findall(r'href="#(.*?)">(.*?)</a>', top)
    assert linked == re.findall(r'="([^"]*)"></a></p>\n<h2>(.*)</h2>', rest)


def test_footnote_names_models_developed_on_the_data():
    def render_front_page(dataset):
        developed_record = make_record("ours", dataset=dataset, developed_on=("synth10a",))
        return render_pages(
            make_leaderboard([developed_record, make_record("theirs", dataset=dataset)])
        )["README.md"]

    assert "favoured by it: ours." in render_front_page("synth10a")
    assert "favoured" not in render_front_page("rml10a")


@pytest.mark.parametrize("snrs", [(), (0.0,), (-12.0, 4.0)])
@pytest.mark.parametrize("front_figures_only", [False, True])
def test_links_resolve_and_cover_every_file(snrs, front_figures_only):
    records = [make_record(name, snrs=snrs) for name in ("net", "Net", "../a b.py:X")]
    leaderboard = make_leaderboard(
        [*records, make_variant(kernel=3)], [make_timing(records[0])], [PAPER]
    )
    stems = list_front_figures(leaderboard) if front_figures_only else list_charts(leaderboard)
    pages = (
        filter_page_figures(stems, render_pages(leaderboard))
        if front_figures_only
        else render_pages(leaderboard)
    )
    assert not any(re.search(r"^## .*\n+(## |`amc|\Z)", text, re.M) for text in pages.values())
    targets = {
        posixpath.normpath(posixpath.join(posixpath.dirname(name), target))
        for name, text in pages.items()
        for target in re.findall(r'(?:href|src)="([^#"]*)"', GITHUB_MARKDOWN.render(text))
    }
    figures = {f"{stem}.{suffix}" for stem in stems for suffix in ("png", "pdf")}
    assert targets == {*pages, *figures}
    assert len({name.lower() for name in targets}) == len(targets)
    assert sum("/models/" in name for name in pages) == 3


@given(st.text(st.sampled_from("ab _*`|\\[]()<>&;#!~$\n\x1bé"), min_size=1))
@example("a \x1b")
def test_markdown_table_escapes_any_name(name):
    html = GITHUB_MARKDOWN.render(markdown.format_table(TextTable(["Model", "x"], [[name, "1"]])))
    cell, _ = re.findall(r"<td[^>]*>(.*)</td>", html)
    assert "<" not in cell
    # A control character becomes "?", and the space before that mark is non-breaking.
    assert unescape(cell) == sanitize_text(name).replace(" ?", "\N{NO-BREAK SPACE}?").strip()


def test_variants_show_validation_scores_only():
    default = make_record("net", options={"kernel": 7, "width": 64})
    records = [default, make_variant(kernel=11), make_variant(kernel=3), make_variant(width=32)]
    all_text = "".join(render_pages(make_leaderboard(records, papers=[PAPER])).values())
    assert "87.0" not in all_text
    sweep, rest = render_page("variants", records).split("## All variants")
    assert re.findall(r"^\| (\d+) \| (\S+) \| 51.23 \| 49.87", sweep, re.MULTILINE) == [
        ("3", "net:kernel=3"),
        ("7", "net"),
        ("11", "net:kernel=11"),
    ]
    assert "net:width=32" in rest


def test_variants_are_ordered_by_validation_accuracy():
    changed = {"changed": {"k": 1}}
    better = make_record("a:k=1", 0.4, validation=Scores(0.9, 0.9, 0.9, 0.9), **changed)
    (table,) = make_leaderboard([make_record("b:k=1", 0.8, **changed), better]).tables
    assert [row.label for row in table.variants] == ["a:k=1", "b:k=1"]


@pytest.mark.parametrize("standing", ["verified", "plausible"])
def test_papers_page_compares_published_values_on_official_data(standing):
    record = make_record(dataset="rml10a", standing=standing, recipe="paper")
    text = render_page("papers", [record], [make_timing(record)])
    assert "| measured | 60.00 | 100.0 |" in text
    assert "| quoted | 61.56 | 136.1 |" in text
    assert "| difference | -1.56 | – |" in text
    assert "Second table" not in text
    assert "Not as in the paper" not in text
    bfloat16_record = make_record(
        dataset="rml10a", standing=standing, recipe="paper", precision="bfloat16"
    )
    assert "Not as in the paper:** we trained in bfloat16" in render_page(
        "papers", [bfloat16_record]
    )


@pytest.mark.parametrize(
    ("change", "expected"),
    [({"split": "6:2:2"}, "6:2:2"), ({"per_cell": 50}, "subsample"), ({"epochs": 3}, "3 epochs")],
)
def test_papers_page_lists_deviations(change, expected):
    record = make_record(dataset="rml10a", standing="verified", recipe="paper", **change)
    assert re.search(f"Not as in the paper.*{expected}", render_page("papers", [record]))


@pytest.mark.parametrize(
    ("dataset", "standing"),
    [("synth10a", "generated"), ("rml10a", "other"), ("rml10a", "user"), ("rml22", "verified")],
)
def test_papers_page_omits_published_values_on_other_data(dataset, standing):
    text = render_page("papers", [make_record(dataset=dataset, standing=standing)])
    assert text.count("| 60.00 |") == 1
    assert "61.56" not in text


def test_quoted_page_needs_no_run():
    pages = render_pages(make_leaderboard([], papers=[PAPER]))
    assert "| net | 61.56 | 136.1 |" in pages[layout.QUOTED_PAGE]
    assert "amcbench run" in pages["README.md"]


def test_metrics_match_a_count_over_the_frames():
    record = make_record()
    (table,) = make_leaderboard([record]).tables
    labels, snr_index = record.get_test_cells()
    predicted, high_snr_mask = record.unpack_predictions(), snr_index >= 2
    correct = predicted == labels

    def compute_value(*definition):
        return compute_metric(Metric("", *definition), table, table.rows[0])

    class_pairs = (("QAM16", "QAM64"), ("QAM64", "QAM16"))
    confusion_rates = [
        np.mean(predicted[high_snr_mask & (labels == true_class)] == predicted_class)
        for true_class, predicted_class in ((1, 2), (2, 1))
    ]
    assert compute_value("confusion", (0, 18), class_pairs) == pytest.approx(
        np.mean(confusion_rates)
    )
    assert compute_value("accuracy", (4, 10)) == pytest.approx(correct[high_snr_mask].mean())
    expected_f1 = f1_score(labels[high_snr_mask], predicted[high_snr_mask], average="macro")
    assert compute_value("f1", (0, 18)) == pytest.approx(expected_f1)
    assert compute_value("peak_accuracy") == max(
        correct[snr_index == snr].mean() for snr in range(4)
    )
    assert compute_value("epochs") == 3
    assert table.rows[0].get_accuracy_by_class() == [
        correct[labels == class_index].mean() for class_index in range(3)
    ]
    assert compute_value("accuracy", (20, 30)) is None
    assert compute_value("confusion", None, (("WBFM", "WBFM"),)) is None
    assert compute_value("latency_ms") is None


def test_training_curves_both_show_the_full_loss():
    record = make_record("a")
    charts = list_charts(make_leaderboard([record]))
    [chart] = [build_chart() for path, build_chart in charts.items() if path.endswith("a-training")]
    training, validation = chart.panels[0].series
    assert training.y == [epoch.training_loss for epoch in record.history]
    assert validation.y == [epoch.selection_loss for epoch in record.history]
    assert validation.y != [epoch.validation_loss for epoch in record.history]
