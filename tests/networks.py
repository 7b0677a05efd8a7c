"""Small networks, and backends and trainers around them."""

import numpy as np
import torch
from msgspec.structs import replace
from torch import nn

from amcbench import Model
from amcbench.data.loader import Batches, BatchLoader
from amcbench.training.backends import select_backend
from amcbench.training.objective import Objective
from amcbench.training.recipes import resolve_recipe
from amcbench.training.trainer import Trainer
from amcbench.utils.random_state import seed_everything


class Network(nn.Module):
    """Every overridden layer, around `middle`, which maps [batch, 48, 16] to the same shape."""

    def __init__(self, middle=None, dropout=0.0):
        super().__init__()
        self.stem = nn.Sequential(
            nn.Conv1d(2, 48, 3, padding=1, bias=False),
            nn.BatchNorm1d(48),
            nn.ReLU(inplace=True),
            nn.Dropout(dropout),
            nn.ZeroPad1d((2, 0)),
            nn.Conv1d(48, 48, 3),
        )
        self.middle = middle or (lambda network, x: x)
        self.gru = nn.GRU(48, 8, batch_first=True)
        self.head = nn.Linear(8, 3)
        self.unused = nn.Parameter(torch.ones(2))

    def forward(self, frames):
        x = self.middle(self, self.stem(frames))
        return self.head(self.gru(x.transpose(1, 2))[0].mean(1))


def make_batch(seed=0, size=16, device="cpu", length=16):
    generator = torch.Generator().manual_seed(seed)
    labels = torch.randint(3, (size,), generator=generator)
    frames = torch.randn(size, 2, length, generator=generator) + labels.view(-1, 1, 1) - 1
    return frames.to(device), labels.to(device)


def make_network(middle=None, dropout=0.0):
    torch.manual_seed(0)
    return Network(middle, dropout)


def make_objective(network):
    return Objective(nn.Identity(), network, Model("network", Network))


def make_backend(network, precision="float32", device="cpu"):
    recipe = replace(resolve_recipe("short"), precision=precision, clip_norm=0.5, adam_epsilon=1e-4)
    return select_backend(make_objective(network).to(device), recipe, make_batch(device=device))


def train_step(backend, frames, labels, learning_rate):
    """Return the batch's summed loss and its number of correct predictions."""
    indices = torch.arange(len(labels), device=labels.device)[None]
    backend.totals.zero_()
    backend.train_steps(Batches(frames, labels, indices, len(labels)), [learning_rate])
    backend.wait()
    return backend.totals.cpu().clone()


def make_trainer(path, network, recipe, seed=0, device="cpu", precision="float32", **options):
    """Return a trainer whose epochs have 7 full batches and a partial one."""
    frames, labels = (tensor.numpy() for tensor in make_batch(size=117))
    loader = BatchLoader(frames, np.arange(117), labels, torch.device(device))
    recipe = replace(resolve_recipe(f"{recipe}:batch=16:epochs=3"), precision=precision)
    seed_everything(seed, 0)
    objective = make_objective(network).to(device)
    mask = np.arange(117) % 3 > 0
    return Trainer(objective, recipe, seed, loader, loader, path, high_snr_mask=mask, **options)


def get_results(trainer):
    """Return the weights and the losses, for `assert_close`."""
    losses = [[epoch.training_loss, epoch.validation_loss] for epoch in trainer.history]
    return trainer.objective.state_dict() | {"losses": torch.tensor(losses, dtype=torch.float64)}
