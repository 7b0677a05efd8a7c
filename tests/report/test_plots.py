"""Tests of `amcbench plot`."""

import csv
import itertools
import json
import shlex
import shutil
from statistics import fmean, stdev

import matplotlib.style
import numpy as np
import pytest
from click.testing import CliRunner
from msgspec.structs import replace
from PIL import Image

from amcbench import InputError, api
from amcbench.cli import main
from amcbench.leaderboard.column_names import resolve_column
from amcbench.leaderboard.load import load_leaderboard
from amcbench.records.record import Cost, compute_scores, pack_predictions
from amcbench.report import charts, drawing
from manual import extract_code_blocks
from report.factory import make_record, make_seed_records, save_results

NET = make_seed_records("net", [0.6, 0.7, 0.8], cost=Cost(2000, 4_000_000, ()))
RIVAL = make_record("rival", 0.5, cost=Cost(9000, 1_000_000, ()))


@pytest.fixture
def output_directory(tmp_path):
    return save_results(tmp_path / "out", [*NET, RIVAL, make_record("net:k=3", changed={"k": 3})])


@pytest.fixture
def figures(monkeypatch):
    """The figures that `render_for_paper` would save, captured by a stub."""
    drawn_figures = []

    def record_figure(chart, suffixes, size):
        with matplotlib.style.context(drawing.STYLE):
            drawn_figures.append(drawing.draw_chart(chart, size))
        return dict.fromkeys(suffixes, b"")

    monkeypatch.setattr(drawing, "render_for_paper", record_figure)
    return drawn_figures


def compute_accuracy(record, snr_indices):
    counts = np.sum([record.confusion[snr_index] for snr_index in snr_indices], axis=0)
    return 100 * np.trace(counts) / counts.sum()


def test_cli_writes_each_format_and_the_points(output_directory, tmp_path):
    files = {suffix: tmp_path / f"snr.{suffix}" for suffix in ("pdf", "PNG", "svg", "csv")}
    options = ["--models", "rival,net", "--names", r"=$\frac{,Ours", "--size", "3x2"]
    options += [text for path in files.values() for text in ("--to", str(path))]
    result = CliRunner().invoke(main, ["plot", "snr", "--out", str(output_directory), *options])
    assert "generated data, not RadioML" in result.stderr
    assert b"/FontFile2" in files["pdf"].read_bytes()
    assert b"/Type3" not in files["pdf"].read_bytes()
    assert "<text" not in files["svg"].read_text()  # outlines need no font
    assert Image.open(files["PNG"]).size == (900, 600)
    points = list(csv.DictReader(files["csv"].read_text().splitlines()))
    assert [point["model"] for point in points] == [r"'=$\frac{"] * 4 + ["Ours"] * 4
    seeds = [compute_accuracy(run, [1]) for run in NET]
    actual = [float(points[5][column]) for column in ("snr", "accuracy", "accuracy_sd")]
    assert actual == pytest.approx([-4, fmean(seeds), stdev(seeds)], abs=1e-3)


def test_snr_plot_has_seed_bands_and_no_title(output_directory, tmp_path, figures):
    points = api.plot(
        "snr", "net,rival", names="Ours,Theirs", to=tmp_path / "a.pdf", out=output_directory
    )
    ((axes,), (legend,)) = figures[0].axes, figures[0].legends
    assert not figures[0].texts
    assert not axes.get_title()
    assert [text.get_text() for text in legend.texts] == ["Ours", "Theirs"]
    (band,) = axes.collections
    top = (points.accuracy + points.accuracy_sd).max()
    assert band.get_paths()[0].vertices[:, 1].max() == pytest.approx(top)


def test_colors_are_stable_across_figures_and_distinct_within_one(tmp_path, figures):
    output_directory = save_results(tmp_path, [make_record(f"m{index}") for index in range(14)])
    color_by_model = {}
    for model_indices in range(9), [13, 2, 12, 0, 1], [0, 12, 8]:
        models = [f"m{index}" for index in model_indices]
        api.plot("snr", models, to=tmp_path / "a.pdf", force=True, out=output_directory)
        colors = [line.get_color() for line in figures[-1].axes[0].lines]
        assert len(set(colors)) == len(models)
        assert [
            color_by_model.setdefault(*pair) for pair in zip(models, colors, strict=True)
        ] == colors
    save_results(output_directory, [make_record("newcomer", 0.9)])
    api.plot("cost", "m12", names="Ours", to=tmp_path / "b.pdf", out=output_directory)
    assert figures[-1].axes[0].lines[1].get_color() == color_by_model["m12"]
    assert json.loads((output_directory / "colours.json").read_text())["m0"] == 0


