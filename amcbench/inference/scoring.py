"""Select the frames on which a trained model may be evaluated, and score its predictions."""

import re
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime

import numpy as np
import torch
from msgspec.structs import astuple
from torch import Tensor

from amcbench.data.arrays import CHUNK_BYTES, get_frame_bytes, read_rows
from amcbench.data.dataset import LoadedDataset, sample_evenly, sample_frames
from amcbench.data.lineage import CAPTURE_HINT
from amcbench.data.loader import split_into_batches
from amcbench.data.split import restore_split
from amcbench.data.statistics import measure_scaling
from amcbench.devices import get_hardware, get_library_versions
from amcbench.inference.load import LoadedRun
from amcbench.inference.rebuild import restore_data_and_split
from amcbench.leaderboard.row import OUTSIDE_WEIGHTS_MARK
from amcbench.records.record import (
    Evaluation,
    EvaluationSpec,
    Record,
    Scores,
    compute_confusion_by_snr,
    compute_scores,
    hash_predictions,
)
from amcbench.training.objective import EVALUATION_BATCH_SIZE, has_non_finite_logits
from amcbench.utils.array_types import IntArray
from amcbench.utils.errors import InputError

NON_FINITE_LABEL = "not finite"


class EvaluationData:
    def __init__(self, data: LoadedDataset, loaded_run: LoadedRun, max_frames: int | None) -> None:
        self.data, self.loaded_run, self.model_metadata = (
            data,
            loaded_run,
            loaded_run.metadata.model_metadata,
        )
        self._is_training_data = data.identity == loaded_run.record.spec.data
        self.max_frames = max_frames
        self.adaptations: list[str] = []
        if not (
            self._is_training_data or loaded_run.metadata.lineage.is_verifiable(data.frame_length)
        ):
            self.adaptations.append(
                f"{OUTSIDE_WEIGHTS_MARK} Its outside weights may have seen these frames."
            )
        self._check_length()
        matches = self._match_classes()
        index, classes = data.index, self.model_metadata.classes
        self.excluded_classes = tuple(name for name in index.classes if name not in matches)
        self.absent_classes = tuple(name for name in classes if name not in matches.values())
        class_indices = [
            classes.index(matches[name]) if name in matches else -1 for name in index.classes
        ]
        labels = np.array(class_indices)[index.labels]
        self.indices, self.num_seen = self._select_unseen_frames(
            np.flatnonzero(labels >= 0), max_frames
        )
        self.labels = labels[self.indices]
        """Indices into the model's classes."""
        self._gain = self._find_gain()

    def iter_batches(self, device: torch.device) -> Iterator[Tensor]:
        for chunk in map(self._scale_frames, self._iter_chunks(self.indices)):
            yield from split_into_batches(chunk.to(device), EVALUATION_BATCH_SIZE)

    def read_frames(self, indices: IntArray) -> Tensor:
        return torch.cat(list(map(self._scale_frames, self._iter_chunks(indices))))

    def select_unknown_frames(self, max_frames: int | None) -> IntArray:
        """Return the indices of the unseen test frames of classes that the model lacks."""
        index, spec = self.data.index, self.loaded_run.record.spec
        if not self.excluded_classes:
            raise InputError(
                f"The model has every class of {self.data.label}, so none is unknown. Train it "
                "with --classes, or give a --dataset with other classes."
            )
        is_unknown = np.isin(index.classes, self.excluded_classes)[index.labels]
        if not self._is_training_data:
            return self._select_unseen_frames(np.flatnonzero(is_unknown), max_frames)[0]
        test_indices = restore_split(index, spec.split, spec.per_cell, spec.grouping).test
        return sample_evenly(
            test_indices[is_unknown[test_indices]], max_frames or len(test_indices)
        )

    def _scale_frames(self, frames: Tensor) -> Tensor:
        scaling = self.model_metadata.scaling
        return frames if self._is_training_data else scaling.apply(frames, self._gain)

    def _iter_chunks(self, indices: IntArray) -> Iterator[Tensor]:
        rows = self.data.index.rows[indices]
        chunk_size = EVALUATION_BATCH_SIZE * (
            CHUNK_BYTES // (EVALUATION_BATCH_SIZE * get_frame_bytes(self.data.iq)) + 1
        )
        for chunk_rows in np.split(rows, range(chunk_size, len(rows) - 1, chunk_size)):
            frames = read_rows(self.data.iq, chunk_rows)
            yield torch.from_numpy(frames[..., : self.model_metadata.frame_length]).contiguous()

    def _check_length(self) -> None:
        actual, expected = self.data.frame_length, self.model_metadata.frame_length
        if actual < expected:
            raise InputError(
                f"{self.loaded_run.record.model.label} takes frames of {expected:,} samples, and "
                f"those of {self.data.label} have only {actual:,}. Train it on frames of that "
                "length."
            )
        if actual > expected:
            self.adaptations.append(
                f"The first {expected:,} of each frame's {actual:,} samples were used."
            )

    def _match_classes(self) -> dict[str, str]:
        data_classes, model_classes = self.data.index.classes, self.model_metadata.classes
        if matches := match_classes(data_classes, model_classes):
            return matches
        raise InputError(
            f"{self.data.label} ({', '.join(data_classes[:30])}) shares no class name with "
            f"{self.loaded_run.record.model.label} ({', '.join(model_classes[:30])}). "
            "Rename its classes."
        )

    def _select_unseen_frames(
        self, indices: IntArray, max_frames: int | None
    ) -> tuple[IntArray, int]:
        """Return the indices to evaluate, and the count of excluded frames seen in training."""
        if self._is_training_data:
            test_indices = restore_data_and_split(self.data, self.loaded_run.record.spec)[1].test
            return sample_evenly(test_indices, max_frames or len(test_indices)), 0
        is_seen = self.loaded_run.metadata.lineage.get_seen_mask(self.data, indices)
        if is_seen.all():
            raise InputError(
                f"{self.loaded_run.record.model.label} trained or validated on every frame of "
                f"{self.data.label} that it could be scored on, or on its capture or samples. Give "
                f"frames that are new to it. {CAPTURE_HINT * self.data.index.has_captures}".rstrip()
            )
        return sample_evenly(indices[~is_seen], max_frames or len(is_seen)), int(is_seen.sum())

    def _find_gain(self) -> float:
        if self._is_training_data:
            return 1.0
        scaling = self.model_metadata.scaling
        sample = torch.from_numpy(sample_frames(self.data, self.indices))
        sample = sample[..., : self.model_metadata.frame_length]
        gain = scaling.compute_gain(sample)
        measure = scaling.measure.replace("_", " ").replace("rms", "RMS")
        if scaling.per_frame and (
            gain != 1 or not measure_scaling(sample, scaling.measure).per_frame
        ):
            self.adaptations.append(
                f"Each frame was scaled to a {measure} of {scaling.level:.4g}, as in training."
            )
        elif gain != 1:
            self.adaptations.append(
                f"All frames were multiplied by {gain:.4g}, to match training's median {measure}."
            )
        return gain


