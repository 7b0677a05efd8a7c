"""Scores a trained pipeline on the test split, and builds its record and its weights' metadata."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from amcbench.data.dataset import LoadedDataset, sample_frames
from amcbench.data.lineage import Lineage
from amcbench.data.loader import create_loader
from amcbench.data.split import Split
from amcbench.data.statistics import Scaling, compute_mean_spectrum, find_scaling
from amcbench.devices import get_hardware, get_library_versions
from amcbench.inference.calibration import fit_temperature
from amcbench.inference.cost import count_cost
from amcbench.models.pipeline import Pipeline, make_probe_frames
from amcbench.models.weights import ModelMetadata, WeightsMetadata
from amcbench.plugin.registry import get_registry
from amcbench.records.record import (
    DataInfo,
    Epoch,
    Record,
    compute_confusion_by_snr,
    compute_scores,
    pack_predictions,
)
from amcbench.runs.job import Job
from amcbench.training.objective import (
    ValidationResult,
    has_non_finite_logits,
    predict_classes,
    predict_logits,
)
from amcbench.training.recipes import get_best_epoch, has_collapsed, has_diverged, is_above_chance
from amcbench.utils.array_types import FloatArray, IntArray

_NUM_PROBE_FRAMES = 16


def build_record(
    job: Job,
    pipeline: Pipeline,
    device: torch.device,
    history: Sequence[Epoch],
    validation: ValidationResult,
) -> Record:
    """Predict the test split with `pipeline`, which is on `device` and ends on the CPU."""
    data, split, index = job.data, job.split, job.data.index
    logits = predict_logits(pipeline, create_loader(data, split.test, device))
    predicted = predict_classes(logits, torch.from_numpy(index.labels[split.test])).numpy()
    test_counts = _count_confusions(job, split.test, predicted)
    validation_counts = _count_confusions(job, split.validation, validation.predicted).sum(axis=0)
    return Record(
        key=job.spec.key,
        finished=datetime.now(UTC),
        spec=job.spec,
        model=job.get_model_info(pipeline.build_summary),
        data=DataInfo(
            name=data.origin.name,
            standing=data.origin.standing,
            description=data.origin.description,
            reader=data.origin.reader,
            imitates=data.origin.imitates,
            imitation_note=data.origin.imitation_note,
            classes=index.classes,
            snrs=index.snrs,
            frame_length=data.frame_length,
            sizes=split.sizes,
            duplicates=split.count_duplicates(index),
            grouping=split.description,
            fingerprint=data.fingerprint,
        ),
        cost=count_cost(pipeline.cpu()),
        converged=has_converged(job, history, validation),
        test=compute_scores(test_counts.sum(axis=0)),
        validation=compute_scores(validation_counts),
        validation_loss=validation.cross_entropy,
        best_epoch=len(history) if job.spec.pretraining else get_best_epoch(history),
        hardware=get_hardware(device),
        versions=get_library_versions(),
        history=tuple(history),
        confusion=test_counts.tolist(),
        packed_predictions=pack_predictions(predicted),
        unanswered=int(has_non_finite_logits(logits).sum()),
        recipe_changes=job.recipe_changes,
        plugins=_get_plugin_versions(job),
    )


def _get_plugin_versions(job: Job) -> dict[str, str]:
    """Return the version of each distribution that provides a component of `job`."""
    registry, origin, recipe = get_registry(), job.data.origin, job.spec.recipe
    installed_names = [
        component.spec.name
        for component in job.components
        if isinstance(component.request, str) and not component.user_file
    ]
    return (
        registry.recipes.get_distributions([recipe.name])
        | registry.datasets.get_distributions([origin.name])
        | registry.readers.get_distributions([origin.reader])
        | registry.preprocessors.get_distributions(installed_names)
        | registry.methods.get_distributions([*installed_names, *recipe.augmentations])
        | registry.models.get_distributions(installed_names)
    )


def _count_confusions(job: Job, indices: IntArray, predicted: IntArray) -> IntArray:
    index = job.data.index
    labels, snr_index = index.labels[indices], index.snr_index[indices]
    return compute_confusion_by_snr(
        snr_index, labels, predicted, len(index.snrs) or 1, len(index.classes)
    )


def has_converged(job: Job, history: Sequence[Epoch], validation: ValidationResult) -> bool:
    if job.spec.pretraining:
        return True
    counts = _count_confusions(job, job.split.validation, validation.predicted)
    return is_above_chance(counts.sum(axis=0)) and not has_diverged(history)


def needs_restart(job: Job, history: Sequence[Epoch], validation: ValidationResult) -> bool:
    """Also true after a collapse, whose best epoch may be above chance but is undertrained."""
    class_sizes = np.bincount(job.data.index.labels[job.split.validation])
    return not has_converged(job, history, validation) or has_collapsed(history, class_sizes)


def build_weights_metadata(
    job: Job, validation: ValidationResult, inherited: Lineage
) -> WeightsMetadata:
    data = job.data
    labels = torch.from_numpy(data.index.labels[job.split.validation]).long()
    temperature = fit_temperature(validation.logits, labels)
    scaling, spectra, lineage = summarize_split(data, job.split)
    return WeightsMetadata(
        ModelMetadata(data.index.classes, data.frame_length, scaling, temperature),
        lineage | inherited,
        spectra,
        scaling.normalize_frames(_generate_probe_frames(data.frame_length)),
    )


@dataclass(frozen=True)
class _SplitKey:
    """Compares by content, because a worker opens the dataset again for each job."""

    digest: str
    data: LoadedDataset = field(compare=False)
    split: Split = field(compare=False)


def summarize_split(data: LoadedDataset, split: Split) -> tuple[Scaling, FloatArray, Lineage]:
    """Return the scaling, class spectra and lineage, which all runs on a split have in common."""
    index = data.index
    hasher = hashlib.sha256(repr((data.frame_length, index.classes, split.sizes)).encode())
    for column in index.hashes, index.labels, index.captures, split.training, split.validation:
        hasher.update(b"" if column is None else column.tobytes())
    return _compute_summary(_SplitKey(hasher.hexdigest(), data, split))


@lru_cache(maxsize=4)
def _compute_summary(key: _SplitKey) -> tuple[Scaling, FloatArray, Lineage]:
    data, split = key.data, key.split
    labels = data.index.labels[split.training]
    spectra = [
        compute_mean_spectrum(sample_frames(data, split.training[labels == label]))
        for label in range(len(data.index.classes))
    ]
    return (
        find_scaling(torch.from_numpy(sample_frames(data, split.training))),
        np.stack(spectra),
        Lineage.from_frames(data, np.concatenate([split.training, split.validation])),
    )


def _generate_probe_frames(frame_length: int) -> Tensor:
    """Return noisy tones from -10 to 20 dB. Frames of the dataset may be private."""
    noise = make_probe_frames(_NUM_PROBE_FRAMES, frame_length)
    phase = torch.linspace(-0.4, 0.4, len(noise))[:, None] * torch.arange(frame_length)
    amplitudes = torch.logspace(-0.5, 1, len(noise)) * (2 * noise.var()).sqrt()
    return noise + amplitudes[:, None, None] * torch.stack([phase.cos(), phase.sin()], dim=1)
