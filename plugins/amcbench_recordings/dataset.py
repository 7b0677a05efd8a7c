"""Recordings as a dataset, labelled by class directories or by SigMF annotations."""

import zlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from amcbench import Frames, InputError, log, sanitize_text
from amcbench_field.band import FRAME_LENGTH, ComplexArray
from amcbench_recordings.background import Background, SearchBand, estimate_background
from amcbench_recordings.bursts import find_bursts, split_long_bursts
from amcbench_recordings.families import get_family
from amcbench_recordings.file_names import find_recordings, has_header
from amcbench_recordings.formats import open_recording
from amcbench_recordings.recording import Capture, Recording
from amcbench_recordings.sigmf_files import Metadata, get_sample_offset, list_members
from amcbench_recordings.spectra import compute_power
from amcbench_recordings.tuning import Band, extract_frames, find_band

_IGNORED_LABELS = (None, "", "unsure", "no signal")
_SPLIT_NAMES = ("train", "training", "val", "valid", "validation", "dev", "test", "testing")
_MIN_ANNOTATION_SAMPLES = 128
LabelledRange = tuple[str, Background, int, int]
"""The label, the capture's background, and the start and stop sample."""


def read_recordings(path: Path, datatype: str, keep_dc: bool, most: int, groups: str) -> Frames:
    """Read up to `most` frames of each class from each recording."""
    if most < 1:
        raise InputError(f"most is {most}. Give 1 or more frames per recording.")
    if groups not in ("recording", "none"):
        raise InputError(f"groups is 'recording' or 'none', not '{groups}'.")
    # Frames may overlap only if grouping keeps them in the same split.
    hop = FRAME_LENGTH if groups == "none" else FRAME_LENGTH // 4
    frame_arrays, labels, recording_names = [], [], []
    for name, directory_label, recording in _open_recordings(path, datatype):
        ranges = (
            _read_annotated_ranges(recording, keep_dc)
            if directory_label is None
            else _detect_ranges(recording, directory_label, keep_dc)
        )
        ranges_by_label: dict[str, list[LabelledRange]] = {}
        for labelled_range in ranges:
            ranges_by_label.setdefault(labelled_range[0], []).append(labelled_range)
        for label, label_ranges in ranges_by_label.items():
            frames = _sample_frames(label_ranges, most, hop)
            frame_arrays.append(np.stack([frames.real, frames.imag], axis=1))
            labels += [label] * len(frames)
            recording_names += [_get_capture_name(name, recording)] * len(frames)
        if not ranges_by_label:
            log.warning(sanitize_text(f"No signal was found in {name}, so it is skipped."))
    if not frame_arrays:
        raise InputError(
            f"No signal was found in {path}. Check a recording with `amcbench predict`."
        )
    return Frames(
        np.concatenate(frame_arrays),
        np.array(labels),
        groups=None if groups == "none" else np.array(recording_names),
    )


def _get_capture_name(name: str, recording: Recording) -> str:
    """Add a checksum to `name`, since other datasets may hold other recordings of that name."""
    start = recording.samples.num_samples // 2
    return f"{name} {zlib.crc32(recording.samples.read(start, start + 4096).tobytes()):08x}"


def _open_recordings(path: Path, datatype: str) -> Iterator[tuple[str, str | None, Recording]]:
    """Yield (name, label, recording). The label is None if annotations give the classes."""
    root, files = (path, sorted(find_recordings(path))) if path.is_dir() else (path.parent, [path])
    if path.is_dir() and (npy_file := next(path.rglob("*.npy"), None)):
        log.warning(
            sanitize_text(
                f".npy files such as {npy_file} are skipped, since they may hold frames. To train "
                "on one as a recording, convert it: np.load(OLD).astype('c8').tofile('NEW.cf32')"
            )
        )
    opened = [
        (
            file.relative_to(root),
            member,
            open_recording(file, None if has_header(file) else datatype, None, member),
        )
        for file in _exclude_described_files(files)
        for member in list_members(file)
    ]
    # Directories that hold only the user's annotations may mean something else, such as dates.
    is_annotated = all(
        any(_get_label(annotation) and not _is_predicted(annotation) for annotation in annotations)
        for annotations in (recording.metadata["annotations"] for *_, recording in opened)
    )
    directory_labels = _get_directory_labels([relative_path for relative_path, *_ in opened])
    for relative_path, member, recording in opened:
        directory_label = None if is_annotated else directory_labels[relative_path]
        has_labels = any(map(_get_label, recording.metadata["annotations"]))
        if not (directory_label or has_labels):
            raise InputError(
                sanitize_text(
                    f"{root / relative_path} has no class. Move it into a directory named "
                    "for its class, or give it SigMF annotations with a core:label."
                )
            )
        yield "/".join(filter(None, [relative_path.as_posix(), member])), directory_label, recording


