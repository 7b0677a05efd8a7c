import random

import pytest
from msgspec.structs import replace

from amcbench.records.record import Cost
from amcbench.report.formats import to_dataframe
from amcbench.report.pages.site import render_pages
from amcbench.report.ranking import build_ranking_table
from amcbench.report.summary import format_seed_count
from report.factory import CPU, GPU, make_leaderboard, make_record, make_seed_records, make_timing


def get_labels(rows):
    return [row.label for row in rows]


@pytest.mark.parametrize(
    "change",
    [
        {"identity": "other frames"},
        {"split": "6:2:2"},
        {"per_cell": 100},
        {"recipe": "paper"},
        {"epochs": 9},
        {"learning_rate": 0.1},
    ],
)
def test_table_is_separate_for_each_condition(change):
    first, second = make_leaderboard([make_record("a"), make_record("b", **change)]).tables
    assert len(first.rows) == len(second.rows) == 1
    assert first.name != second.name
    assert first.title != second.title


def test_rows_average_seeds_and_sort_by_accuracy():
    records = [*make_seed_records("a", [0.5, 0.6, 0.7]), make_record("b+svd", 0.65, added=("svd",))]
    rows = to_dataframe(make_leaderboard(records))
    assert rows.model.tolist() == ["b+svd", "a"]
    assert rows.seeds.tolist() == [1, 3]
    assert (rows.accuracy[1], rows.accuracy_sd[1]) == pytest.approx((0.6, 0.1))


def test_precisions_share_a_table_but_not_a_row():
    records = [make_record("a", 0.7), make_record("a", 0.6, seed=1, precision="bfloat16")]
    (built_table,) = make_leaderboard(
        [*records, make_record("b", 0.5, precision="bfloat16")]
    ).tables
    assert get_labels(built_table.rows) == ["a@float32", "a@bfloat16", "b"]


def test_training_precision_is_the_one_used():
    float32_fallback = replace(make_record(precision="bfloat16"), history=make_record().history)
    leaderboard = make_leaderboard([float32_fallback])
    assert to_dataframe(leaderboard).training_precision[0] == "float32"
    assert "bfloat16" not in "".join(render_pages(leaderboard).values())


def test_table_shows_only_the_newest_code():
    old = make_seed_records("a", [0.9, 0.9], code="old", day=0)
    (built_table,) = make_leaderboard([make_record("a", 0.5, code="new", day=1), *old]).tables
    assert [row.get_test_score("accuracy").mean for row in built_table.rows] == [0.5]
    assert "Not shown: 2 runs of other code." in build_ranking_table(built_table).notes


def test_unconverged_seed_is_excluded_and_lowers_the_rank():
    partly_converged = [
        make_record("flaky", 0.9),
        make_record("flaky", 0.3, seed=1, converged=False),
    ]
    unconverged = make_record("dead", 0.95, converged=False)
    (built_table,) = make_leaderboard(
        [*partly_converged, unconverged, make_record("steady", 0.5)]
    ).tables
    assert get_labels(built_table.rows) == ["steady", "flaky", "dead"]
    assert built_table.rows[1].get_test_score("accuracy").mean == 0.9
    assert list(map(format_seed_count, built_table.rows)) == [
        "1",
        "1 of 2 converged",
        "0 of 1 converged",
    ]


def test_data_label_uses_the_best_standing():
    official = make_record("a", dataset="rml10a", standing="verified", identity="x")
    copy = make_record("b", dataset="copy.pkl", standing="user", identity="x")
    (built_table,) = make_leaderboard([copy, official]).tables
    assert built_table.data_label == "rml10a"


def test_data_label_marks_unofficial_data():
    leaderboard = make_leaderboard([make_record(dataset="rml10a", standing="other", duplicates=12)])
    assert to_dataframe(leaderboard).dataset[0].startswith("unofficial-rml10a@")
    assert "not the official data" in leaderboard.tables[0].data_description
    assert "12 frames" in leaderboard.tables[0].data_description


def test_timings_are_grouped_by_device():
    a, b, c = make_record("a", 0.7), make_record("b", 0.6), make_record("c", 0.5)
    timings = [make_timing(a, 900), make_timing(a, 800, day=1), make_timing(b, 700)]
    leaderboard = make_leaderboard([a, b, c], [*timings, make_timing(b, 20, GPU)])
    text_table = build_ranking_table(leaderboard.tables[0])
    assert list(text_table.headings[-2:]) == ["CPU ms", "GPU ms"]
    assert [row[-2:] for row in text_table.rows] == [["800.0", "–"], ["700.0", "20.0"], ["–", "–"]]
    rows = to_dataframe(leaderboard)
    assert rows.device[:2].tolist() == [CPU.label, CPU.label]
    assert rows.prediction_ms.isna().tolist() == [False, False, True]


def test_device_headings_are_numbered_with_a_hash_sign():
    run = make_record()
    timings = [make_timing(run, 900, replace(CPU, threads=threads)) for threads in (2, 4)]
    text_table = build_ranking_table(make_leaderboard([run], timings).tables[0])
    assert list(text_table.headings[-2:]) == ["CPU #1 ms", "CPU #2 ms"]


def test_uncounted_operators_are_flagged():
    flagged = make_record("a", 0.7, cost=Cost(10, 1_000_000, ("aten::linalg_svd",)))
    (built_table,) = make_leaderboard([flagged, make_record("b", cost=Cost(10, None, ()))]).tables
    text_table = build_ranking_table(built_table)
    assert [row[-1] for row in text_table.rows] == ["2.00†", "–"]
    assert "aten::linalg_svd" in text_table.notes[-1]


def test_ties_need_three_seeds():
    accuracies = {"a": [0.8, 0.81, 0.82], "b": [0.79, 0.8, 0.82], "c": [0.7, 0.7], "d": [0.4] * 3}
    records = [run for name, seeds in accuracies.items() for run in make_seed_records(name, seeds)]
    (built_table,) = make_leaderboard(records).tables
    assert [row[0] for row in build_ranking_table(built_table).rows] == [
        "1",
        "2 ≈",
        "3 ?",
        "4",
    ]
    assert make_leaderboard([*records, make_record("lucky", 0.9)]).tables[0].ties == {}


def test_snr_bands_match_the_papers():
    (built_table,) = make_leaderboard(
        [make_record(snrs=tuple(range(-20, 20, 2)), frames_per_cell=2)]
    ).tables
    assert list(built_table.snr_bands) == ["-20 to -10 dB", "-8 to 0 dB", "2 to 18 dB"]


def test_pages_are_independent_of_record_order():
    records = [run for name in "abc" for run in make_seed_records(name, [0.6, 0.61, 0.63])]
    records.append(make_record("a", split="6:2:2"))
    timings = [make_timing(run, 100 + index / 7) for index, run in enumerate(records)]
    pages = render_pages(make_leaderboard(records, timings))
    for items in (records, timings):
        random.Random(0).shuffle(items)
    assert render_pages(make_leaderboard(records, timings)) == pages


def test_table_order_puts_whole_datasets_before_subsamples():
    subsample = [make_record(name, per_cell=100) for name in "abc"]
    leaderboard = make_leaderboard([*subsample, make_record("a")])
    assert [built_table.per_cell for built_table in leaderboard.tables] == [None, 100]
