"""Caches the output of slow preprocessors on disk, for every later run on the same frames."""

import hashlib
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import nn

from amcbench.data.arrays import MappedFrames, write_frames
from amcbench.data.dataset import LoadedDataset
from amcbench.data.loader import BatchLoader, create_loader
from amcbench.models.pipeline import make_probe_frames
from amcbench.models.resolve import ConfiguredPreprocessor
from amcbench.training.objective import EVALUATION_BATCH_SIZE
from amcbench.utils.array_types import Float32Array, IntArray
from amcbench.utils.files import cache_dir, hash_json, locked, write_atomically
from amcbench.utils.logging import log
from amcbench.utils.user_files import hash_files


def get_cached_stages(stages: Sequence[ConfiguredPreprocessor]) -> Sequence[ConfiguredPreprocessor]:
    """Return the stages up to the last one that declares `cached`."""
    ends = [end for end, stage in enumerate(stages, 1) if stage.preprocessor.cached]
    return stages[: max(ends, default=0)]


@torch.no_grad()
def create_cached_loader(
    data: LoadedDataset,
    indices: IntArray,
    stages: Sequence[ConfiguredPreprocessor],
    chain: nn.Module,
    device: torch.device,
) -> BatchLoader:
    """Load the frames at `indices` after `stages`, whose modules are in `chain`, on `device`."""
    if not stages:
        return create_loader(data, indices, device)
    shape = (len(indices), *chain(make_probe_frames(2, data.frame_length).to(device)).shape[1:])
    frames_hash = hashlib.sha256(data.index.hashes[indices].data).hexdigest()
    key = hash_json([frames_hash, [stage.spec for stage in stages], device.type, data.frame_length])
    path = cache_dir() / "preprocessed" / f"{key[:24]}.f32"
    checksum_path = path.with_suffix(".digest")

    @torch.no_grad()
    def iter_outputs() -> Iterator[Float32Array]:
        for frames in create_loader(data, indices, device).iter_batches(EVALUATION_BATCH_SIZE):
            yield chain(frames).float().cpu().numpy()

    def is_valid() -> bool:
        return checksum_path.is_file() and hash_files([path]).get(path) == checksum_path.read_text(
            errors="replace"
        )

    if not is_valid():
        with locked(path.with_suffix(".lock")):
            if not is_valid():
                log.info("Caching %s of %s frames.", stages[-1].label, f"{len(indices):,}")
                write_frames(path, iter_outputs())
                write_atomically(checksum_path, hash_files([path])[path].encode())
    rows = np.arange(len(indices))
    return BatchLoader(MappedFrames(path, shape), rows, data.index.labels[indices], device)
