"""Tests of --columns and --budget, and of the plots of scenarios and training."""

import csv
import io
import json
import math
import shutil
import subprocess
from statistics import fmean, stdev

import numpy as np
import pytest
from click.testing import CliRunner
from msgspec.structs import replace
from scipy.stats import binomtest
from sklearn.metrics import f1_score

from amcbench import InputError, api
from amcbench.cli import main
from amcbench.records.record import Cost, ScoreSeries
from report.factory import (
    CPU,
    make_evaluation,
    make_record,
    make_seed_records,
    make_timing,
    save_results,
)

BIG = make_seed_records("big", [0.6, 0.7], cost=Cost(90_000, 4_000_000, ()))
SMALL = make_record("small", 0.5, cost=Cost(2000, 1_000_000, ()))
TINY = make_record("tiny", 0.45, cost=Cost(1000, 2_000_000, ()))
UNEVALUATED = make_record("unevaluated", 0.4, cost=Cost(500, 3_000_000, ()))
ATTACK = "my.py:attack:step=0.5"
COLUMNS = f"accuracy@0:18,peak,parameters,latency,{ATTACK},packed.bytes"


def make_packed(record, accuracy, num_bytes, latency_ms, **fields):
    return make_evaluation(
        record,
        "packed",
        ScoreSeries("accuracy", (accuracy,)),
        ScoreSeries("bytes", (num_bytes,), "bytes", higher_is_better=False),
        ScoreSeries("latency_ms", (latency_ms,), "ms", higher_is_better=False),
        **fields,
    )


def make_sweep(record, scenario, accuracies, **fields):
    scores = ScoreSeries("accuracy", accuracies)
    return make_evaluation(record, scenario, scores, levels=(-30.0, -20.0, -10.0), **fields)


@pytest.fixture(scope="module")
def output_directory(tmp_path_factory):
    impairment = {"is_impairment": True, "is_averaged": True}
    auroc = ScoreSeries("auroc", (0.8,), by_snr=({"4": 0.9, "-4": 0.7},))
    evaluations = [
        make_sweep(BIG[0], ATTACK, (0.6, 0.4, 0.2)),
        make_sweep(BIG[1], ATTACK, (0.7, 0.5, 0.3)),
        make_sweep(SMALL, ATTACK, (0.5, 0.5, 0.47)),
        make_sweep(BIG[0], "drift", (0.5, 0.4, 0.3), **impairment),
        make_sweep(BIG[1], "drift", (0.7, 0.6, 0.5), **impairment),
        make_packed(BIG[0], 0.59, 95_000, 0.9),
        make_packed(SMALL, 0.3, 8000, 0.5),
        make_packed(TINY, 0.44, 6000, 0.2, hardware=replace(CPU, name="Other CPU")),
        make_evaluation(SMALL, "unknown", auroc),
    ]
    return save_results(
        tmp_path_factory.mktemp("columns"),
        [*BIG, SMALL, TINY, UNEVALUATED],
        [make_timing(SMALL, 100)],
        evaluations=evaluations,
    )


def get_predictions(record, snr_indices):
    labels, snr_index = record.get_test_cells()
    is_selected = np.isin(snr_index, snr_indices)
    return labels[is_selected], record.unpack_predictions()[is_selected]


def get_correct_mask(record, snr_indices):
    return np.equal(*get_predictions(record, snr_indices))


def get_rows(output_directory, **arguments):
    return api.leaderboard(output_directory, **arguments).set_index("model")


