"""Detection of frames that share samples, in any order and at any gain and offset.

Each window of eight samples has a key that is invariant to gain and offset. A few keys from the
start of each frame are stored in a table, and every window of every frame is looked up in it. The
resulting candidate pairs are then compared over their full overlap.
"""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from amcbench.data.arrays import iter_chunks, read_rows
from amcbench.plugin.components import FrameArray
from amcbench.utils.array_types import Float32Array, FloatArray, IntArray

MIN_OVERLAP = 8
"""The shortest detectable overlap, in samples."""
Keys = NDArray[np.uint64]
_NUM_LEVELS = 48
_KEY_STARTS = np.array([0, 2, *range(8, 58, 4)])
"""Rounding after scaling can change a key, so each frame gets as many as the table allows."""
_MAX_TABLE_KEYS = 2_000_000
_BLOCK_SAMPLES = 1 << 16
# These limits bound the work on noiseless signals, where most keys collide.
_HITS_PER_FRAME, _FRAMES_PER_KEY, _PAIRS_PER_HOP, _PAIRS_PER_FRAME = 128, 12, 2, 6
_MIN_HOP_FRACTION = 0.01
_FALSE_MATCH_PROBABILITY = 1e-18
"""The probability that two windows of independent noise are accepted as equal."""


def find_overlaps(iq: FrameArray, rows: IntArray, labels: IntArray, selected: IntArray) -> IntArray:
    """Return columns (a, b, hop), meaning that frame b starts `hop` samples into frame a.

    A frame's ID is its index in `rows`. Only the IDs in `selected` are compared.
    """
    length = iq.shape[2]
    match_blocks = [np.empty((4, 0), np.int64)]
    if length < 2 * MIN_OVERLAP:
        return match_blocks[0][:3]
    frame_ids = np.full(len(rows), -1)
    frame_ids[rows[selected]] = selected
    table = _KeyTable(iq, frame_ids)
    for frames, ids in _iter_blocks(iq, frame_ids):
        query_rows, other_ids, hop = table.find_candidates(_compute_keys(frames), ids)
        if len(query_rows):
            lengths = _measure_match_lengths(
                frames[query_rows], read_rows(iq, rows[other_ids]), hop, length
            )
            match_blocks.append(
                np.stack([ids[query_rows], other_ids, hop, lengths])[:, lengths > 0]
            )
    matches = np.concatenate(match_blocks, axis=1)
    links = matches[:3, _get_significant_mask(labels[matches[0]], length - matches[2], matches[3])]
    return np.concatenate([links, *_find_missing_links(iq, rows, selected, links)], axis=1)


