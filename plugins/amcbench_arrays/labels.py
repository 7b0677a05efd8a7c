"""Conversion of stored labels and SNRs to one value per frame."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from amcbench import InputError
from amcbench_arrays.stored import (
    StoredArray,
    get_squeezed_shape,
    is_real,
    is_text,
    read_squeezed,
    slice_axis,
)

# The column order of Y in RadioML 2018.01A, which differs from the order in its classes.txt.
RML2018_CLASSES = (
    *("OOK", "4ASK", "8ASK", "BPSK", "QPSK", "8PSK", "16PSK", "32PSK"),
    *("16APSK", "32APSK", "64APSK", "128APSK", "16QAM", "32QAM", "64QAM", "128QAM", "256QAM"),
    *("AM-SSB-WC", "AM-SSB-SC", "AM-DSB-WC", "AM-DSB-SC", "FM", "GMSK", "OQPSK"),
)
_BLOCK_ROWS = 1 << 16


def read_text_labels(array: StoredArray) -> NDArray[Any]:
    return np.strings.strip(read_squeezed(array))  # MATLAB pads the rows of a char matrix


def read_integer_labels(name: str, array: StoredArray) -> NDArray[Any]:
    values = read_squeezed(array)
    if not is_real(values) or not np.all(np.isfinite(values) & (values == values.round())):
        raise InputError(
            f"the labels in {name!r} are not all whole numbers or text. "
            "Correct them, or name another array by adding :labels=NAME to the path"
        )
    return values.astype(np.int64)


def read_one_hot_labels(name: str, array: StoredArray, axis: int) -> NDArray[Any]:
    columns = []
    for start in range(0, get_squeezed_shape(array)[axis], _BLOCK_ROWS):
        block = np.moveaxis(slice_axis(array, axis, slice(start, start + _BLOCK_ROWS)), axis, 0)
        ones = block == 1
        invalid = (ones.sum(axis=1) != 1) | (np.count_nonzero(block, axis=1) != 1)
        if invalid.any():
            raise InputError(
                f"{name!r} is not one-hot at frame {start + invalid.argmax()}. "
                "Save one class for each frame, and the SNR as a separate array"
            )
        columns.append(ones.argmax(axis=1))
    return np.concatenate(columns)


def map_class_names(labels: NDArray[Any], names: Sequence[str], first_label: str) -> NDArray[Any]:
    """Map integer `labels` to `names`. `first_label` is "0", "1", or "" to infer it."""
    if len(set(names)) < len(names):
        raise InputError("a class name is listed twice. Give each class its own name")
    low, high = labels.min(), labels.max()
    starts = [
        start
        for start in (0, 1)
        if first_label in ("", str(start)) and start <= low and high < len(names) + start
    ]
    problem = f"the labels run from {low} to {high} and there are {len(names)} class names"
    if not starts:
        raise InputError(f"{problem}. Correct them, or add :classes=none to the path")
    if len(starts) > 1:
        raise InputError(f"{problem}. Say where they start with :first_label=0 or :first_label=1")
    return np.array(names)[labels - starts[0]]


def read_snrs(name: str, array: StoredArray, num_frames: int) -> NDArray[Any]:
    hint = "Correct it, or add :snr=NAME, :snr=FILE or :snr=none to the path"
    if get_squeezed_shape(array) not in ((), (num_frames,)):
        raise InputError(f"{name!r} has shape {list(array.shape)} for {num_frames} frames. {hint}")
    values = read_squeezed(array)
    try:
        numbers = values.astype(float) if is_text(values) else values
    except ValueError:
        numbers = values
    if not is_real(numbers):
        raise InputError(f"the SNRs in {name!r} are not all real numbers. {hint}")
    return np.broadcast_to(numbers, num_frames).copy()