def test_cost_plot_of_a_small_table_keeps_each_models_color(tmp_path, figures):
    output_directory = save_results(tmp_path, [make_record("a", 0.7), make_record("b", 0.6)])
    for kind in "snr", "cost":
        api.plot(kind, to=tmp_path / f"{kind}.pdf", out=output_directory)
    snr_colors, cost_colors = (
        [line.get_color() for line in figure.axes[0].lines] for figure in figures
    )
    assert cost_colors[1:3] == snr_colors


def test_cost_and_confusion_use_the_requested_snrs(output_directory):
    cost = api.plot("cost", against="parameters", snr="0:18", out=output_directory).set_index(
        "model"
    )
    assert cost.parameters.to_dict() == {"net": 2000, "rival": 9000}
    assert cost.on_front.to_dict() == {"net": True, "rival": False}
    assert cost.accuracy["rival"] == pytest.approx(compute_accuracy(RIVAL, [2, 3]), abs=1e-3)
    assert list(api.plot("cost", out=output_directory).mflops) == [2, 8]
    confusion = api.plot("confusion", "rival", snr=-12, out=output_directory)
    assert list(confusion.percent) == list(4 * np.ravel(RIVAL.confusion[0]))
    assert list(confusion.iloc[1][["true", "predicted"]]) == ["BPSK", "QAM16"]


def test_snr_or_class_without_test_frames_is_blank(tmp_path, figures):
    counts = np.array(RIVAL.confusion)
    counts[3] = counts[:, 2] = 0
    predicted = RIVAL.unpack_predictions().reshape(3, 4, 25)[:2, :3].ravel()
    record = replace(
        RIVAL,
        data=replace(RIVAL.data, sizes=(1, 1, len(predicted))),
        test=compute_scores(counts.sum(axis=0)),
        confusion=counts.tolist(),
        packed_predictions=pack_predictions(predicted),
    )
    output_directory = save_results(tmp_path, [record])
    curve = api.plot("snr", to=tmp_path / "a.pdf", out=output_directory)
    assert list(curve.accuracy.isna()) == [False, False, False, True]
    assert (
        api.plot("confusion", to=tmp_path / "b.pdf", out=output_directory).percent.isna().sum() == 3
    )
    with pytest.raises(InputError, match="No test frame"):
        api.plot("cost", snr=10, out=output_directory)
    api.leaderboard(output_directory, figures=False)
    assert not any("nan" in page.read_text().split() for page in output_directory.rglob("*.md"))


def test_cost_figure_labels_do_not_overlap(request):
    tables = load_leaderboard(request.config.rootpath / "leaderboard").tables
    table = max(tables, key=lambda candidate: len(candidate.rows))
    for cost in resolve_column(table, "flops"), resolve_column(table, "time"):
        with matplotlib.style.context(drawing.STYLE):
            (axes,) = drawing.draw_chart(charts.build_tradeoff_chart(table, cost, "title")).axes
            boxes = [text.get_window_extent() for text in axes.texts]
        assert len(boxes) >= 35
        assert not any(a.overlaps(b) for a, b in itertools.combinations(boxes, 2))


def test_documented_examples_run(request, tmp_path, monkeypatch, figures):
    shutil.copytree(
        request.config.rootpath / "leaderboard/results", tmp_path / "leaderboard/results"
    )
    monkeypatch.chdir(tmp_path)
    for line in extract_code_blocks("leaderboard.md", "sh")[0].splitlines():
        assert CliRunner().invoke(main, shlex.split(line)[1:]).exit_code == 0
    assert r"\label{tab:main}" in (tmp_path / "main.tex").read_text()
    exec(extract_code_blocks("api.md", "python")[0], names := {})
    assert "baseline" in names["latex"]
    assert set(names["points"].model) == {"Ours", "MCLDNN"}


@pytest.mark.parametrize(
    ("kind", "arguments", "message"),
    [
        ("snrs", {}, "Did you mean 'snr'"),
        ("snr", {"to": "a.jpg"}, r"\.pdf"),
        ("snr", {"size": "900x600"}, "inches"),
        ("snr", {"snr": "high"}, "0:18"),
        ("snr", {"models": "net:k=3"}, "--baseline"),
        ("snr", {"against": "time"}, "cost and data"),
        ("confusion", {"snr": 5}, "-12, -4, 4, 10"),
        ("cost", {"against": "time"}, "retime"),
        ("cost", {"against": "params"}, "Did you mean 'parameters'"),
    ],
)
def test_invalid_arguments_are_rejected(output_directory, kind, arguments, message):
    with pytest.raises(InputError, match=message):
        api.plot(kind, out=output_directory, **arguments)
