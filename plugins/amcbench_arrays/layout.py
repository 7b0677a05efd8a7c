"""Conversion of stored frames with any axis order to [n, 2, L]."""

from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from amcbench import FrameArray, InputError
from amcbench_arrays.hdf5 import Hdf5Array
from amcbench_arrays.source_files import ensure_cached_copy
from amcbench_arrays.stored import DiskArray, StoredArray, get_squeezed_shape, slice_axis

LAZY_BYTES = 512 << 20
"""Datasets larger than this, as float32, are read lazily."""
GRAIN_BYTES = 2 << 20
"""If the smallest possible read is larger than this, shuffled reads use a rearranged copy."""
_BLOCK_BYTES = 128 << 20


def list_layouts(components: list[StoredArray]) -> list[str]:
    """Return the orders of the frame (n), I/Q (c) and sample (l) axes that fit the shape."""
    axes = get_squeezed_shape(components[0])
    if any(
        get_squeezed_shape(component) != axes or component.dtype.kind not in "iufc"
        for component in components
    ):
        return []
    num_channels = sum(2 if component.dtype.kind == "c" else 1 for component in components)
    if num_channels == 2 and len(axes) == 2:
        return ["nl", "ln"]
    if num_channels == 1 and len(axes) == 3:
        orders = ["ncl", "nlc", "cnl", "cln", "lcn", "lnc"]
        return [order for order in orders if axes[order.index("c")] == 2]
    if num_channels == 1 and len(axes) == 2:  # I and Q share an axis, in halves or interleaved
        orders = ["ncl", "nlc", "cln", "lcn"]
        return [order for order in orders if axes[order[0] == "n"] % 2 == 0]
    return []


def build_layout_error(description: str, layouts: list[str]) -> InputError:
    choices = " or ".join(f":layout={layout}" for layout in layouts)
    return InputError(
        f"{description} can be read in several ways. Give the order of frames (n), I/Q (c) and "
        f"samples (l) by adding {choices} to the path"
    )


def get_frame_axis(layout: str, axes: tuple[int, ...]) -> int:
    return min(layout.index("n"), len(axes) - 1)


@dataclass(frozen=True)
class FrameView:
    """A lazy [n, 2, L] view of one real or complex array, or of separate I and Q arrays."""

    components: list[StoredArray]
    layout: str

    @property
    def shape(self) -> tuple[int, int, int]:
        other_axes = list(get_squeezed_shape(self.components[0]))
        num_frames = other_axes.pop(self._axis)
        return num_frames, 2, prod(other_axes) // (2 if "c" in self.layout else 1)

    @property
    def _axis(self) -> int:
        return get_frame_axis(self.layout, get_squeezed_shape(self.components[0]))

    def __getitem__(self, rows: slice) -> NDArray[Any]:
        blocks = [slice_axis(component, self._axis, rows) for component in self.components]
        if "c" in self.layout:
            sizes = {"n": blocks[0].shape[self._axis], "c": 2, "l": self.shape[2]}
            block = blocks[0].reshape([sizes[axis_name] for axis_name in self.layout])
            return block.transpose([self.layout.index(axis_name) for axis_name in "ncl"])
        pair = blocks if len(blocks) == 2 else [blocks[0].real, blocks[0].imag]
        return np.stack(
            [component.T if self.layout == "ln" else component for component in pair], axis=1
        )

    def open_frames(self, total_frames: int) -> FrameArray:
        """Return an ndarray if the source is in memory or `total_frames` is small, else a view."""
        first, (num_frames, _, length) = self.components[0], self.shape
        frame_bytes = 8 * length
        if not isinstance(first, DiskArray) or total_frames * frame_bytes <= LAZY_BYTES:
            return self[:]
        axis = [index for index, size in enumerate(first.shape) if size != 1][self._axis]
        if first.get_read_granularity(axis) * frame_bytes <= GRAIN_BYTES:
            return self
        # The cache key is the hash of this exact text, so it must not follow renames.
        copy = ensure_cached_copy(
            first.path,
            f"Arranged(parts={self.components!r}, layout={self.layout!r})",
            num_frames * frame_bytes,
            self._write_copy,
        )
        return FrameView([Hdf5Array(copy, "iq", self.shape, np.dtype(np.float32))], "ncl")

    def _write_copy(self, path: Path) -> None:
        import h5py

        block_size = max(1, _BLOCK_BYTES // (8 * self.shape[2]))
        with h5py.File(path, "w") as file:
            copy = file.create_dataset("iq", self.shape, np.float32)
            for start in range(0, self.shape[0], block_size):
                rows = slice(start, start + block_size)
                copy[rows] = self[rows].astype(np.float32)
