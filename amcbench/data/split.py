"""The protocol's split: seeded, stratified by (class, SNR) cell and platform-independent."""

import hashlib
import math
import re
from dataclasses import dataclass, replace

import numpy as np

from amcbench.data.group_split import (
    TEST,
    TRAINING,
    UNUSED,
    VALIDATION,
    Ratio,
    assign_splits,
    get_min_split_size,
)
from amcbench.data.index import Index
from amcbench.data.overlap import rank_within_runs
from amcbench.utils.array_types import BoolArray, FloatArray, IntArray
from amcbench.utils.errors import InputError
from amcbench.utils.logging import format_count

SPLIT_SEED = 114514
OFFICIAL = "official"
_MAX_CHANCE_COPIES = 0.02
"""The fraction of `Index.copies` that may be chance matches between independent frames."""
_OFFICIAL_HOLDOUT_RATIO = (4, 1, 0)
"""Hold out a fifth of an official training split for validation, as HisarMod's papers do."""


@dataclass(frozen=True)
class Split:
    """`training`, `validation` and `test` hold ascending positions in the canonical order."""

    ratio: str
    per_cell: int | None
    training: IntArray
    validation: IntArray
    test: IntArray
    grouping: str | None = None
    """The value of `Spec.grouping`."""
    description: str = ""
    """The value of `DataInfo.grouping`."""

    @property
    def sizes(self) -> tuple[int, int, int]:
        return len(self.training), len(self.validation), len(self.test)

    def count_duplicates(self, index: Index) -> int:
        """Count validation and test frames that are identical to a frame of an earlier split."""
        training, validation = index.hashes[self.training], index.hashes[self.validation]
        seen = np.isin(index.hashes[self.test], np.concatenate([training, validation]))
        return int(np.isin(validation, training).sum() + seen.sum())


