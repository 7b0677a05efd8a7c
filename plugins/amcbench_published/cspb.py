"""CSPB.ML: one long signal per .tim file, segmented into frames that stay in one split."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from amcbench import Frames, InputError

_HEADER_BYTES = 8


def _list_signal_files(path: Path) -> list[Path]:
    return [file for depth in ("", "*/", "*/*/") for file in path.glob(f"{depth}signal_*.tim")]


def accepts(path: Path) -> bool:
    return any(path.glob("signal_*.tim")) or any(path.glob("Batch_Dir_*")) or _has_record(path)


def _has_record(path: Path) -> bool:
    return any(path.glob("signal_record*.txt")) and bool(_list_signal_files(path))


@dataclass(frozen=True)
class _SegmentedSignals:
    files: list[Path]
    frames_per_file: int
    length: int

    @property
    def shape(self) -> tuple[int, int, int]:
        return len(self.files) * self.frames_per_file, 2, self.length

    def __getitem__(self, rows: slice) -> NDArray[Any]:
        start, stop, _ = rows.indices(self.shape[0])
        blocks = []
        while start < stop:
            file_index, first_frame = divmod(start, self.frames_per_file)
            num_frames, values_per_frame = (
                min(stop - start, self.frames_per_file - first_frame),
                2 * self.length,
            )
            offset = _HEADER_BYTES + 4 * first_frame * values_per_frame
            blocks.append(
                np.fromfile(
                    self.files[file_index], "<f4", num_frames * values_per_frame, offset=offset
                )
            )
            start += num_frames
        return np.concatenate(blocks).reshape(-1, self.length, 2).swapaxes(1, 2)


def read(path: Path, length: int = 1024) -> Frames:
    metadata, files = _read_signal_record(path), sorted(_list_signal_files(path.absolute()))
    signal_ids = [file.stem.removeprefix("signal_") for file in files]
    if not files or len(set(signal_ids)) < len(signal_ids) or set(signal_ids) - metadata.keys():
        raise InputError(
            f"{path} must hold signal_K.tim files, each once and each with a row in the signal "
            "record. Keep one release in it, without its noise-free batches."
        )
    sizes = [file.stat().st_size for file in files]
    num_samples = (max(sizes) - _HEADER_BYTES) // 8
    if min(sizes) < max(sizes) or np.fromfile(files[0], "<i4", 2).tolist() != [2, num_samples]:
        raise InputError(f"{files[np.argmin(sizes)]} is truncated or damaged. Unpack it again.")
    if not 1 <= length <= num_samples:
        raise InputError(
            f"The signals in {path} have {num_samples:,} samples. Give a :length up to that."
        )
    iq = _SegmentedSignals(files, num_samples // length, length)
    # The releases reuse signal numbers for other signals, so a capture's name includes its SNR.
    captures = [f"{signal_id} at {metadata[signal_id][1]} dB" for signal_id in signal_ids]
    columns = [*zip(*(metadata[signal_id] for signal_id in signal_ids), strict=True), captures]
    labels, snr, groups = (np.repeat(column, iq.frames_per_file) for column in columns)
    return Frames(iq, labels, snr, groups)


def _read_signal_record(path: Path) -> dict[str, tuple[str, float]]:
    """Return each signal's class and in-band SNR, keyed by signal ID."""
    records = sorted(path.glob("signal_record*.txt"))
    if len(records) != 1:
        raise InputError(
            f"{path} holds {len(records)} files named signal_record*.txt. Put the one that belongs "
            "to these signals there."
        )
    try:
        rows = [line.split() for line in records[0].read_text("utf-8-sig").splitlines()]
        return {row[0]: (row[1], float(row[7])) for row in rows if row}
    except (ValueError, IndexError) as error:
        raise InputError(
            f"{records[0]} is not a signal record of nine columns. Get it again."
        ) from error
