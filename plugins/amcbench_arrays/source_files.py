"""Plain files and zip members, and cached copies of those that cannot be read in place."""

import hashlib
import logging
import os
import time
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from shutil import copyfileobj, disk_usage
from typing import IO

from amcbench import InputError, cache_dir, locked

log = logging.getLogger("amcbench")
_MAX_SEARCH_DEPTH = 6
"""From its cache directory, kagglehub's datasets/OWNER/SLUG/versions/1/ has the depth 5."""
_COMPLETE_MTIME = 1_000_000_000
"""The sentinel mtime of a complete copy. Any later write changes it."""


@dataclass(frozen=True)
class SourceFile:
    path: Path
    member: str = ""
    """The member's name if `path` is a zip, else ""."""

    def __str__(self) -> str:
        return f"{self.member} in {self.path}" if self.member else str(self.path)

    @property
    def size(self) -> int:
        if not self.member:
            return self.path.stat().st_size
        with zipfile.ZipFile(self.path) as archive:
            return archive.getinfo(self.member).file_size

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        if not self.member:
            with self.path.open("rb") as stream:
                yield stream
            return
        with zipfile.ZipFile(self.path) as archive, archive.open(self.member) as member_stream:
            yield member_stream

    def get_local_path(self) -> Path:
        """Return a filesystem path, extracting a zip member to the cache if necessary."""

        def extract_member(copy: Path) -> None:
            with self.open() as source, copy.open("wb") as target:
                copyfileobj(source, target)

        return (
            ensure_cached_copy(self.path, self.member, self.size, extract_member)
            if self.member
            else self.path
        )


def iter_directory_levels(directory: Path) -> Iterator[list[Path]]:
    """Yield `[directory]`, then its subdirectories, and so on, except for hidden ones."""
    level = [directory]
    for _ in range(_MAX_SEARCH_DEPTH + 1):
        yield level
        level = sorted(path for parent in level for path in parent.glob("[!.]*/"))


def get_copy_path(source: Path, content_key: str) -> Path:
    stat = source.stat()
    key = repr((source.resolve(), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, content_key))
    return cache_dir() / "unpacked" / f"{hashlib.sha256(key.encode()).hexdigest()[:24]}.copy"


def is_intact(copy: Path) -> bool:
    return copy.is_file() and copy.stat().st_mtime == _COMPLETE_MTIME


def ensure_cached_copy(
    source: Path, content_key: str, size: int, write: Callable[[Path], None]
) -> Path:
    """Return the cached copy of `content_key` in `source`, calling `write` if it is missing.

    `size` is the estimated size in bytes, which is checked against the free disk space.
    """
    copy = get_copy_path(source, content_key)
    if is_intact(copy):
        return copy
    temporary_path = copy.with_suffix(".part")
    copy.parent.mkdir(parents=True, exist_ok=True)
    with locked(copy.with_suffix(".lock"), f"Waiting for {source.name} to be unpacked.", 5):
        if not is_intact(copy):
            temporary_path.unlink(missing_ok=True)
            if size > (free_bytes := disk_usage(copy.parent).free):
                from rich.filesize import decimal

                raise InputError(
                    f"unpacking {source.name} needs {decimal(size)} in {copy.parent}, which has "
                    f"{decimal(free_bytes)} free. Free some space, or move the cache with "
                    "AMCBENCH_CACHE"
                )
            if size > 50e6:
                log.info("Unpacking %s into %s, once.", source.name, copy.parent)
            try:
                write(temporary_path)
                with temporary_path.open("rb+") as written:
                    os.fsync(written.fileno())
                os.utime(temporary_path, (time.time(), _COMPLETE_MTIME))
                temporary_path.replace(copy)
            finally:
                temporary_path.unlink(missing_ok=True)
    return copy