def test_snr_range_and_peak_match_the_predictions(output_directory):
    rows = get_rows(output_directory, columns="accuracy@-4:4,f1@-12,peak")
    seeds = [get_correct_mask(run, [1, 2]).mean() for run in BIG]
    actual = rows.loc["big", ["accuracy@-4:4", "accuracy@-4:4_sd"]]
    assert list(actual) == pytest.approx([fmean(seeds), stdev(seeds)])
    expected_f1 = f1_score(*get_predictions(SMALL, [0]), average="macro")
    assert rows["f1@-12"]["small"] == pytest.approx(expected_f1)
    curve = [fmean(get_correct_mask(run, [index]).mean() for run in BIG) for index in range(4)]
    assert rows.peak["big"] == pytest.approx(max(curve))
    correct = get_correct_mask(SMALL, [1, 2])
    wilson = binomtest(int(correct.sum()), len(correct)).proportion_ci(method="wilson")
    interval = rows.loc["small", ["accuracy@-4:4_low", "accuracy@-4:4_high"]]
    assert list(interval) == pytest.approx(list(wilson))


def test_baseline_difference_is_paired_within_the_snr_range(output_directory):
    row = get_rows(output_directory, columns="accuracy@0:18", baseline="small").loc["tiny"]
    correct, baseline = (get_correct_mask(run, [2, 3]) for run in (TINY, SMALL))
    difference = correct.mean() - baseline.mean()
    margin = (1.959964 * math.sqrt(np.sum(correct != baseline)) + 1) / len(correct)
    actual = row[["accuracy@0:18_difference", "accuracy@0:18_difference_high"]]
    assert list(actual) == pytest.approx([difference, difference + margin])


def test_scenario_columns_average_levels_then_seeds(output_directory):
    names = [ATTACK, f"{ATTACK}@-20:-10", "my.py:attack:step=0.50.accuracy@-10", "impaired"]
    rows = get_rows(output_directory, columns=[*names, "bytes", "unknown"])
    assert list(rows.loc["big", names]) == pytest.approx([0.45, 0.35, 0.25, 0.5])
    assert rows[f"{ATTACK}_sd"]["big"] == pytest.approx(stdev([0.4, 0.5]))
    assert rows.impaired_sd["big"] == pytest.approx(stdev([0.4, 0.6]))
    assert list(rows.loc["small", ["bytes", "unknown"]]) == [8000, 0.8]
    assert rows.loc["unevaluated", names].isna().all()


def test_scenario_column_ignores_the_notation_of_listed_levels(tmp_path):
    sweep = make_sweep(SMALL, "pgd:psr=[-30.0,-20.0,-10.0]", (0.6, 0.4, 0.2))
    directory = save_results(tmp_path, [SMALL], evaluations=[sweep])
    name = "pgd:psr=[-30,-20,-10]"
    assert get_rows(directory, columns=name)[name]["small"] == pytest.approx(0.4)
    with pytest.raises(InputError, match="There is no column"):
        get_rows(directory, columns="pgd:psr=[-30,-20]")


def test_every_format_shows_the_same_columns(output_directory):
    def render_table(format):
        options = ["--out", str(output_directory), "--columns", COLUMNS, "--format", format]
        return CliRunner().invoke(main, ["leaderboard", *options]).stdout

    big, small, *_ = json.loads(render_table("json"))
    assert [name for name in big if name in COLUMNS.split(",")] == COLUMNS.split(",")
    assert "f1" not in big
    assert (small["latency"], big["latency"]) == (2, None)
    from_csv = next(csv.DictReader(io.StringIO(render_table("csv"))))
    assert from_csv == {name: "" if value is None else str(value) for name, value in big.items()}
    markdown = render_table("markdown").replace("\N{NO-BREAK SPACE}", " ")
    latex = render_table("latex").replace(r"$\pm$", "±")
    for name in "accuracy@0:18", "peak", ATTACK:
        cell = f"{100 * big[name]:.2f} ± {100 * big[f'{name}_sd']:.2f}"
        assert cell in markdown
        assert cell in latex
    assert r"\textbf{49.00}" in latex
    assert r"\textbf{6,000}" in latex
    for note in (
        "fewer seeds for big (1 of 2)",
        "Other CPU and Test CPU, so they are not comparable",
    ):
        assert note in markdown
        assert note in latex
    assert not (output_directory / "README.md").exists()


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not installed")
def test_latex_with_long_headings_fits_the_page(output_directory, tmp_path):
    columns = "accuracy@0:18,peak,latency,packed,bytes"
    table = api.leaderboard(output_directory, columns=columns, format="latex")
    preamble = r"\documentclass{article}\usepackage{booktabs}\begin{document}"
    (tmp_path / "t.tex").write_text(f"{preamble}\n{table}\\end{{document}}")
    command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "t.tex"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert "Overfull" not in result.stdout


