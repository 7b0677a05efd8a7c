import json
import shlex
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from msgspec.structs import replace

from amcbench import api
from amcbench.cli import main
from amcbench.data.sources import DataSource
from amcbench.inference.verify import compare_predictions
from amcbench.leaderboard.tables import build_tables
from amcbench.models.weights import read_sections, write_sections
from amcbench.plugin.registry import get_registry
from amcbench.records.record import (
    Scores,
    compute_confusion_by_snr,
    compute_scores,
    pack_predictions,
)
from amcbench.records.store import Store, StoredResults
from amcbench.runs.retrain import compare_accuracy
from report.factory import make_record, make_seed_records

VERIFY = "verify net.py:Moments --dataset train.npz"
STORE = Store(Path("leaderboard"))
PLUGIN_SOURCE = """
from torch import nn
from amcbench import Model, hookimpl

def build(shape, num_classes):
    return nn.Sequential(nn.Flatten(), nn.Linear(shape[0] * shape[1], num_classes))

@hookimpl
def amcbench_models():
    return [Model("flat", build, version="1")]
"""


def replace_predictions(record, predicted):
    """Return a record that is consistent with `predicted`."""
    labels, snr_index = record.get_test_cells()
    counts = compute_confusion_by_snr(
        snr_index, labels, predicted, len(record.confusion), len(record.data.classes)
    )
    return replace(
        record,
        packed_predictions=pack_predictions(predicted),
        confusion=counts.tolist(),
        test=compute_scores(counts.sum(axis=0)),
    )


def edit_records(edit):
    for record in STORE.read_results().records:
        STORE.save_record(edit(record))


def read_model_page():
    [page] = Path("leaderboard/pages").glob("*/models/*.md")
    return page.read_text(encoding="utf-8")


def read_claims():
    return {path: path.read_bytes() for path in STORE.results_directory.glob("*.json")}


def test_verify_passes_an_honest_row_and_marks_its_page(amcbench, trained):
    assert "**Parameters and FLOPs:** not checked" in read_model_page()
    output = amcbench(VERIFY).stdout
    # BatchNorm1d(4) and Linear(4, classes).
    num_classes = len(STORE.read_results().records[0].data.classes)
    assert f"seed 1, cost: {8 + 5 * num_classes} parameters, {8 * num_classes} FLOPs" in output
    assert "4 checks passed, 0 failed" in output
    page = read_model_page()
    assert page.count(":** passed on") == 2
    assert "**Retraining with a new seed:** not checked" in page
    assert "only if you, or a maintainer whom you trust, ran `amcbench verify`" in page
    assert "consistency only" in amcbench("leaderboard --check").stdout
    marks = set(STORE.results_directory.glob("verifications/*"))
    amcbench(VERIFY)
    assert set(STORE.results_directory.glob("verifications/*")) == marks

    edit_records(lambda record: replace(record, cost=replace(record.cost, macs=1)))
    amcbench("leaderboard --no-figures")
    assert "passed" not in read_model_page()


def test_verify_fails_an_edited_record_that_check_accepts(amcbench, trained):
    def forge_record(record):
        predicted = np.roll(record.get_test_cells()[0], 1)
        return replace(
            replace_predictions(record, predicted), cost=replace(record.cost, parameters=100)
        )

    edit_records(forge_record)
    amcbench("leaderboard --no-figures")
    amcbench("leaderboard --check")
    claims = read_claims()
    rows = json.loads(amcbench(f"{VERIFY} --format json", code=1).stdout)
    assert [row["status"] for row in rows] == ["failed"] * 4
    assert rows[0]["detail"].startswith("parameters: 100 stored")
    assert read_claims() == claims
    assert read_model_page().count("FAILED") == 2
    for path in STORE.checkpoints_directory.glob("*.safetensors"):
        path.unlink()
    with pytest.raises(api.RunError, match="100 stored") as error:
        api.verify("net.py:Moments")
    assert list(error.value.table["status"]) == ["failed", "skipped"] * 2


def test_verify_fails_an_edited_validation_accuracy(amcbench, trained):
    edit_records(lambda record: replace(record, validation=Scores(0.1, 0.1, 0.1, 0.1)))
    assert "validation accuracy: 10.00% stored" in amcbench(VERIFY, code=1).stdout


def test_verify_fails_other_edited_values_and_clears_their_marks(amcbench, trained):
    def edit_record(record):
        return replace(
            record,
            cost=replace(record.cost, trainable_parameters=1),
            data=replace(record.data, duplicates=7),
            validation_loss=record.validation_loss * 0.9,
            unanswered=3,
            best_epoch=99,
        )

    amcbench(VERIFY)
    edit_records(edit_record)
    amcbench("leaderboard --no-figures")
    assert ":** passed" not in read_model_page()
    edit_records(
        lambda record: replace(record, validation=Scores(record.validation.accuracy, 0.1, 0.2, 0.3))
    )
    output = amcbench(VERIFY, code=1).stdout
    for expected in (
        *("trainable parameters: 1 stored", "validation loss:", "duplicate frames: 7 stored"),
        *("f1: 10.00% stored", "precision: 20.00% stored", "recall: 30.00% stored"),
        *("unanswered frames: 3 stored", "best epoch: 99 stored"),
    ):
        assert output.count(expected) == 2


