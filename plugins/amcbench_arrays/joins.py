"""Joins of side tables with frames and with files, by key where there is one."""

import re
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from amcbench import InputError
from amcbench_arrays.roles import (
    FILE_KEY,
    FRAME_KEY,
    ROLE_PATTERNS,
    ArrayCollection,
    is_one_frame,
    normalize_name,
    parse_split_name,
)
from amcbench_arrays.stored import (
    ARRAY_SUFFIXES,
    NamedArrays,
    StoredArray,
    get_parent,
    get_squeezed_shape,
    is_text,
    read_squeezed,
)

_FILE_KEY_HINT = "Save it as a table with a column 'file' that names the files"


@dataclass(frozen=True, eq=False)
class KeyedColumn:
    """A column of a table with a key column. Reading it returns the rows in frame order."""

    values: NDArray[Any]
    key_name: str
    keys: NDArray[Any]
    """Each row's key, or NaN if it is not a number."""

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.values.dtype

    @property
    def is_frame_key(self) -> bool:
        return re.fullmatch(FRAME_KEY, normalize_name(self.key_name)) is not None

    def __getitem__(self, index: tuple[slice, ...], /) -> NDArray[Any]:
        return self._sorted_values[index]

    @cached_property
    def _sorted_values(self) -> NDArray[Any]:
        if not self.is_frame_key:  # it may have been shuffled together with the frames
            raise InputError(
                f"the column {self.key_name!r} numbers the rows out of order. If it says which "
                "frame each row is about, head it 'frame'. If the rows are in order, remove it"
            )
        order = np.argsort(self.keys)
        keys = self.keys[order]
        if not (steps := np.diff(keys) != 1).any():
            return self.values[order]
        key, next_key = keys[steps.argmax() :][:2]
        problem = f"repeats {key:.0f}" if key == next_key else f"lacks {key + 1:.0f}"
        raise InputError(
            f"the column {self.key_name!r} must number the frames consecutively, but "
            f"{'has an entry that is no number' if np.isnan(keys[-1]) else problem}. Correct it, "
            "or remove it if the rows are in the order of the frames"
        )


def is_row_numbering(values: NDArray[Any]) -> bool:
    """Return whether `values` are distinct whole numbers that fill half of their range or more."""
    return bool(
        (values % 1 == 0).all()
        and np.ptp(values) < 2 * len(values)
        and len(np.unique(values)) == len(values)
    )


def join_tables(
    shared: NamedArrays, files: Sequence[str], split_name: str, sample_array: StoredArray
) -> tuple[NamedArrays, dict[str, NamedArrays]]:
    """Return the arrays of `shared` that no key assigns to `files`, and each file's rows.

    `sample_array` holds the frame or frames of the first file.
    """
    has_one_frame_per_file = is_one_frame(sample_array)
    tables: dict[tuple[str, int], NamedArrays] = defaultdict(dict)
    for name, array in shared.items():
        if axes := get_squeezed_shape(array):
            tables[get_parent(name), axes[0]][name] = array
    unjoined = dict(shared)
    rows_by_file: dict[str, NamedArrays] = {file: {} for file in files}
    for (_, num_rows), columns in tables.items():
        row_lists = _match_file_column(columns, files, split_name)
        if row_lists is None and has_one_frame_per_file:
            row_lists = _match_frame_column(columns, files)
        if row_lists is None:
            if has_one_frame_per_file and num_rows == len(files):
                _require_unambiguous_order(next(iter(columns)), files)
            elif num_rows == len(files) and num_rows in set(sample_array.shape) - {2}:
                raise InputError(
                    f"{next(iter(columns))!r} could have a row for each file or for each frame of "
                    f"a file. {_FILE_KEY_HINT}"
                )
            continue
        for file, rows in zip(files, row_lists, strict=True):
            if not rows or (has_one_frame_per_file and len(rows) > 1):
                raise InputError(
                    f"{next(iter(columns))!r} has {len(rows)} rows for the file {file!r}. Give "
                    "each file its row, or remove the file"
                )
        for name, column in columns.items():
            values = _get_stored_values(unjoined.pop(name))
            for file, rows in zip(files, row_lists, strict=True):
                rows_by_file[file][name] = _select_rows(column, values, rows)
    return unjoined, rows_by_file


