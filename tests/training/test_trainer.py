import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from sklearn.metrics import accuracy_score, log_loss
from torch import nn

from amcbench import Model, api
from amcbench.data.sources import DataSource
from amcbench.data.split import split_dataset
from amcbench.inference.load import find_trained_rows
from amcbench.models.pipeline import Standardise
from amcbench.records.record import Epoch
from amcbench.records.store import Store
from amcbench.training.checkpoint import Checkpoint
from amcbench.training.recipes import get_last_epoch, get_learning_rates
from amcbench_recipes import RECIPES
from toys import QUICK_ARGUMENTS, make_tones, strip_timestamps


def make_history(losses):
    fields = {"training_accuracy": 0, "validation_accuracy": 0, "learning_rate": 0, "seconds": 0}
    return [Epoch(training_loss=1, validation_loss=x, selection_loss=x, **fields) for x in losses]


def make_optimizer():
    return torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1e-3)


@given(st.lists(st.sampled_from([1.0, 0.99995, 0.9, 0.8]), min_size=12, max_size=60))
def test_plateau_schedule_agrees_with_torch(losses):
    reference = torch.optim.lr_scheduler.ReduceLROnPlateau(
        make_optimizer(), factor=0.5, patience=9, threshold=1e-4, threshold_mode="abs", min_lr=1e-7
    )
    for loss in losses:
        reference.step(loss)
    assert get_learning_rates(RECIPES["paper"], make_history(losses), 1) == reference.get_last_lr()


@pytest.mark.filterwarnings("ignore:Detected call")
def test_one_cycle_agrees_with_torch():
    recipe, expected = RECIPES["short"], []
    reference = torch.optim.lr_scheduler.OneCycleLR(make_optimizer(), 3e-3, recipe.epochs * 200)
    for _ in range(recipe.epochs * 200):
        expected += reference.get_last_lr()
        reference.step()
    actual = [
        get_learning_rates(recipe, make_history([1] * num_epochs), 200)
        for num_epochs in range(recipe.epochs)
    ]
    assert np.allclose(np.ravel(actual), expected, rtol=0, atol=2e-5)


def test_paper_recipe_stops_fifty_epochs_after_the_best():
    assert get_last_epoch(RECIPES["paper"], make_history([3, 2, 1, 1, 2])) == 53


def test_standardization_matches_numpy_and_skips_a_constant_channel():
    frames = torch.randn(50, 3, 16) * torch.tensor([[0.006], [5], [0]]) + 2
    layer = Standardise((3, 16))
    layer.fit(frames.split(16))
    result = layer(frames).numpy()
    assert np.allclose(result.mean(axis=(0, 2)), 0, atol=1e-3)
    assert np.allclose(result.std(axis=(0, 2)), [1, 1, 0], atol=1e-3)


def test_saved_weights_reproduce_the_record(amcbench, workspace):
    amcbench(f"run --models nets.py:Small {QUICK_ARGUMENTS}")
    store, data, toy = (
        Store(workspace / "leaderboard"),
        DataSource("tones.npz").open(),
        make_tones(),
    )
    [record] = store.read_results().records
    split, pipeline = (
        split_dataset(data.index, "8:1:1"),
        find_trained_rows(store.root, "nets.py:Small").load_run(record).pipeline,
    )

    def predict(positions):
        subset = toy.select_frames(data.index.rows[positions])
        return subset.labels, pipeline(torch.from_numpy(subset.iq)).double().softmax(
            1
        ).detach().numpy()

    truth, probabilities = predict(split.test)
    assert np.array_equal(record.unpack_predictions(), probabilities.argmax(1))
    names = np.array(record.data.classes)[probabilities.argmax(1)]
    assert record.test.accuracy == accuracy_score(truth, names) > 0.6
    assert record.validation_loss == pytest.approx(log_loss(*predict(split.validation)), rel=1e-4)
    training = toy.iq[data.index.rows[split.training]]
    saved = load_file(store.get_weights_path(record.spec))["pipeline/standardise.deviation"]
    assert np.allclose(saved.ravel(), training.std(axis=(0, 2)), rtol=1e-5)


