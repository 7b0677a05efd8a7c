import json
import subprocess
import sys
from pathlib import Path

import pytest

from amcbench import api
from amcbench.leaderboard.load import load_leaderboard
from amcbench.report.figures import list_charts
from amcbench.report.pages.site import render_pages
from signals import MODEL, generate_frames

OTHER_MODEL = f"{MODEL}+iq"


def get_impaired_accuracies(amcbench):
    rows = json.loads(amcbench("leaderboard --format json").stdout)
    return {row["model"]: row["impaired_accuracy"] for row in rows}


def compute_mean_without_gain(rows):
    return rows[rows.impairment != "gain"].accuracy.mean()


def test_robustness_page_has_curves_mean_and_other_data(trained, amcbench):
    amcbench("leaderboard --no-figures")
    assert "Impair" not in Path("leaderboard/README.md").read_text()
    generate_frames(seed=1, per_class=20).save("other.npz")
    other_accuracy = api.evaluate(MODEL, "other.npz").accuracy[0]
    rows = api.evaluate(MODEL, "train.npz", impair="gain,dc_offset")
    script = (
        "import sys; from amcbench.cli import main;"
        "main(['leaderboard', '--no-figures'], standalone_mode=False);"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)

    front_page = Path("leaderboard/README.md").read_text()
    (page,) = Path("leaderboard/pages").glob("*/robustness.md")
    assert f"| {100 * compute_mean_without_gain(rows):.1f} |" in front_page
    assert f"{page.parent.name}/robustness.md" in front_page
    assert f"{100 * other_accuracy:.2f}" in page.read_text().split("Scores on other.npz")[1]
    charts = list_charts(leaderboard := load_leaderboard(Path("leaderboard")))
    ((stem, build_chart),) = (item for item in charts.items() if item[0].endswith("/gain"))
    assert f"{stem}.png" in render_pages(leaderboard)[page.relative_to("leaderboard").as_posix()]
    gain = [100 * rate for rate in rows[rows.impairment == "gain"].accuracy]
    assert build_chart().x_names == ["-10", "-3", "none", "3", "10"]
    expected = [*gain[:2], 100 * rows.unimpaired[0], *gain[2:]]
    assert build_chart().panels[0].series[0].y == pytest.approx(expected)


def test_impaired_column_needs_identical_sweeps(trained, amcbench):
    fast_options = {"recipe": "short", "epochs": 30, "timing": False, "figures": False}
    api.run(MODEL, "train.npz", preprocess="iq", **fast_options)
    model_accuracy = compute_mean_without_gain(
        api.evaluate(MODEL, "train.npz", impair="gain,dc_offset")
    )
    api.evaluate(OTHER_MODEL, "train.npz", impair="gain")
    api.evaluate(OTHER_MODEL, "train.npz", impair="dc_offset", frames=10)
    api.evaluate(OTHER_MODEL, "train.npz", impair="dc_offset:db=-60")
    assert get_impaired_accuracies(amcbench) == {
        MODEL: pytest.approx(model_accuracy),
        OTHER_MODEL: None,
    }
    other_accuracy = compute_mean_without_gain(
        api.evaluate(OTHER_MODEL, "train.npz", impair="gain,dc_offset")
    )
    assert get_impaired_accuracies(amcbench) == pytest.approx(
        {MODEL: model_accuracy, OTHER_MODEL: other_accuracy}
    )
