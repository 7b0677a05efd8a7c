"""A user's project and results as commit f20e571 wrote them. Never regenerate these files."""

import importlib
import json
import shutil
import sys
from pathlib import Path

import pytest

from amcbench import api
from amcbench.records.store import Store

RECIPE = "short:batch=16:lr=0.02"
RUN = (
    f"run --dataset tones.npz --recipe {RECIPE} --epochs 3 --precision float32 --device cpu "
    "--threads 1 --out out --no-figures --no-timing"
)
METHODS = "methods.py:flip+methods.py:CenterLoss:weight=0.1"


@pytest.fixture(autouse=True)
def project(workspace):
    shutil.copytree(Path(__file__).with_name("f20e571"), workspace, dirs_exist_ok=True)


def read_run_files():
    patterns = "results/*.json", "checkpoints/*.safetensors"
    return {path: path.read_bytes() for pattern in patterns for path in Path("out").glob(pattern)}


def test_stored_files_are_all_readable():
    stored = Store(Path("out")).read_results()
    assert stored.read_errors == {}
    assert (len(stored.records), len(stored.timings), len(stored.evaluations)) == (7, 1, 1)
    table = api.leaderboard("out", figures=False).set_index("model")
    assert table["accuracy"].to_dict() == {
        "nets.py:Small": 8 / 12,
        "nets.py:Small+flip+CenterLoss:weight=0.1": 6 / 12,
        "nets.py:Small+Filter": 6 / 12,
        "nets.py:Small+init": 10 / 12,
    }


@pytest.mark.parametrize(
    ("arguments", "num_runs"),
    [
        ("--models nets.py:Small", 1),
        (f"--models nets.py:Small --method {METHODS}", 1),
        ("--models nets.py:Small --preprocess nets.py:Filter", 1),
        ("--models nets.py:Small:width=6 --tune weight_decay=0.0,0.1", 2),
        ("--init nets.py:Small --train-fraction 0.5", 1),
        ("--models nets.py:Small:width=5 --init pretrained.safetensors", 1),
    ],
)
def test_finished_run_is_skipped(amcbench, arguments, num_runs):
    before = read_run_files()
    assert f"Skipping {num_runs} of {num_runs}" in amcbench(f"{RUN} {arguments}").stderr
    assert read_run_files() == before


def test_finished_run_is_skipped_for_the_imported_class(workspace, monkeypatch):
    before = read_run_files()
    monkeypatch.syspath_prepend(workspace)
    options = {"recipe": RECIPE, "epochs": 3, "precision": "float32", "device": "cpu"}
    try:
        model = importlib.import_module("nets").Small
        api.run(model, "tones.npz", out="out", timing=False, figures=False, **options)
    finally:
        del sys.modules["nets"], sys.modules["layers"]
    assert read_run_files() == before


@pytest.mark.parametrize(
    ("row", "num_correct"),
    [
        ("nets.py:Small", 8),
        (f"nets.py:Small+{METHODS}", 6),
        ("nets.py:Small+nets.py:Filter", 6),
        ("nets.py:Small+init", 10),
    ],
)
def test_weights_reproduce_their_test_accuracy(row, num_correct):
    [result] = api.evaluate(row, "tones.npz", out="out", device="cpu").to_dict("records")
    assert (result["frames"], result["accuracy"]) == (12, pytest.approx(num_correct / 12))


def test_evaluation_is_reused_and_reproducible():
    options = {"dataset": "tones.npz", "out": "out", "impair": "gain", "device": "cpu"}
    [path] = Path("out/results/evaluations").iterdir()
    content = path.read_bytes()
    stored = api.evaluate("nets.py:Small", **options)
    assert (list(path.parent.iterdir()), path.read_bytes()) == ([path], content)
    recomputed = api.evaluate("nets.py:Small", force=True, **options)
    assert recomputed["accuracy"].tolist() == stored["accuracy"].tolist()


def test_run_stopped_within_an_epoch_resumes_to_the_uninterrupted_result(amcbench):
    """The checkpoint is from step 4 of 6 in epoch 2. The model and the method both use the RNG."""
    log = amcbench(f"{RUN} --models nets.py:Noisy --method methods.py:flip").stderr
    assert ("epoch 1/" in log, "epoch 2/" in log) == (False, True)
    expected = json.loads(Path("uninterrupted.json").read_text())
    actual = json.loads(Path(f"out/results/Noisy-{expected['key']}.json").read_text())
    for field in "training_loss", "validation_loss":
        assert [epoch[field] for epoch in actual["history"]] == pytest.approx(
            [epoch[field] for epoch in expected["history"]], rel=1e-5
        )
