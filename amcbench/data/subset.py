"""Dataset subsets, applied after the split: training fraction, SNR range, classes, length."""

import dataclasses
import math
from collections.abc import Sequence
from itertools import product
from numbers import Real
from typing import Any

import numpy as np
from msgspec import Struct, structs
from numpy.typing import NDArray

from amcbench.data.dataset import LoadedDataset
from amcbench.data.split import SPLIT_SEED, Split, rank_by_random_key
from amcbench.plugin.components import FrameArray
from amcbench.utils.array_types import IntArray
from amcbench.utils.errors import InputError, suggest_name
from amcbench.utils.logging import format_count
from amcbench.utils.options import parse_literal, split_comma_list

OptionValues = str | float | Sequence[Any] | None
"""A scalar, a sequence, or a comma-separated string as on the command line."""


class Setting(Struct, frozen=True, omit_defaults=True):
    """The subset options of a run. A field that is None leaves the data unchanged."""

    train_fraction: float | None = None
    train_snr: tuple[float, float] | None = None
    classes: tuple[str, ...] | None = None
    length: int | None = None

    @property
    def option_values(self) -> dict[str, str]:
        """The fields that are set, formatted as command-line values."""
        texts = {
            "train_fraction": self.train_fraction and f"{self.train_fraction:g}",
            "train_snr": self.train_snr and "{:g}:{:g}".format(*self.train_snr),
            "classes": self.classes and ",".join(self.classes),
            "length": self.length and str(self.length),
        }
        return {name: text for name, text in texts.items() if isinstance(text, str)}

    @property
    def descriptions(self) -> list[str]:
        phrases = [
            self.train_fraction and f"{100 * self.train_fraction:g}% of the training frames",
            self.train_snr and "trained on {:g} to {:g} dB".format(*self.train_snr),
            self.classes and f"classes {' '.join(self.classes)}",
            self.length and f"first {format_count(self.length, 'sample')}",
        ]
        return [phrase for phrase in phrases if isinstance(phrase, str)]


def expand_settings(
    train_fraction: OptionValues = None,
    train_snr: OptionValues = None,
    classes: OptionValues = None,
    length: OptionValues = None,
) -> list[Setting]:
    """Return one `Setting` for each element of the Cartesian product of the values."""
    fractions, lengths = (
        [parse_literal(str(value)) for value in _to_list(values)]
        for values in (train_fraction, length)
    )
    for fraction in fractions:
        if isinstance(fraction, str | bool) or not 0 < fraction <= 1:
            raise InputError(
                f"--train-fraction is above 0 and at most 1, such as 0.1, not {fraction}."
            )
    for num_samples in lengths:
        if type(num_samples) is not int or num_samples < 1:
            raise InputError(f"--length is a number of samples, such as 64, not {num_samples}.")
    ranges = _to_list(train_snr)
    if len(ranges) == 2 and all(isinstance(bound, Real) for bound in ranges):
        ranges = [train_snr]
    class_names = tuple(map(str, _to_list(classes)))
    axes: list[list[Any]] = [
        [*map(float, fractions)],
        [*map(_parse_snr_range, ranges)],
        [class_names or None],
        lengths,
    ]
    return [Setting(*combination) for combination in product(*(axis or [None] for axis in axes))]


def _to_list(values: OptionValues) -> list[Any]:
    if values is None:
        return []
    return [values] if isinstance(values, int | float) else split_comma_list(values)


def _parse_snr_range(value: Any) -> tuple[float, float]:
    bounds = list(value) if np.ndim(value) else str(value).split(":")
    try:
        low, high = float(bounds[0]), float(bounds[-1])
    except (ValueError, IndexError):
        low = high = math.nan
    if len(bounds) > 2 or not -math.inf < low <= high < math.inf:
        raise InputError(f"--train-snr takes LOW:HIGH in dB, such as 0:18, not '{value}'.")
    return low, high