def test_latex_caption_states_each_fact_once(output_directory, tmp_path):
    api.leaderboard(columns=f"{ATTACK},{ATTACK}@-20", to=tmp_path / "a.tex", out=output_directory)
    (caption,) = (
        line for line in (tmp_path / "a.tex").read_text().splitlines() if "caption" in line
    )
    for fact in "synth10a", "not RadioML", "short recipe", "epochs", "was scored on":
        assert caption.count(fact) == 1


def test_default_markdown_shows_precision_and_recall(output_directory):
    lines = api.leaderboard(output_directory, models="small", format="markdown").splitlines()
    headings, _, cells = (
        [cell.strip() for cell in line.split("|")] for line in lines if "|" in line
    )
    row = dict(zip(headings, cells, strict=True))
    assert row["Precision\N{NO-BREAK SPACE}%"] == f"{100 * SMALL.test.precision:.2f}"
    assert row["Recall\N{NO-BREAK SPACE}%"] == f"{100 * SMALL.test.recall:.2f}"


@pytest.mark.parametrize("format", ["markdown", "latex"])
def test_trainable_parameters_are_shown_where_they_differ(tmp_path, format):
    frozen = make_record("frozen", cost=replace(SMALL.cost, trainable_parameters=715))
    save_results(tmp_path, [SMALL, frozen])
    assert "715" in api.leaderboard(tmp_path, format=format)
    assert "Trainable" not in api.leaderboard(tmp_path, models="small", format=format)


def test_table_without_the_column_is_skipped_with_a_warning(tmp_path):
    save_results(tmp_path, [SMALL, make_record("bare", dataset="bare", snrs=())])
    result = CliRunner().invoke(main, ["leaderboard", "--out", str(tmp_path), "--columns", "peak"])
    assert "small" in result.stdout
    assert "bare has no SNR labels" in result.stderr


def test_budget_ranks_by_the_score_of_the_scenario_that_it_limits(output_directory):
    rows = get_rows(output_directory, budget="bytes=8k,packed.latency_ms=0.5")
    assert rows.packed.to_dict() == {"tiny": 0.44, "small": 0.3}
    assert list(rows.index) == ["tiny", "small"]
    by_accuracy = get_rows(output_directory, budget={"parameters": 2000})
    assert list(by_accuracy.index) == ["small", "tiny", "unevaluated"]
    text = api.leaderboard(output_directory, budget="latency_ms=.3", format="markdown")
    assert "Over it: 2 models. Not measured: 1 model." in text


def test_budget_includes_a_cost_equal_to_its_limit(tmp_path):
    records = [make_record(f"m{extra}", cost=Cost(4_100_000 + extra, 1, ())) for extra in (0, 1)]
    rows = get_rows(save_results(tmp_path, records), budget="parameters=4.1M")
    assert list(rows.index) == ["m0"]


def test_cost_plot_keeps_models_over_budget_off_the_front(output_directory, tmp_path):
    points = api.plot("cost", budget="bytes=10k", to=tmp_path / "a.svg", out=output_directory)
    assert points.drop(columns="packed_sd").to_numpy().tolist() == [
        ["tiny", 6000, 44, True, True],
        ["small", 8000, 30, False, True],
        ["big", 95_000, 59, False, False],
    ]


def test_cost_plot_front_follows_the_direction_of_the_score(output_directory):
    points = api.plot("cost", against="flops", score="bytes", out=output_directory)
    assert list(points.model[points.on_front]) == ["small", "tiny"]


