"""Frame validation, canonical ordering, content hashing and detection of leakage groups."""

import hashlib
import re
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from amcbench.data.arrays import Hashes, hash_frames, iter_chunks
from amcbench.data.copies import find_copies
from amcbench.data.overlap import find_overlaps
from amcbench.plugin.components import FrameArray, Frames
from amcbench.utils.array_types import FloatArray, IntArray
from amcbench.utils.errors import InputError
from amcbench.utils.files import hash_json

MAX_CLASSES = 1000
SPLIT_NAMES = ("training", "validation", "test")
_BIN_WIDTHS = (2, 5, 10)
_MIN_CELL_SIZE = 10


@dataclass(frozen=True)
class Index:
    """Per-frame metadata in canonical order: by class name, then SNR, then content hash."""

    classes: tuple[str, ...]
    snrs: tuple[float, ...]
    rows: IntArray
    """Each frame's row in the source array."""
    labels: IntArray
    snr_index: IntArray
    hashes: Hashes
    groups: IntArray | None = None
    """Each frame's group: the first frame linked to it by a capture or shared samples.

    None if no frames are linked.
    """
    starts: FloatArray | None = None
    """Each frame's start within its stream, in frame lengths. None if there are captures."""
    parts: IntArray | None = None
    """Each frame's official split, as an index into `SPLIT_NAMES`."""
    snr_width: int = 0
    """The width in dB of the bins centered on `snrs`, or 0 if the SNRs are not binned."""
    captures: IntArray | None = None
    """Each frame's capture, encoded by `encode_names`, so that other datasets can be matched."""
    class_order: IntArray | None = None
    """`Frames.class_order` as indices into `classes`. None if the source has no such order."""
    copies: IntArray | None = None
    """Columns (a, b): a sample of the frames that are noisy or rotated copies of each other."""

    @property
    def cells(self) -> IntArray:
        return self.labels * (len(self.snrs) or 1) + self.snr_index

    def get_high_snr_mask(self, positions: IntArray) -> NDArray[np.bool_]:
        """Return a mask of the `positions` whose SNR is at least their class's median."""
        snr, labels = self.snr_index[positions], self.labels[positions]
        medians = np.zeros(len(self.classes))
        for label in np.unique(labels):
            medians[label] = np.median(snr[labels == label])
        return snr >= medians[labels]

    @property
    def has_captures(self) -> bool:
        return self.groups is not None and self.starts is None

    def format_cell(self, position: int) -> str:
        name = self.classes[self.labels[position]]
        return f"{name} at {self.snrs[self.snr_index[position]]:g} dB" if self.snrs else name

    def hash_content(self) -> str:
        content = hashlib.sha256(self.cells.astype("<i8").data)
        content.update(self.hashes.astype("<u8").data)
        return hash_json([self.classes, self.snrs, content.hexdigest()])

    def bin_snrs(self) -> "Index":
        """Return the index with per-frame measured SNRs binned. The frame order is unchanged."""
        if not _has_measured_snrs(self):
            return self
        for width in _BIN_WIDTHS:
            centers = np.floor(np.array(self.snrs) / width + 0.5) * width + 0.0
            snrs, codes = np.unique(centers, return_inverse=True)
            index = replace(
                self, snrs=tuple(snrs.tolist()), snr_index=codes[self.snr_index], snr_width=width
            )
            if _get_small_cell_fraction(index) <= 0.1:
                break
        return index


def _has_measured_snrs(index: Index) -> bool:
    """Return whether the SNRs are too numerous or too sparse to be nominal levels."""
    sizes, num_snrs = np.unique(index.cells, return_counts=True)[1], len(index.snrs)
    occupancy = len(sizes) / (len(index.classes) * (num_snrs or 1))
    if num_snrs < 4 or (occupancy == 1 and sizes.min() == sizes.max()):
        return False
    if index.has_captures and occupancy <= 0.5:  # one SNR per capture
        return True
    has_small_cell = int(sizes.min()) < 3
    return num_snrs > 200 or (
        has_small_cell and (num_snrs > 64 or _get_small_cell_fraction(index) > 0.5)
    )


