"""A table's row: one model's runs, and the statistics derived from them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np

from amcbench.leaderboard.components import RecordedComponent
from amcbench.leaderboard.statistics import (
    CorrectMask,
    MeanStd,
    compute_accuracy_interval,
    compute_mean_std,
)
from amcbench.records.record import Cost, Hardware, ModelInfo, Record, Timing, compute_scores
from amcbench.utils.array_types import IntArray
from amcbench.utils.errors import InputError
from amcbench.utils.logging import sanitize_text

ScoreName = Literal["accuracy", "f1", "precision", "recall"]
SCORE_NAMES: tuple[ScoreName, ...] = ("accuracy", "f1", "precision", "recall")
TimingName = Literal["prediction", "latency", "preprocessing"]
OUTSIDE_WEIGHTS_MARK = "‡"


@dataclass(frozen=True, eq=False)
class Row:
    """One model's runs: one for each seed, all with the same code and precision."""

    label: str
    """The model's label, with `@precision` if it was trained in more than one."""
    model: ModelInfo
    runs: tuple[Record, ...]
    components: tuple[RecordedComponent, ...]
    """The model, then each component that follows a plus sign in the label."""
    trials: tuple[Record, ...]
    """With --tune, seed 0 of every trial, best first."""
    timings: dict[Hardware, list[Timing]]
    rank: int | None = None
    """The 1-based rank in the full table, or None for a variant or pre-training."""
    alias: str = ""
    """The display name from --names."""

    @property
    def is_pretraining(self) -> bool:
        return bool(self.runs[0].spec.pretraining)

    @property
    def is_ranked(self) -> bool:
        return not (self.model.changed_options or self.is_pretraining)

    def require_scores(self) -> None:
        if self.is_pretraining:
            label = sanitize_text(self.label)
            raise InputError(
                f"{label} was trained without labels, so it has no scores. "
                f"Train a classifier from it with --init {label}."
            )

    @property
    def num_converged(self) -> int:
        return sum(run.converged for run in self.runs)

    @cached_property
    def scored_runs(self) -> tuple[Record, ...]:
        """The converged runs, or all runs if none converged."""
        return tuple(run for run in self.runs if run.converged) or self.runs

    @property
    def has_outside_weights(self) -> bool:
        """Whether weights whose training data is unknown entered a run."""
        return any(
            run.outside_weights or (run.spec.init and run.spec.init.outside) for run in self.runs
        )

    @property
    def marked_label(self) -> str:
        return self.label + OUTSIDE_WEIGHTS_MARK * self.has_outside_weights

    @property
    def name(self) -> str:
        """The display name in tables and figures."""
        return (self.alias or self.label) + OUTSIDE_WEIGHTS_MARK * self.has_outside_weights

    @property
    def cost(self) -> Cost:
        return self.runs[0].cost

    @cached_property
    def precisions(self) -> list[str]:
        """The precisions used in training: float32 if the model failed its bfloat16 check."""
        used = {epoch.precision for run in self.runs for epoch in run.history}
        return sorted(used or {self.runs[0].spec.recipe.precision})

    def get_test_score(self, score: ScoreName, snr_indices: Sequence[int] = ()) -> MeanStd:
        """Return `score` over seeds, on the test frames at `snr_indices` or else on all."""
        by_seed = (
            map(compute_scores, self.confusion_counts_by_seed[:, list(snr_indices)].sum(axis=1))
            if snr_indices
            else (run.test for run in self.scored_runs)
        )
        return compute_mean_std(getattr(scores, score) for scores in by_seed)

    def get_validation_score(self, score: ScoreName) -> MeanStd:
        return compute_mean_std(getattr(run.validation, score) for run in self.scored_runs)

    @property
    def validation_loss(self) -> float | None:
        losses = [
            run.validation_loss for run in self.scored_runs if run.validation_loss is not None
        ]
        return compute_mean_std(losses).mean if losses else None

    @cached_property
    def accuracy_interval(self) -> tuple[float, float]:
        return self.get_accuracy_interval(range(len(self.runs[0].confusion)))

    def get_accuracy_interval(self, snr_indices: Sequence[int]) -> tuple[float, float]:
        return compute_accuracy_interval(*self._get_seed_accuracies(snr_indices))

    @cached_property
    def confusion_counts_by_seed(self) -> IntArray:
        """Test counts by [seed, SNR, true class, predicted class]."""
        return np.stack([run.get_confusion_counts() for run in self.scored_runs])

    def get_accuracy_by_snr(self) -> list[float | None]:
        return [self.get_pooled_accuracy([index]) for index in range(len(self.runs[0].confusion))]

    def get_accuracy_by_class(self) -> list[float | None]:
        matrix = self.confusion_counts_by_seed.sum(axis=(0, 1)).tolist()
        return [row[label] / sum(row) if any(row) else None for label, row in enumerate(matrix)]

    def get_pooled_accuracy(self, snr_indices: Sequence[int]) -> float | None:
        matrix = self.confusion_counts_by_seed[:, list(snr_indices)].sum(axis=(0, 1))
        return int(matrix.trace()) / int(matrix.sum()) if matrix.any() else None

    def get_accuracy(self, snr_indices: Sequence[int]) -> MeanStd | None:
        """Return the accuracy over seeds at `snr_indices`, or None if they have no test frames."""
        accuracies, _ = self._get_seed_accuracies(snr_indices)
        return compute_mean_std(accuracies) if accuracies else None

    def _get_seed_accuracies(self, snr_indices: Sequence[int]) -> tuple[list[float], int]:
        """Return each seed's accuracy at `snr_indices`, if any, and the number of test frames."""
        counts = self.confusion_counts_by_seed[:, list(snr_indices)].sum(axis=1)
        num_frames = int(counts[0].sum())
        accuracies = (counts.trace(axis1=1, axis2=2) / num_frames).tolist() if num_frames else []
        return accuracies, num_frames

    def get_peak_accuracy(self) -> MeanStd:
        """Return the accuracy at the SNR where its mean over seeds is highest."""
        by_snr = (self.get_accuracy([index]) for index in range(len(self.runs[0].confusion)))
        return max(filter(None, by_snr), key=lambda accuracy: accuracy.mean)

    def get_correct_mask(self) -> CorrectMask:
        class_sizes = self.confusion_counts_by_seed[0].sum(axis=(0, 2))
        labels = np.repeat(np.arange(len(class_sizes), dtype=np.uint16), class_sizes)
        return np.stack([run.unpack_predictions() == labels for run in self.scored_runs])

    def get_time_ms(self, device: Hardware | None, name: TimingName) -> float | None:
        """Return the mean over the seeds timed on `device`, or None if there are none."""
        return compute_mean_time_ms(self.timings[device], name) if device in self.timings else None


def compute_mean_time_ms(timings: Sequence[Timing], name: TimingName) -> float | None:
    """Average the time `name` over `timings`. Return None if one lacks it, as latency may."""
    times = [getattr(timing, f"{name}_ms") for timing in timings]
    return None if None in times else compute_mean_std(times).mean