def test_scenario_plot_follows_levels_or_else_snrs(output_directory):
    points = api.plot("scenario", "big", scenario=ATTACK, out=output_directory)
    assert list(points.level) == [-30, -20, -10]
    assert list(points.accuracy) == [65, 45, 25]
    assert list(points.accuracy_sd) == pytest.approx([stdev([60, 70])] * 3, abs=1e-3)
    by_snr = api.plot("scenario", scenario="unknown", out=output_directory)
    assert by_snr[["snr", "auroc"]].to_numpy().tolist() == [[-4, 70], [4, 90]]


def test_scenario_plot_selects_among_the_tables_that_have_the_scenario(tmp_path):
    other = make_record("small", 0.5, per_cell=10)
    evaluations = [
        make_sweep(SMALL, ATTACK, (0.5, 0.4, 0.3)),
        make_sweep(other, "drift", (0.3, 0.2, 0.1)),
    ]
    save_results(tmp_path, [SMALL, other, TINY], evaluations=evaluations)
    assert list(api.plot("scenario", scenario="drift", out=tmp_path).accuracy) == [30, 20, 10]
    with pytest.raises(InputError, match="no scenario"):
        api.plot("scenario", "tiny", scenario="drift", out=tmp_path)


def test_training_plot_averages_the_seeds_that_reached_each_epoch(tmp_path):
    first, second, _ = BIG[1].history
    stopped = replace(BIG[1], history=(replace(first, validation_accuracy=0.35), second))
    output_directory = save_results(tmp_path, [BIG[0], stopped, make_record("x", converged=False)])
    points = api.plot("training", "big", out=output_directory)
    assert list(points.epoch) == [1, 2, 3]
    assert list(points.validation_accuracy) == pytest.approx([30, 40, 45])
    losses = api.plot("training", score="training_loss", out=output_directory).training_loss
    assert list(losses) == pytest.approx([2, 1.5, 4 / 3, *[math.nan] * 3], nan_ok=True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"columns": "acuracy@0:18"}, "Did you mean 'accuracy'"),
        ({"columns": "pgd"}, "evaluate --scenario"),
        ({"columns": "accuracy@high"}, "0:18"),
        ({"columns": "accuracy@20:30"}, "-12, -4, 4, 10"),
        ({"columns": "parameters@0"}, "takes no @"),
        ({"columns": "peak,peak"}, "twice"),
        ({"columns": ""}, "is empty"),
        ({"columns": "packed.byte"}, "Did you mean 'bytes'"),
        ({"columns": "drift@5"}, "-30, -20, -10"),
        ({"budget": "bytes"}, "COST=MAXIMUM"),
        ({"budget": "bytes=nan"}, "COST=MAXIMUM"),
        ({"budget": "accuracy=1"}, "limits costs"),
        ({"budget": "bytes=1k"}, r"bytes=6000 \(tiny\)"),
    ],
)
def test_invalid_columns_are_rejected(output_directory, arguments, message):
    with pytest.raises(InputError, match=message):
        api.leaderboard(output_directory, **arguments)


@pytest.mark.parametrize(
    ("kind", "arguments", "message"),
    [
        ("scenario", {}, "Give --scenario with one of: drift, "),
        ("scenario", {"scenario": "packed"}, "no curve"),
        ("scenario", {"scenario": "drift", "models": "small,big"}, "small has no drift"),
        ("cost", {"against": "peak"}, "takes a cost"),
        ("cost", {"against": "bytes", "snr": 4}, "--snr does not apply"),
        ("cost", {"against": "bytes", "models": "big,unevaluated"}, "unevaluated has no bytes"),
        ("training", {"score": "loss"}, "no training curve"),
        ("training", {"snr": 4}, "Leave it out of training"),
    ],
)
def test_invalid_plots_are_rejected(output_directory, kind, arguments, message):
    with pytest.raises(InputError, match=message):
        api.plot(kind, out=output_directory, **arguments)
