"""Tests of tables and figures from real runs: settings, tuning, outside weights, embeddings."""

import json
import re

import numpy as np
import pytest
import torch
from sklearn.neighbors import NearestNeighbors

from amcbench import InputError, api
from amcbench.leaderboard.load import load_leaderboard
from amcbench.report.figures import list_charts
from toys import NETS_SOURCE, make_tones

NET = "nets.py:Small"
FAST_RUN_OPTIONS = {"recipe": "short", "epochs": 1, "timing": False, "figures": False}

pytestmark = pytest.mark.usefixtures("workspace")


def test_data_plot_joins_tables_that_differ_in_one_setting(workspace):
    with pytest.raises(InputError, match="No results"):
        api.plot("data")
    full_rows = api.run(NET, "tones.npz", **FAST_RUN_OPTIONS)
    with pytest.raises(InputError, match=r"--train-fraction 0.01"):
        api.plot("data", NET)
    fraction_rows = api.run(NET, "tones.npz", train_fraction=[0.5, 0.2], **FAST_RUN_OPTIONS)
    api.run(NET, "tones.npz", train_fraction=0.3, **FAST_RUN_OPTIONS | {"epochs": 2})
    points = api.plot("data", NET, names="Ours", to="data.svg")
    assert list(points.train_fraction) == [0.2, 0.5, 1]
    expected = [*fraction_rows.sort_values("train_fraction").accuracy, *full_rows.accuracy]
    assert list(points.accuracy / 100) == pytest.approx(expected, abs=1e-5)

    api.run(NET, "tones.npz", train_snr="10", **FAST_RUN_OPTIONS)
    with pytest.raises(InputError, match="--against train-fraction or train-snr"):
        api.plot("data", NET)
    assert list(api.plot("data", against="train-snr").train_snr) == ["10", "all"]

    (workspace / "nets.py").write_text(NETS_SOURCE.replace("0.4", "0.5"))
    api.run(NET, "tones.npz", **FAST_RUN_OPTIONS)
    with pytest.raises(InputError, match=r"code of .* differs"):
        api.plot("data", NET, against="train-fraction")


def test_tuned_table_shows_its_search_and_best_values(workspace):
    api.run(NET, "tones.npz", tune="lr=1e-9,0.02", **FAST_RUN_OPTIONS | {"epochs": 3})
    (row,) = json.loads(api.leaderboard(format="json"))
    assert (row["search"], row["tuned"]) == ("lr=1e-09,0.02", "lr=0.02")
    for format in "markdown", "latex":
        text = api.leaderboard(format=format).replace("{-}", "-")
        assert "tried lr=1e-09,0.02" in text
        assert re.search(r"Small.*[|&] +0.02 [|&]", text)
    assert "| 1e-09 |" in next(workspace.glob("leaderboard/pages/*/models/*")).read_text()
    assert "learning_rate" not in next(workspace.glob("leaderboard/pages/*/details.md")).read_text()

    next(workspace.glob("leaderboard/results/*.json")).unlink()
    assert api.leaderboard(figures=False).empty
    assert "until all trials finish" in (workspace / "leaderboard/README.md").read_text()


def test_outside_weights_are_marked_in_every_format(workspace):
    namespace = {}
    exec(NETS_SOURCE, namespace)
    torch.save(namespace["Small"](len(set(make_tones().labels))).state_dict(), "theirs.pt")
    (label,) = api.run(NET, "tones.npz", init="theirs.pt", **FAST_RUN_OPTIONS | {"epochs": 0}).model
    selection = {"models": [label], "names": "Theirs"}
    assert api.leaderboard(**selection).outside_weights.all()
    for format, mark in ("markdown", "‡"), ("latex", r"$^\ddagger$"), ("html", "‡"):
        text = api.leaderboard(format=format, **selection)
        assert f"Theirs{mark}" in text
        assert f"{mark} started from outside weights" in text
    assert set(api.plot("snr", **selection).model) == {"Theirs‡"}
    assert all(
        "‡" in page.read_text()
        for page in workspace.glob("leaderboard/**/*.md")
        if page.name != "quoted.md"
    )
    assert not any(
        "training" in name for name in list_charts(load_leaderboard(workspace / "leaderboard"))
    )


def test_embedding_plot_preserves_classes_and_neighbors():
    data = make_tones()
    api.run(NET, "tones.npz", **FAST_RUN_OPTIONS | {"epochs": 3})
    points = api.plot("embedding", NET, dataset="tones.npz", snr=10, frames=14, to="e.pdf")
    assert len(points) == 14
    assert set(points["index"]) < set(api.split("tones.npz").test)
    assert list(points["class"]) == list(data.labels[points["index"]])
    assert set(points.snr) == set(data.snr[points["index"]]) == {10}
    nearest = NearestNeighbors(n_neighbors=1).fit(points[["x", "y"]]).kneighbors()[1][:, 0]
    assert np.mean(points["class"].to_numpy()[nearest] == points["class"]) > 0.8
