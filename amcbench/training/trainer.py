"""The training loop."""

import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, count
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace
from torch import nn

from amcbench.data.loader import Batches, BatchLoader, Mask
from amcbench.plugin.recipe import Recipe
from amcbench.records.record import Epoch
from amcbench.training.backends import select_backend
from amcbench.training.checkpoint import Checkpoint, EpochMetrics
from amcbench.training.objective import Objective, none_if_not_finite
from amcbench.training.recipes import count_leading_steps, get_last_epoch, get_learning_rates
from amcbench.utils.random_state import (
    get_random_state,
    preserve_random_state,
    seed_everything,
    set_random_state,
)

_REPORT_INTERVAL_SECONDS = 0.25


class Progress(Struct, frozen=True, kw_only=True):
    epoch: int
    """Counted from 1."""
    last_epoch: int
    is_open_ended: bool
    """Whether a lower validation loss would increase `last_epoch`."""
    fraction: float
    """The completed fraction of this epoch."""
    loss: float | None = None
    accuracy: float | None = None
    finished: Epoch | None = None


class TimeLimitError(Exception):
    """Raised at the deadline, after saving a checkpoint from which the same command resumes."""


@dataclass(frozen=True)
class TrainerOptions:
    """The options of a training that do not affect the run's key."""

    fast_step: bool = True
    deadline: float = math.inf
    """A Unix time."""
    tensorboard: bool = False

    @property
    def is_past_deadline(self) -> bool:
        return time.time() > self.deadline