def _get_small_cell_fraction(index: Index) -> float:
    sizes = np.unique(index.cells, return_counts=True)[1]
    return float(sizes[sizes < _MIN_CELL_SIZE].sum() / sizes.sum())


def build_index(frames: Frames, name: str, generated: bool = False) -> Index:
    """Validate and index `frames`.

    If `generated`, keep the source order within each cell, since the last bits of generated
    samples, and therefore their hashes, differ between machines.
    """
    _check_shapes(frames, name)
    classes, labels = _encode_labels(np.asarray(frames.labels), name)
    snrs, snr_index = _encode_snrs(frames.snr, len(labels), name)
    parts = None if frames.parts is None else _encode_splits(np.asarray(frames.parts), name)
    hashes = _hash_finite_frames(frames.iq, name)
    within_cell = () if generated else (hashes,) if parts is None else (parts, hashes)
    rows = np.lexsort((*within_cell, snr_index, labels))
    index = Index(classes, snrs, rows, labels[rows], snr_index[rows], hashes[rows])
    groups, starts = _find_groups(frames, index)
    # A capture for each frame is the user's statement that the frames are independent.
    is_independent = frames.groups is not None and len(np.unique(frames.groups)) == len(rows)
    copies = None if is_independent else find_copies(frames.iq, rows, index.labels, index.snr_index)
    has_class_order = sorted(frames.class_order or ()) == sorted(classes)
    class_order = [classes.index(name) for name in frames.class_order or () if has_class_order]
    return replace(
        index,
        groups=groups,
        starts=starts,
        copies=copies,
        parts=None if parts is None else parts[rows],
        captures=None if frames.groups is None else encode_names(np.asarray(frames.groups))[rows],
        class_order=np.array(class_order) if class_order else None,
    )


def encode_names(names: NDArray[Any]) -> IntArray:
    """Return each whole number as itself, and any other name as a negative hash.

    Stored weights files depend on this.
    """

    def encode_name(name: object) -> int:
        text = name.decode(errors="replace") if isinstance(name, bytes) else str(name)
        number = re.fullmatch(r"([0-9]{1,18})(\.0)?", text)
        return int(number[1]) if number else -1 - int(hash_json(text)[:15], 16)

    unique_names, codes = np.unique(names, return_inverse=True)
    return np.array([encode_name(name) for name in unique_names.tolist()], np.int64)[codes]


def _find_groups(frames: Frames, index: Index) -> tuple[IntArray | None, FloatArray | None]:
    """Return `Index.groups` and `Index.starts`."""
    positions = np.arange(len(index.rows))
    first_duplicate = _find_first_occurrences(index.hashes)
    links = [
        find_overlaps(
            frames.iq, index.rows, index.labels, np.flatnonzero(first_duplicate == positions)
        ),
        np.stack([first_duplicate, positions, 0 * positions])[:, first_duplicate != positions],
    ]
    if frames.groups is not None:
        first = _find_first_occurrences(np.asarray(frames.groups)[index.rows])
        links.append(np.stack([first, positions, 0 * positions])[:, first != positions])
    earlier, later, hop = np.concatenate(links, axis=1)
    if not len(hop):
        return None, None
    groups, starts = _merge_links(len(positions), earlier, later, hop)
    if any(link_array.size for link_array in links[2:]):
        return groups, None
    # Circular shifts of a frame overlap in a cycle, which has no time order to split along.
    starts[np.isin(groups, groups[earlier[starts[later] - starts[earlier] != hop]])] = 0
    return groups, starts / frames.iq.shape[2]


def _find_first_occurrences(values: NDArray[Any]) -> IntArray:
    _, first, inverse = np.unique(values, return_index=True, return_inverse=True)
    return first[inverse]


