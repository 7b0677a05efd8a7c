"""Adds files to an `--out` directory all at once, without replacing any."""

import os
import shutil
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

from amcbench.records.store import Store


class StagingArea:
    """Collects files in a hidden directory. All paths are relative to `--out`."""

    def __init__(self, destination: Store) -> None:
        self.destination = destination
        self.store = Store(destination.checkpoints_directory / ".merge")
        self._renames: dict[Path, Path] = {}
        self._added: list[Path] = []

    def find_file(self, path: Path) -> Path | None:
        """Return the file that will be at `path` after the commit, if any."""
        if (self.store.root / path).exists():
            return self.store.root / path
        existing = self.destination.root / path
        return existing if os.path.lexists(existing) and existing not in self._renames else None

    def add_file(self, path: Path, content: Path | bytes) -> None:
        """Stage `content`, or a copy of that file. Files are committed in the order added."""
        (staged := self.store.root / path).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, bytes):
            staged.write_bytes(content)
        else:
            shutil.copyfile(content, staged)
        self._added.append(path)

    def rename_file(self, path: Path, new_path: Path) -> None:
        """Move an existing file of the destination, before any is added."""
        self._renames[self.destination.root / path] = self.destination.root / new_path

    def commit_files(self) -> None:
        """Rename every file into the destination. On an exception, undo the renames."""
        additions = {self.store.root / path: self.destination.root / path for path in self._added}
        with ThreadPoolExecutor(16) as pool:
            list(pool.map(_sync_file, additions))
        with ExitStack() as rollback:
            for source, target in (self._renames | additions).items():
                target.parent.mkdir(parents=True, exist_ok=True)
                rollback.callback(_undo_rename, source, target)
                source.rename(target)
            rollback.pop_all()


@contextmanager
def stage_files(destination: Store) -> Iterator[StagingArea]:
    """Lock `destination` and yield an empty staging area. Uncommitted files are discarded."""
    staging = StagingArea(destination)
    with destination.lock_results():
        shutil.rmtree(staging.store.root, ignore_errors=True)  # left by a killed process
        try:
            yield staging
        finally:
            shutil.rmtree(staging.store.root, ignore_errors=True)


def _sync_file(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def _undo_rename(source: Path, target: Path) -> None:
    if not source.exists():
        target.rename(source)
