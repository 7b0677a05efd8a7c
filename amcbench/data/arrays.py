"""Chunked reads from frame arrays that may be larger than memory."""

import hashlib
import math
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from amcbench.plugin.components import FrameArray
from amcbench.utils.array_types import Float32Array, IntArray
from amcbench.utils.errors import InputError
from amcbench.utils.files import atomic_write_path, cache_dir

BLOCK_BYTES = 256 << 10
"""Rows separated by at most this many bytes are fetched in one read."""
CHUNK_BYTES = 16 << 20
Hashes = NDArray[np.uint64]


class MappedFrames:
    """A raw float32 file. Each read maps only its rows, which bounds resident memory."""

    def __init__(self, path: Path, shape: tuple[int, ...]) -> None:
        self.shape = shape
        self._file = path.open("rb")
        weakref.finalize(self, self._file.close)

    def __getitem__(self, rows: slice, /) -> Float32Array:
        start, stop, _ = rows.indices(self.shape[0])
        shape = (stop - start, *self.shape[1:])
        return np.memmap(self._file, "<f4", "r", start * get_frame_bytes(self), shape)


class CheckedFrames:
    """Frames on disk, verified against their hashes on every read."""

    def __init__(
        self,
        name: str,
        shape: tuple[int, ...],
        hashes: Hashes,
        stored: FrameArray | None,
        reload: Callable[[], FrameArray],
    ) -> None:
        """Verify `stored` against `hashes`, in row order. On a mismatch, call `reload` once."""
        self.shape, self._name, self._hashes = shape, name, hashes
        self._stored, self._reload = stored, reload

    def __getitem__(self, rows: slice, /) -> Float32Array:
        return self.read(np.arange(*rows.indices(self.shape[0])))

    def read(self, rows: IntArray) -> Float32Array:
        frames = self._read_verified(rows)
        if frames is None:
            self._stored = self._reload()
            frames = self._read_verified(rows)
        if frames is None:
            raise InputError(
                f"{self._name} changed during the command. Run the command again; if the error "
                f"persists, delete {cache_dir()}."
            )
        return frames

    def _read_verified(self, rows: IntArray) -> Float32Array | None:
        if self._stored is None or tuple(self._stored.shape) != self.shape:
            return None
        # The exception for a truncated or replaced file depends on the format's library.
        with suppress(InputError, OSError, ValueError, IndexError, KeyError):
            frames = read_rows(self._stored, rows)
            if np.array_equal(hash_frames(frames), self._hashes[rows]):
                return frames
        return None


def hash_frames(frames: Float32Array) -> Hashes:
    # Adding 0 turns -0 into 0.
    hashes = (
        hashlib.sha256(frame).digest()[:8]
        for chunk in iter_chunks(frames)
        for frame in chunk + np.float32(0)
    )
    return np.frombuffer(b"".join(hashes), "<u8")


def get_frame_bytes(frames: FrameArray) -> int:
    return 4 * math.prod(frames.shape[1:])


def has_expected_size(path: Path, shape: tuple[int, ...]) -> bool:
    return path.is_file() and path.stat().st_size == 4 * math.prod(shape)


def write_frames(path: Path, blocks: Iterable[Float32Array]) -> None:
    with atomic_write_path(path) as temporary_path, temporary_path.open("wb") as file:
        for block in blocks:
            file.write(np.ascontiguousarray(block, "<f4").data)


def read_slice(frames: FrameArray, start: int, stop: int) -> Float32Array:
    # Values that overflow float32 become infinite, which `build_index` reports.
    with np.errstate(over="ignore"):
        return np.ascontiguousarray(frames[start:stop], dtype="<f4")


def iter_chunks(frames: FrameArray) -> Iterator[Float32Array]:
    num_frames, chunk_size = frames.shape[0], max(1, CHUNK_BYTES // get_frame_bytes(frames))
    for start in range(0, num_frames, chunk_size):
        yield read_slice(frames, start, min(start + chunk_size, num_frames))


def read_rows(frames: FrameArray, rows: IntArray) -> Float32Array:
    """Return `frames[rows]`, reading in file order and coalescing nearby rows."""
    if isinstance(frames, CheckedFrames):
        return frames.read(rows)
    if not len(rows):
        return np.empty((0, *frames.shape[1:]), np.float32)
    order = np.argsort(rows)
    offsets = rows[order].astype(np.int64) * get_frame_bytes(frames)
    breaks = (np.diff(offsets) > BLOCK_BYTES) | (np.diff(offsets // CHUNK_BYTES) > 0)
    output = np.empty((len(rows), *frames.shape[1:]), np.float32)
    for output_indices in np.split(order, np.flatnonzero(breaks) + 1):
        block_rows = rows[output_indices]
        output[output_indices] = read_slice(frames, int(block_rows[0]), int(block_rows[-1]) + 1)[
            block_rows - block_rows[0]
        ]
    return output
