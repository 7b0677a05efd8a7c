"""Datasets stored in shards: one per official split, per file or per frame."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from amcbench import FrameArray, Frames, InputError
from amcbench_arrays.joins import join_tables
from amcbench_arrays.layout import FrameView, build_layout_error, get_frame_axis, list_layouts
from amcbench_arrays.paths import (
    PATH_COLUMN,
    PathColumns,
    extract_snrs,
    get_path_classes,
    parse_path_columns,
)
from amcbench_arrays.roles import (
    ROLE_PATTERNS,
    ArrayCollection,
    has_frame_shape,
    is_one_frame,
    parse_split_name,
)
from amcbench_arrays.stored import (
    NamedArrays,
    StoredArray,
    UnreadableArray,
    get_parent,
    get_squeezed_shape,
    is_real,
    read_squeezed,
    to_plain_array,
)


@dataclass(frozen=True)
class Shard:
    collection: ArrayCollection
    split_name: str = ""
    """The official split, or ""."""
    path_columns: PathColumns = field(default_factory=dict)
    """The path components of each file in the shard, if the dataset's frames are in several."""


def iter_shards(
    collection: ArrayCollection, options: dict[str, str], is_multi_file: bool, is_matlab: bool
) -> Iterator[Shard]:
    if options["iq"].partition("+")[0] in collection.arrays:
        yield Shard(collection)
        return
    for split_name, arrays in _group_by_split(collection).items():
        # Within one file, groups such as BPSK/4 are treated as directories.
        grouped = arrays.filter_names(lambda array: not has_frame_shape(array)) == [] and all(
            map(get_parent, arrays.arrays)
        )
        if is_multi_file or grouped:
            yield from _shard_by_file(Shard(arrays, split_name), options, is_matlab)
        else:
            yield Shard(arrays, split_name)


def _group_by_split(collection: ArrayCollection) -> dict[str, ArrayCollection]:
    arrays_by_split: dict[str, dict[str, StoredArray]] = {"": {}}
    for name, array in collection.arrays.items():
        split_name, rest = parse_split_name(name)
        split_arrays = arrays_by_split.setdefault(split_name, {})
        split_arrays[name if rest in split_arrays else rest or "data"] = array
    shared = arrays_by_split.pop("")
    splits = {
        split_name: ArrayCollection(shared | split_arrays)
        for split_name, split_arrays in arrays_by_split.items()
        if _find_sample_arrays(ArrayCollection(split_arrays))
    }
    return (
        splits if splits and not _find_sample_arrays(ArrayCollection(shared)) else {"": collection}
    )


def _find_sample_arrays(collection: ArrayCollection) -> list[str]:
    """Return the names of the arrays whose shape fits one frame or several."""
    role_names = collection.match_names("|".join(ROLE_PATTERNS.values()))
    excluded = set(role_names) - set(collection.filter_names(has_frame_shape))
    return [name for name in collection.filter_names(_has_sample_shape) if name not in excluded]


def _has_sample_shape(array: StoredArray) -> bool:
    axes = get_squeezed_shape(array)
    return bool(axes) if array.dtype.kind == "c" else is_real(array) and len(axes) > 1


def _group_by_file(
    collection: ArrayCollection, sample_names: list[str]
) -> tuple[dict[str, NamedArrays], NamedArrays, bool]:
    """Return each file's arrays, the other arrays, and whether each file is one bare array."""
    arrays, parents = collection.arrays, dict.fromkeys(map(get_parent, sample_names))
    others = arrays.keys() - sample_names
    has_frame_names = bool(set(collection.match_frame_names()) & set(sample_names))
    if (
        len(parents) < len(sample_names)
        and not any(parent in parents for parent in filter(None, map(get_parent, others)))
        and (not has_frame_names or (len(parents) > 1 and not others))
    ):  # as in BPSK.npy or BPSK/1.npy
        shared = {name: array for name, array in arrays.items() if name in others}
        return {name: {"samples": arrays[name]} for name in sample_names}, shared, True
    arrays_by_file: dict[str, NamedArrays] = {parent: {} for parent in parents}
    shared = {}
    for name, array in arrays.items():
        parent, _, local_name = name.rpartition("/")
        if parent in parents:
            arrays_by_file[parent][local_name] = array
        else:
            shared[name] = array
    return arrays_by_file, shared, False