def test_best_epoch_is_tested_not_the_last(workspace, records):
    class Collapses(nn.Module):
        def __init__(self, classes):
            super().__init__()
            self.scale = nn.Parameter(torch.ones(1))
            self.register_buffer("frames_seen", torch.zeros(()))
            self.register_buffer("pitches", torch.tensor([0.2, 1.2, 2.2]))

        def forward(self, x):
            self.frames_seen += len(x) * self.training
            z = torch.complex(x[:, 0], x[:, 1])
            pitch = (z[:, 1:] * z[:, :-1].conj()).sum(1, keepdim=True).angle()
            sign = torch.where(self.frames_seen > 1000, 1, -1)
            return sign * self.scale * (pitch - self.pitches).abs()

    table = api.run(Collapses, "tones.npz", recipe="short", figures=False, timing=False)
    [record] = records()
    assert record["history"][-1]["validation_accuracy"] < 0.2
    assert record["best_epoch"] == 2
    assert table["accuracy"][0] > 0.9


def test_test_frames_are_seen_once_after_training(workspace, monkeypatch):
    batches = []

    def spy(network, inputs):
        batches.append((network.training, inputs[0].clone()))

    def build(shape, classes):
        network = nn.Sequential(nn.Flatten(), nn.Linear(64, classes))
        network.register_forward_pre_hook(spy)
        return network

    api.run(build, "tones.npz", epochs=2, precision="float32", figures=False, timing=False)
    data = DataSource("tones.npz").open()
    test = {
        frame.tobytes()
        for frame in make_tones().iq[data.index.rows[split_dataset(data.index, "8:1:1").test]]
    }
    num_test_frames = [
        sum(frame.cpu().numpy().tobytes() in test for frame in batch) for _, batch in batches
    ]
    last_training = max(index for index, (training, _) in enumerate(batches) if training)
    assert sum(num_test_frames) == len(test) == sum(num_test_frames[last_training + 1 :])


def test_seed_repeats_and_another_seed_differs(amcbench, records):
    for out in "a", "b":
        amcbench(f"run --models nets.py:Small {QUICK_ARGUMENTS} --seeds 2 --no-timing --out {out}")
    first, second = records("a")
    assert list(map(strip_timestamps, records("b"))) == [
        strip_timestamps(first),
        strip_timestamps(second),
    ]
    assert first["validation_loss"] != second["validation_loss"]


def test_chance_and_divergence_are_results_marked_as_not_converged(amcbench, records):
    amcbench(
        f"run --models nets.py:Deaf,nets.py:Explodes,nets.py:Small {QUICK_ARGUMENTS} --no-timing"
    )
    deaf, explodes, small = records()
    assert (deaf["converged"], explodes["converged"], small["converged"]) == (False, False, True)
    assert [epoch["training_loss"] for epoch in explodes["history"]] == [None]
    assert (deaf["restarts"], explodes["restarts"], small["restarts"]) == (2, 2, 0)


class Unstable(nn.Module):
    """Outputs NaN once `step_size` has moved by more than 0.02, as Adam's first step moves it."""

    def __init__(self, classes):
        super().__init__()
        self.step_size = nn.Parameter(torch.zeros(()))
        self.register_buffer("num_steps", torch.zeros(()))
        self.register_buffer("factor", torch.ones(()))
        self.register_buffer("pitches", torch.tensor([0.2, 1.2, 2.2]))

    def forward(self, x):
        with torch.no_grad():
            is_unstable = (self.num_steps == 1) & (self.step_size.abs() > 0.02)
            self.factor.masked_fill_(is_unstable & self.training, torch.nan)
            self.num_steps += self.training
        z = torch.complex(x[:, 0], x[:, 1])
        pitch = (z[:, 1:] * z[:, :-1].conj()).sum(1, keepdim=True).angle()
        return -self.factor * (1 + self.step_size) * (pitch - self.pitches).abs()