def _get_stored_values(column: StoredArray) -> NDArray[Any]:
    return column.values if isinstance(column, KeyedColumn) else read_squeezed(column)


def _select_rows(column: StoredArray, values: NDArray[Any], rows: list[int]) -> StoredArray:
    if len(rows) > 1 and isinstance(column, KeyedColumn):
        return replace(column, values=values[rows], keys=column.keys[rows])
    return values[rows]


def _match_file_column(
    columns: NamedArrays, files: Sequence[str], split_name: str
) -> list[list[int]] | None:
    """Return each file's rows by the column that names the files, or None if there is none."""
    matches = []
    role_names = ArrayCollection(columns).match_names("|".join(ROLE_PATTERNS.values()))
    for name, column in columns.items():
        is_file_key = re.fullmatch(FILE_KEY, normalize_name(name)) is not None
        could_be_key = is_text(column) and len(columns) > 1 and name not in role_names
        if len(get_squeezed_shape(column)) == 1 and (is_file_key or could_be_key):
            values = _get_stored_values(column).tolist()
            row_lists = (
                _match_paths(values, files, split_name)
                if is_text(column)
                else _match_keys(values, _parse_file_numbers(files))
            )
            if is_file_key or any(row_lists):
                matches.append((sum(map(bool, row_lists)), name, row_lists))
    if not matches:
        return None
    num_matched, name, row_lists = max(matches)
    if not num_matched:
        raise InputError(
            f"{name!r} does not identify the files, such as {files[0]!r}. Write each file's path "
            "within the dataset's directory there"
        )
    return row_lists


def _match_frame_column(columns: NamedArrays, files: Sequence[str]) -> list[list[int]] | None:
    """Return each file's rows if the frame column holds the numbers in the files' names."""
    column = next(iter(columns.values()))
    if not (isinstance(column, KeyedColumn) and column.is_frame_key):
        return None
    row_lists = _match_keys(column.keys.tolist(), _parse_file_numbers(files))
    return row_lists if all(row_lists) else None


def _parse_file_numbers(files: Sequence[str]) -> list[int | None]:
    matches = (re.fullmatch(r"(?:.*/)?[^\d/]*(\d+)[^\d/]*", file) for file in files)
    return [int(match[1]) if match else None for match in matches]


def _match_paths(values: list[str], files: Sequence[str], split_name: str) -> list[list[int]]:
    """Match paths by as many trailing segments as both sides have, ignoring the suffix."""

    def parse_segments(path: str) -> tuple[str, ...]:
        path = path.strip().replace("\\", "/").removeprefix("./")
        stem, dot, suffix = path.rpartition(".")
        path = stem if dot + suffix.lower() in ARRAY_SUFFIXES else path
        path_split_name, rest = parse_split_name(path) if split_name else ("", path)
        return tuple(rest.split("/")) if path_split_name in ("", split_name) else ()

    segments_by_value = {value: parse_segments(value) for value in set(values)}
    file_segments = [parse_segments(file) for file in files]
    depth = min(max(map(len, paths)) for paths in (segments_by_value.values(), file_segments))
    return _match_keys(
        [segments_by_value[value][-depth:] for value in values],
        [segments[-depth:] for segments in file_segments],
    )


def _match_keys(row_keys: Sequence[Hashable], file_keys: Sequence[Hashable]) -> list[list[int]]:
    """Return the rows of each file. No row matches if two files have one key."""
    rows_by_key = defaultdict(list)
    if len(set(file_keys)) == len(file_keys):
        for row, key in enumerate(row_keys):
            rows_by_key[key].append(row)
    return [rows_by_key[key] for key in file_keys]


def _require_unambiguous_order(name: str, files: Sequence[str]) -> None:
    """Raise unless `files`, in text order, are also in numeric and in case-insensitive order."""
    sort_keys = [(file.casefold(), list(map(int, re.findall(r"\d+", file)))) for file in files]
    for index, (key, next_key) in enumerate(pairwise(sort_keys)):
        if key[0] > next_key[0] or key[1] > next_key[1]:
            raise InputError(
                f"{name!r} does not say which file each row is about, and {files[index]!r} could "
                f"come before or after {files[index + 1]!r}. {_FILE_KEY_HINT}"
            )