class Trainer:
    """Trains one run. It owns its random state, so the steps of several runs can interleave."""

    def __init__(
        self,
        objective: Objective,
        recipe: Recipe,
        seed: int,
        training: BatchLoader,
        validation: BatchLoader,
        checkpoint_path: Path,
        report: Callable[[Progress], None] = lambda progress: None,
        augmentations: Sequence[nn.Module] = (),
        options: TrainerOptions = TrainerOptions(),
        high_snr_mask: Mask | None = None,
        num_restarts: int = 0,
    ) -> None:
        """Resume from `checkpoint_path` if it exists. A curriculum starts on `high_snr_mask`.

        Each restart of a run that did not converge divides the recipe's learning rate by 3.
        """
        recipe = replace(recipe, learning_rate=recipe.learning_rate / 3**num_restarts)
        self.objective, self.recipe, self.seed, self.options = objective, recipe, seed, options
        self.training, self.validation, self.high_snr_mask = training, validation, high_snr_mask
        self.report, self.device = report, training.device
        example = training.get_example_batch(recipe.batch_size)
        self.backend = select_backend(
            objective.train(), recipe, example, augmentations, options.fast_step
        )
        self.checkpoint = Checkpoint(checkpoint_path, self.backend, num_restarts)
        self.history = self.checkpoint.history
        self._random_state = get_random_state(self.device)
        self._current_epoch: Iterator[None] | None = None
        self._step_budget: float = 0

    def fit(self, max_steps: float = math.inf, blocking: bool = True) -> bool:
        """Train for up to `max_steps`. At the end, load the best epoch's weights and return True.

        Pre-training keeps the last epoch's. If `blocking` is False, return as soon as the GPU has
        steps to work on.
        """
        self._step_budget = max_steps
        with preserve_random_state(self.device):
            set_random_state(self._random_state, self.device)
            while len(self.history) < get_last_epoch(self.recipe, self.history):
                self._current_epoch = self._current_epoch or self.train_epoch()
                for _ in self._current_epoch:
                    if not self._step_budget or (self.backend.is_busy and not blocking):
                        self._random_state = get_random_state(self.device)
                        return False
                self._current_epoch = None
        if not self.objective.is_pretraining:
            self.checkpoint.restore_best()
        return True

    def train_epoch(self) -> Iterator[None]:
        """Train and validate the next epoch. Yield after each call to the backend."""
        recipe, backend = self.recipe, self.backend
        num_steps = math.ceil((len(self.training) - 1) / recipe.batch_size)
        schedule = get_learning_rates(recipe, self.history, num_steps)
        num_augmented = count_leading_steps(
            1 - (recipe.plain_share or 0), recipe, self.history, num_steps
        )
        num_augmented *= bool(backend.augmentations)
        epoch_seed = seed_everything(self.seed, len(self.history) + 1)
        self.objective.train()
        metrics, report_time = self.checkpoint.begin_epoch(), -math.inf
        for batches in _slice_batches(
            self._iter_batches(epoch_seed, num_steps), metrics.num_steps, num_steps
        ):
            while len(batches):
                start = metrics.num_steps
                is_augmented = start < num_augmented
                max_steps = min(backend.max_steps, self._step_budget)
                size = int(min(max_steps, num_augmented - start) if is_augmented else max_steps)
                chunk, batches = batches[:size], batches[size:]
                backend.train_steps(chunk, schedule[start : start + len(chunk)], is_augmented)
                metrics.num_steps += len(chunk)
                metrics.num_frames += chunk.indices.numel()
                self._step_budget -= len(chunk)
                yield
                backend.wait()
                if self.options.is_past_deadline:
                    self.checkpoint.save(metrics)
                    raise TimeLimitError
                if time.perf_counter() - report_time > _REPORT_INTERVAL_SECONDS:
                    self._report_progress(metrics)
                    report_time = time.perf_counter()
        self._finish_epoch(metrics, schedule[-1])

    def _iter_batches(self, seed: int, num_steps: int) -> Iterator[Batches]:
        """Yield the curriculum's batches of high-SNR frames, then a pass over all frames."""
        recipe, mask, shuffle = self.recipe, self.high_snr_mask, self.training.iter_shuffled
        # The mask is computed per class, so it would reveal the labels to pre-training.
        if (
            not self.objective.is_pretraining
            and mask is not None
            and mask.sum() > 1
            and not mask.all()
        ):
            passes = (shuffle(recipe.batch_size, seed ^ index, mask) for index in count(1))
            stop = count_leading_steps(recipe.curriculum or 0, recipe, self.history, num_steps)
            yield from _slice_batches(chain.from_iterable(passes), 0, stop)
        yield from shuffle(recipe.batch_size, seed)

    def _finish_epoch(self, metrics: EpochMetrics, learning_rate: float) -> None:
        loss, accuracy = self._read_metrics(metrics)
        validation = (
            None if self.objective.is_pretraining else self.backend.validate(self.validation)
        )
        epoch = Epoch(
            training_loss=loss,
            training_accuracy=accuracy,
            validation_loss=validation.cross_entropy if validation else None,
            selection_loss=validation.selection_loss if validation else loss,
            validation_accuracy=validation.accuracy if validation else None,
            learning_rate=learning_rate,
            precision=self.backend.config.precision,
            seconds=time.perf_counter() - metrics.start_time,
        )
        self.checkpoint.add_epoch(epoch)
        self._report_progress(metrics, epoch)

    def _read_metrics(self, metrics: EpochMetrics) -> tuple[float | None, float | None]:
        """Return the mean training loss if it is finite, and the accuracy if labels are used."""
        loss, accuracy = metrics.means
        return none_if_not_finite(loss), None if self.objective.is_pretraining else accuracy

    def _report_progress(self, metrics: EpochMetrics, finished: Epoch | None = None) -> None:
        # During an epoch, reading the totals would make the host wait for an accelerator.
        can_read = finished or self.device.type == "cpu"
        loss, accuracy = self._read_metrics(metrics) if can_read else (None, None)
        final_epoch = get_last_epoch(self.recipe, self.history)
        self.report(
            Progress(
                epoch=len(self.history) + (not finished),
                last_epoch=final_epoch,
                is_open_ended=final_epoch < self.recipe.epochs,
                fraction=1.0 if finished else metrics.num_frames / len(self.training),
                loss=loss,
                accuracy=accuracy,
                finished=finished,
            )
        )


def _slice_batches(groups: Iterable[Batches], start: int, stop: int) -> Iterator[Batches]:
    """Yield the batches from index `start` to before `stop`, counted across `groups`."""
    for batches in groups if stop else ():
        yield batches[max(start, 0) : stop]
        start, stop = start - len(batches), stop - len(batches)
        if stop <= 0:
            return