def validate_subset(setting: Setting, data: LoadedDataset) -> Setting | None:
    """Validate `setting` against `data` and drop fields without effect; None if none remain."""
    index, changes = data.index, dict[str, Any]()
    if setting.train_fraction == 1:
        changes["train_fraction"] = None
    if setting.train_snr:
        low, high = setting.train_snr
        if not (snrs_in_range := [snr for snr in index.snrs if low <= snr <= high]):
            available = (
                f"{index.snrs[0]:g} to {index.snrs[-1]:g} dB" if index.snrs else "no SNR labels"
            )
            raise InputError(
                f"--train-snr {low:g}:{high:g} keeps nothing: {data.label} has {available}."
            )
        changes["train_snr"] = (
            (snrs_in_range[0], snrs_in_range[-1]) if len(snrs_in_range) < len(index.snrs) else None
        )
    if setting.classes:
        for name in setting.classes:
            if name not in index.classes:
                hint = suggest_name(name, index.classes)
                raise InputError(f"{data.label} has no class '{name}'. {hint}")
        class_names = tuple(name for name in index.classes if name in setting.classes)
        if len(class_names) < 2:
            raise InputError("--classes needs at least two classes, separated by commas.")
        changes["classes"] = class_names if class_names != index.classes else None
    if setting.length and setting.length >= data.frame_length:
        if setting.length > data.frame_length:
            raise InputError(
                f"--length {setting.length} is more than the {data.frame_length:,} samples in the "
                f"frames of {data.label}. Give that many or fewer."
            )
        changes["length"] = None
    setting = structs.replace(setting, **changes)
    return setting if setting.option_values else None


def apply_subset(
    data: LoadedDataset, split: Split, setting: Setting | None
) -> tuple[LoadedDataset, Split]:
    """Apply `setting`. Frames keep their positions and splits; excluded classes get label -1."""
    if not setting:
        return data, split
    index = data.index
    training, validation, test = split.training, split.validation, split.test
    if setting.train_fraction:
        training = _sample_fraction(training, index.cells[training], setting.train_fraction)
    if setting.train_snr:
        snrs, (low, high) = np.array(index.snrs)[index.snr_index], setting.train_snr
        training, validation = (
            positions[(low <= snrs[positions]) & (snrs[positions] <= high)]
            for positions in (training, validation)
        )
    if class_names := setting.classes:
        codes = np.array(
            [class_names.index(name) if name in class_names else -1 for name in index.classes]
        )
        index = dataclasses.replace(index, classes=class_names, labels=codes[index.labels])
        training, validation, test = (
            positions[index.labels[positions] >= 0] for positions in (training, validation, test)
        )
    for positions in (training, validation) if setting.train_snr else ():
        for label in np.setdiff1d(range(len(index.classes)), index.labels[positions]):
            raise InputError(
                f"--train-snr {low:g}:{high:g} leaves no frames of {index.classes[label]}. Widen "
                "the range, or exclude that class with --classes."
            )
    iq = _CroppedFrames(data.iq, setting.length) if setting.length else data.iq
    return (
        dataclasses.replace(data, iq=iq, index=index),
        dataclasses.replace(split, training=training, validation=validation, test=test),
    )


def _sample_fraction(positions: IntArray, cells: IntArray, fraction: float) -> IntArray:
    """Sample `fraction` of each cell, at least one frame. Smaller fractions are nested subsets."""
    # RandomState's stream is frozen, unlike that of NumPy's newer generators.
    ranks = rank_by_random_key(cells, np.random.RandomState(SPLIT_SEED).permutation(len(cells)))
    return positions[ranks < (fraction * np.bincount(cells)[cells]).round().clip(1)]


class _CroppedFrames:
    def __init__(self, frames: FrameArray, length: int) -> None:
        self.frames, self.shape = frames, (*frames.shape[:2], length)

    def __getitem__(self, rows: slice, /) -> NDArray[Any]:
        return self.frames[rows][..., : self.shape[2]]
