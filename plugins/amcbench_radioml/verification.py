"""Verification of a file and its frames against a published release."""

import hashlib
from pathlib import Path

import numpy as np

from amcbench import Frames, Standing
from amcbench_arrays import ensure_cached_copy
from amcbench_radioml.releases import Fingerprint, Release


def get_standing(release: Release, path: Path, frames: Frames) -> Standing:
    if not _has_shape(release, frames):
        return "other"
    if _has_checksum(release, path):
        return "verified"
    if release.fingerprint and not _has_fingerprint(release.fingerprint, frames):
        return "other"
    return "plausible"


def compute_checksum(path: Path, algorithm: str) -> str:
    with path.open("rb") as stream:
        return f"{algorithm}:{hashlib.file_digest(stream, algorithm).hexdigest()}"


def _has_checksum(release: Release, path: Path) -> bool:
    if not path.is_file() or release.file_bytes not in (None, path.stat().st_size):
        return False

    def get_cached_checksum(algorithm: str) -> str:
        def write_checksum(target: Path) -> None:
            target.write_text(compute_checksum(path, algorithm))

        return ensure_cached_copy(path, f"{algorithm} checksum", 0, write_checksum).read_text()

    algorithms = {expected.partition(":")[0] for expected in release.checksums}
    return any(get_cached_checksum(algorithm) in release.checksums for algorithm in algorithms)


def _has_shape(release: Release, frames: Frames) -> bool:
    for classes in release.classes:
        per_cell = release.per_cell
        sizes = dict.fromkeys(classes, per_cell) if isinstance(per_cell, int) else per_cell
        shape = (len(release.snrs) * sum(sizes.values()), 2, release.length)
        if frames.snr is None or tuple(frames.iq.shape) != shape:
            continue
        labels = np.asarray(frames.labels, str)
        return all(
            np.array_equal(np.sort(frames.snr[labels == name]), np.repeat(release.snrs, size))
            for name, size in sizes.items()
        )
    return False


def _has_fingerprint(expected: Fingerprint, frames: Frames) -> bool:
    iq = frames.iq[:]
    cell = iq[
        (np.asarray(frames.labels, str) == expected.cell[0]) & (frames.snr == expected.cell[1])
    ]
    first_samples = cell[:, :, : len(expected.first_samples[0])]
    power = np.einsum("ncl,ncl->", iq, iq, dtype=np.float64) / (iq.size / 2)
    return bool(
        np.isclose(first_samples, expected.first_samples, rtol=0, atol=1e-7).all(axis=(1, 2)).any()
        and np.allclose(
            [iq.min(), iq.max()], [expected.minimum, expected.maximum], rtol=0, atol=1e-7
        )
        and np.isclose(power, expected.mean_power, rtol=1e-3, atol=0)
    )