def _merge_links(
    num_frames: int, earlier: IntArray, later: IntArray, hop: IntArray
) -> tuple[IntArray, IntArray]:
    """Run union-find with offsets. Return each frame's root and its start relative to the root."""
    root, starts = np.arange(num_frames), np.zeros(num_frames, np.int64)
    while (disjoint := root[earlier] != root[later]).any():
        earlier, later, hop = earlier[disjoint], later[disjoint], hop[disjoint]
        low, high = np.sort([root[earlier], root[later]], axis=0)
        offset = (starts[earlier] + hop - starts[later]) * np.where(root[later] == high, 1, -1)
        order = np.lexsort((offset, low, high))
        selected = order[np.unique(high[order], return_index=True)[1]]
        root[high[selected]], starts[high[selected]] = low[selected], offset[selected]
        while (root != root[root]).any():
            root, starts = root[root], starts + starts[root]
    return root, starts


def _encode_splits(split_names: NDArray[Any], name: str) -> IntArray:
    unique_names, codes = np.unique(split_names.astype(str), return_inverse=True)
    if unknown := set(unique_names.tolist()) - set(SPLIT_NAMES):
        raise InputError(
            f"{name} has the unknown split {min(unknown)!r}. Use one of: {', '.join(SPLIT_NAMES)}."
        )
    return np.array([SPLIT_NAMES.index(split_name) for split_name in unique_names], np.int8)[codes]


def _check_shapes(frames: Frames, name: str) -> None:
    shape = tuple(frames.iq.shape)
    if 0 in shape:
        raise InputError(f"{name} holds no samples: its frames have the shape {list(shape)}.")
    if len(shape) != 3 or shape[1] != 2 or np.asarray(frames.iq[:1]).dtype.kind not in "fiu":
        raise InputError(f"The frames of {name} must be real and [n, 2, L], not {list(shape)}.")
    columns = frames.labels, frames.snr, frames.groups, frames.parts
    for column_name, values in zip(("labels", "SNRs", "groups", "parts"), columns, strict=True):
        if values is not None and np.shape(values) != shape[:1]:
            raise InputError(
                f"{name} has {shape[0]:,} frames but {column_name} of shape "
                f"{list(np.shape(values))}. Give one for each frame."
            )


def _encode_labels(labels: NDArray[Any], name: str) -> tuple[tuple[str, ...], IntArray]:
    unique_labels, codes = np.unique(labels, return_inverse=True)
    if not 2 <= len(unique_labels) <= MAX_CLASSES:
        raise InputError(
            f"{name} has {len(unique_labels):,} distinct labels; use 2 to {MAX_CLASSES:,} classes."
        )
    names = [
        label.decode() if isinstance(label, bytes) else str(label)
        for label in unique_labels.tolist()
    ]
    classes = tuple(sorted(names, key=lambda text: (_get_natural_sort_key(text), text)))
    return classes, np.array([classes.index(label) for label in names])[codes]


def _get_natural_sort_key(text: str) -> str:
    return re.sub(r"[0-9]+", lambda number: number[0].zfill(20), text)


def _encode_snrs(
    snr: NDArray[Any] | None, num_frames: int, name: str
) -> tuple[tuple[float, ...], IntArray]:
    if snr is None:
        return (), np.zeros(num_frames, np.int64)
    values = np.asarray(snr)
    if values.dtype.kind not in "fiu" or not np.isfinite(values).all():
        raise InputError(f"The SNRs of {name} must all be finite numbers. Fix or remove them.")
    # Rounded, so that float32 and float64 copies agree; adding 0 turns -0 into 0.
    unique_snrs, codes = np.unique(values.astype(float).round(4) + 0.0, return_inverse=True)
    return tuple(unique_snrs.tolist()), codes


def _hash_finite_frames(iq: FrameArray, name: str) -> Hashes:
    hashes: list[Hashes] = []
    for chunk in iter_chunks(iq):
        finite = np.isfinite(chunk).all(axis=(1, 2))
        if not finite.all():
            raise InputError(
                f"Frame {sum(map(len, hashes)) + finite.argmin():,} of {name} holds NaN or "
                "infinite samples. Remove or repair such frames."
            )
        hashes.append(hash_frames(chunk))
    return np.concatenate(hashes)
