"""Loads the batches of one split: resident on the device if they fit, streamed otherwise."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from amcbench.data.arrays import BLOCK_BYTES, get_frame_bytes, read_rows
from amcbench.data.dataset import LoadedDataset
from amcbench.plugin.components import FrameArray
from amcbench.utils.array_types import IntArray

Mask = NDArray[np.bool_]

RESIDENT_BYTES = 1 << 30
WINDOW_BYTES = 256 << 20
_MAX_FREE_MEMORY_FRACTION = 0.4


@dataclass(frozen=True)
class Batches:
    """Consecutive batches of one size, as indices into tensors on the device."""

    frames: Tensor
    labels: Tensor
    indices: Tensor
    """Of shape [number of batches, batch size]."""
    window_size: int | None = None
    """The maximum length of `frames` if they are streamed, or None if they are resident."""

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, selection: slice) -> "Batches":
        return replace(self, indices=self.indices[selection])

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        for indices in self.indices:
            yield self.frames.index_select(0, indices), self.labels.index_select(0, indices)

    def allocate_static(self) -> "Batches":
        """Return tensors at fixed addresses that can hold any window of the same loader."""
        if self.window_size is None:
            return self
        frames = self.frames.new_zeros(self.window_size, *self.frames.shape[1:])
        return replace(self, frames=frames, labels=self.labels.new_zeros(self.window_size))


class BatchLoader:
    def __init__(
        self, source: FrameArray, rows: IntArray, labels: IntArray, device: torch.device
    ) -> None:
        self.source, self.rows, self.device = source, rows, device
        self.labels = torch.from_numpy(labels.astype(np.int64)).to(device)
        self._is_large = len(rows) * get_frame_bytes(source) > RESIDENT_BYTES
        self._resident: Tensor | None = None
        if not self._is_large:
            self._resident = torch.from_numpy(read_rows(source, rows)).to(device)
        elif self._fits_on_gpu():
            self._resident = torch.empty(len(rows), *source.shape[1:], device=device)
            for indices, frames in self._stream_windows(np.argsort(rows), 1):
                self._resident[indices] = frames

    def __len__(self) -> int:
        return len(self.rows)

    def iter_windows(self, batch_size: int) -> Iterator[Tensor]:
        """Yield the frames in order, on the device, in windows that hold whole batches."""
        if self._resident is not None:
            yield self._resident
        else:
            yield from (x for _, x in self._stream_windows(np.arange(len(self)), batch_size))

    def iter_batches(self, batch_size: int) -> Iterator[Tensor]:
        for window in self.iter_windows(batch_size):
            # Copies, because a model may write to its input.
            yield from (batch.clone() for batch in split_into_batches(window, batch_size))

    def iter_shuffled(
        self, batch_size: int, seed: int, mask: Mask | None = None
    ) -> Iterator[Batches]:
        """Yield one pass over the frames in `mask`. Resident and streamed frames have one order."""
        order = self._shuffle_indices(np.random.RandomState(seed), batch_size)
        order = order if mask is None else order[mask[order]]
        if len(order) % batch_size == 1:
            order = order[:-1]  # Batch normalization cannot train on one frame.
        if self._resident is not None:
            indices = torch.from_numpy(order).to(self.device)
            yield from _split_remainder(Batches(self._resident, self.labels, indices), batch_size)
            return
        window_size = min(self._get_window_size(batch_size), len(self))
        for indices, frames in self._stream_windows(order, batch_size):
            in_order = torch.arange(len(frames), device=self.device)
            window = Batches(frames, self.labels[indices], in_order, window_size)
            yield from _split_remainder(window, batch_size)

    def get_example_batch(self, batch_size: int) -> tuple[Tensor, Tensor]:
        return next(iter(next(self.iter_shuffled(batch_size, 0))))

    def _shuffle_indices(self, rng: np.random.RandomState, batch_size: int) -> IntArray:
        if not self._is_large:
            return rng.permutation(len(self))
        # Blocks that are contiguous on disk are assigned to windows, and shuffled within them.
        block_size = max(1, BLOCK_BYTES // get_frame_bytes(self.source))
        blocks = np.split(np.argsort(self.rows), range(block_size, len(self), block_size))
        order = np.concatenate([blocks[index] for index in rng.permutation(len(blocks))])
        window_size = self._get_window_size(batch_size)
        for window in np.split(order, range(window_size, len(self), window_size)):
            rng.shuffle(window)
        return order

    def _stream_windows(self, order: IntArray, batch_size: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield each window's indices and frames, while a thread reads the next window."""
        size = self._get_window_size(batch_size)
        windows = np.split(order, range(size, len(order) - 1, size))
        with ThreadPoolExecutor(1) as reader:
            pending = reader.submit(read_rows, self.source, self.rows[windows[0]])
            for next_index, indices in enumerate(windows, 1):
                frames = torch.from_numpy(pending.result()).to(self.device)
                if next_index < len(windows):
                    pending = reader.submit(read_rows, self.source, self.rows[windows[next_index]])
                yield torch.from_numpy(indices).to(self.device), frames

    def _get_window_size(self, batch_size: int) -> int:
        return batch_size * max(1, WINDOW_BYTES // (batch_size * get_frame_bytes(self.source)))

    def _fits_on_gpu(self) -> bool:
        if self.device.type != "cuda":
            return False
        free_bytes, _ = torch.cuda.mem_get_info(self.device)
        return len(self) * get_frame_bytes(self.source) < _MAX_FREE_MEMORY_FRACTION * free_bytes


def _split_remainder(window: Batches, batch_size: int) -> Iterator[Batches]:
    """Reshape the flat indices of `window` into full batches, then any partial batch."""
    num_full = len(window.indices) // batch_size * batch_size
    for indices in window.indices[:num_full], window.indices[num_full:]:
        if len(indices):
            yield replace(window, indices=indices.view(-1, min(batch_size, len(indices))))


def split_into_batches(values: Tensor, size: int) -> tuple[Tensor, ...]:
    """Split `values`. A single last frame joins the previous batch, as `squeeze()` breaks on it."""
    return values.tensor_split(list(range(size, len(values) - 1, size)))


def create_loader(data: LoadedDataset, positions: IntArray, device: torch.device) -> BatchLoader:
    """Return a loader of the frames at `positions`, without preprocessing."""
    return BatchLoader(data.iq, data.index.rows[positions], data.index.labels[positions], device)
