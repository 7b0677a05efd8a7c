"""The record of the frames and captures that a set of weights has trained or validated on."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from amcbench.data.arrays import CHUNK_BYTES, get_frame_bytes, read_rows
from amcbench.data.dataset import LoadedDataset
from amcbench.data.index import Index, encode_names
from amcbench.data.split import OFFICIAL, Split, get_overlap_mask
from amcbench.data.statistics import (
    NUM_DIRECTIONS,
    Fingerprints,
    compute_fingerprints,
    match_fingerprints,
    standardize_channels,
)
from amcbench.utils.array_types import BoolArray, IntArray
from amcbench.utils.errors import InputError

PREFIX_LENGTH = 16
CAPTURE_HINT = "If captures only have the same names or numbers as seen ones, rename them."
_MIN_CLASS_AGREEMENT = 0.75


@dataclass(frozen=True)
class Lineage:
    """What weights have seen, in their own run and through all weights that entered that run."""

    fingerprints: dict[int, Fingerprints] = field(default_factory=dict)
    """The fingerprints of whole frames, by frame length."""
    prefixes: Fingerprints = field(default_factory=lambda: np.empty((0, NUM_DIRECTIONS), np.int16))
    """The fingerprints of each frame's first `PREFIX_LENGTH` samples, to match shorter frames."""
    captures: IntArray = field(default_factory=lambda: np.empty((0, 2), np.int64))
    """Distinct rows of (capture ID, class ID), as `encode_names` returns them."""
    has_unknown_history: bool = False
    """Whether the weights may also have seen frames that are not recorded here."""
    standardized: dict[int, Fingerprints] = field(default_factory=dict)
    """As `fingerprints`, after `standardize_channels`, to match at any offset and gain of I and Q.

    They do not replace `fingerprints`: removing a strong carrier amplifies rounding errors.
    """

    @classmethod
    def from_frames(cls, data: LoadedDataset, indices: IntArray) -> "Lineage":
        length = data.frame_length
        fingerprints, prefixes, standardized = _fingerprint_frames(
            data, indices, [(length, False), (PREFIX_LENGTH, False), (length, True)]
        )
        captures = np.unique(_get_capture_rows(data.index, indices), axis=0)
        return cls({length: fingerprints}, prefixes, captures, standardized={length: standardized})

    def __or__(self, other: "Lineage") -> "Lineage":
        return Lineage(
            _merge_fingerprints(self.fingerprints, other.fingerprints),
            np.concatenate([self.prefixes, other.prefixes]),
            np.unique(np.concatenate([self.captures, other.captures]), axis=0),
            self.has_unknown_history or other.has_unknown_history,
            _merge_fingerprints(self.standardized, other.standardized),
        )

    @property
    def num_frames(self) -> int:
        return sum(map(len, self.fingerprints.values()))

    def is_verifiable(self, frame_length: int) -> bool:
        """Return False if frames of `frame_length` could have been seen without a match.

        A frame that was cut from the middle of a longer seen frame has no fingerprint.
        """
        return not self.has_unknown_history and max(self.fingerprints, default=0) <= frame_length

    def get_seen_mask(self, data: LoadedDataset, indices: IntArray) -> BoolArray:
        """Flag the frames at `indices` that were seen, or share samples or a capture with one.

        `data` must hold full-length frames, regardless of --length.
        """
        index = data.index
        groups = np.arange(len(index.rows)) if index.groups is None else index.groups
        related = np.flatnonzero(np.isin(groups, groups[indices]))
        seen = related[self._match_frames(data, related) | self._match_captures(index)[related]]
        return get_overlap_mask(groups, index.starts, indices, seen, 1 - 0.5 / data.frame_length)

    def require_unseen_test_frames(self, data: LoadedDataset, split: Split, subject: str) -> None:
        """Raise `InputError` if `get_seen_mask` flags a test frame. `subject` names the weights."""
        if not self.num_frames:
            return
        index = data.index
        is_seen = self.get_seen_mask(data, split.test)
        if split.ratio == OFFICIAL and index.groups is not None:
            # Every run on an official split has the leaks of that split, which its table states.
            training_groups = index.groups[np.concatenate([split.training, split.validation])]
            is_seen &= ~np.isin(index.groups[split.test], training_groups)
            is_seen |= self._match_frames(data, split.test)
        if is_seen.any():
            raise InputError(
                f"{subject} were trained or validated on {is_seen.sum():,} of the test frames of "
                f"{data.label}, or on their captures or samples. Use weights of other data, or of "
                f"the same split. {CAPTURE_HINT * (index.captures is not None)}".rstrip()
            )

    def _match_frames(self, data: LoadedDataset, indices: IntArray) -> BoolArray:
        references = [
            ((length, is_standardized), values)
            for is_standardized, by_length in (
                (False, self.fingerprints),
                (True, self.standardized),
            )
            for length, values in by_length.items()
            if length <= data.frame_length
        ]
        if max(self.fingerprints, default=0) > data.frame_length:
            references.append(((PREFIX_LENGTH, False), self.prefixes))
        queries = _fingerprint_frames(data, indices, [variant for variant, _ in references])
        is_match = np.zeros(len(indices), bool)
        for ((_, is_standardized), fingerprints), query in zip(references, queries, strict=True):
            # All constant frames standardize to zeros.
            is_distinctive = query.any(axis=1) | (not is_standardized)
            is_match |= match_fingerprints(query, fingerprints) & is_distinctive
        return is_match

    def _match_captures(self, index: Index) -> BoolArray:
        if index.captures is None:
            return np.zeros(len(index.rows), bool)
        seen_rows = set(map(tuple, self.captures.tolist()))
        rows = np.unique(_get_capture_rows(index, np.arange(len(index.rows))), axis=0)
        rows = rows[np.isin(rows[:, 0], self.captures[:, 0])]
        # Unrelated datasets reuse capture numbers, but then disagree on those captures' classes.
        agreements = [tuple(row) in seen_rows for row in rows.tolist() if row[0] >= 0]
        if sum(agreements) < _MIN_CLASS_AGREEMENT * len(agreements):
            rows = rows[rows[:, 0] < 0]
        return np.isin(index.captures, rows[:, 0])


