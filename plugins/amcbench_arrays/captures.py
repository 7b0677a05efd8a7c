"""Refusal of datasets with an unused array or path component that could identify captures."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from amcbench import Frames, InputError
from amcbench_arrays.paths import PathColumns, format_examples
from amcbench_arrays.roles import CAPTURE_WORD, ArrayCollection
from amcbench_arrays.stored import get_squeezed_shape, is_real, is_text, read_squeezed

_MAX_PARAMETER_VALUES = 9
"""An integer array with this few values, shared by the classes, holds a signal parameter."""
_REASON = "could identify captures, whose frames must stay in one split"


def require_no_capture_array(
    collection: ArrayCollection, used_names: list[str | None], frames: Frames
) -> None:
    for name, array in collection.arrays.items():
        if name in used_names or get_squeezed_shape(array) != frames.labels.shape:
            continue
        values = read_squeezed(array)
        if not (is_text(values) or (is_real(values) and (values % 1 == 0).all())):
            continue
        codes = _encode_values(values)
        if _divides_cells(codes, frames.labels, frames.snr) and (
            is_text(values)
            or CAPTURE_WORD.search(name.rpartition("/")[2])
            or codes.max() >= _MAX_PARAMETER_VALUES
            or _determines_codes(codes, _encode_values(frames.labels))
        ):
            raise InputError(
                f"{name!r} {_REASON}. If so, name it capture or add :groups={name} to the path. "
                "If not, remove it or add :groups=none"
            )


def require_no_capture_path(
    columns: PathColumns, sizes: list[int] | int, labels: NDArray[Any], snr: NDArray[Any] | None
) -> None:
    """`columns` and `sizes` give each file's path components and its number of frames."""
    for name, values in columns.items():
        if name in ("stem", "prefix"):
            continue
        codes = _encode_values(np.array(values)).repeat(sizes)
        # Numbered files that each mix classes are blocks of one array.
        if _divides_cells(codes, labels, snr) and (
            name != "file"
            or all(map(CAPTURE_WORD.search, values))
            or _determines_codes(codes, _encode_values(labels))
        ):
            raise InputError(
                f"the {'files' if name == 'file' else 'directories'} ({format_examples(values)}) "
                f"{_REASON}. If so, add :groups={name} to the path. If not, add :groups=none"
            )


def _encode_values(values: NDArray[Any]) -> NDArray[Any]:
    return np.unique(values, return_inverse=True)[1]


def _determines_codes(first_codes: NDArray[Any], second_codes: NDArray[Any]) -> bool:
    """Return whether frames with equal `first_codes` have equal `second_codes`."""
    mapping = np.empty(first_codes.max() + 1, second_codes.dtype)
    mapping[first_codes] = second_codes
    return bool((mapping[first_codes] == second_codes).all())


def _divides_cells(codes: NDArray[Any], labels: NDArray[Any], snr: NDArray[Any] | None) -> bool:
    """Return whether `codes` repeat, and carry information beyond the class and the nominal SNR."""
    if codes.max() + 1 > 0.9 * len(codes):
        return False
    cells = labels = _encode_values(labels)
    if snr is not None:
        snrs = _encode_values(snr)
        cells = _encode_values(labels * (snrs.max() + 1) + snrs)
        # SNRs that are measured for each frame or capture are not shared between the classes.
        cells = cells if cells.max() + 1 >= 1.5 * (snrs.max() + 1) else labels
    return not _determines_codes(cells, codes)
