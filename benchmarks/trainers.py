"""The trainers that benchmarks.training compares. Each yields a function that runs one epoch.

Each imports its framework itself, so that no process holds both torch and TensorFlow.
"""

import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from amcbench.plugin.recipe import Precision

NUM_CLASSES, VALIDATION_BATCH_SIZE = 11, 400
RunEpoch = Callable[[], object]


@dataclass(frozen=True)
class Task:
    model: str
    recipe: str
    precision: "Precision"
    """Of amcbench. With float32, the plain script does not use TF32 either."""
    batch_size: int
    num_batches: int
    frame_length: int
    device: str
    threads: int

    @property
    def num_training(self) -> int:
        return self.batch_size * self.num_batches

    def generate_data(self, num_eighths: int = 9) -> tuple[NDArray[np.float32], NDArray[np.int64]]:
        """Return the training frames and then the others: a tone per class, in seeded noise."""
        shape = self.num_training * num_eighths // 8, 2, self.frame_length
        frames = np.random.default_rng(0).standard_normal(shape, dtype=np.float32)
        labels = np.arange(len(frames)) % NUM_CLASSES
        phases = np.outer(np.arange(NUM_CLASSES) / 4, np.arange(self.frame_length))
        frames += 3 * np.stack([np.cos(phases), np.sin(phases)], 1, dtype=np.float32)[labels]
        return 0.003 * frames, labels


@contextmanager
def train_with_amcbench(task: Task) -> Iterator[RunEpoch]:
    """Train with `Trainer`, whose epoch includes preprocessing, validation and checkpoints."""
    from msgspec.structs import replace

    from amcbench.data.loader import BatchLoader
    from amcbench.devices import configure_device, select_device
    from amcbench.models.resolve import resolve_model
    from amcbench.training.objective import Objective
    from amcbench.training.recipes import resolve_recipe
    from amcbench.training.trainer import Trainer
    from amcbench.utils.random_state import seed_everything

    device, model = select_device(task.device), resolve_model(task.model)
    recipe = replace(resolve_recipe(task.recipe, 100), precision=task.precision)
    frames, labels = task.generate_data()
    with configure_device(device, task.threads), tempfile.TemporaryDirectory() as directory:
        seed_everything(0, 0)
        pipeline = model.build(task.frame_length, NUM_CLASSES).to(device)
        has_dropout = recipe.dropout is not False
        objective = Objective(
            pipeline.preprocessors, pipeline.network, model.model, dropout=has_dropout
        )
        training, validation = (
            BatchLoader(frames, rows, labels[rows], device)
            for rows in np.split(np.arange(len(frames)), [task.num_training])
        )
        trainer = Trainer(objective, recipe, 0, training, validation, Path(directory, "checkpoint"))

        def run_epoch() -> None:
            """Finish an epoch with its validation, and take the first step of the next."""
            trainer.fit(task.num_batches)
            trainer.backend.wait()
            trainer.backend.totals.tolist()

        trainer.fit(1)
        yield run_epoch


def _build_network(task: Task) -> tuple[Any, Any, Any]:
    """Return the network on the device, and its preprocessed inputs and labels on the CPU."""
    import torch

    from amcbench.models.resolve import resolve_model

    torch.set_num_threads(task.threads)
    torch.manual_seed(0)
    pipeline = resolve_model(task.model).build(task.frame_length, NUM_CLASSES).to(task.device)
    frames, labels = map(torch.from_numpy, task.generate_data())
    with torch.no_grad():
        inputs = [pipeline.preprocessors(x.to(task.device)).cpu() for x in frames.split(2000)]
    return pipeline.network, torch.cat(inputs), labels