def _get_directory_labels(paths: list[Path]) -> dict[Path, str | None]:
    """Return each path's first directory, other than a split's if every path is under one."""
    has_splits = all(any(name.lower() in _SPLIT_NAMES for name in p.parts[:-1]) for p in paths)
    ignored_names = _SPLIT_NAMES if has_splits else ()
    return {
        path: next((name for name in path.parts[:-1] if name.lower() not in ignored_names), None)
        for path in paths
    }


def _exclude_described_files(files: list[Path]) -> list[Path]:
    """Exclude raw files that a .sigmf-meta file refers to, since they are read through it."""
    metadata_files = (file for file in files if file.suffix == ".sigmf-meta")
    described = {open_recording(metadata_file).samples.file for metadata_file in metadata_files}
    return [file for file in files if file not in described]


def _get_label(annotation: Metadata) -> str | None:
    label = annotation.get("core:label")
    return None if label in _IGNORED_LABELS else str(label)


def _is_predicted(annotation: Metadata) -> bool:
    """Return whether `annotation` is as `predict --annotate` wrote it, with its label unedited."""
    if not str(annotation.get("core:generator")).startswith("amcbench "):
        return False
    comment = str(annotation.get("core:comment"))
    guess = comment.rpartition("; ")[2].rpartition(", confidence ")[0]
    return annotation.get("core:label") in (guess, get_family(guess))


def _detect_ranges(recording: Recording, label: str, keep_dc: bool) -> Iterator[LabelledRange]:
    for capture in recording.captures:
        background = estimate_background(capture, SearchBand(), keep_dc)
        yield from (
            (label, background, *chunk) for chunk in split_long_bursts(find_bursts(background))
        )


def _read_annotated_ranges(recording: Recording, keep_dc: bool) -> Iterator[LabelledRange]:
    offset = get_sample_offset(recording.metadata)
    for capture in recording.captures:
        background = estimate_background(capture, SearchBand(), keep_dc)
        for annotation in recording.metadata["annotations"]:
            start = int(annotation.get("core:sample_start", 0)) - offset - capture.start
            if not (label := _get_label(annotation)) or not 0 <= start < capture.num_samples:
                continue
            try:
                stop = min(
                    start + int(annotation.get("core:sample_count", capture.num_samples)),
                    capture.num_samples,
                )
                annotation_background = replace(
                    background,
                    search_band=_get_search_band(annotation, capture, recording.sample_rate),
                )
            except (TypeError, ValueError, OverflowError) as error:
                raise InputError(
                    f"An annotation of {recording.path} has a non-numeric sample range or "
                    "frequency edge. Repair it."
                ) from error
            if stop - start >= _MIN_ANNOTATION_SAMPLES:
                yield from (
                    (label, annotation_background, *chunk)
                    for chunk in split_long_bursts([(start, stop)])
                )


def _get_search_band(
    annotation: Metadata, capture: Capture, sample_rate: float | None
) -> SearchBand:
    low, high = (annotation.get(f"core:freq_{side}_edge") for side in ("lower", "upper"))
    if low is None or high is None or not sample_rate:
        return SearchBand()
    centre = (low + high) / 2
    # The edges are usually absolute frequencies, but some files store offsets.
    centre -= (capture.frequency or 0) * (abs(centre) > sample_rate / 2)
    return SearchBand(centre / sample_rate, min(0.75 * (high - low) / sample_rate, 0.5))


def _sample_frames(ranges: list[LabelledRange], max_frames: int, hop: int) -> ComplexArray:
    """Extract up to `max_frames` unit-power frames, spread evenly over `ranges`."""
    num_ranges = min(len(ranges), max_frames)
    frame_arrays = []
    for index in range(num_ranges):
        _, background, start, stop = ranges[index * len(ranges) // num_ranges]
        samples = background.read(start, stop)
        band = find_band(samples, background) or Band(
            background.search_band.centre, 2 * background.search_band.half_width
        )
        decimation = band.get_decimation(len(samples), FRAME_LENGTH)
        frame_arrays.append(
            extract_frames(samples, band, decimation, FRAME_LENGTH, max_frames // num_ranges, hop)[
                0
            ]
        )
    frames = np.concatenate(frame_arrays)
    return frames / np.sqrt(compute_power(frames).mean(axis=1, keepdims=True) + 1e-30)
