"""Reading of frames from a file, a directory or a zip, with optional sidecar files."""

import glob
import zipfile
from contextlib import suppress
from itertools import groupby
from pathlib import Path

import numpy as np

from amcbench import Frames, InputError
from amcbench_arrays.captures import require_no_capture_path
from amcbench_arrays.containers import contains_arrays, detect_format, list_array_files, read_arrays
from amcbench_arrays.frames import build_frames
from amcbench_arrays.paths import PathColumns
from amcbench_arrays.roles import (
    CAPTURE_WORD,
    FILE_KEY,
    ROLE_PATTERNS,
    ArrayCollection,
    has_frame_shape,
    parse_split_name,
)
from amcbench_arrays.shards import Shard, concatenate_shards, iter_shards
from amcbench_arrays.source_files import SourceFile
from amcbench_arrays.stored import StoredArray, get_squeezed_shape, is_real, is_text, read_squeezed

OPTIONS = dict.fromkeys(("iq", "labels", "snr", "groups", "classes", "first_label", "layout"), "")


def accepts(path: Path) -> bool:
    if path.is_dir():
        return contains_arrays(path)
    return path.is_file() and detect_format(SourceFile(path)) not in (None, "table")


def read(path: Path, **options: str) -> Frames:
    """Read the dataset at `path`. `options` override the defaults in `OPTIONS`."""
    options = OPTIONS | options
    sidecars = {
        role: sidecar for role in ROLE_PATTERNS if (sidecar := _find_sidecar(path, options[role]))
    }
    arrays, is_matlab = _collect_arrays(path, [file for file, _ in sidecars.values()])
    if "" in arrays:  # the file is one array, so that array holds the frames
        frames_name = parse_split_name(path.stem)[1] or "data"
        arrays[frames_name] = arrays.pop("")
        if len(get_squeezed_shape(arrays[frames_name])) > 1:
            options["iq"] = options["iq"] or frames_name
    try:
        for role, (file, array_name) in sidecars.items():
            if options[role] not in arrays:
                sidecar_arrays = _prefix_names(
                    file.name, read_arrays(SourceFile(file), is_sidecar=True)
                )
                sidecar_arrays = {
                    name: array
                    for name, array in sidecar_arrays.items()
                    if not has_frame_shape(array)
                }
                arrays |= sidecar_arrays
                options[role] = (
                    f"{file.name}/{array_name}"
                    if array_name
                    else _select_sidecar_array(role, sidecar_arrays)
                )
        return from_arrays(arrays, options, is_matlab, is_multi_file=_is_multi_file(path))
    except InputError as error:
        raise InputError(f"{path}: {str(error).removesuffix('.')}.") from error


def from_arrays(
    arrays: dict[str, StoredArray],
    options: dict[str, str] = OPTIONS,
    is_matlab: bool = False,
    is_multi_file: bool = False,
) -> Frames:
    shards = list(iter_shards(ArrayCollection(arrays), options, is_multi_file, is_matlab))

    def build_shards(first_label: str) -> list[tuple[str, Frames]]:
        shard_frames = []
        for shard in shards:
            split_name = shard.split_name
            try:
                shard_options = options | {"first_label": first_label}
                shard_frames.append(
                    (split_name, build_frames(shard.collection, shard_options, is_matlab))
                )
            except InputError as error:
                raise InputError(
                    f"in the {split_name} split, {error}" if split_name else error
                ) from error
        return shard_frames

    try:
        shard_frames = build_shards(options["first_label"])
    except InputError:
        # `first_label` may be ambiguous in one shard and determined by another.
        candidates = []
        for start in "01" if len(shards) > 1 and not options["first_label"] else "":
            with suppress(InputError):
                candidates.append(build_shards(start))
        if len(candidates) != 1:
            raise
        [shard_frames] = candidates
    frames = concatenate_shards(shard_frames)
    if frames.groups is None and not options["groups"]:
        _check_paths_for_captures(shards, [frames for _, frames in shard_frames])
    return frames