def test_verify_fails_an_edited_data_origin_but_not_a_renamed_file(amcbench, trained):
    Path("copy.npz").write_bytes(Path("train.npz").read_bytes())
    output = amcbench("verify net.py:Moments --dataset copy.npz").stdout
    assert "named 'train.npz' in the record, 'copy.npz' here" in output
    edit_records(
        lambda record: replace(
            record, data=replace(record.data, name="rml10a", standing="verified")
        )
    )
    STORE.get_weights_path(STORE.read_results().records[0].spec).unlink()
    output = amcbench(f"{VERIFY} --retrain", code=1).stdout
    assert output.count("standing: 'verified' stored, 'user' here; data name: 'rml10a'") == 3


def test_verify_counts_the_trainable_parameters_of_a_frozen_row(amcbench, trained):
    options = {"recipe": "short", "epochs": 1, "timing": False, "figures": False}
    [row] = api.run(
        "net.py:Moments", "train.npz", init="net.py:Moments", freeze=True, **options
    ).model
    num_classes = len(STORE.read_results().records[0].data.classes)
    assert f"{5 * num_classes} trainable" in amcbench(f"verify {row} --dataset train.npz").stdout


SELF_FREEZING_SOURCE = """
from torch import nn
class Net(nn.Module):
    def __init__(self, num_classes):
        super().__init__()
        self.body, self.head = nn.Conv1d(2, 4, 3), nn.Linear(4, num_classes)
        self.num_steps = 0
    def forward(self, frames):
        self.num_steps += self.training
        if self.training and self.num_steps > 20:
            self.body.requires_grad_(False)
        return self.head(self.body(frames).relu().mean(2))
"""


def test_verify_passes_a_model_that_freezes_its_layers_during_training(amcbench, workspace):
    Path("freezing.py").write_text(SELF_FREEZING_SOURCE)
    options = {"recipe": "short:batch=8", "epochs": 2, "timing": False, "figures": False}
    [row] = api.run("freezing.py:Net", "tones.npz", **options).itertuples()
    assert row.trainable_parameters == row.parameters - 28
    output = amcbench("verify freezing.py:Net --dataset tones.npz").stdout
    assert "trainable parameters not checked" in output
    assert "2 checks passed, 0 failed" in output


def test_verify_fails_an_edited_trainable_count_of_a_shipped_model(amcbench, workspace):
    api.run("gru2_h64", "tones.npz", recipe="short", epochs=1, timing=False, figures=False)
    # The size of one bias vector of its GRU.
    edit_records(
        lambda record: replace(record, cost=replace(record.cost, trainable_parameters=192))
    )
    assert "trainable parameters: 192 stored" in amcbench("verify", code=1).stdout


def test_verify_fails_a_seed_that_is_excluded_as_not_converged(amcbench, trained):
    edit_records(lambda record: replace(record, converged=record.spec.seed == 0))
    output = amcbench(VERIFY, code=1).stdout
    assert "seed 1, predictions: converged: False stored, True measured" in output
    assert "3 checks passed, 1 failed" in output


def test_verify_stores_no_outcome_for_another_authors_code(amcbench, trained):
    Path("other").mkdir()
    Path("other/net.py").write_text(
        Path("net.py").read_text()
        + "\nclass Moments(Moments):\n"
        + "    def forward(self, x):\n        return -super().forward(x)\n"
    )
    output = amcbench("verify other/net.py:Moments --dataset train.npz --retrain", code=2).stdout
    assert output.count("differs from the record's") == 3
    assert not list(STORE.results_directory.glob("verifications/*"))


def test_verify_fails_a_record_that_omits_its_outside_weights(amcbench, trained):
    for path in STORE.checkpoints_directory.glob("*.safetensors"):
        sections, header = read_sections(path)
        write_sections(path, sections, header | {"outside": "True"})
    assert "omits that outside weights" in amcbench(VERIFY, code=1).stdout
    edit_records(lambda record: replace(record, outside_weights=True))
    amcbench(VERIFY)


def test_verify_names_what_it_cannot_check(amcbench, trained):
    assert "amcbench verify net.py:Moments" in amcbench("verify", code=2).stdout
    assert "2 runs were not checked" in amcbench("verify net.py:Moments").stdout
    assert "Give it with --dataset" in amcbench("verify net.py:Moments --retrain", code=2).stdout
    assert "matches --dataset" in amcbench("verify net.py:Moments --dataset tones.npz", 2).stderr
    assert "Did you mean" in amcbench("verify net.py:Moment", code=2).stderr
    (STORE.results_directory / "broken.json").write_text("{")
    assert "damaged" in amcbench("verify", code=1).stdout


class FixedLogits(torch.nn.Module):
    """Predicts class 0, with class 1 at `gap` below it."""

    def __init__(self, num_classes, gap):
        super().__init__()
        self.logits = torch.tensor([0.0, -gap] + [-9.0] * (num_classes - 2))

    def forward(self, frames):
        return self.logits.expand(len(frames), -1)


