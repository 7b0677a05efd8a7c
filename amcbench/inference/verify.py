"""Check a record's cost and predictions against its rebuilt model."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from msgspec.structs import asdict
from numpy.typing import NDArray
from torch.nn.functional import cross_entropy

from amcbench.data.dataset import LoadedDataset, Origin
from amcbench.data.loader import create_loader
from amcbench.inference.rebuild import restore_data_and_split
from amcbench.leaderboard.components import RecordedComponent
from amcbench.models.pipeline import Pipeline
from amcbench.records.record import Cost, DataInfo, Record, compute_confusion_by_snr, compute_scores
from amcbench.training.objective import has_non_finite_logits, predict_classes, predict_logits
from amcbench.training.recipes import get_best_epoch, has_diverged, is_above_chance
from amcbench.utils.array_types import BoolArray, IntArray

_LOGIT_TOLERANCE = 1e-2
"""The gap to the top logit, absolute and relative, that another device's rounding can close."""
_MIN_LOSS_TOLERANCE = 1e-3
_MAX_OUTLIER_FRACTION = 1e-3
"""Rounding can move a frame across a preprocessor's threshold, which changes its logits freely."""

Status = Literal["passed", "failed", "skipped", "error"]
"""`skipped`: the weights or the data are absent. `error`: the model could not be built or run."""


@dataclass(frozen=True)
class Outcome:
    status: Status
    detail: str


def describe_other_code(component: RecordedComponent) -> str:
    """Return the error for a user's `component` whose file holds other code than the record's."""
    return (
        f"The code given for {component.reference} differs from the record's. Name its author's "
        f"file, as DIRECTORY/{component.reference}#{component.id.tag}, or restore the code."
    )


def _format_count(count: int | None) -> str:
    return "uncounted" if count is None else f"{count:,}"


def _list_count_differences(counts: Mapping[str, tuple[int | None, int | None]]) -> list[str]:
    return [
        f"{name}: {_format_count(claimed)} stored, {_format_count(counted)} counted"
        for name, (claimed, counted) in counts.items()
        if claimed != counted
    ]


def _is_subset_sum(total: int, sizes: Sequence[int]) -> bool:
    sums_bitset = 1
    for size in sizes:
        sums_bitset |= sums_bitset << size
    return total >= 0 and bool(sums_bitset >> total & 1)


def compare_costs(stored: Cost, actual: Cost, freezable_sizes: Sequence[int]) -> Outcome:
    """Compare the counts of parameters, trainable parameters and FLOPs.

    `freezable_sizes` are the sizes of the tensors that the run's code may have frozen or unfrozen
    during training. A stored trainable count that some of them add up to cannot be refuted.
    """
    counts = {
        "parameters": (stored.parameters, actual.parameters),
        "FLOPs": (stored.flops, actual.flops),
    }
    is_unverifiable = (
        stored.num_trainable != actual.num_trainable
        and bool(freezable_sizes)
        and _is_subset_sum(stored.num_trainable, freezable_sizes)
    )
    if not is_unverifiable and {stored.trainable_parameters, actual.trainable_parameters} != {None}:
        counts["trainable parameters"] = stored.num_trainable, actual.num_trainable
    differences = _list_count_differences(counts)
    if actual.uncounted and not stored.uncounted:
        differences.append(f"the record omits the uncounted {', '.join(actual.uncounted)}")
    if differences:
        return Outcome("failed", "; ".join(differences))
    summary = [f"{_format_count(counted)} {name}" for name, (_, counted) in counts.items()]
    if is_unverifiable:
        summary.append("trainable parameters not checked")
    return Outcome("passed", ", ".join(summary))


def find_origin_mismatch(stored: DataInfo, actual: Origin) -> Outcome | None:
    """Return a failure if a record misnames `actual`, the origin of the frames that it ran on."""
    # The record's author may have read a copy of a published file, and files can be renamed.
    is_copy = actual.standing in ("verified", "plausible") and stored.standing == "user"
    is_copy |= (actual.standing, stored.standing) == ("verified", "plausible")
    fields = [] if is_copy else ["standing", "imitates"]
    fields += [] if stored.standing == "user" else ["name"]
    differences = [
        f"data {name}: {getattr(stored, name)!r} stored, {getattr(actual, name)!r} here"
        for name in fields
        if getattr(stored, name) != getattr(actual, name)
    ]
    return Outcome("failed", "; ".join(differences)) if differences else None


