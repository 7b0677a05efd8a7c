"""Reshaped inputs, embeddings, parameter counts and hints for users' models."""

from pathlib import Path

import pytest
import torch
from torch import nn

from amcbench import InputError, api
from amcbench.api import RunError
from amcbench.inference.check import check_model
from amcbench.inference.cost import count_cost
from amcbench.models.resolve import resolve_model

OPTIONS = {"recipe": "short", "epochs": 1, "timing": False, "figures": False}
RESHAPES = {
    "channels last": (lambda x: x.reshape(len(x), -1, 2), True),
    "scaled": (lambda x: (3 * x).view(len(x), 1, -1, 2), True),
    "in two steps": (lambda x: x.flatten(1).view(len(x), -1, 2), True),
    "patches": (lambda x: x.view(len(x), 8, 8), True),
    "flat": (lambda x: x.view(len(x), -1), False),
    "image": (lambda x: x.view(-1, 1, 2, 32), False),
    "patches of each row": (lambda x: x.view(len(x), 2, 4, 8), False),
    "rows in the batch": (lambda x: x.view(-1, 32).view(len(x), 2, 32), False),
    "transposed": (lambda x: x.transpose(1, 2).reshape(len(x), -1, 4), False),
}
SOURCE = """
import torch
from torch import nn

class Viewer(nn.Linear):
    def __init__(self, num_classes):
        super().__init__(2, num_classes)
    def forward(self, x):
        return super().forward(x.reshape(len(x), -1, 2)).mean(1)

class Prototypes(nn.Module):
    def __init__(self, num_classes):
        super().__init__()
        self.rnn = nn.GRU(2, 5, batch_first=True)
        self.centers = nn.Parameter(torch.randn(num_classes, 5))
    def embed(self, x):
        return self.rnn(x)[0].mean(1)
    def forward(self, x):
        return -(self.embed(x)[:, None] - self.centers).square().sum(2)

class Separate(Prototypes):
    def forward(self, x):
        return -(self.rnn(x)[0].mean(1)[:, None] - self.centers).square().sum(2)

def named_loss(logits, labels, gamma): ...
def unnamed_loss(z, y, weight):
    return z.softmax(1)
"""


@pytest.fixture
def source(workspace):
    Path("my.py").write_text(SOURCE)


@pytest.mark.parametrize(("reshape", "is_mixed"), RESHAPES.values(), ids=RESHAPES)
def test_reshape_is_reported_only_if_it_mixes_rows_and_time(reshape, is_mixed):
    class Net(nn.Linear):
        def __init__(self, num_classes):
            super().__init__(64, num_classes)

        def forward(self, x):
            return super().forward(reshape(x).flatten(1))

    findings = check_model(resolve_model(Net), 3, 32)
    problem = next(finding for finding in findings if finding.check == "layout").problem
    assert (":layout=NL2" in (problem or "")) == is_mixed


def test_run_asks_for_the_layout_of_a_reshaping_model(source):
    with pytest.raises(RunError, match="mixes I, Q and time"):
        api.run("my.py:Viewer", "tones.npz", **OPTIONS)
    rows = api.run("my.py:Viewer:layout=NL2,my.py:Viewer:layout=N2L", "tones.npz", **OPTIONS)
    assert len(rows) == 2


@pytest.mark.parametrize("name", ["my.py:Prototypes", "my.py:Separate"])
def test_embedding_is_the_models_own(source, name):
    model, frames = api.build(name, classes=3, length=32), torch.randn(4, 2, 32)
    assert torch.allclose(model.embed(frames), model.network.embed(frames.transpose(1, 2)))
    assert len(api.run(name, "tones.npz", method="supcon", per_cell=10, **OPTIONS)) == 1


def test_loss_of_logits_and_labels_is_told_the_signature(source):
    for method in "my.py:named_loss", "my.py:unnamed_loss":
        with pytest.raises((InputError, RunError), match=r"must take \(model, frames, labels\)"):
            api.run("nets.py:Small", "tones.npz", method=method, **OPTIONS)


@pytest.mark.parametrize("layer", [nn.Conv1d, nn.Conv2d])
def test_model_with_three_input_rows_is_told_to_add_a_preprocessor(layer):
    def build_network(num_classes):
        return nn.Sequential(layer(3, 8, 1), nn.Flatten(), nn.Linear(7, num_classes))

    problem = next(check_model(resolve_model(build_network), 3, 32)).problem
    assert "add a preprocessor" in problem
    assert "seq_len" not in problem


def test_parameters_count_frozen_weights_and_both_parts_of_complex_ones():
    class Net(nn.Module):
        def __init__(self, num_classes):
            super().__init__()
            self.frozen = nn.Linear(32, 5, dtype=torch.cfloat).requires_grad_(False)
            self.head = nn.Linear(5, num_classes, dtype=torch.cfloat)

        def forward(self, x):
            return self.head(self.frozen(torch.complex(x[:, 0], x[:, 1]))).abs()

    cost = count_cost(resolve_model(Net).build(32, 3))
    assert (cost.parameters, cost.trainable_parameters) == (2 * (33 * 5 + 6 * 3), 2 * 6 * 3)