UNKNOWN_LINEAGE = Lineage(has_unknown_history=True)


def _merge_fingerprints(
    first: dict[int, Fingerprints], second: dict[int, Fingerprints]
) -> dict[int, Fingerprints]:
    shared_lengths = first.keys() & second.keys()
    merged = {length: np.concatenate([first[length], second[length]]) for length in shared_lengths}
    return first | second | merged


def _get_capture_rows(index: Index, indices: IntArray) -> IntArray:
    if index.captures is None:
        return np.empty((0, 2), np.int64)
    class_ids = encode_names(np.array(index.classes))[index.labels[indices]]
    return np.stack([index.captures[indices], class_ids], axis=1)


def _fingerprint_frames(
    data: LoadedDataset, indices: IntArray, variants: Sequence[tuple[int, bool]]
) -> list[Fingerprints]:
    """Fingerprint the frames at `indices`, for each (leading sample count, is_standardized)."""
    rows = data.index.rows[indices]
    order, chunk_size = np.argsort(rows), max(1, CHUNK_BYTES // get_frame_bytes(data.iq))
    outputs = [np.empty((len(rows), NUM_DIRECTIONS), np.int16) for _ in variants]
    for start in range(0, len(rows), chunk_size):
        selected = order[start : start + chunk_size]
        frames = read_rows(data.iq, rows[selected])
        for output, (length, is_standardized) in zip(outputs, variants, strict=True):
            cropped = frames[..., :length]
            output[selected] = compute_fingerprints(
                standardize_channels(cropped) if is_standardized else cropped
            )
    return outputs
