from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy, normalize

from amcbench import InputError, Model, api
from amcbench.api import RunError
from amcbench.training.objective import Objective
from amcbench_recipes.losses import compute_mixup_loss, compute_supcon_loss
from toys import QUICK_ARGUMENTS

RUN = f"run --models nets.py:Small {QUICK_ARGUMENTS} --no-timing"
RUN_OPTIONS = {"recipe": "short", "epochs": 2, "timing": False, "figures": False}
METHODS_SOURCE = """
import torch
from torch import nn
from torch.nn.functional import cross_entropy

def mixup(net, x, y, weight=1):
    return weight * cross_entropy(net(x), y)

class Centres(nn.Module):
    def __init__(self, num_classes, embedding_size):
        super().__init__()
        self.centres = nn.Parameter(torch.zeros(num_classes, embedding_size))

    def forward(self, model, frames, labels):
        with open("centres.txt", "w") as file:
            file.write(str(self.centres.abs().sum().item()))
        pull = (model.embed(frames) - self.centres[labels]).square().mean()
        return cross_entropy(model(frames), labels) + pull

class Gain(nn.Module):
    def __init__(self):
        super().__init__()
        self.filter = nn.Conv1d(2, 2, 3, padding=1, bias=False)

    def forward(self, frames):
        return self.filter(frames)

class Distil(nn.Module):
    def __init__(self):
        super().__init__()
        from amcbench import api
        self.teacher = api.load("cumulants").requires_grad_(False)

    def forward(self, model, frames, labels):
        return cross_entropy(model(frames), self.teacher.eval()(frames).softmax(1))
"""


def test_methods_get_separate_rows_even_with_equal_names(amcbench):
    Path("my.py").write_text(METHODS_SOURCE)
    amcbench(f"{RUN} --method none,my.py:mixup,my.py:Centres,rotate+supcon:weight=0.1")
    rows = api.leaderboard(figures=False).set_index("model")
    suffixes = ["", "+mixup", "+Centres", "+rotate+supcon:weight=0.1"]
    assert set(rows.index) == {f"nets.py:Small{suffix}" for suffix in suffixes}
    assert rows["parameters"].nunique() == 1
    assert rows["accuracy"]["nets.py:Small+mixup"] == rows["accuracy"]["nets.py:Small"] > 0.6
    assert float(Path("centres.txt").read_text()) > 0

    amcbench(f"{RUN} --method mixup")
    assert {"nets.py:Small+mixup", "nets.py:Small+my.py:mixup"} < {
        *api.leaderboard(figures=False).model
    }
    amcbench("compare nets.py:Small+mixup nets.py:Small+my.py:mixup")
    Path("my.py").write_text(METHODS_SOURCE + "# a comment")
    assert "Skipping 1" in amcbench(f"{RUN} --method my.py:mixup").stderr
    Path("my.py").write_text(METHODS_SOURCE.replace("weight * ", "2 * weight * "))
    assert "Runs to train: 1" in amcbench(f"{RUN} --method my.py:mixup").stderr


def test_method_receives_only_raw_training_frames(workspace):
    received_frames = []

    def spy(model, frames, labels):
        received_frames.extend(frame.numpy().tobytes() for frame in frames.cpu())
        return cross_entropy(model(frames), labels)

    api.run("nets.py:Small:view=ap", "tones.npz", method=spy, **RUN_OPTIONS)
    iq = api.frames("tones.npz").iq
    assert set(received_frames) == {
        frame.tobytes() for frame in iq[api.split("tones.npz").training]
    }


ANNOTATED_SOURCE = """
from typing import TYPE_CHECKING
from torch import nn

if TYPE_CHECKING:
    from torch import Tensor

class Net(nn.Module):
    def __init__(self, classes: int, start: Tensor | None = None):
        super().__init__()
        self.dense = nn.Linear(64, classes)

    def forward(self, frames: Tensor) -> Tensor:
        return self.dense(frames.flatten(1))

def plain(model, frames: Tensor, labels: Tensor):
    return nn.functional.cross_entropy(model(frames), labels)
"""


