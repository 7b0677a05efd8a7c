"""Assignment of grouped frames to splits, as close to the ratio as the groups allow."""

import numpy as np

from amcbench.data.overlap import rank_within_runs
from amcbench.utils.array_types import FloatArray, IntArray

TRAINING, VALIDATION, TEST, UNUSED = range(4)
Ratio = tuple[int, int, int]
_MIN_START_DISTANCE = 2
"""Minimum distance in frame lengths between starts in different splits: a one-frame gap."""
_MAX_MOVABLE_UNITS = 6000
_MAX_SWEEPS = 8


def get_min_split_size(ratios: Ratio) -> int:
    """Return the minimum number of frames or equal-sized groups that can satisfy `ratios`."""
    return -(-sum(ratios) // min(filter(None, ratios)))


def assign_splits(
    labels: IntArray,
    snr_index: IntArray,
    groups: IntArray,
    starts: FloatArray | None,
    random_keys: IntArray,
    ratios: Ratio,
) -> IntArray:
    """Return each frame's split ID. `random_keys` holds one random number per frame."""
    cells = np.unique(labels * (snr_index.max() + 1) + snr_index, return_inverse=True)[1]
    assignments, units = np.full(len(cells), -1), groups
    if starts is not None:
        segments = np.unique(groups * (cells.max() + 1) + cells, return_inverse=True)[1]
        _cut_streams(assignments, segments, np.bincount(cells)[cells], starts, ratios)
        in_cut_stream = np.isin(groups, groups[assignments >= 0])
        units = np.where(in_cut_stream, -1 - segments, groups)
    _assign_groups(assignments, units, [cells, labels, snr_index], random_keys, ratios)
    if starts is not None:
        _enforce_gaps(assignments, groups, starts)
    return assignments


def _cut_streams(
    assignments: IntArray,
    segments: IntArray,
    cell_sizes: IntArray,
    starts: FloatArray,
    ratios: Ratio,
) -> None:
    """Cut each stream longer than its cell's smallest split into training, validation and test.

    Modifies `assignments` in place.
    """
    weights = [ratio for ratio in ratios if ratio]
    min_size = get_min_split_size(ratios)
    order = np.lexsort((starts, segments))
    sizes = np.bincount(segments)
    offsets = np.cumsum(sizes) - sizes
    too_long = (sizes * sum(weights) > cell_sizes[order[offsets]] * min(weights)) & (
        sizes > min_size
    )
    for offset, size in zip(offsets[too_long], sizes[too_long], strict=True):
        members = order[offset : offset + size]
        next_distant = np.searchsorted(
            starts[members], starts[members] + _MIN_START_DISTANCE - 1e-9
        )
        gap = int(np.median(next_distant - np.arange(size) - 1))
        num_usable = size - gap * (len(weights) - 1)
        if num_usable >= min_size:
            validation, test = (num_usable * ratio // sum(ratios) for ratio in ratios[1:])
            block_sizes = [num_usable - validation - test, gap, validation, gap * bool(test), test]
            assignments[members] = np.repeat(
                [TRAINING, UNUSED, VALIDATION, UNUSED, TEST], block_sizes
            )


def _enforce_gaps(assignments: IntArray, groups: IntArray, starts: FloatArray) -> None:
    """Mark frames too close to a later split as UNUSED, as when several cells share a stream."""
    order = np.lexsort((starts, groups))
    indices = np.arange(len(order))
    for split_id in TEST, VALIDATION:
        in_split = assignments[order] == split_id
        before = np.maximum.accumulate(np.where(in_split, indices, 0))
        after = np.minimum.accumulate(np.where(in_split, indices, indices[-1])[::-1])[::-1]
        for nearest in order[before], order[after]:
            too_close = (groups[nearest] == groups[order]) & (assignments[nearest] == split_id)
            too_close &= np.abs(starts[nearest] - starts[order]) < _MIN_START_DISTANCE - 1e-9
            assignments[order[too_close & (assignments[order] < split_id)]] = UNUSED


def _assign_groups(
    assignments: IntArray,
    units: IntArray,
    levels: list[IntArray],
    random_keys: IntArray,
    ratios: Ratio,
) -> None:
    """Assign a split to each unassigned frame, keeping all frames of a unit in one split."""
    from scipy.sparse import csr_array  # lazy import, for the start-up time of `run`

    unassigned = assignments < 0
    if not unassigned.any():
        return
    _, first_frames, frame_units, sizes = np.unique(
        units[unassigned], return_index=True, return_inverse=True, return_counts=True
    )
    # A stratum is a cell, a class or an SNR. Each frame is in one of each.
    offsets = np.cumsum([0, *(level.max() + 1 for level in levels)])
    strata = np.stack(levels) + offsets[:-1, None]
    coordinates = np.tile(frame_units, len(levels)), strata[:, unassigned].ravel()
    membership = csr_array((np.ones(len(coordinates[0])), coordinates), (len(sizes), offsets[-1]))
    # A unit's pool is its cell if unique, else its class if unique, else the shared pool -1.
    unit_pools = np.full(len(sizes), -1)
    for level in strata[1::-1, unassigned]:
        unit_pools = np.where(
            np.bincount(frame_units, level != level[first_frames][frame_units]),
            unit_pools,
            level[first_frames],
        )
    order = np.lexsort((random_keys[unassigned][first_frames], unit_pools))
    unit_splits = np.empty(len(sizes), np.int64)
    unit_splits[order] = _assign_first_fit(unit_pools[order] + 1, sizes[order], ratios)

    assignments[unassigned] = unit_splits[frame_units]
    counts = np.stack(
        [
            np.bincount(strata[:, assignments == split_id].ravel(), minlength=offsets[-1])
            for split_id in range(3)
        ]
    ).astype(float)
    # Give zero weight to cells with too few units for every split, and to SNRs with too few units
    # to approach the ratio.
    min_units = np.repeat(
        [np.count_nonzero(ratios), 0, get_min_split_size(ratios)], np.diff(offsets)
    )
    balanced = np.bincount(membership.indices, minlength=offsets[-1]) >= min_units
    balanced[strata[:, ~unassigned]] = True
    weights = np.outer(ratios, counts.sum(axis=0) * balanced)

    pools = (unit_pools * 3 + unit_splits)[order]
    by_pool = np.argsort(pools, kind="stable")
    movable = order[by_pool][
        rank_within_runs(pools[by_pool]) < max(4, _MAX_MOVABLE_UNITS // len(np.unique(pools)))
    ]
    movable = movable[np.lexsort((random_keys[unassigned][first_frames][movable], sizes[movable]))]
    for _ in range(_MAX_SWEEPS):
        previous_splits = unit_splits.copy()
        for unit_index in movable:
            span = slice(membership.indptr[unit_index], membership.indptr[unit_index + 1])
            unit_splits[unit_index] = _move_unit(
                unit_splits[unit_index],
                membership.indices[span],
                membership.data[span],
                counts,
                weights,
            )
        if (previous_splits == unit_splits).all():
            break
    assignments[unassigned] = unit_splits[frame_units]


def _assign_first_fit(pools: IntArray, sizes: IntArray, ratios: Ratio) -> IntArray:
    """Fill each pool's test split with the first units that fit, then its validation split."""
    unit_splits = np.full(len(sizes), TRAINING)
    for split_id in TEST, VALIDATION:
        capacity = np.bincount(pools, sizes)[pools] * ratios[split_id] // sum(ratios)
        candidate_sizes = sizes * ((unit_splits == TRAINING) & (sizes <= capacity))
        offsets = np.cumsum(candidate_sizes) - candidate_sizes
        cumulative_sizes = offsets + candidate_sizes - offsets[np.searchsorted(pools, pools)]
        unit_splits[(candidate_sizes > 0) & (cumulative_sizes <= capacity)] = split_id
    return unit_splits


def _move_unit(
    split_id: int, strata: IntArray, sizes: FloatArray, counts: FloatArray, weights: FloatArray
) -> int:
    """Move a unit to the split that maximizes sum(ratio × log(count)), and return that split.

    The sum peaks at the target ratio, and is lowest when a stratum is absent from a split.
    """
    counts[split_id, strata] -= sizes
    gains = (weights[:, strata] * np.log1p(sizes / (counts[:, strata] + 1e-9))).sum(axis=1)
    gains = gains.tolist()
    # The tolerance keeps the result independent of rounding errors in the logarithm.
    best_split = next(
        candidate
        for candidate in (split_id, TEST, VALIDATION, TRAINING)
        if gains[candidate] >= max(gains) * (1 - 1e-9)
    )
    counts[best_split, strata] += sizes
    return best_split
