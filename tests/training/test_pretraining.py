"""Methods that use no labels, --freeze, and the search of a method's options."""

import math
import pickle
import shlex
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from torch import nn

from amcbench import InputError, Method, Model, api
from amcbench.data.loader import BatchLoader
from amcbench.inference.verify import Outcome
from amcbench.leaderboard.run_options import format_run_command, get_run_options
from amcbench.leaderboard.tables import build_tables
from amcbench.models.weights import read_weights
from amcbench.records.store import Store
from amcbench.runs import retrain
from amcbench.runs.config import RunConfig
from amcbench.runs.plan import plan_jobs
from amcbench.training.methods import resolve_method
from amcbench.training.objective import Objective
from amcbench.training.recipes import resolve_recipe
from amcbench.training.snapshot import ModuleSnapshot
from amcbench.training.trainer import Trainer, TrainerOptions
from amcbench_recipes.augmentations import repeat_random_window
from amcbench_recipes.simclr import compute_nt_xent_loss
from manual import extract_code_blocks
from toys import QUICK_ARGUMENTS, make_tones

RUN = f"run --models nets.py:Small {QUICK_ARGUMENTS} --no-timing --epochs 2"
OPTIONS = {"recipe": "short", "epochs": 2, "timing": False, "figures": False}
CPU = torch.device("cpu")


def read_tables():
    return build_tables(Store(Path("leaderboard")).read_results())


def test_pretraining_weights_do_not_depend_on_labels(tmp_path):
    data = make_tones(per_cell=10)
    recipe = resolve_recipe("strong:batch=16:schedule=plateau:halve_after=1:stop_after=2")

    def pretrain(seed):
        generator = torch.Generator().manual_seed(seed)
        labels = torch.randint(3, (60,), generator=generator).numpy()
        loader = BatchLoader(data.iq, torch.arange(60).numpy(), labels, CPU)
        torch.manual_seed(0)
        network = nn.Sequential(nn.Flatten(), nn.Linear(64, 8), nn.Linear(8, 3))
        method = resolve_method("simclr").build(3, lambda: 8)
        model = Model("network", nn.Identity)
        objective = Objective(nn.Identity(), network, model, method=method, is_pretraining=True)
        arguments = objective, recipe, 0, loader, loader, tmp_path / str(seed)
        Trainer(*arguments, high_snr_mask=labels > 0).fit()
        return network.state_dict()

    torch.testing.assert_close(pretrain(1), pretrain(2), atol=0, rtol=0)


def test_pretraining_keeps_its_last_epoch_and_is_not_ranked(amcbench, records):
    received_labels, embeddings = [], []

    def compute_rising_loss(model, frames, labels):
        received_labels.append(labels)
        embeddings.append(model.network.layers[0].weight.detach().clone())
        return model.embed(frames).mean() + len(received_labels)

    method = Method("rising", compute_rising_loss, version="1", labels=False)
    recipe = "short:batch=500:schedule=constant:lr=0.1"
    table = api.run("nets.py:Small", "tones.npz", method=method, **OPTIONS | {"recipe": recipe})
    [record] = records()
    assert set(received_labels) == {None}
    assert record["history"][0]["selection_loss"] < record["history"][1]["selection_loss"]
    assert (record["best_epoch"], record["converged"], record["restarts"]) == (2, True, 0)
    assert {epoch["validation_accuracy"] for epoch in record["history"]} == {None}
    # The last call of the method is the checkpoint's, after the last step.
    assert torch.equal(api.load("nets.py:Small+rising").network.layers[0].weight, embeddings[-1])
    assert math.isnan(table.validation_accuracy.item())
    assert api.leaderboard(figures=False).empty
    pages = "".join(path.read_text() for path in Path("leaderboard").rglob("*.md"))
    assert "Pre-trained without labels" in pages
    assert "converge" not in pages
    error = amcbench("leaderboard --baseline nets.py:Small+rising", code=2).stderr
    assert "has no scores" in error