@pytest.mark.parametrize(
    ("gap", "flipped_classes", "expected"),
    [(1, [], "passed"), (1e-4, [0, 1], "passed"), (1, [0, 1], "failed"), (1e-4, [1], "failed")],
)
def test_predictions_may_differ_by_unbiased_rounding_only(trained, gap, flipped_classes, expected):
    record = STORE.read_results().records[0]
    num_classes = len(record.data.classes)
    predicted = np.isin(record.get_test_cells()[0], flipped_classes).astype(int)
    model = FixedLogits(num_classes, gap)
    record = replace(
        replace_predictions(record, predicted),
        validation=compute_scores(np.eye(num_classes, dtype=int)[[0] * num_classes]),
        validation_loss=-model.logits.log_softmax(0).mean().item(),
        converged=False,
    )
    data = DataSource("train.npz").open()
    assert compare_predictions(record, model, data, torch.device("cpu")).status == expected


@pytest.mark.parametrize(
    ("claims", "accuracy", "expected"),
    [
        # On 3,000 frames, 2 * sqrt(2 * 0.59 * 0.41 / 3000) is 2.54 points.
        ([0.6], 0.576, "passed"),
        ([0.6], 0.573, "failed"),
        ([1.0], 0.996, "passed"),
        ([0.6, 0.601], 0.594, "failed"),
        ([0.6, 0.601], 0.596, "passed"),
        ([0.59, 0.6, 0.61], 0.581, "passed"),
        ([0.59, 0.6, 0.61], 0.621, "failed"),
    ],
)
def test_retraining_tolerance_is_half_a_point_or_two_deviations(claims, accuracy, expected):
    records = make_seed_records("net", claims, frames_per_cell=250)
    [table] = build_tables(StoredResults(records))
    new_run = make_record("net", accuracy, seed=9, frames_per_cell=250)
    assert compare_accuracy(table.rows[0], new_run).status == expected


def test_retrain_tests_the_claim_without_replacing_it(amcbench, workspace):
    amcbench("run --models nets.py:Deaf --dataset tones.npz --recipe short --epochs 1 --no-figures")
    claims, command = read_claims(), "verify nets.py:Deaf --dataset tones.npz --retrain"
    assert (
        "test accuracy 33.33% with seed 1, 33.33% claimed, tolerance 17.21 points "
        "(two sampling standard deviations on 60 frames)"
    ) in amcbench(command).stdout
    assert read_claims() == claims
    assert len(list(STORE.checkpoints_directory.glob("*.safetensors"))) == 1
    next(STORE.checkpoints_directory.glob("*.safetensors")).unlink()
    edit_records(lambda record: replace_predictions(record, record.get_test_cells()[0]))
    assert "33.33% with seed 1, 100.00% claimed" in amcbench(command, code=1).stdout


def test_page_command_repeats_the_run(amcbench, workspace, records):
    Path("my methods.py").write_text("def flip(frames, gain=1.0):\n    return -gain * frames\n")
    api.run(
        "nets.py:Small", "tones.npz", preprocess="unit_rms", method="my methods.py:flip:gain=2",
        recipe="short:batch=32", epochs=1, tune="lr=0.01,0.02", split="6:2:2", per_cell=20,
        train_snr="10:10", classes="low,top", length=16, timing=False, figures=False,
    )  # fmt: skip
    [line] = [line for line in read_model_page().splitlines() if line.startswith("    amcbench")]
    arguments = [*shlex.split(line)[1:], "--out", "again", "--no-figures", "--no-timing"]
    result = CliRunner().invoke(main, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    assert [record["key"] for record in records("again")] == [record["key"] for record in records()]
    row = "nets.py:Small+unit_rms+my methods.py:flip:gain=2"
    try:
        checks = api.verify(row, "tones.npz", retrain=True)
    except api.RunError as error:
        checks = error.table
    assert list(checks["status"][:2]) == ["passed", "passed"]
    assert "claimed, tolerance" in checks["detail"][2]


def test_record_names_the_distribution_of_its_plugin(amcbench, workspace, records, monkeypatch):
    metadata = workspace / "site" / "my_nets-4.2.dist-info"
    metadata.mkdir(parents=True)
    (metadata / "METADATA").write_text("Name: my-nets\nVersion: 4.2\n")
    (metadata / "entry_points.txt").write_text("[amcbench]\nnets = my_nets\n")
    (workspace / "site" / "my_nets.py").write_text(PLUGIN_SOURCE)
    monkeypatch.syspath_prepend(workspace / "site")
    get_registry.cache_clear()
    try:
        api.run("flat", "tones.npz", recipe="short", epochs=1, timing=False, figures=False)
        assert "2 checks passed" in amcbench("verify --dataset tones.npz").stdout
    finally:
        get_registry.cache_clear()
        del sys.modules["my_nets"]
    assert records()[0]["plugins"]["my-nets"] == "4.2"
    assert "my-nets 4.2" in read_model_page()