def _check_paths_for_captures(shards: list[Shard], shard_frames: list[Frames]) -> None:
    """Check each official split separately, since its files differ from the others' by design."""
    pairs = [pair for pair in zip(shards, shard_frames, strict=True) if pair[0].path_columns]
    for _, group in groupby(pairs, lambda pair: pair[0].split_name):
        split_shards, split_frames = zip(*group, strict=True)
        columns: PathColumns = {
            name: [value for shard in split_shards for value in shard.path_columns[name]]
            for name in split_shards[0].path_columns
        }
        sizes = [len(frames.labels) for frames in split_frames] if split_frames[1:] else 1
        labels = np.concatenate([frames.labels for frames in split_frames])
        snrs = [frames.snr for frames in split_frames if frames.snr is not None]
        require_no_capture_path(columns, sizes, labels, np.concatenate(snrs) if snrs else None)


def _is_multi_file(path: Path) -> bool:
    return path.is_dir() or detect_format(SourceFile(path)) == "zip"


def _collect_arrays(path: Path, sidecars: list[Path]) -> tuple[dict[str, StoredArray], bool]:
    """Return the arrays by name, excluding `sidecars`, and whether any file is a MATLAB file."""
    if not accepts(path):
        raise InputError(f"{path} is not a NumPy, HDF5, MATLAB, PyTorch or CSV file of frames.")
    if not _is_multi_file(path):
        arrays = read_arrays(SourceFile(path))
        if not any(
            len(get_squeezed_shape(array)) == 1 for array in arrays.values()
        ):  # no labels in the file
            for table in sorted(path.parent.glob(f"{glob.escape(path.stem)}[._-]*csv")):
                if detect_format(SourceFile(table)) == "table" and not any(
                    map(table.samefile, sidecars)
                ):
                    name = table.stem[len(path.stem) + 1 :] or table.name
                    arrays |= _prefix_names(name, read_arrays(SourceFile(table)))
        return arrays, _is_matlab(SourceFile(path))
    try:
        files = list_array_files(path)
    except zipfile.BadZipFile as error:
        raise InputError(f"{path} is truncated or damaged ({error}). Copy it again.") from error
    arrays = {}
    for name, file in files.items():
        if not any(map(file.path.samefile, sidecars)):
            arrays |= _prefix_names(name * (len(files) > 1), read_arrays(file), name)
    return arrays, any(map(_is_matlab, files.values()))


def _is_matlab(file: SourceFile) -> bool:
    return (file.member or file.path.name).endswith(".mat") or detect_format(file) in ("v5", "v7.3")


def _prefix_names(
    prefix: str, arrays: dict[str, StoredArray], default_name: str = ""
) -> dict[str, StoredArray]:
    return {
        "/".join(filter(None, [prefix, key])) or default_name: array
        for key, array in arrays.items()
    }


def _find_sidecar(path: Path, requested: str) -> tuple[Path, str] | None:
    """Return the file that an option value names and the array name within it, or None.

    The working directory is searched first, then the dataset's directory.
    """
    requested_path = Path(requested).expanduser()
    for file in requested_path, *requested_path.parents:
        for directory in Path(), path if path.is_dir() else path.parent:
            if file.suffix and (directory / file).is_file():
                return directory / file, "/".join(requested_path.parts[len(file.parts) :])
    return None


def _select_sidecar_array(role: str, arrays: dict[str, StoredArray]) -> str:
    """Return the name of the sidecar file's array or column for `role`."""
    collection = ArrayCollection(arrays)
    if role == "classes":
        for numbers in (read_squeezed(array) for array in arrays.values() if is_real(array)):
            if numbers.ndim != 1 or (np.diff(numbers) != 1).any():
                raise collection.build_error(
                    "the classes are not numbered in order", "List them in order"
                )
    text_names = [
        name
        for name in collection.filter_names(is_text)
        if role in ("labels", "classes") and not CAPTURE_WORD.search(name.rpartition("/")[2])
    ]
    names = (
        collection.match_names(ROLE_PATTERNS[role])
        if role != "classes" or len(text_names) != 1
        else text_names
    )
    reserved_names = (
        collection.match_names("|".join([*ROLE_PATTERNS.values(), FILE_KEY]))
        if len(arrays) > 1 or role == "labels"
        else []
    )
    other_names = [name for name in text_names or arrays if name not in reserved_names]
    return collection.select_one(names or other_names, f"the {role}", role)
