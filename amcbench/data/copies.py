"""Detection of datasets that store each frame several times, with new noise or rotated.

A sample of each class's frames is correlated with the others, at any gain and phase, conjugated
and reversed. A frame's copies are its nearest neighbors up to a gap in similarity. Chance gives
such neighbors too, as when short BPSK frames repeat a symbol sequence, but their number then
varies from frame to frame. Copying gives most frames the same number.
"""

import numpy as np

from amcbench.data.arrays import CHUNK_BYTES, get_frame_bytes, read_rows
from amcbench.plugin.components import FrameArray
from amcbench.utils.array_types import ComplexArray, Float32Array, IntArray

_NUM_QUERIES, _MIN_POOL_SIZE = 48, 24
_MAX_SAMPLES, _MIN_SAMPLES = 512, 16
_MAX_COPIES = 127
_MIN_SOURCE_FRAMES = 10
"""Fewer distinct waveforms than this are templates that define the class."""
_MAX_SMALL_CLASS_SIZE = 5000
_MIN_SIMILARITY_RATIO = 1.6
_MIN_AGREEMENT = 0.875
"""The fraction of queries with equally many copies. Independent chirps reach about 0.75."""


def find_copies(iq: FrameArray, rows: IntArray, labels: IntArray, snr_index: IntArray) -> IntArray:
    """Return columns (a, b), a sample of the frames that are copies of each other.

    A frame's ID is its index in `rows`, which is sorted by `labels` and then by `snr_index`.
    """
    pair_blocks = [np.empty((2, 0), np.int64)]
    if iq.shape[2] < _MIN_SAMPLES:
        return pair_blocks[0]
    searches = [
        _NeighborSearch(iq, rows, query_ids, pool)
        for members in np.split(np.arange(len(rows)), np.flatnonzero(np.diff(labels)) + 1)
        for query_ids, pool in _list_pools(members, snr_index[members])
    ]
    # One pass in file order serves all classes, so that a shuffled file is read once.
    is_pooled = np.zeros(len(rows), bool)
    for search in searches:
        is_pooled[search.pool] = True
    frame_ids = np.flatnonzero(is_pooled)
    frame_ids = frame_ids[np.argsort(rows[frame_ids])]
    block_size = max(1, CHUNK_BYTES // get_frame_bytes(iq))
    for start in range(0, len(frame_ids), block_size):
        ids = np.sort(frame_ids[start : start + block_size])
        signals = _to_unit_signals(read_rows(iq, rows[ids]))
        for search in searches:
            span = slice(*np.searchsorted(ids, [search.pool.start, search.pool.stop]))
            search.add_candidates(signals[span], ids[span])
    return np.concatenate(pair_blocks + [search.get_copy_pairs() for search in searches], axis=1)


def _list_pools(members: IntArray, snr_index: IntArray) -> list[tuple[IntArray, range]]:
    """Return the query IDs and the candidate IDs of each search within one class.

    Copies at falling SNRs fade without a gap, so the two highest SNRs are searched separately.
    """
    edges = [members[0], *members[1:][np.diff(snr_index) > 0], members[-1] + 1]
    pools = [range(start, stop) for start, stop in zip(edges[-3:], edges[-3:][1:], strict=False)]
    pools = pools * all(len(pool) >= _MIN_POOL_SIZE for pool in pools)
    queries = pools[-1] if pools else range(members[len(members) // 2], edges[-1])
    if not pools or (len(edges) > 2 and len(members) <= _MAX_SMALL_CLASS_SIZE):
        pools.append(range(edges[0], edges[-1]))
    num_queries = min(_NUM_QUERIES, len(queries))
    query_ids = queries.start + np.arange(num_queries) * len(queries) // num_queries
    return [(query_ids, pool) for pool in pools if num_queries >= _MIN_POOL_SIZE]


def _to_unit_signals(frames: Float32Array) -> ComplexArray:
    """Return the complex samples with zero mean and unit norm, cut to the central ones."""
    margin = max(0, frames.shape[2] - _MAX_SAMPLES) // 2
    center = frames[..., margin : frames.shape[2] - margin].astype(float)
    center -= center.mean(axis=2, keepdims=True)
    center /= np.sqrt(np.einsum("ncl,ncl->n", center, center))[:, None, None] + 1e-300
    signals = np.empty(center[:, 0].shape, np.complex64)
    signals.real, signals.imag = center[:, 0], center[:, 1]
    return signals


def _to_similarity(correlations: Float32Array) -> Float32Array:
    """Return the mutual information per sample, in nats, up to what float32 resolves."""
    return -np.log(np.maximum(1 - correlations**2, 1e-5))


class _NeighborSearch:
    """The nearest neighbors in `pool` of each query frame, updated block by block."""

    def __init__(self, iq: FrameArray, rows: IntArray, query_ids: IntArray, pool: range) -> None:
        self.pool, self._query_ids = pool, query_ids
        self._queries = _to_unit_signals(read_rows(iq, rows[query_ids]))
        self._num_neighbors = min(_MAX_COPIES, len(pool) // _MIN_SOURCE_FRAMES) + 1
        self._correlations = np.empty((len(query_ids), 0), np.float32)
        self._neighbor_ids = np.empty((len(query_ids), 0), np.int64)

    def add_candidates(self, signals: ComplexArray, ids: IntArray) -> None:
        if not len(ids):
            return
        variants = np.concatenate([self._queries, self._queries[:, ::-1]])
        products = np.abs(np.concatenate([variants, variants.conj()]) @ signals.T)
        correlations = products.reshape(4, -1, len(ids)).max(axis=0)
        correlations[self._query_ids[:, None] == ids] = 0
        neighbor_ids = np.hstack([self._neighbor_ids, np.broadcast_to(ids, correlations.shape)])
        correlations = np.hstack([self._correlations, correlations])
        count = min(self._num_neighbors, correlations.shape[1])
        nearest = np.argpartition(-correlations, count - 1, axis=1)[:, :count]
        self._correlations = np.take_along_axis(correlations, nearest, axis=1)
        self._neighbor_ids = np.take_along_axis(neighbor_ids, nearest, axis=1)

    def get_copy_pairs(self) -> IntArray:
        order = np.argsort(-self._correlations, axis=1)
        similarities = _to_similarity(np.take_along_axis(self._correlations, order, axis=1))
        # A copy must also match better than a tone does, since tones recur in independent frames.
        length = self._queries.shape[1]
        peaks = np.abs(np.fft.fft(self._queries, 8 * length)).max(axis=1) / length**0.5
        backgrounds = np.maximum(similarities[:, 1:], _to_similarity(peaks)[:, None])
        has_gap = similarities[:, :-1] > _MIN_SIMILARITY_RATIO * backgrounds
        num_copies = int(has_gap.sum(axis=0).argmax()) + 1
        is_copied = has_gap[:, num_copies - 1]
        is_copied &= is_copied.mean() >= _MIN_AGREEMENT
        copy_ids = np.take_along_axis(self._neighbor_ids, order[:, :num_copies], axis=1)
        return np.stack(
            [self._query_ids[is_copied].repeat(num_copies), copy_ids[is_copied].ravel()]
        )
