"""Search for a release's file, at the user's path or in the default directories."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import amcbench_arrays as arrays
from amcbench import InputError
from amcbench_radioml.archives import is_archive, list_zip_members, read_header
from amcbench_radioml.download import download_release, get_download_directory
from amcbench_radioml.reader import accepts
from amcbench_radioml.releases import Release


def locate_release(release: Release, hint: Path | None) -> Path:
    if hint is not None:
        return _locate_from_hint(release, hint.expanduser())
    # Without a hint, match only published names: "rml10a_results.pkl" is not the dataset.
    for directory in Path.cwd(), get_download_directory():
        if matches := _filter_published(release, _iter_files(release, directory)):
            return _select_one(release, directory, matches)
    return download_release(release)


def _locate_from_hint(release: Release, hint: Path) -> Path:
    if hint.is_file():
        return hint
    if not hint.is_dir():
        raise InputError(
            f"There is no file or directory {hint}. "
            f"Point --data or AMCBENCH_DATA at {release.files[0]} or its directory."
        )
    files: list[Path] = []
    for directories in arrays.iter_directory_levels(hint):
        files += (file for directory in directories for file in _iter_files(release, directory))
        if _filter_published(release, files):
            break
    files = list(dict.fromkeys(files))
    matches = _filter_published(release, files) or [
        file for file in files if _is_candidate(release, file)
    ]
    if not matches:
        names = [repr(str(file.relative_to(hint))) for file in files[:8]]
        file_list = (", ".join(names) or "no files") + (", ..." if files[8:] else "")
        raise InputError(
            f"{hint} holds no {release.files[0]} or other file named like {release.name}. "
            f"Found {file_list}. Give the file itself with --data, or get it from {release.origin}."
        )
    return _select_one(release, hint, matches)


def _filter_published(release: Release, files: Iterable[Path]) -> list[Path]:
    return [file for file in files if file.name in release.files]


def _iter_files(release: Release, directory: Path, max_depth: int = 3) -> Iterator[Path]:
    """Yield the files in `directory` and in subdirectories whose names match `release`."""
    with suppress(OSError):
        for entry in sorted(os.scandir(directory), key=lambda entry: entry.name):
            if entry.name.startswith("."):
                continue
            if entry.is_file():
                yield Path(entry)
            elif max_depth and entry.is_dir() and release.matches_name(entry.name):
                yield from _iter_files(release, Path(entry), max_depth=max_depth - 1)


def _is_candidate(release: Release, file: Path) -> bool:
    if release.matches_name(file.name):
        return accepts(file) or arrays.accepts(file)
    # Kaggle names every download archive.zip.
    return file.suffix == ".zip" and any(
        Path(name).name in release.files for name in list_zip_members(file)
    )


def _select_one(release: Release, directory: Path, matches: list[Path]) -> Path:
    # Prefer an extracted file to the archive next to it.
    matches = [file for file in matches if not is_archive(read_header(file))] or matches
    if not all(file.samefile(matches[0]) for file in matches):
        names = ", ".join(repr(str(file.relative_to(directory))) for file in matches[:8])
        raise InputError(
            f"{directory} holds several files that could be {release.name}: {names}. "
            "Choose one with --data."
        )
    return matches[0]