def test_pretraining_with_a_non_finite_loss_leaves_no_record(workspace, records):
    method = Method("nan", lambda model, frames: model(frames).sum() * math.nan, labels=False)
    with pytest.raises(api.RunError, match="not finite in epoch 1"):
        api.run("nets.py:Small", "tones.npz", method=method, **OPTIONS)
    assert not records()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"freeze": True}, "Give both"),
        ({"method": "simclr", "init": "w.pt", "freeze": True}, "cannot train the last layer"),
        ({"method": "simclr", "tune": "crop=0.5,1"}, "selects by validation accuracy"),
        ({"method": Method("m", lambda frames: frames, labels=False)}, r"take \(model, frames\)"),
        ({"method": "mixup", "tune": "alpah=1,2"}, "no method .* 'alpha'"),
        ({"method": "mixup:alpha=3", "tune": "alpha=1,2"}, "both set and tuned"),
        ({"method": "mixup", "tune": "alpha=1,high"}, "must be a number"),
    ],
)
def test_invalid_combination_is_refused_before_training(workspace, options, message):
    with pytest.raises(InputError, match=message):
        api.run("nets.py:Small", "tones.npz", **OPTIONS, **options)


def test_few_label_curve_runs_as_documented(amcbench, records):
    Path("few.toml").write_text(extract_code_blocks("experiments.md", "toml")[0])
    command = "run --config few.toml --models nets.py:Small --dataset tones.npz --no-figures"
    config = Path("few.toml").read_text().replace("sprint", "nets.py:Small")
    Path("few.toml").write_text(config.replace("0.01, 0.03, 0.1, 1", "0.5, 1"))
    amcbench(f"{command} --no-timing --epochs 1")
    rows = api.leaderboard(figures=False)
    labels = [f"nets.py:Small{suffix}" for suffix in ("", "+init", "+init:freeze=True")]
    assert sorted(zip(rows.model, rows.train_fraction, strict=True)) == [
        (label, fraction) for label in labels for fraction in (0.5, 1)
    ]
    assert "0 half done, 0 missing" in amcbench(f"{command} --epochs 1 --dry-run").stdout
    amcbench("plot data --to curve.csv")
    assert all(label in Path("curve.csv").read_text() for label in labels)

    def get_weights(label):
        return api.load(label, train_fraction=1).state_dict()

    initial = get_weights("nets.py:Small+simclr")
    for label, expected in (labels[2], {"head"}), (labels[1], {"head", "layers"}):
        weights = get_weights(label)
        changed = {key for key in initial if not torch.equal(initial[key], weights[key])}
        assert {key.split(".")[1] for key in changed} == expected

    tables = read_tables()
    [row] = (row for row in tables[0].rows if row.label == labels[2])
    repeat_command = format_run_command(get_run_options(tables[0], row, tables))
    assert "--freeze" in shlex.split(repeat_command)
    assert (
        "Skipping 1 of 1"
        in amcbench(" ".join(shlex.split(repeat_command)[1:]) + " --no-figures --no-timing").stderr
    )


def test_freeze_finds_the_last_layer_of_a_model_with_fixed_classes(workspace):
    def build_network():
        return nn.Sequential(nn.Conv1d(2, 3, 5), nn.Flatten(), nn.Linear(84, 3))

    initial = build_network().state_dict()
    torch.save(initial, "w.pt")
    api.run(build_network, "tones.npz", init="w.pt", freeze=True, **OPTIONS)
    [path] = Path("leaderboard/checkpoints").glob("*.safetensors")
    weights = read_weights(path)[0]
    changed = {key for key in initial if not torch.equal(initial[key], weights[f"network.{key}"])}
    assert changed == {"2.weight", "2.bias"}


def test_freeze_keeps_eval_mode_and_needs_no_recurrent_backward_pass():
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.gru, self.head = nn.GRU(2, 4, batch_first=True), nn.Linear(4, 3)

        def forward(self, frames):
            features = self.gru(frames.mT)[0][:, -1]
            observed.append((self.training, self.gru.training, features.requires_grad))
            return self.head(features)

    class SwitchesMode(nn.Module):
        def forward(self, model, frames, labels):
            return model(frames).sum() + model.train()(frames).sum()

    observed, network = [], Recurrent()
    objective = Objective(nn.Identity(), network, Model("m", Recurrent), method=SwitchesMode())
    objective.freeze_except(network.head.parameters())
    objective.train()(torch.randn(4, 2, 8), torch.zeros(4).long())[0].backward()
    assert observed == [(False, False, False)] * 2
    assert network.head.weight.grad.any()