def parse_ratio(text: str) -> Ratio:
    if text == OFFICIAL:
        return _OFFICIAL_HOLDOUT_RATIO
    match = re.fullmatch(r"([1-9]\d{0,3}):([1-9]\d{0,3}):([1-9]\d{0,3})", text)
    if not match:
        raise InputError(
            f"--split takes three whole numbers, such as 8:1:1 or 6:2:2, or {OFFICIAL}, "
            f"not '{text}'."
        )
    ratios = [int(weight) for weight in match.groups()]
    training, validation, test = (weight // math.gcd(*ratios) for weight in ratios)
    return training, validation, test


def split_dataset(index: Index, ratio: str, per_cell: int | None = None) -> Split:
    ratios = parse_ratio(ratio)
    cells, sizes = np.unique(index.cells, return_inverse=True, return_counts=True)[1:]
    random_keys = _splitmix64(np.arange(len(cells)))
    min_size = get_min_split_size(ratios)
    if ratio == OFFICIAL:
        kind, assignments, sentence = _split_official(index, random_keys)
    else:
        # Scale the ratio to a sum of 10 if possible: 6:2:2 is the conventional name of 3:1:1.
        factor = 10 // sum(ratios) if 10 % sum(ratios) == 0 else 1
        ratio = ":".join(str(weight * factor) for weight in ratios)
        if index.groups is not None:
            kind, assignments, sentence = _split_grouped(index, index.groups, random_keys, ratios)
        else:
            _check_cell_sizes(index, index.labels if index.snr_width else cells, min_size, ratio)
            counts = (_get_split_sizes_with_carry if index.snr_width else _get_split_sizes)(
                sizes, ratios
            )
            ends = np.cumsum(counts, axis=0)[:2, cells]
            kind, assignments, sentence = (
                "",
                (rank_by_random_key(cells, random_keys) >= ends).sum(axis=0),
                "",
            )
        _check_copies(index, assignments)
    grouping = _hash_grouping(kind or "binned" * bool(index.snr_width), assignments, index.groups)
    sentences = [sentence, _describe_snr_bins(index), _describe_untested(index, cells, assignments)]

    if per_cell is not None and per_cell < min_size:
        raise InputError(
            f"--per-cell {per_cell} is too few to split {ratio}. Use {min_size} or more."
        )
    if per_cell is not None and per_cell >= sizes.max():
        per_cell = None
    if per_cell is not None:
        assignments = _subsample_cells(assignments, cells, random_keys, ratios, per_cell)
    training, validation, test = (np.flatnonzero(assignments == split_id) for split_id in range(3))
    description = " ".join(filter(None, sentences))
    return Split(ratio, per_cell, training, validation, test, grouping, description)


def restore_split(index: Index, ratio: str, per_cell: int | None, grouping: str | None) -> Split:
    """Reproduce the split of a finished run, and check it against the recorded `grouping`."""
    restored = split_dataset(index if grouping else replace(index, groups=None), ratio, per_cell)
    if restored.grouping != grouping:
        raise InputError(
            "The frames match the run's, but not with the captures, official splits or SNR bins "
            f"that it used (grouping {restored.grouping}, expected {grouping}). Give the file and "
            "the options that the run was trained with."
        )
    return restored


def _find_separated_copies(index: Index, assignments: IntArray) -> IntArray:
    """Return the columns of `index.copies` that are in two splits, unless they are only a few."""
    copies = np.empty((2, 0), np.int64) if index.copies is None else index.copies
    split_ids = assignments[copies]
    is_separated = (split_ids[0] != split_ids[1]) & (split_ids != UNUSED).all(axis=0)
    return copies[:, is_separated & (is_separated.sum() > _MAX_CHANCE_COPIES * len(is_separated))]


def _check_copies(index: Index, assignments: IntArray) -> None:
    for pair in _find_separated_copies(index, assignments).T:
        first, second = sorted(index.rows[pair])
        raise InputError(
            f"The data holds copies of the same frames, rotated or with new noise, such as frames "
            f"{first:,} and {second:,}, so a model would be tested on its training frames. Add an "
            "array named capture that gives a frame and its copies one number, such as "
            "np.tile(np.arange(num_originals), num_copies). To declare all frames independent, "
            "give each its own number."
        )


def _check_cell_sizes(index: Index, cells: IntArray, min_size: int, ratio: str) -> None:
    """Raise unless most frames, and at least two classes, are in cells of `min_size` or more."""
    sizes = np.bincount(cells)
    small = sizes[cells] < min_size
    if small.mean() > 0.5 or len(np.unique(index.labels[~small])) < 2:
        by_snr, smallest = bool(index.snrs) and not index.snr_width, int(sizes[cells].argmin())
        name = index.format_cell(smallest) if by_snr else index.classes[index.labels[smallest]]
        hint = ", or round the SNRs to fewer values or leave them out" * by_snr
        raise InputError(
            f"{(sizes < min_size).sum():,} of {len(sizes):,} cells are too small to split {ratio}: "
            f"class {name} has {sizes.min()} of the {min_size} frames needed. Add frames{hint}."
        )


def _split_grouped(
    index: Index, groups: IntArray, random_keys: IntArray, ratios: Ratio
) -> tuple[str, IntArray, str]:
    """Return the split's kind, each frame's split ID, and a description for reports."""
    assignments = assign_splits(
        index.labels, index.snr_index, groups, index.starts, random_keys, ratios
    )
    sizes = np.bincount(groups)
    num_groups = int(np.count_nonzero(sizes))
    if any(len(np.unique(index.labels[assignments == split_id])) < 2 for split_id in range(3)):
        cause, hint = "identical or overlapping frames", "Add frames that are new."
        if index.has_captures:
            cause = "captures"
            hint = "Add captures, or add :groups=none to the path to score on known captures."
        raise InputError(
            f"The {cause} form {format_count(num_groups, 'group')}, too few to split "
            f"without a leak: a class needs one for each of the three splits. {hint}"
        )
    if index.has_captures:
        return (
            "captures",
            assignments,
            f"Split by capture: each of {num_groups:,} stays in one part.",
        )
    reason = f"{sizes[sizes > 1].sum():,} frames are identical to others or share samples with them"
    if num_gap_frames := np.count_nonzero(assignments == UNUSED):
        return (
            "blocks",
            assignments,
            f"Split in blocks, since {reason}: each long stream is cut in time, and the "
            f"{format_count(int(num_gap_frames), 'frame')} in the gaps between its parts "
            "are left out.",
        )
    return "groups", assignments, f"Split by group, since {reason}: each group stays in one part."


def _split_official(index: Index, random_keys: IntArray) -> tuple[str, IntArray, str]:
    if index.parts is None or TRAINING not in index.parts or not index.parts.any():
        raise InputError(
            "--split official needs a dataset with official training and test splits, and this "
            "one has none. Use a ratio such as 8:1:1."
        )
    assignments, sentence = index.parts.astype(np.int64), "Split as published"
    if TEST not in assignments:
        assignments[assignments == VALIDATION] = TEST
        sentence += ", with the validation part as the test part"
    groups = np.arange(len(assignments)) if index.groups is None else index.groups
    if VALIDATION not in assignments:
        in_training = assignments == TRAINING
        starts = None if index.starts is None else index.starts[in_training]
        assignments[in_training] = assign_splits(
            index.labels[in_training],
            index.snr_index[in_training],
            groups[in_training],
            starts,
            random_keys[in_training],
            _OFFICIAL_HOLDOUT_RATIO,
        )
        if VALIDATION not in assignments:
            raise InputError(
                "The official training split has too few independent captures or frames to hold "
                "out a validation split. Add more, or give the dataset an official validation "
                "split."
            )
        sentence += "; a fifth of the training part is held out for validation"
    test, training = (np.flatnonzero(assignments == split_id) for split_id in (TEST, TRAINING))
    if num_leaked := get_overlap_mask(groups, index.starts, test, training).sum():
        shared_content = "a capture or samples" if index.has_captures else "samples"
        sentence += (
            f". It leaks: {num_leaked:,} of its test frames share {shared_content} "
            "with a training frame"
        )
    elif _find_separated_copies(index, (assignments == TEST).astype(int)).size:
        sentence += ". It leaks: test frames are rotated or noisy copies of other frames"
    return OFFICIAL, assignments, f"{sentence}."


def get_overlap_mask(
    groups: IntArray,
    starts: FloatArray | None,
    queries: IntArray,
    references: IntArray,
    margin: float = 1 - 1e-4,
) -> BoolArray:
    """Flag the `queries` that start within `margin` frame lengths of a reference in their group."""
    # Map frames to one time axis, spacing the groups so that no two of them overlap.
    times = 2.0 * groups if starts is None else groups * (np.ptp(starts) + 2) + starts
    sorted_times = np.sort(times[references])
    first, last = (np.searchsorted(sorted_times, times[queries] + s * margin) for s in (-1, 1))
    return last > first


def _hash_grouping(kind: str, assignments: IntArray, groups: IntArray | None) -> str | None:
    if not kind:
        return None
    content = np.stack([assignments, assignments if groups is None else groups]).astype("<i8")
    return f"{kind}-{hashlib.sha256(content.data).hexdigest()[:8]}"


def _describe_snr_bins(index: Index) -> str:
    text = f"Each frame's SNR is rounded to the nearest multiple of {index.snr_width} dB."
    return text if index.snr_width else ""


def _describe_untested(index: Index, cells: IntArray, assignments: IntArray) -> str:
    tested = np.isin(index.labels, index.labels[assignments == TEST])
    classes = [index.classes[label] for label in np.unique(index.labels[~tested])]
    num_untested_cells = len(np.setdiff1d(cells[tested], cells[assignments == TEST]))
    missing = [*classes[:5], *[f"{len(classes) - 5:,} more classes"] * (len(classes) > 5)]
    if num_untested_cells:
        missing.append(f"{num_untested_cells:,} of the {cells[-1] + 1:,} pairs of class and SNR")
    return f"There are no test frames for {', '.join(missing)}." if missing else ""


def _subsample_cells(
    assignments: IntArray, cells: IntArray, random_keys: IntArray, ratios: Ratio, per_cell: int
) -> IntArray:
    """Keep at most `per_cell` frames of each cell, without moving any frame to another split."""
    pools = cells * 4 + assignments
    counts = np.bincount(pools, minlength=4 * (cells[-1] + 1)).reshape(-1, 4).T[:3]
    sizes = np.maximum(counts.sum(axis=0), 1)
    target_sizes = np.minimum(sizes, per_cell)
    # Official splits, and cells that are absent from a split, keep their proportions.
    quotas = np.maximum(counts * target_sizes // sizes, 1)
    quotas[TRAINING] = np.maximum(target_sizes - np.minimum(quotas, counts)[1:].sum(axis=0), 1)
    if all(ratios):
        quotas = np.where(
            counts.all(axis=0) & (sizes > per_cell), _get_split_sizes(target_sizes, ratios), quotas
        )
    within_quota = (
        rank_by_random_key(pools, random_keys) < quotas[np.minimum(assignments, TEST), cells]
    )
    return np.where(within_quota, assignments, UNUSED)


def rank_by_random_key(pools: IntArray, random_keys: IntArray) -> IntArray:
    """Return each frame's rank within its pool, ordered by `random_keys`."""
    order = np.lexsort((random_keys, pools))
    ranks_in_pool = np.empty_like(order)
    ranks_in_pool[order] = rank_within_runs(pools[order])
    return ranks_in_pool


def _get_split_sizes(sizes: IntArray, ratios: Ratio) -> IntArray:
    validation, test = (sizes * weight // sum(ratios) for weight in ratios[1:])
    return np.stack([sizes - validation - test, validation, test])


def _get_split_sizes_with_carry(sizes: IntArray, ratios: Ratio) -> IntArray:
    """Return split sizes for small, uneven bins, carrying rounding remainders to the next bin."""
    held_out = np.cumsum(sizes) * sum(ratios[1:]) // sum(ratios)
    test = held_out * ratios[2] // sum(ratios[1:])
    return np.diff([np.cumsum(sizes) - held_out, held_out - test, test], prepend=0)


def _splitmix64(positions: IntArray) -> IntArray:
    """Return SplitMix64 outputs for `SPLIT_SEED`. NumPy's streams may change between versions."""
    z = (positions.astype(np.uint64) + 1) * np.uint64(0x9E3779B97F4A7C15) + SPLIT_SEED
    z = (z ^ (z >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> 27)) * np.uint64(0x94D049BB133111EB)
    return z ^ (z >> 31)