@pytest.mark.parametrize(("learning_rate", "restarts"), [(0.03, 1), (0.09, 2)])
def test_collapsed_run_restarts_at_a_third_of_the_learning_rate(
    workspace, records, monkeypatch, learning_rate, restarts
):
    def run(out, learning_rate):
        recipe = f"paper:epochs=2:batch=128:lr={learning_rate}"
        api.run(Unstable, "tones.npz", recipe=recipe, out=out, figures=False, timing=False)
        return records(out)[0]

    def interrupt_last_attempt(checkpoint, *args):
        save(checkpoint, *args)
        if checkpoint.history[0].training_loss is not None:
            raise KeyboardInterrupt

    save = Checkpoint.save
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Checkpoint, "save", interrupt_last_attempt)
        run("restarted", learning_rate)
    actual, expected = run("restarted", learning_rate), run("direct", 0.01)
    assert (actual["restarts"], actual["converged"], expected["restarts"]) == (restarts, True, 0)
    assert actual["spec"]["recipe"]["learning_rate"] == learning_rate
    assert actual["history"][0]["learning_rate"] == pytest.approx(0.01)
    assert actual["validation_loss"] == pytest.approx(expected["validation_loss"], rel=1e-6)
    page = (workspace / "restarted" / "README.md").read_text(encoding="utf-8")
    assert "1 (1 restarted)" in page
    assert f"seed 0 ÷ {3**restarts}" in page


class Collapsing(Unstable):
    """Is right for two epochs. Then its logits are constant, if `step_size` has moved far."""

    def forward(self, x):
        with torch.no_grad():
            self.num_steps += self.training
            is_collapsed = (self.num_steps > 2) & (self.step_size.abs() > 0.04)
            self.factor.masked_fill_(is_collapsed, 0)
        z = torch.complex(x[:, 0], x[:, 1])
        pitch = (z[:, 1:] * z[:, :-1].conj()).sum(1, keepdim=True).angle()
        return -self.factor * (1 + self.step_size) * (pitch - self.pitches).abs()


@pytest.mark.parametrize(("learning_rate", "restarts"), [(0.009, 0), (0.027, 1)])
def test_run_restarts_after_a_collapse_that_follows_a_good_epoch(
    workspace, records, learning_rate, restarts
):
    recipe = f"paper:epochs=4:batch=4096:lr={learning_rate}"
    api.run(Collapsing, "tones.npz", recipe=recipe, figures=False, timing=False)
    (record,) = records()
    assert record["restarts"] == restarts
    assert record["history"][-1]["validation_accuracy"] > 0.8


def test_extra_loss_selects_the_epoch_but_is_not_reported(workspace, records):
    model = Model(
        "regularised",
        lambda shape, classes: nn.Sequential(nn.Flatten(), nn.Linear(64, classes)),
        extra_loss=lambda network, inputs: (network(inputs), inputs.new_tensor(5.0)),
        cross_entropy_weight=0.1,
    )
    api.run(model, "tones.npz", epochs=1, figures=False, timing=False)
    [epoch] = records()[0]["history"]
    assert epoch["selection_loss"] == pytest.approx(0.1 * epoch["validation_loss"] + 5)


def test_slow_preprocessor_is_cached_and_gets_a_separate_row(amcbench, records):
    command = (
        f"run --models nets.py:Small {QUICK_ARGUMENTS} "
        "--preprocess svd_entropy:window=8 --no-timing --out"
    )
    first, second = amcbench(f"{command} a"), amcbench(f"{command} b")
    assert "Caching svd_entropy" in first.stderr
    assert "Caching" not in second.stderr
    assert strip_timestamps(records("a")[0]) == strip_timestamps(records("b")[0])
    assert records("a")[0]["model"]["label"] == "nets.py:Small+svd_entropy:window=8"
    assert records("a")[0]["test"]["accuracy"] > 0.6
