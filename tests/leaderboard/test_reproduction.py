import numpy as np
import pytest
from msgspec.structs import replace
from scipy.stats import spearmanr

from amcbench import Metric, Paper, PaperTable
from amcbench.data.subset import Setting
from amcbench.leaderboard.reproduction import AccuracyPair, Reproduction, build_reproductions
from amcbench.report import drawing, layout
from amcbench.report.figures import list_charts
from amcbench.report.pages.site import render_pages
from report.factory import make_leaderboard, make_record

MEASURED = {"a": 0.60, "b": 0.70, "c": 0.50, "d": 0.40, "unpublished": 0.9}
QUOTED = {"a": 0.615, "b": 0.61, "c": 0.52, "d": 0.30, "not_run": 0.8}
OVERALL = Metric("F1", "f1"), Metric("Accuracy", "accuracy")
PAPER = Paper(
    "paper",
    "A paper",
    tuple(QUOTED),
    (
        PaperTable("Table 1: other data", "rml10b", OVERALL, {"a": (0.1, 0.1)}),
        PaperTable("Table 2", "rml10a", (Metric("High", "accuracy", (0, 18)),), {"a": (0.9,)}),
        PaperTable(
            "Table 3: all",
            "rml10a",
            OVERALL,
            {model: (0.1, accuracy) for model, accuracy in QUOTED.items()},
        ),
        PaperTable("Table 4", "rml10a", OVERALL, {"a": (0.2, 0.2), "unpublished": (0.2, None)}),
    ),
)


def make_paper_leaderboard(**changes):
    records = [make_record(name, accuracy, **changes) for name, accuracy in MEASURED.items()]
    return make_leaderboard(records, papers=[PAPER])


def test_reproduction_uses_first_published_accuracy_on_the_same_snrs():
    (table,) = make_paper_leaderboard().tables
    overall, high = build_reproductions(table, [PAPER])
    assert [(pair.row.name, pair.measured, pair.quoted) for pair in overall.pairs] == [
        (name, pytest.approx(MEASURED[name]), QUOTED[name]) for name in "abcd"
    ]
    assert overall.num_reproduced == 3
    assert overall.rank_correlation == pytest.approx(1 - 6 * 2 / (4 * 15))
    assert Reproduction(overall.metric, overall.pairs[:3]).rank_correlation is None
    (pair,) = high.pairs
    assert pair.measured == pytest.approx(sum(pair.row.get_accuracy_by_snr()[2:]) / 2)
    assert high.rank_correlation is None


def test_quoted_values_are_marked_and_never_ranked():
    pages = render_pages(leaderboard := make_paper_leaderboard())
    page = pages[layout.get_page_path(leaderboard.tables[0], "reproduction")]
    assert "| paper, Table 3 | 50.00 | 52.00 | -2.00 |" in page
    assert "3 of 4 models. The rank correlation (Spearman's) is 0.80." in page
    assert "Both the data and the training differ" in page
    assert "reproduction.png" in pages["README.md"]
    assert "61.50" not in pages["README.md"]


def test_reproduction_figure_draws_both_series():
    (build_chart,) = (
        build_chart
        for stem, build_chart in list_charts(make_paper_leaderboard()).items()
        if stem.endswith("reproduction")
    )
    measured, quoted = drawing.draw_chart(build_chart()).axes[0].lines
    assert list(measured.get_xdata()) == [60, 70, 50, 40]
    assert list(quoted.get_xdata()) == [61.5, 61, 52, 30]


@pytest.mark.parametrize(
    "changes",
    [
        {"dataset": "clean10a"},
        {"standing": "user"},
        {"per_cell": 100},
        {"setting": Setting(train_fraction=0.1)},
    ],
)
def test_reproduction_needs_the_whole_generated_dataset(changes):
    assert not any(
        "reproduction" in name for name in render_pages(make_paper_leaderboard(**changes))
    )


@pytest.mark.parametrize("seed", range(5))
def test_rank_correlation_handles_ties_like_scipy(seed):
    samples = np.random.default_rng(seed).integers(50, 56, (2, 12)) / 100
    pairs = [
        AccuracyPair(None, float(measured), float(quoted), "") for measured, quoted in samples.T
    ]
    actual = Reproduction(OVERALL[1], pairs).rank_correlation
    assert actual == pytest.approx(spearmanr(*samples).statistic)


def test_any_dataset_can_name_the_dataset_that_it_imitates():
    record = make_record("a", 0.6, dataset="synth10b")
    data = replace(record.data, imitates="rml10b", imitation_note="It *is* close.")
    leaderboard = make_leaderboard([replace(record, data=data)], papers=[PAPER])
    page = render_pages(leaderboard)[layout.get_page_path(leaderboard.tables[0], "reproduction")]
    assert "| paper, Table 1 | 60.00 | 10.00 | +50.00 |" in page
    assert "from the real rml10b" in page
    assert r"It \*is\* close." in page
