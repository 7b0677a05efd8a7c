"""Streaming access to the members of a zip, a tar or a compressed file, without extraction."""

import bz2
import gzip
import io
import lzma
import tarfile
import zipfile
from collections.abc import Callable, Generator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

_ZIP_SIGNATURE = b"PK\x03\x04"
_DECOMPRESSORS: dict[bytes, Callable[..., Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ\0": lzma.open,
}
_HEADER_BYTES = 512
_BUFFER_BYTES = 1 << 16


@dataclass(frozen=True)
class ArchiveMember:
    name: str
    header: bytes
    stream: IO[bytes]
    """Positioned at the start, and valid only until the iterator advances."""
    size: int
    """The size in bytes, or a lower bound if the container does not record it."""


def read_header(path: Path) -> bytes:
    with path.open("rb") as stream:
        return stream.read(_HEADER_BYTES)


def is_archive(header: bytes) -> bool:
    return header.startswith((_ZIP_SIGNATURE, *_DECOMPRESSORS)) or _is_tar(header)


def list_zip_members(path: Path) -> list[str]:
    """Return a zip's member names, or [] for other files. Listing a tar needs a full scan."""
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.namelist()
    except (OSError, zipfile.BadZipFile):
        return []


def iter_members(path: Path) -> Generator[ArchiveMember]:
    """Yield the regular files in an archive, or the file itself if it is not an archive."""
    if not read_header(path).startswith(_ZIP_SIGNATURE):
        with path.open("rb") as stream:
            yield from _unwrap_member(_open_member(path.name, stream, path.stat().st_size))
        return
    with zipfile.ZipFile(path) as archive:
        for entry in archive.infolist():
            with archive.open(entry) as member_stream:
                yield from _unwrap_member(
                    _open_member(entry.filename, member_stream, entry.file_size)
                )


def drain_stream(stream: IO[bytes]) -> None:
    """Read to the end, where a compressed stream verifies its checksum."""
    while stream.read(_BUFFER_BYTES):
        pass


def _is_tar(header: bytes) -> bool:
    return header[257:262] == b"ustar"


def _open_member(name: str, stream: Any, size: int) -> ArchiveMember:
    buffered = io.BufferedReader(stream, _BUFFER_BYTES)
    return ArchiveMember(name, buffered.peek(_HEADER_BYTES)[:_HEADER_BYTES], buffered, size)


def _unwrap_member(member: ArchiveMember) -> Generator[ArchiveMember]:
    for magic, decompress in _DECOMPRESSORS.items():
        if member.header.startswith(magic):
            member = _open_member(member.name, decompress(member.stream), member.size)
            break
    if not _is_tar(member.header):
        yield member
        return
    with tarfile.open(fileobj=member.stream, mode="r:") as archive:
        for entry in archive:
            if entry.isfile():
                yield _open_member(entry.name, archive.extractfile(entry), entry.size)
    drain_stream(member.stream)