def test_annotations_may_name_what_only_a_type_checker_imports(workspace):
    Path("my.py").write_text(ANNOTATED_SOURCE)
    rows = api.run("my.py:Net", "tones.npz", method="my.py:plain", **RUN_OPTIONS)
    assert rows[["model", "parameters"]].values.tolist() == [["my.py:Net+plain", 65 * 3]]


def test_trainable_preprocessor_is_trained_counted_and_loaded(amcbench):
    Path("my.py").write_text(METHODS_SOURCE)
    amcbench(RUN)
    for lr in "1e-9", "3e-3":
        amcbench(f"{RUN} --preprocess my.py:Gain --recipe short:lr={lr} --out {lr}")
    before, after = (api.load("nets.py:Small+Gain", out) for out in ("1e-9", "3e-3"))
    assert not torch.allclose(*(model.preprocessors[0].filter.weight for model in (before, after)))
    base_cost, cost = api.load("nets.py:Small").record.cost, after.record.cost
    assert (cost.parameters - base_cost.parameters, cost.macs - base_cost.macs) == (12, 12 * 32)


def test_run_key_includes_the_teacher_but_not_other_records(amcbench):
    Path("my.py").write_text(METHODS_SOURCE)
    amcbench(f"{RUN} --models cumulants")
    amcbench(f"{RUN} --method my.py:Distil")
    assert "Skipping 1" in amcbench(f"{RUN} --method my.py:Distil").stderr


def test_invalid_method_errors_state_the_fix(workspace):
    with pytest.raises(InputError, match="must take"):
        api.run("cumulants", "tones.npz", method=lambda a, b: a, **RUN_OPTIONS)
    with pytest.raises(InputError, match="must come last"):
        api.run("cumulants", "tones.npz", method="mixup+rotate", **RUN_OPTIONS)
    with pytest.raises(RunError, match="return the loss"):
        api.run("cumulants", "tones.npz", method=lambda model, x, y: model(x), **RUN_OPTIONS)


def linear():
    return nn.Sequential(nn.Flatten(), nn.Linear(8, 5), nn.Tanh(), nn.Linear(5, 3))


def compute_method_loss(method, network, frames, labels):
    objective = Objective(nn.Identity(), network, Model("m", linear))
    objective.method = lambda *batch: method(*batch)
    return objective.train()(frames, labels)[0]


def test_supcon_follows_its_formula_in_one_pass():
    torch.manual_seed(0)
    network, frames, labels = linear(), torch.randn(7, 2, 4), torch.tensor([0, 0, 0, 1, 1, 2, 0])
    z, terms, forward_calls = normalize(network[:3](frames)).detach().numpy(), [], []
    for i in range(7):
        others = [a for a in range(7) if a != i]
        denominator = sum(np.exp(z[i] @ z[a] / 0.1) for a in others)
        if positives := [p for p in others if labels[p] == labels[i]]:
            terms.append(
                -np.mean([np.log(np.exp(z[i] @ z[p] / 0.1) / denominator) for p in positives])
            )
    expected = cross_entropy(network(frames), labels).item() + 0.5 * np.mean(terms)
    network.register_forward_hook(lambda *_: forward_calls.append(1))
    assert compute_method_loss(
        compute_supcon_loss, network, frames, labels
    ).item() == pytest.approx(expected, rel=1e-4)
    assert len(forward_calls) == 1


def test_mixup_blends_labels_as_it_blends_frames():
    frames, blended = torch.eye(8).view(8, 2, 4), []
    network = nn.Sequential(nn.Flatten(), nn.Linear(8, 8))
    network.register_forward_pre_hook(lambda _, inputs: blended.append(inputs[0].flatten(1)))
    loss = compute_method_loss(
        lambda *batch: compute_mixup_loss(*batch, alpha=5), network, frames, torch.arange(8)
    )
    assert loss.item() == pytest.approx(cross_entropy(network[1](blended[0]), blended[0]).item())
    assert 0 < blended[0].max(dim=1).values.min() < 1
