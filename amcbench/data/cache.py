"""An on-disk cache of parsed frames and their index, so that each source is parsed once."""

import shutil
import zipfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import msgspec
import numpy as np

from amcbench.data.arrays import (
    CheckedFrames,
    MappedFrames,
    has_expected_size,
    iter_chunks,
    write_frames,
)
from amcbench.data.dataset import LoadedDataset, Origin
from amcbench.data.index import Index
from amcbench.plugin.components import FrameArray, Frames
from amcbench.utils.files import atomic_write_path, cache_dir, hash_json, locked, write_atomically
from amcbench.utils.logging import log

_CACHE_VERSION = 5
"""Increment when a change to `build_index` alters its output."""
_COLUMNS = (
    *("rows", "labels", "snr_index", "hashes", "groups", "starts", "parts"),
    *("captures", "class_order", "copies"),
)


class _CacheEntry(msgspec.Struct):
    state: str
    origin: Origin
    identity: str
    classes: tuple[str, ...]
    snrs: tuple[float, ...]
    snr_width: int
    shape: tuple[int, ...]
    lazy: bool
    """If true, only the index is cached, and frames are read from the source."""


def load_cached(
    name: str,
    source: object,
    state: object,
    load: Callable[[], Frames],
    index_frames: Callable[[Frames], LoadedDataset],
) -> LoadedDataset:
    """Return the cached dataset for `source`. Call `load` and `index_frames` if `state` changed."""
    directory = cache_dir() / "frames" / hash_json(source)[:24]
    state_hash, lock_path = hash_json([_CACHE_VERSION, state]), directory.with_suffix(".lock")
    # Reads take no lock, so that a read-only cache works.
    if (contents := _read_entry(directory, state_hash)) is None:
        directory.parent.mkdir(parents=True, exist_ok=True)
        with locked(lock_path):
            if (contents := _read_entry(directory, state_hash)) is None:
                log.info("Preparing %s; later commands will find it in the cache.", name)
                contents = _write_entry(directory, state_hash, index_frames(load()))
    entry, index, stored = contents

    def reload_frames() -> FrameArray:
        if entry.lazy:
            return load().iq
        log.info("The cached frames of %s are corrupt. Rebuilding the cache entry.", name)
        iq = load().iq
        with suppress(OSError), locked(lock_path):
            write_frames(directory / "iq.f32", iter_chunks(iq))
            return MappedFrames(directory / "iq.f32", tuple(iq.shape))
        return iq

    hashes = np.empty_like(index.hashes)
    hashes[index.rows] = index.hashes
    iq = CheckedFrames(name, entry.shape, hashes, stored, reload_frames)
    return LoadedDataset(entry.origin, entry.identity, iq, index)


def _read_entry(
    directory: Path, state_hash: str
) -> tuple[_CacheEntry, Index, FrameArray | None] | None:
    # Return None for a missing or corrupt entry, so that the caller rebuilds it.
    with suppress(OSError, ValueError, EOFError, KeyError, zipfile.BadZipFile, msgspec.DecodeError):
        entry = msgspec.json.decode((directory / "entry.json").read_bytes(), type=_CacheEntry)
        if entry.state != state_hash or not (
            entry.lazy or has_expected_size(directory / "iq.f32", entry.shape)
        ):
            return None
        with np.load(directory / "index.npz") as file:
            columns = dict(file)
        if columns.pop("state") == state_hash:  # differs if another process just replaced the entry
            index = Index(entry.classes, entry.snrs, snr_width=entry.snr_width, **columns)
            stored = None if entry.lazy else MappedFrames(directory / "iq.f32", entry.shape)
            return entry, index, stored
    return None


def _write_entry(
    directory: Path, state_hash: str, data: LoadedDataset
) -> tuple[_CacheEntry, Index, FrameArray | None]:
    shutil.rmtree(directory, ignore_errors=True)
    index, shape = data.index, tuple(map(int, data.iq.shape))
    lazy = not isinstance(data.iq, np.ndarray)
    if not lazy:
        write_frames(directory / "iq.f32", iter_chunks(data.iq))
    columns = {name: column for name in _COLUMNS if (column := getattr(index, name)) is not None}
    with (
        atomic_write_path(directory / "index.npz") as temporary_path,
        temporary_path.open("wb") as file,
    ):
        np.savez(file, state=state_hash, **columns)
    entry = _CacheEntry(
        state_hash,
        data.origin,
        data.identity,
        index.classes,
        index.snrs,
        index.snr_width,
        shape,
        lazy,
    )
    write_atomically(directory / "entry.json", msgspec.json.encode(entry))
    return entry, index, data.iq if lazy else MappedFrames(directory / "iq.f32", shape)