def test_tune_searches_a_method_option(amcbench, monkeypatch):
    amcbench(f"{RUN} --method mixup:alpha=4")
    command = f"{RUN} --method none,mixup --tune alpha=0.2,4.0 --seeds 2"
    assert "Skipping 1 of 3" in amcbench(command).stderr
    [table] = (table for table in read_tables() if table.search)
    rows = {row.label: row for row in table.rows}
    assert set(rows) == {"nets.py:Small", "nets.py:Small+mixup"}
    assert [len(row.runs) for row in table.rows] == [2, 2]
    row = rows["nets.py:Small+mixup"]
    trials = {run.spec.methods[0].options["alpha"]: run for run in row.trials}
    assert trials[0.2].history[0].training_loss != trials[4].history[0].training_loss
    best = max(
        trials,
        key=lambda alpha: (trials[alpha].validation.accuracy, -trials[alpha].validation_loss),
    )
    assert {run.spec.methods[0].options["alpha"] for run in row.runs} == {best}
    assert "Runs to train" not in amcbench(command).stderr
    assert "nets.py:Small+mixup:alpha=4.0" in set(api.leaderboard(figures=False).model)

    def check_new_run(_, run):
        return Outcome("passed", f"alpha={run.spec.methods[0].options['alpha']}")

    monkeypatch.setattr(retrain, "compare_accuracy", check_new_run)
    command = f"verify nets.py:Small+mixup --dataset tones.npz --table {table.name} --retrain"
    assert f"alpha={best}" in amcbench(command).stdout


def test_tune_names_a_method_option_that_a_recipe_also_has(workspace):
    Path("my.py").write_text("def shrink(frames, *, decay):\n    return decay * frames\n")
    options = {"models": "nets.py:Small", "dataset": "tones.npz", "method": "my.py:shrink+rotate"}
    config = RunConfig.from_dict(options | {"tune": "shrink.decay=0.1,1:lr=1,2"})
    jobs = plan_jobs(config, Store(workspace / "out"), [CPU], TrainerOptions())
    assert {job.label for job in jobs} == {"nets.py:Small+my.py:shrink+rotate"}
    in_workers = [pickle.loads(job.serialize()).to_job() for job in jobs]
    values = {
        (job.methods[0].spec.options["decay"], job.spec.recipe.learning_rate) for job in in_workers
    }
    assert values == {(0.1, 1), (0.1, 2), (1, 1), (1, 2)}


def test_simclr_loss_matches_its_definition():
    projections = torch.randn(6, 4, generator=torch.Generator().manual_seed(0))

    def compute_affinity(i, j):
        return math.exp(torch.cosine_similarity(projections[i], projections[j], dim=0) / 0.3)

    losses = [
        -math.log(
            compute_affinity(i, (i + 3) % 6)
            / sum(compute_affinity(i, k) for k in range(6) if k != i)
        )
        for i in range(6)
    ]
    assert compute_nt_xent_loss(projections, 0.3).item() == pytest.approx(sum(losses) / 6, rel=1e-5)


@pytest.mark.parametrize(
    ("length", "fraction", "window_size"), [(128, 0.5, 64), (100, 0.01, 8), (5, 1, 5)]
)
def test_simclr_view_repeats_a_window_of_the_frame(length, fraction, window_size):
    views = repeat_random_window(torch.arange(length).float().expand(50, 2, length), fraction)
    assert torch.equal(
        views - views[..., :1], (torch.arange(length) % window_size).expand_as(views).float()
    )
    assert (len(views[:, 0, 0].unique()) > 1) == (window_size < length)


def test_simclr_step_needs_no_host_values(monkeypatch):
    """A meta tensor has no values to read, and leaves the CPU's generator unchanged."""
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())  # It refuses meta.
    network = nn.Sequential(nn.Flatten(), nn.Linear(64, 8), nn.Linear(8, 3))
    method = resolve_method("simclr").build(3, lambda: 8)
    objective = Objective(nn.Identity(), network, Model("m", nn.Identity), method=method).to("meta")
    batch = torch.empty(4, 2, 32, device="meta"), torch.empty(4, dtype=torch.long, device="meta")
    snapshot = ModuleSnapshot(objective)
    objective(*batch)[0].backward()
    assert not snapshot.has_host_changes(torch.device("meta"))