def _shard_by_file(whole: Shard, options: dict[str, str], is_matlab: bool) -> list[Shard]:
    """Return one shard for each file of several frames, or one for all files of one frame."""
    sample_names = _find_sample_arrays(whole.collection)
    if options["iq"]:
        suffix = f"/{options['iq'].partition('+')[0]}"
        sample_names = [name for name in sample_names if f"/{name}".endswith(suffix)]
    arrays_by_file, side_arrays, is_bare = _group_by_file(whole.collection, sample_names)
    files = list(arrays_by_file)
    if len(files) < 2:
        return [whole]
    sample_arrays = [whole.collection.arrays[name] for name in sample_names]
    has_one_frame_per_file = all(map(is_one_frame, sample_arrays))
    shared, rows_by_file = join_tables(side_arrays, files, whole.split_name, sample_arrays[0])
    if is_bare and not has_one_frame_per_file and side_arrays and len(shared) == len(side_arrays):
        return [whole]  # alternatives for the same labels, as in clean.npy and noisy.npy
    for file, rows in rows_by_file.items():
        arrays_by_file[file] |= rows
    path_columns = _add_path_arrays(arrays_by_file, shared, options, whole.split_name)
    if has_one_frame_per_file:
        stacked = shared | _stack_files(list(arrays_by_file.values()))
        return [Shard(ArrayCollection(stacked), whole.split_name, path_columns)]
    return [
        Shard(
            ArrayCollection(shared | _broadcast_scalars(file_arrays, options, is_matlab)),
            whole.split_name,
            {name: column[index : index + 1] for name, column in path_columns.items()},
        )
        for index, file_arrays in enumerate(arrays_by_file.values())
    ]


def _add_path_arrays(
    arrays_by_file: dict[str, NamedArrays],
    shared: NamedArrays,
    options: dict[str, str],
    split_name: str,
) -> PathColumns:
    """Add the labels, SNRs and captures that the paths give to `arrays_by_file`."""
    files, first_file = list(arrays_by_file), ArrayCollection(next(iter(arrays_by_file.values())))
    stored = ArrayCollection({**shared, **first_file.arrays})
    requested_names = [
        name
        for name in (options["labels"], options["groups"])
        if re.fullmatch(PATH_COLUMN, name) and not stored.match_names(name)
    ]
    # MATLAB's example stores each file's label as a categorical, which only MATLAB reads.
    opaque_names = first_file.filter_names(
        lambda array: isinstance(array, UnreadableArray),
        first_file.match_names(ROLE_PATTERNS["labels"]),
    )
    is_unlabelled = not options["labels"] and (
        stored.match_names(ROLE_PATTERNS["labels"]) == opaque_names
    )
    has_path_labels = is_unlabelled or options["labels"] in requested_names
    paths, snrs = extract_snrs(files) if has_path_labels else (files, None)
    columns = parse_path_columns(paths)
    additions: dict[str, Sequence[Any]] = {}
    if is_unlabelled:
        additions["labels"] = get_path_classes(columns)
    if snrs and not stored.match_names(ROLE_PATTERNS["snr"]):
        additions["snr"] = snrs
    columns["file"] = [f"{split_name}/{file}".lstrip("/") for file in files]
    additions |= {name: columns[name] for name in requested_names if name in columns}
    for index, file_arrays in enumerate(arrays_by_file.values()):
        for name in opaque_names * has_path_labels:
            file_arrays.pop(name, None)
        file_arrays |= {name: np.array(values[index]) for name, values in additions.items()}
    return columns