def compare_predictions(
    run: Record, pipeline: Pipeline, full_data: LoadedDataset, device: torch.device
) -> Outcome:
    """Predict the test and validation splits with `pipeline`, which has the weights of `run`."""
    data, split = restore_data_and_split(full_data, run.spec)
    index, info = data.index, run.data
    labels, snr_index = index.labels[split.test], index.snr_index[split.test]
    stored_layout = info.classes, info.snrs, info.frame_length, info.sizes
    if stored_layout != (index.classes, index.snrs, data.frame_length, split.sizes) or not (
        np.array_equal(run.get_test_cells(), (labels, snr_index))
    ):
        return Outcome("failed", f"the stored classes, SNRs or sizes differ from {data.label}'s")

    def predict_split(indices: IntArray) -> tuple[NDArray[np.float32], IntArray]:
        logits = predict_logits(pipeline.to(device), create_loader(data, indices, device))
        predicted = predict_classes(logits, torch.from_numpy(index.labels[indices]))
        return logits.float().numpy(), predicted.numpy()

    logits, actual = predict_split(split.test)
    stored = run.unpack_predictions()
    is_different = stored != actual
    is_near_top = _find_near_top(logits)[np.arange(len(stored)), stored]
    num_outliers = int((is_different & ~is_near_top).sum())
    gains = (stored == labels).astype(int) - (actual == labels)
    detail = f"{is_different.sum():,} of {len(labels):,} test predictions differ"
    # Rounding is unbiased, so the stored side may gain three standard deviations at most.
    is_biased = gains.sum() > 3 * math.sqrt(np.count_nonzero(gains))
    if is_biased or num_outliers > _MAX_OUTLIER_FRACTION * len(labels):
        return Outcome(
            "failed",
            f"{detail}, {num_outliers:,} beyond rounding; the stored accuracy differs by "
            f"{100 * gains.mean():+.2f} points",
        )
    num_unanswered = int(has_non_finite_logits(torch.from_numpy(logits)).sum())
    counts = {
        "unanswered frames": (run.unanswered, num_unanswered),
        "duplicate frames": (info.duplicates, split.count_duplicates(index)),
        "best epoch": (
            run.best_epoch,
            len(run.history) if run.spec.pretraining else get_best_epoch(run.history),
        ),
    }
    differences = _list_count_differences(counts) + _list_validation_differences(
        run, *predict_split(split.validation), index.labels[split.validation]
    )
    if differences:
        return Outcome("failed", "; ".join(differences))
    detail += ", within rounding" * bool(is_different.any())
    if info.name != data.origin.name:
        detail += f"; the data is named {info.name!r} in the record, {data.origin.name!r} here"
    return Outcome("passed", detail)


def _list_validation_differences(
    run: Record, logits: NDArray[np.float32], predicted: IntArray, labels: IntArray
) -> list[str]:
    num_classes = len(run.data.classes)
    [counts] = compute_confusion_by_snr(np.zeros_like(labels), labels, predicted, 1, num_classes)
    scores, one_hot = compute_scores(counts), np.eye(num_classes, dtype=bool)
    bounds = _compute_score_bounds(_find_near_top(logits) | one_hot[predicted], one_hot[labels])
    differences = [
        f"validation {name}: {stored:.2%} stored, {getattr(scores, name):.2%} measured"
        for (name, stored), low, high in zip(asdict(run.validation).items(), *bounds, strict=True)
        if not low - _MAX_OUTLIER_FRACTION <= stored <= high + _MAX_OUTLIER_FRACTION
    ]
    loss = cross_entropy(torch.from_numpy(logits).double(), torch.from_numpy(labels).long()).item()
    stored_loss = math.inf if run.validation_loss is None else run.validation_loss
    loss = loss if math.isfinite(loss) else math.inf
    if not math.isclose(stored_loss, loss, rel_tol=_LOGIT_TOLERANCE, abs_tol=_MIN_LOSS_TOLERANCE):
        differences.append(f"validation loss: {stored_loss:.4f} stored, {loss:.4f} measured")
    # `converged` selects the seeds of a row's mean. Rounding could change it, but only if it
    # also changes the accuracy.
    if (
        math.isclose(run.validation.accuracy, scores.accuracy)
        and not run.spec.pretraining
        and run.converged != (is_above_chance(counts) and not has_diverged(run.history))
    ):
        differences.append(f"converged: {run.converged} stored, {not run.converged} measured")
    return differences


def _compute_score_bounds(is_candidate: BoolArray, is_label: BoolArray) -> list[tuple[float, ...]]:
    """Return lower and upper bounds of the `Scores`, if each frame gets any candidate class.

    Both arguments are [frame, class] masks.
    """
    is_certain = is_candidate & (is_candidate.sum(axis=1, keepdims=True) == 1)
    class_sizes, bounds = is_label.sum(axis=0), list[tuple[float, ...]]()
    for correct_mask, wrong_mask in (is_certain, is_candidate), (is_candidate, is_certain):
        num_correct = (correct_mask & is_label).sum(axis=0)
        num_predicted = num_correct + (wrong_mask & ~is_label).sum(axis=0)
        num_classes = np.count_nonzero(class_sizes + num_predicted)
        # Each score is `num_correct` over a denominator: F1, precision, then recall.
        denominators = (class_sizes + num_predicted) / 2, num_predicted, class_sizes
        averages = (np.sum(num_correct / np.maximum(d, 1)) / num_classes for d in denominators)
        bounds.append((num_correct.sum() / len(is_label), *averages))
    return bounds


def _find_near_top(logits: NDArray[np.float32]) -> NDArray[np.bool_]:
    """Return a [frame, class] mask of the classes that rounding could make the prediction."""
    top_logits = logits.max(axis=1, keepdims=True)
    return np.isclose(logits, top_logits, rtol=_LOGIT_TOLERANCE, atol=_LOGIT_TOLERANCE)
