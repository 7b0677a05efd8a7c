import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from amcbench import Model, api
from amcbench.records.store import Store
from amcbench.training.backends.eager import PLAIN_FLOAT32, BackendConfig, forward_backward
from amcbench.training.backends.parity import flatten_gradients
from amcbench.training.no_dropout import NoDropout
from amcbench.training.objective import Objective
from amcbench.training.recipes import resolve_recipe
from amcbench_baselines.cgdnet import GaussianDropout
from toys import make_tones


class AllDropoutTypes(nn.Module):
    def __init__(self, probability):
        super().__init__()
        self.probability, self.norm = probability, nn.BatchNorm1d(2)
        self.layers = nn.Sequential(
            nn.Dropout(probability), nn.Dropout1d(probability), nn.AlphaDropout(probability)
        )
        self.custom_dropout = GaussianDropout() if probability else nn.Identity()
        self.lstm = nn.LSTM(8, 8, 2, dropout=probability, batch_first=True)
        self.gru = nn.GRU(8, 8, 2, dropout=probability, batch_first=True)
        self.encoder = nn.TransformerEncoderLayer(8, 2, 8, probability, batch_first=True)

    def forward(self, x):
        x = self.encoder(self.gru(self.lstm(self.custom_dropout(self.layers(self.norm(x))))[0])[0])
        x = functional.scaled_dot_product_attention(x, x, x, dropout_p=self.probability, scale=0.5)
        return functional.dropout(x, self.probability, self.training).flatten(1)


@pytest.mark.parametrize("use_overrides", [False, True])
def test_no_dropout_gradients_match_a_network_built_without_dropout(use_overrides):
    def compute_gradient(probability, dropout):
        torch.manual_seed(0)
        network, frames = AllDropoutTypes(probability), torch.randn(6, 2, 8)
        objective = Objective(nn.Identity(), network, Model("m", AllDropoutTypes), dropout=dropout)
        config = BackendConfig("float32") if use_overrides else PLAIN_FLOAT32
        forward_backward(objective.train(), config, frames, torch.arange(6))
        assert network.norm.num_batches_tracked == 1
        assert network.layers[0].p == network.lstm.dropout == probability
        return flatten_gradients(objective)

    assert torch.allclose(compute_gradient(0.5, False), compute_gradient(0.0, True), atol=1e-6)
    assert not torch.allclose(compute_gradient(0.5, True), compute_gradient(0.0, True), atol=1e-3)


@pytest.mark.parametrize("probability", [0.5, 1, torch.tensor(0.5), np.float32(0.5)])
@pytest.mark.parametrize(
    "function_name", ["dropout", "dropout1d", "alpha_dropout", "feature_alpha_dropout"]
)
def test_no_dropout_disables_functional_dropout_for_any_probability_type(
    function_name, probability
):
    ones = torch.ones(4, 8, 8)
    with NoDropout():
        assert getattr(functional, function_name)(ones, probability, training=True).equal(ones)
        assert torch.dropout(input=ones, p=0.5, train=True).equal(ones)


class ActivationCheckpointed(AllDropoutTypes):
    def __init__(self, probability, reentrant):
        super().__init__(probability)
        self.norm, self.first, self.reentrant = nn.Identity(), nn.Linear(8, 8), reentrant

    def forward(self, x):
        return checkpoint(super().forward, self.first(x), use_reentrant=self.reentrant)


@pytest.mark.parametrize(
    ("use_overrides", "reentrant"), [(False, False), (False, True), (True, True)]
)
def test_no_dropout_applies_to_checkpointed_activations(use_overrides, reentrant):
    def compute_gradient(probability, dropout):
        torch.manual_seed(0)
        network, frames = ActivationCheckpointed(probability, reentrant), torch.randn(6, 2, 8)
        objective = Objective(nn.Identity(), network, Model("m", AllDropoutTypes), dropout=dropout)
        config = BackendConfig("float32") if use_overrides else PLAIN_FLOAT32
        forward_backward(objective.train(), config, frames, torch.arange(6))
        return flatten_gradients(objective)

    assert torch.allclose(compute_gradient(0.5, False), compute_gradient(0.0, True), atol=1e-6)


def build_dense(num_classes, dropout=0.5):
    return nn.Sequential(nn.Flatten(), nn.Dropout(dropout), nn.Linear(64, num_classes))


def test_strong_recipe_disables_dropout_and_reports_it(tmp_path, capsys):
    make_tones(20).save(data := tmp_path / "tones.npz")

    def train_model(model, recipe):
        """Return the first epoch's loss, and whether the page reports that dropout was off."""
        out = tmp_path / str(len(list(tmp_path.iterdir())))
        api.run(model, data, recipe=recipe, epochs=1, out=out, timing=False, figures=False)
        [record] = Store(out).read_results().records
        return record.history[0].training_loss, "dropout off" in (out / "README.md").read_text()

    loss_without_dropout, is_reported = train_model(build_dense, "strong")
    assert is_reported
    loaded = api.load(build_dense, out=tmp_path / "1")
    assert [layer.p for layer in loaded.modules() if isinstance(layer, nn.Dropout)] == [0.5]
    assert train_model(
        Model("none", lambda shape, num_classes: build_dense(num_classes, 0.0)),
        "strong:dropout=true",
    ) == (
        loss_without_dropout,
        False,
    )
    assert train_model(build_dense, "strong:dropout=true")[0] != loss_without_dropout
    assert "switches dropout off" not in capsys.readouterr().err
    train_model(f"{__file__}:build_dense:dropout=0.1", "strong")
    assert "strong:dropout=true" in capsys.readouterr().err


def test_dropout_true_keeps_the_default_recipe_key():
    assert resolve_recipe("short:dropout=true") == resolve_recipe("short")
    assert resolve_recipe("strong:dropout=true").dropout is None
