"""Orders the outputs of weights that do not name their classes, such as a bare `state_dict`."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch

from amcbench.data.dataset import LoadedDataset, sample_evenly, sample_frames
from amcbench.models.pipeline import Pipeline, make_probe_frames
from amcbench.records.record import compute_confusion_by_snr
from amcbench.utils.array_types import IntArray
from amcbench.utils.errors import InputError
from amcbench.utils.logging import log, sanitize_text

ClassOrder = tuple[str, ...]
"""The class name of each output."""
_FRAMES_PER_CLASS = 100


def parse_class_order(text: str, classes: Sequence[str]) -> ClassOrder:
    order = tuple(name.strip() for name in text.removeprefix("[").removesuffix("]").split(","))
    if len(set(order)) < len(order) or not set(order) <= set(classes):
        raise InputError(
            f"classes={text} must list each output's class once, from {_format_order(classes)}."
        )
    return order


def _format_order(order: Sequence[str]) -> str:
    return f"[{','.join(order)}]"


@torch.no_grad()
def compute_output_confusion(
    pipeline: Pipeline, data: LoadedDataset, validation: IntArray
) -> IntArray:
    """Count a sample of the high-SNR `validation` frames by [true class, largest output]."""
    num_classes = len(data.index.classes)
    indices = validation[data.index.get_high_snr_mask(validation)]
    indices = sample_evenly(indices, _FRAMES_PER_CLASS * num_classes)
    frames = torch.from_numpy(sample_frames(data, indices, len(indices)))
    outputs = torch.cat([pipeline.eval()(batch).argmax(1) for batch in frames.split(100)]).numpy()
    labels = data.index.labels[indices]
    return compute_confusion_by_snr(0 * labels, labels, outputs, 1, num_classes)[0]


def get_output_indices(order: ClassOrder, classes: Sequence[str]) -> IntArray:
    """Return the index in `order` of each of `classes`."""
    return np.array([order.index(name) for name in classes])


def select_class_order(
    candidates: Sequence[ClassOrder], confusion: IntArray, classes: ClassOrder, is_strict: bool
) -> ClassOrder:
    """Return the candidate that fits `confusion` best, restricted to `classes`.

    If another order fits far better, raise `InputError` if `is_strict`, and otherwise warn.
    """
    orders = [tuple(name for name in order if name in classes) for order in candidates]
    if len(orders[0]) < len(classes):
        raise InputError(f"classes= must list each of {_format_order(classes)}, in any order.")
    order = max(orders, key=lambda order: confusion[:, get_output_indices(order, classes)].trace())
    permutation = _find_permutation(confusion, get_output_indices(order, classes))
    if permutation is not None:
        best_order = [classes[index] for index in permutation.argsort()]
        message = (
            f"On the validation split, the weights' outputs do not fit {_format_order(order)}. "
            f"Add ':classes={_format_order(best_order)}', or their true order, to --init."
        )
        if is_strict:
            raise InputError(message)
        log.warning(sanitize_text(message))
    return order


def _find_permutation(confusion: IntArray, output_indices: IntArray) -> IntArray | None:
    """Return output indices that explain `confusion` far better than `output_indices`, or None."""
    from scipy.optimize import linear_sum_assignment  # slow to import

    best_indices: IntArray = linear_sum_assignment(confusion, maximize=True)[1]
    moved = np.flatnonzero(best_indices != output_indices)
    best, actual = (confusion[moved, indices[moved]] for indices in (best_indices, output_indices))
    is_significant = best.sum() - actual.sum() > 3 * math.sqrt(best.sum() + actual.sum())
    recalls = best / np.maximum(confusion[moved].sum(axis=1), 1)
    is_permuted = is_significant and best.sum() > 2 * actual.sum() and recalls.mean() > 0.5
    return best_indices if is_permuted else None


@torch.no_grad()
def permute_outputs(
    pipeline: Pipeline, class_axes: Mapping[str, int], output_indices: IntArray, frame_length: int
) -> None:
    """Permute each tensor in `class_axes`, so that output i is the former `output_indices[i]`."""
    if np.array_equal(output_indices, np.sort(output_indices)):
        return
    frames, indices = make_probe_frames(4, frame_length), torch.from_numpy(output_indices)
    expected, state = pipeline.eval()(frames.clone())[:, indices], pipeline.state_dict()
    for name, axis in class_axes.items():
        blocks = state[name].unflatten(axis, (len(indices), -1))
        blocks.copy_(blocks.index_select(axis, indices))
    if not torch.allclose(pipeline(frames), expected, rtol=1e-3, atol=1e-4, equal_nan=True):
        raise InputError(
            "The model's last layer cannot be put in another class order. Save its weights with "
            "the outputs in the order that `amcbench data` prints."
        )