@contextmanager
def train_with_plain_script(task: Task) -> Iterator[RunEpoch]:
    """Train as a researcher's script does: with `DataLoader`, Adam and PyTorch's default flags."""
    import torch
    from torch.nn.functional import cross_entropy
    from torch.utils.data import DataLoader, TensorDataset

    network, inputs, labels = _build_network(task)
    optimizer, split = torch.optim.Adam(network.parameters(), 1e-3, eps=1e-7), task.num_training
    training = DataLoader(TensorDataset(inputs[:split], labels[:split]), task.batch_size, True)
    validation = DataLoader(TensorDataset(inputs[split:], labels[split:]), VALIDATION_BATCH_SIZE)

    def run_epoch() -> float:
        total_loss = 0.0
        network.train()
        for x, y in training:
            optimizer.zero_grad()
            loss = cross_entropy(network(x.to(task.device)), y.to(task.device))
            loss.backward()
            optimizer.step()
            total_loss += loss.item()
        network.eval()
        with torch.no_grad():
            for x, y in validation:
                total_loss += cross_entropy(network(x.to(task.device)), y.to(task.device)).item()
        return total_loss

    with torch.backends.cudnn.flags(enabled=True, allow_tf32=task.precision != "float32"):
        yield run_epoch


@contextmanager
def train_with_tuned_script(task: Task, compiled: bool = False) -> Iterator[RunEpoch]:
    """Train with the data on the GPU, autocast, TF32, fused Adam and `cudnn.benchmark`."""
    import torch
    from torch.nn.functional import cross_entropy

    network, inputs, labels = _build_network(task)
    inputs, labels, split = inputs.to(task.device), labels.to(task.device), task.num_training
    optimizer = torch.optim.Adam(network.parameters(), 1e-3, eps=1e-7, fused=True)
    forward = torch.compile(network, mode="reduce-overhead") if compiled else network

    def compute_loss(indices: Any) -> Any:
        with torch.autocast(inputs.device.type, torch.bfloat16):
            return cross_entropy(forward(inputs[indices]), labels[indices])

    def run_epoch() -> float:
        total_loss = inputs.new_zeros(())
        network.train()
        for indices in torch.randperm(split, device=task.device).split(task.batch_size):
            optimizer.zero_grad()
            (loss := compute_loss(indices)).backward()
            optimizer.step()
            total_loss += loss.detach()
        network.eval()
        with torch.no_grad():
            for start in range(split, len(inputs), VALIDATION_BATCH_SIZE):
                total_loss += compute_loss(slice(start, start + VALIDATION_BATCH_SIZE))
        return total_loss.item()

    torch.set_float32_matmul_precision("high")
    with torch.backends.cudnn.flags(enabled=True, benchmark=True):
        yield run_epoch
    torch.set_float32_matmul_precision("highest")


@contextmanager
def train_with_compiled_script(task: Task) -> Iterator[RunEpoch]:
    """Train as the tuned script does, under `torch.compile` with CUDA graphs."""
    with train_with_tuned_script(task, compiled=True) as run_epoch:
        yield run_epoch


@contextmanager
def train_with_keras(task: Task) -> Iterator[RunEpoch]:
    """Train with `Model.fit` and Keras's defaults, on TensorFlow."""
    os.environ |= {"KERAS_BACKEND": "tensorflow", "TF_CPP_MIN_LOG_LEVEL": "3"}
    import keras
    import tensorflow as tf

    from benchmarks import keras_models

    tf.config.threading.set_intra_op_parallelism_threads(task.threads)
    tf.config.threading.set_inter_op_parallelism_threads(task.threads)
    if task.device == "cpu":
        tf.config.set_visible_devices([], "GPU")
    elif not tf.config.list_physical_devices("GPU"):
        raise RuntimeError("TensorFlow finds no GPU.")
    keras.utils.set_random_seed(0)
    (frames, labels), split = task.generate_data(), task.num_training
    model = keras_models.build_keras_model(task.model, frames.shape[1:], NUM_CLASSES)
    model.compile(
        keras.optimizers.Adam(1e-3), keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    )
    training, validation = (frames[:split], labels[:split]), (frames[split:], labels[split:])
    yield lambda: model.fit(*training, task.batch_size, verbose=0, validation_data=validation)
