"""Helpers for the named datasets: locating the user's copy, and verifying its shape."""

from collections.abc import Collection, Sequence
from itertools import chain
from pathlib import Path

import numpy as np

from amcbench import Frames, InputError, Standing, cache_dir
from amcbench_arrays import iter_directory_levels


def find_dataset_file(name: str, patterns: Sequence[str], hint: Path | None, origin: str) -> Path:
    """Return `hint` if it is a file, else the first match of `patterns` at any depth in it.

    Without a hint, search the working directory and then the download directory.
    """
    if hint and hint.is_file():
        return hint
    directories = [hint] if hint else [Path.cwd(), cache_dir() / "downloads"]
    levels = iter_directory_levels(hint) if hint else [directories]
    for directory in chain.from_iterable(levels):
        for pattern in patterns:
            if matches := sorted(directory.glob(pattern)):
                return matches[0]
    raise InputError(
        f"No copy of {name} was found in {' or '.join(map(str, directories))}, and amcbench does "
        f"not download it. Get {origin}, and give its path with --data."
    )


def get_standing_by_shape(
    frames: Frames, classes: Collection[str], snrs: range, per_cell: int, length: int
) -> Standing:
    shape = (len(classes) * len(snrs) * per_cell, 2, length)
    if frames.snr is None or tuple(frames.iq.shape) != shape:
        return "other"
    labels, levels = np.asarray(frames.labels, str), np.repeat(snrs, per_cell)
    is_complete = all(
        np.array_equal(np.sort(frames.snr[labels == name]), levels) for name in classes
    )
    return "plausible" if is_complete else "other"