def load_split_frames(
    data: LoadedDataset, record: Record, split_name: str, max_frames: int | None
) -> tuple[Tensor, IntArray, IntArray]:
    """Return evenly spaced frames of one split of `record`'s run, their labels and indices."""
    subset, split = restore_data_and_split(data, record.spec)
    indices = getattr(split, split_name)
    indices = sample_evenly(indices, max_frames or len(indices))
    frames = read_rows(subset.iq, subset.index.rows[indices])
    return torch.from_numpy(frames).contiguous(), subset.index.labels[indices], indices


def match_classes(data_classes: Sequence[str], model_classes: Sequence[str]) -> dict[str, str]:
    """Map dataset class names to the model's. A match after normalization must be unique."""
    matches = {}
    for name in data_classes:
        candidates = [
            candidate
            for candidate in model_classes
            if _normalize_class_name(candidate) == _normalize_class_name(name)
        ]
        if name in model_classes or len(candidates) == 1:
            matches[name] = name if name in model_classes else candidates[0]
    return matches


def _normalize_class_name(name: str) -> str:
    """Remove case and punctuation, and move a leading number to the end: 16-QAM is qam16."""
    letters = re.sub(r"[\W_]", "", name.casefold())
    return re.sub(r"^(\d+)(\D+)$", r"\2\1", letters) or name


@torch.no_grad()
def evaluate_frames(
    evaluation_data: EvaluationData, spec: EvaluationSpec, device: torch.device
) -> Evaluation:
    """Score the unchanged frames. `spec` must have no scenario."""
    loaded_run, index = evaluation_data.loaded_run, evaluation_data.data.index
    classes = (*evaluation_data.model_metadata.classes, NON_FINITE_LABEL)
    logits = map(loaded_run.pipeline.to(device), evaluation_data.iter_batches(device))
    confusion_by_snr = compute_confusion_by_snr(
        index.snr_index[evaluation_data.indices],
        evaluation_data.labels,
        np.concatenate([to_class_indices(batch).cpu().numpy() for batch in logits]),
        len(index.snrs) or 1,
        len(classes),
    )
    confusion = confusion_by_snr.sum(axis=0)
    return Evaluation(
        key=loaded_run.record.key,
        run=hash_predictions(loaded_run.record),
        unanswered=int(confusion[:, -1].sum()),
        finished=datetime.now(UTC),
        trial=spec,
        data_label=evaluation_data.data.label,
        hardware=get_hardware(device),
        versions=get_library_versions(),
        frames=len(evaluation_data.labels),
        seen=evaluation_data.num_seen,
        left_out=evaluation_data.excluded_classes,
        absent=evaluation_data.absent_classes,
        adaptations=tuple(evaluation_data.adaptations),
        scores=_score_present_classes(confusion),
        answers={
            name: {classes[predicted]: int(row[predicted]) for predicted in np.flatnonzero(row)}
            for name, row in zip(classes, confusion, strict=True)
            if row.any()
        },
        accuracy_by_snr=tuple(
            (snr, float(counts.trace() / counts.sum()))
            for snr, counts in zip(index.snrs, confusion_by_snr, strict=False)
            if counts.any()
        ),
    )


def to_class_indices(logits: Tensor) -> Tensor:
    """Return class indices, with `num_classes` for a frame whose logits are not finite."""
    return logits.argmax(dim=1).masked_fill(has_non_finite_logits(logits), logits.shape[1])


def _score_present_classes(confusion: IntArray) -> Scores:
    accuracy, *means = astuple(compute_scores(confusion))
    # A class that is predicted but has no frames adds a zero to each macro average; remove it.
    is_present = confusion.any(axis=1)
    present_fraction = float(is_present.sum() / (is_present | confusion.any(axis=0)).sum())
    return Scores(accuracy, *(mean / present_fraction for mean in means))
