"""Reading of frames from a RadioML file, or from an archive that contains one."""

import errno
import shutil
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

import amcbench_arrays as arrays
from amcbench import Frames, InputError
from amcbench_radioml.archives import (
    ArchiveMember,
    drain_stream,
    is_archive,
    iter_members,
    read_header,
)
from amcbench_radioml.pickles import is_pickle, read_pickled_frames
from amcbench_radioml.releases import Release


def accepts(path: Path) -> bool:
    if not path.is_file() or arrays.accepts(path):
        return False
    header = read_header(path)
    return is_pickle(header) or is_archive(header)


def read(path: Path, member: str = "") -> Frames:
    """Read the file's only dataset, or the archive member named `member`."""
    return _read_member(
        path,
        member,
        lambda name: not member or member in (name, Path(name).name),
        allow_single=False,
    )


def load_release(release: Release, path: Path) -> Frames:
    """Read the file's only dataset or, among several, the one whose name matches `release`."""
    if arrays.accepts(path):
        return arrays.read(path)
    return _read_member(
        path, release.name, lambda name: release.matches_name(Path(name).name), allow_single=True
    )


def _read_member(
    path: Path, member_name: str, is_requested: Callable[[str], bool], allow_single: bool
) -> Frames:
    """Read the member that satisfies `is_requested`, cached under `member_name`.

    If `allow_single`, an archive's only dataset is read regardless of its name.
    """
    copy_path = arrays.get_copy_path(path, member_name)
    if arrays.is_intact(copy_path):
        return arrays.read(copy_path)
    try:
        result = _scan_archive(path, member_name, is_requested, allow_single)
    except Exception as error:  # a corrupt pickle or archive can raise any exception
        copy_path.unlink(missing_ok=True)
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
            raise  # a full disk or a permission error does not mean the file is corrupt
        if isinstance(error, InputError):
            raise InputError(f"{path}: {error}.") from error
        if isinstance(error, MemoryError):
            raise InputError(f"{path} is damaged, or does not fit in memory.") from error
        raise InputError(
            f"{path} is truncated or damaged ({error}). Download or copy it again."
        ) from error
    return arrays.read(result) if isinstance(result, Path) else result


def _scan_archive(
    path: Path, member_name: str, is_requested: Callable[[str], bool], allow_single: bool
) -> Frames | Path:
    """Find and read the requested member in one pass, since a pass can take minutes."""
    header = read_header(path)
    if not header:
        raise InputError("the file is empty. Download or copy it again")
    if not (is_pickle(header) or is_archive(header)):
        raise InputError(
            f"the file is not a pickle, HDF5 or an archive: it starts with {header[:24]!r}"
        )
    names, datasets, result = [], [], None
    with closing(iter_members(path)) as archive_members:
        for member in archive_members:
            names.append(member.name)
            if not (is_pickle(member.header) or member.header.startswith(arrays.HDF5_SIGNATURE)):
                continue
            datasets.append(member.name)
            if is_requested(member.name):
                if result is not None:
                    raise _build_ambiguity_error(datasets)
                result = _load_member(path, member_name, member)
    if result is not None:
        return result
    if allow_single and len(datasets) == 1:
        return _scan_archive(path, member_name, lambda _: True, allow_single)
    if allow_single and datasets:
        raise _build_ambiguity_error(datasets)
    if datasets:
        raise InputError(
            f"the archive holds no data file named {member_name!r}. Choose from "
            f"{_format_names(datasets)}"
        )
    raise InputError(
        f"the archive holds no pickle or HDF5 file. Found {_format_names(names)}. Unpack it and "
        "give the directory"
    )


def _load_member(path: Path, member_name: str, member: ArchiveMember) -> Frames | Path:
    if is_pickle(member.header):
        frames = read_pickled_frames(member.stream)
        drain_stream(member.stream)
        return frames

    def extract_member(copy: Path) -> None:
        with copy.open("wb") as target:
            shutil.copyfileobj(member.stream, target)

    return arrays.ensure_cached_copy(path, member_name, member.size, extract_member)


def _build_ambiguity_error(names: list[str]) -> InputError:
    return InputError(
        f"the archive holds several data files: {_format_names(names)}. Choose with --dataset "
        "PATH:member=NAME"
    )


def _format_names(names: list[str]) -> str:
    return (", ".join(map(repr, names[:6])) or "nothing") + (", ..." if names[6:] else "")