def _broadcast_scalars(
    file_arrays: NamedArrays, options: dict[str, str], is_matlab: bool
) -> NamedArrays:
    """Repeat a file's scalar label or capture ID for each of its frames."""
    collection = ArrayCollection(file_arrays)
    requested_names = [options[role] for role in ("labels", "groups")]
    scalar_names = collection.filter_names(
        lambda array: not get_squeezed_shape(array),
        collection.match_names(f"{ROLE_PATTERNS['labels']}|{ROLE_PATTERNS['groups']}")
        + [name for name in file_arrays if {name, name.rpartition("/")[2]} & set(requested_names)],
    )
    name = _find_sample_arrays(collection)[0]
    axes, layout = get_squeezed_shape(file_arrays[name]), options["layout"]
    has_frame_count = any(get_squeezed_shape(array) == axes[:1] for array in file_arrays.values())
    if scalar_names and is_matlab and not (layout or has_frame_count):
        raise build_layout_error(collection.describe_array(name), list_layouts([file_arrays[name]]))
    num_frames = axes[get_frame_axis(layout, axes) if "n" in layout else 0]
    return file_arrays | {
        name: np.repeat(read_squeezed(file_arrays[name]), num_frames) for name in scalar_names
    }


def _stack_files(files: list[dict[str, StoredArray]]) -> dict[str, StoredArray]:
    def stack_column(name: str) -> StoredArray:
        if isinstance(files[0][name], UnreadableArray):
            return files[0][name]
        values = (read_squeezed(file[name]) if name in file else None for file in files)
        return to_plain_array(name, np.fromiter(values, object))

    return {name: stack_column(name) for name in files[0]}


@dataclass(frozen=True)
class ConcatenatedFrames:
    """A lazy concatenation of frame arrays along the first axis."""

    arrays: list[FrameArray]

    @property
    def shape(self) -> tuple[int, ...]:
        return sum(array.shape[0] for array in self.arrays), *self.arrays[0].shape[1:]

    def __getitem__(self, rows: slice) -> NDArray[Any]:
        start, stop, _ = rows.indices(self.shape[0])
        offsets = accumulate((array.shape[0] for array in self.arrays), initial=0)
        blocks = [
            array[max(start - offset, 0) : stop - offset]
            for array, offset in zip(self.arrays, offsets, strict=False)
            if offset < stop and start < offset + array.shape[0]
        ]
        return np.concatenate(blocks, dtype=np.float32)


def concatenate_shards(shards: list[tuple[str, Frames]]) -> Frames:
    """Concatenate (official split name, frames) pairs into one dataset."""
    shard_frames = [frames for _, frames in shards]
    if len(lengths := sorted({frames.iq.shape[2] for frames in shard_frames})) > 1:
        raise InputError(
            f"the files or splits have frames of {lengths} samples. Cut them to one length"
        )
    total_frames = sum(len(frames.labels) for frames in shard_frames)
    arrays = [cast(FrameView, frames.iq).open_frames(total_frames) for frames in shard_frames]
    iq: FrameArray = ConcatenatedFrames(arrays) if len(arrays) > 1 else arrays[0]
    if all(isinstance(array, np.ndarray) for array in arrays):
        iq = iq[:]

    def concatenate_column(name: str, values: list[Any]) -> Any:
        if len({None if value is None else value.dtype.kind == "U" for value in values}) > 1:
            raise InputError(
                f"the {name} are missing from some files or splits, or mix text and numbers. Store "
                "them alike in all"
            )
        return None if values[0] is None else np.concatenate(values)

    splits = [
        np.repeat(split_name, len(frames.labels)) if split_name else frames.parts
        for split_name, frames in shards
    ]
    labels, snr, groups = (
        concatenate_column(name, [getattr(frames, name) for frames in shard_frames])
        for name in ("labels", "snr", "groups")
    )
    class_order, *other_orders = {frames.class_order for frames in shard_frames}
    parts = concatenate_column("parts", splits)
    return Frames(iq, labels, snr, groups, parts, None if other_orders else class_order)
