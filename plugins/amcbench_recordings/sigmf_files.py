"""SigMF recordings and archives."""

import hashlib
import json
import tarfile
import warnings
from collections.abc import Iterator
from itertools import groupby, pairwise
from pathlib import Path, PurePosixPath
from typing import Any

from sigmf.error import SigMFError
from sigmf.sigmffile import get_dataset_filename_from_metadata

from amcbench import InputError, format_error, sanitize_text
from amcbench_recordings.recording import Capture, Recording, SampleFile

Metadata = dict[str, Any]
_PARSE_ERRORS = (
    SigMFError,
    tarfile.TarError,
    ValueError,
    LookupError,
    TypeError,
    AttributeError,
    OverflowError,
)
_HASH_CHUNK_BYTES = 1 << 22


def open_sigmf(path: Path, member: str | None) -> Recording:
    try:
        text, file, offset, num_bytes = (
            _locate_in_archive(path, member) if _is_archive(path) else _locate_data_file(path)
        )
        metadata = {"captures": [], "annotations": [], **json.loads(text)}
        fields, captures = metadata["global"], metadata["captures"]
        _require_one_complex_channel(path, fields)
        if any(capture.get("core:header_bytes") for capture in captures[1:]):
            raise InputError(f"{path} has headers among its samples. Save it without them.")
        if (digest := fields.get("core:sha512")) and digest.lower() != _compute_sha512(
            file, offset, num_bytes
        ):
            raise ValueError("the hash does not match the samples")
        header_bytes = int(captures[0].get("core:header_bytes", 0)) if captures else 0
        num_bytes -= header_bytes + int(fields.get("core:trailing_bytes", 0))
        samples = SampleFile.from_byte_range(
            file, fields["core:datatype"], offset + header_bytes, num_bytes
        )
        # Sorting validates the annotations now, rather than after the prediction.
        metadata["annotations"].sort(
            key=lambda annotation: int(annotation.get("core:sample_start", 0))
        )
        parsed_captures = tuple(_parse_captures(samples, captures, get_sample_offset(metadata)))
    except _PARSE_ERRORS as error:
        raise InputError(
            f"{path} is not a valid SigMF recording. Repair it, or copy it again: "
            f"{format_error(error)}"
        ) from error
    return Recording(path, samples, fields.get("core:sample_rate"), parsed_captures, metadata)


def get_sample_offset(metadata: Metadata) -> int:
    """Return `core:offset`, the index that the metadata assigns to the file's first sample."""
    return int(metadata["global"].get("core:offset", 0))


def list_members(path: Path) -> list[str | None]:
    """List the valid `member` arguments of `open_sigmf` for `path`."""
    if not _is_archive(path) or not tarfile.is_tarfile(path):
        return [None]
    with tarfile.open(path, "r:") as archive:
        return list(_list_recordings(archive))


def _is_archive(path: Path) -> bool:
    return path.suffix.lower() == ".sigmf"


def _list_recordings(archive: tarfile.TarFile) -> list[str]:
    # macOS packs a file of attributes, named ._NAME, beside each file.
    names = (PurePosixPath(entry.name) for entry in archive if entry.isfile())
    return [
        str(name.with_suffix(""))
        for name in names
        if name.suffix == ".sigmf-meta" and not name.name.startswith("._")
    ]


def _locate_in_archive(path: Path, member: str | None) -> tuple[bytes, Path, int, int]:
    with tarfile.open(path, "r:") as archive:
        names = _list_recordings(archive)
        matches = [name for name in names if member in (None, name, PurePosixPath(name).name)]
        if not names:
            raise ValueError("the archive holds no metadata")
        if len(matches) != 1:
            raise InputError(
                sanitize_text(f"Pick a recording in {path} with --member: {', '.join(names)}.")
            )
        files = {PurePosixPath(entry.name): entry for entry in archive if entry.isfile()}
        metadata_path = PurePosixPath(f"{matches[0]}.sigmf-meta")
        text = archive.extractfile(files[metadata_path]).read()  # type: ignore[union-attr]
        dataset_name = json.loads(text)["global"].get("core:dataset")
        data = (
            files.get(metadata_path.with_suffix(".sigmf-data"))
            or files[metadata_path.parent / dataset_name]
        )
    return text, path, data.offset_data, data.size


def _locate_data_file(path: Path) -> tuple[bytes, Path, int, int]:
    metadata_path = path.with_suffix(".sigmf-meta") if path.suffix == ".sigmf-data" else path
    text = metadata_path.read_bytes()
    with warnings.catch_warnings(action="ignore"):
        data = get_dataset_filename_from_metadata(metadata_path, json.loads(text))
    if data is None:
        raise InputError(
            f"{metadata_path} has no samples. Put {metadata_path.stem}.sigmf-data beside it."
        )
    return text, data, 0, data.stat().st_size


def _require_one_complex_channel(path: Path, fields: Metadata) -> None:
    datatype, channels = fields["core:datatype"], fields.get("core:num_channels", 1)
    if not datatype.startswith("c") or channels != 1:
        kind = "complex" if datatype.startswith("c") else "real"
        channels_text = "1 channel" if channels == 1 else f"{channels} channels"
        raise InputError(
            sanitize_text(
                f"{path} holds {kind} samples ({datatype}) in {channels_text}. Give one channel of "
                "complex I/Q."
            )
        )


def _compute_sha512(file: Path, offset: int, num_bytes: int) -> str:
    digest = hashlib.sha512()
    with file.open("rb") as stream:
        stream.seek(offset)
        for position in range(0, num_bytes, _HASH_CHUNK_BYTES):
            digest.update(stream.read(min(_HASH_CHUNK_BYTES, num_bytes - position)))
    return digest.hexdigest()


def _parse_captures(
    samples: SampleFile, entries: list[Metadata], sample_offset: int
) -> Iterator[Capture]:
    """Yield captures, starting a new one wherever samples were dropped or the frequency changed."""
    states: dict[int, tuple[int, float | None]] = {}
    for entry in entries or [{}]:
        start, frequency = int(entry.get("core:sample_start", 0)), entry.get("core:frequency")
        index_offset = int(entry.get("core:global_index", start)) - start
        index = max(start - sample_offset, 0) if states else 0
        if index < samples.num_samples:
            states[index] = index_offset, None if frequency is None else float(frequency)
    starts = [next(group) for _, group in groupby(sorted(states), states.get)]
    for start, stop in pairwise([*starts, samples.num_samples]):
        index_offset, frequency = states[start]
        yield Capture(samples, start, stop - start, max(index_offset - states[0][0], 0), frequency)