def _find_missing_links(
    iq: FrameArray, rows: IntArray, selected: IntArray, links: IntArray
) -> Iterator[IntArray]:
    """Yield additional links at the most common hop, between the tails and heads of streams.

    Rounding a clean carrier to float16 changes most of its keys, but not its nearest neighbor.
    """
    from scipy.spatial import KDTree  # lazy import, for the start-up time of `run`

    counts = np.bincount(links[2], minlength=2)
    hop, length = int(counts[1:].argmax()) + 1, iq.shape[2]
    tails, heads = (np.setdiff1d(selected, side[links[2] == hop]) for side in links[:2])
    if counts[hop] < max(_MIN_HOP_FRACTION * len(selected), 10) or not len(tails) or not len(heads):
        return
    width, block_size = min(length - hop, 64), max(1, _BLOCK_SAMPLES // length)
    directions = np.random.RandomState(0).standard_normal((2 * (width - 1), 10))

    def project_frames(frame_ids: IntArray, start: int) -> FloatArray:
        projections = []
        for offset in range(0, len(frame_ids), block_size):
            frames = read_rows(iq, rows[frame_ids[offset : offset + block_size]])[
                ..., start : start + width
            ]
            differences = np.diff(frames.astype(float))
            differences /= np.linalg.norm(differences, axis=2, keepdims=True) + 1e-300
            projections.append(differences.reshape(len(differences), -1) @ directions)
        return np.concatenate(projections)

    tree = KDTree(project_frames(heads, 0))
    distances, nearest = tree.query(project_frames(tails, hop), distance_upper_bound=1.0)
    earlier, later = tails[np.isfinite(distances)], heads[nearest[np.isfinite(distances)]]
    for offset in range(0, len(earlier), block_size):
        a, b = earlier[offset : offset + block_size], later[offset : offset + block_size]
        hops = np.full(len(a), hop)
        # Generated noise can repeat within a frame, so only short periods count as periodic here.
        lengths = _measure_match_lengths(
            read_rows(iq, rows[a]), read_rows(iq, rows[b]), hops, length // 4
        )
        yield np.stack([a, b, hops])[:, (lengths == length - hop) & (a != b)]


def _iter_blocks(iq: FrameArray, frame_ids: IntArray) -> Iterator[tuple[Float32Array, IntArray]]:
    """Yield the frames with an ID >= 0 and their IDs, in blocks that fit the CPU cache."""
    num_read, block_size = 0, max(1, _BLOCK_SAMPLES // iq.shape[2])
    for chunk in iter_chunks(iq):
        for start in range(0, len(chunk), block_size):
            frames = chunk[start : start + block_size]
            ids, num_read = (frame_ids[num_read : num_read + len(frames)], num_read + len(frames))
            if (keep := ids >= 0).any():
                yield (frames, ids) if keep.all() else (frames[keep], ids[keep])


def _compute_keys(frames: Float32Array) -> Keys:
    """Hash each window by the quantized ratios of consecutive differences of I and of Q."""
    num_frames, _, length = frames.shape
    with np.errstate(all="ignore"):
        differences = np.diff(frames)
        magnitudes = np.abs(differences)
        fractions = magnitudes[..., 1:] + magnitudes[..., :-1]
        fractions += np.finfo(np.float32).tiny
        np.divide(differences[..., 1:], fractions, out=fractions)
        fractions *= _NUM_LEVELS / 2
        fractions += _NUM_LEVELS / 2 + 0.382  # avoids bin edges at ratios of small integers
        levels = fractions.astype(np.uint8)
    iq_levels = levels[:, 0].astype("<u2") << 8 | levels[:, 1]
    packed_levels = np.ndarray(
        (num_frames, length - 5), "<u8", iq_levels, strides=iq_levels.strides
    )
    mixed = packed_levels * np.uint64(0x9E3779B97F4A7C15)
    return ((mixed[:, :-2] >> np.uint64(7)) + mixed[:, 2:]) * np.uint64(0x94D049BB133111EB)


class _KeyTable:
    """Sorted 64-bit entries: a key's high bits, then a tag of its start index and frame ID."""

    def __init__(self, iq: FrameArray, frame_ids: IntArray) -> None:
        self._num_frames, self._length = len(frame_ids), iq.shape[2]
        starts = _KEY_STARTS[: max(3, _MAX_TABLE_KEYS // self._num_frames)]
        starts = self._starts = starts[starts + MIN_OVERLAP <= self._length]
        self._tag_mask = np.uint64(2 ** (len(starts) * self._num_frames).bit_length() - 1)
        self._filter_bits = min(28, (len(starts) * self._num_frames).bit_length() + 4)
        self._bloom_filter = np.zeros(1 << self._filter_bits, bool)
        constant_key = _compute_keys(np.zeros((1, 2, MIN_OVERLAP), np.float32))
        entries = [np.zeros(1, np.uint64)]  # never empty
        for frames, ids in _iter_blocks(iq, frame_ids):
            keys = _compute_keys(frames[..., : starts[-1] + MIN_OVERLAP])[:, starts]
            tags = (np.arange(len(starts)) * self._num_frames + ids[:, None]).astype(np.uint64)
            entries.append((keys & ~self._tag_mask | tags)[keys != constant_key])
            for hash_index in 0, 1:
                self._bloom_filter[self._get_filter_slots(keys, hash_index)] = True
        self._entries = np.concatenate(entries)
        self._entries.sort()

    def _get_filter_slots(self, keys: Keys, hash_index: int) -> IntArray:
        """Return the slots of `keys` in the Bloom filter, which avoids most table searches."""
        mixed = keys * np.uint64(0xBF58476D1CE4E5B9) if hash_index else keys
        return (mixed >> np.uint64(64 - self._filter_bits)).view(np.int64)

    def find_candidates(self, keys: Keys, ids: IntArray) -> IntArray:
        """Return columns (row of `keys`, other frame ID, hop) for each row's best candidates."""
        hits = np.flatnonzero(self._bloom_filter.take(self._get_filter_slots(keys, 0)))
        hits = hits[self._bloom_filter.take(self._get_filter_slots(keys.take(hits), 1))]
        hits = hits[rank_within_runs(hits // keys.shape[1]) < _HITS_PER_FRAME]
        hits = hits[np.argsort(keys.take(hits))]  # sorted queries improve cache locality
        query_keys = keys.take(hits) & ~self._tag_mask
        first = np.searchsorted(self._entries, query_keys)
        candidates = self._entries.take(first[:, None] + np.arange(_FRAMES_PER_KEY), mode="wrap")
        hit, column = np.nonzero(candidates & ~self._tag_mask == query_keys[:, None])
        start, other_ids = np.divmod(
            (candidates[hit, column] & self._tag_mask).astype(np.int64), self._num_frames
        )
        query_rows, key_offset = np.divmod(hits[hit], keys.shape[1])
        hop = key_offset - self._starts[start]
        is_valid = (other_ids != ids[query_rows]) & (hop >= 0) & (hop <= self._length - MIN_OVERLAP)
        codes = ((query_rows * self._length + hop) * self._num_frames + other_ids)[is_valid]
        codes, votes = np.unique(codes, return_counts=True)
        query_rows, hop, other_ids = np.unravel_index(
            codes, (len(ids), self._length, self._num_frames)
        )
        best = np.lexsort((-votes, hop, query_rows))
        best = best[rank_within_runs(codes[best] // self._num_frames) < _PAIRS_PER_HOP]
        num_missed = (
            np.searchsorted(self._starts, self._length - hop - MIN_OVERLAP, "right") - votes
        )
        best = best[np.lexsort((num_missed[best], query_rows[best]))]
        return np.stack([query_rows, other_ids, hop])[
            :, best[rank_within_runs(query_rows[best]) < _PAIRS_PER_FRAME]
        ]


def rank_within_runs(values: IntArray) -> IntArray:
    """Return each element's index within its run of equal values. `values` must be sorted."""
    return np.arange(len(values)) - np.searchsorted(values, values)


def _measure_match_lengths(
    earlier: Float32Array, later: Float32Array, hop: IntArray, max_period: int
) -> IntArray:
    """Return the number of samples over which `later` matches `earlier` from `hop` on, or 0.

    A match requires a residual far below the frames' noise power, which excludes signals that are
    merely similar. A least-squares fit of the sample differences removes gain and offset.
    """
    length = earlier.shape[2]
    indices = hop[:, None] + np.arange(length - 1)
    shifted = np.minimum(indices, length - 2)[:, None]
    a = np.take_along_axis(np.diff(earlier.astype(float)), shifted, axis=2)
    b = np.diff(later.astype(float))
    aa, ab, bb = ((x * y).cumsum(axis=2) for x, y in ((a, a), (a, b), (b, b)))
    residual = (bb - np.maximum(ab, 0) ** 2 / np.maximum(aa, 1e-300)).sum(axis=1)
    noise = np.minimum(_estimate_noise_power(later)[:, None] * np.arange(1, length), bb.sum(axis=1))
    dof = (b != 0).sum(axis=1).cumsum(axis=1) - 2
    tolerance = np.minimum(0.1, _FALSE_MATCH_PROBABILITY ** (2 / np.arange(1, 2 * length)))
    is_match = (residual < noise * tolerance[np.maximum(dof - 1, 0)]) & (dof >= MIN_OVERLAP - 3)
    lengths = (np.arange(2, length + 1) * (is_match & (indices < length - 1))).max(axis=1)
    return np.where((lengths >= MIN_OVERLAP) & ~_is_periodic(later, max_period), lengths, 0)


def _estimate_noise_power(frames: Float32Array) -> FloatArray:
    """Estimate the residual power of order-3 prediction of the differences; 0 for a pure tone."""
    head = frames[..., :256].astype(float)
    differences = np.diff(head[:, 0] + 1j * head[:, 1])
    windows = np.lib.stride_tricks.sliding_window_view(differences, 4, axis=1).copy()
    covariance = windows.conj().swapaxes(1, 2) @ windows / windows.shape[1]
    power = 5 * np.linalg.eigvalsh(covariance)[:, 0]  # all of the power, for white noise
    return np.where(power > 1e-11 * np.square(head).mean(axis=(1, 2)), power, 0)


def _is_periodic(frames: Float32Array, max_period: int) -> NDArray[np.bool_]:
    keys = _compute_keys(frames)
    last = keys.shape[1] - 1
    # In a periodic frame, the first key recurs one period later and the last one period earlier.
    repeats = (keys[:, 1:] == keys[:, :1]) & (keys[:, last - 1 :: -1] == keys[:, last:])
    return repeats[:, :max_period].any(axis=1)


def _get_significant_mask(
    labels: IntArray, overlap: IntArray, lengths: IntArray
) -> NDArray[np.bool_]:
    """Return a mask that rejects the chance matches of noiseless or coarsely quantized signals.

    Most chance matches end before the overlap does. A class's full matches of a given length are
    therefore accepted only if they outnumber its partial matches of at least half that length.
    """
    is_significant = lengths == overlap
    for label in np.unique(labels[~is_significant]):
        partial_lengths = np.sort(lengths[(labels == label) & ~is_significant])
        full_matches = np.flatnonzero((labels == label) & is_significant)
        num_partial = len(partial_lengths) - np.searchsorted(
            partial_lengths, overlap[full_matches] // 2
        )
        is_significant[full_matches] = (
            np.bincount(overlap[full_matches])[overlap[full_matches]] > num_partial
        )
    return is_significant
