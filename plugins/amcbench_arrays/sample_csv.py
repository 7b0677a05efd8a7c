"""CSV files with one frame on each line."""

import io
import re
from collections.abc import Iterator
from itertools import batched, chain, dropwhile, islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from amcbench import InputError
from amcbench_arrays.hdf5 import append_rows, read_hdf5
from amcbench_arrays.joins import is_row_numbering
from amcbench_arrays.source_files import SourceFile, ensure_cached_copy
from amcbench_arrays.stored import NamedArrays
from amcbench_arrays.tables import detect_delimiter

_MAX_TABLE_COLUMNS = 60
"""A CSV file with more real numbers than this on a line is read as samples."""
_MAX_TITLE_LINES = 10
_MAX_FOREIGN_COLUMNS = 4
_BATCH_LINES = 512
_MIN_ROWS = 8
"""With fewer rows, a column of samples could resemble an index by chance."""
_HINT = (
    "Each line must hold only one frame's samples. Put the labels in a separate file, and add "
    ":labels=FILE to the path"
)


def is_sample_csv(file: SourceFile) -> bool:
    lines = islice(_iter_lines(file), _MAX_TITLE_LINES + 2)
    return sum(_is_wide(line) for _, line in lines) >= 2


def _is_wide(line: str) -> bool:
    num_complex_cells = len(re.findall(r"[\d.][ij]\b", line))
    return line.count(detect_delimiter([line])) + num_complex_cells >= _MAX_TABLE_COLUMNS


def _is_heading(cells: list[str]) -> bool:
    """Return whether `cells` name the columns, as 0, 1, 2 or I0, Q0, I1 do."""
    if all(re.fullmatch(r"[A-Za-z_]+\d+", cell) for cell in cells):
        return True
    numbers = [cell.removesuffix(".0") for cell in cells]
    return any(numbers == list(map(str, range(start, start + len(cells)))) for start in (0, 1, 2))


def read_sample_csv(file: SourceFile) -> NamedArrays:
    """Parse one frame per line, streaming the frames into a cached HDF5 copy."""

    def write_copy(path: Path) -> None:
        import h5py

        with h5py.File(path, "w") as copy:
            for rows in _iter_sample_batches(file):
                append_rows(copy, rows)

    copy = ensure_cached_copy(file.path, f"frames in {file.member}", file.size // 2, write_copy)
    return {"": read_hdf5(copy)["iq"]}


def _iter_lines(file: SourceFile) -> Iterator[tuple[int, str]]:
    """Yield the lines that are not empty, with their numbers."""
    with file.open() as stream:
        for number, line in enumerate(io.TextIOWrapper(stream, "utf-8-sig", "replace"), 1):
            if stripped := line.rstrip(",;\t \n"):
                yield number, stripped


def _iter_sample_batches(file: SourceFile) -> Iterator[NDArray[Any]]:
    """Yield the samples, without any title, heading or index column."""
    lines = dropwhile(lambda numbered_line: not _is_wide(numbered_line[1]), _iter_lines(file))
    head = list(islice(lines, 2))
    delimiter = detect_delimiter([line for _, line in head])
    first_heading, *other_headings = (cell.strip('" ') for cell in head[0][1].split(delimiter))
    has_heading = _is_heading(other_headings)
    has_index, last_index = has_heading and not first_heading, -np.inf
    column_check = None
    for batch in batched(chain(head[has_heading:], lines), _BATCH_LINES, strict=False):
        rows = _parse_lines(batch, delimiter)
        if column_check is None:
            is_whole = len(rows) >= _MIN_ROWS and not rows[:, 0].imag.any()
            has_index = has_index or (is_whole and is_row_numbering(rows[:, 0].real))
            column_check = _ColumnCheck(rows.shape[1] - has_index)
        if has_index:
            if (np.diff(rows[:, 0].real, prepend=last_index) <= 0).any():
                raise InputError(f"column 1 numbers the frames out of order. Remove it. {_HINT}")
            rows, last_index = rows[:, 1:], rows[-1, 0].real
        yield rows
        column_check.update(rows)
    if column_check and (column := column_check.find_foreign_column()) is not None:
        raise InputError(f"column {column + has_index + 1} does not hold samples. {_HINT}")


def _parse_lines(batch: tuple[tuple[int, str], ...], delimiter: str) -> NDArray[Any]:
    # MATLAB writes 1+2i, and NumPy reads 1+2j.
    lines = [line.replace("i", "j").replace("−", "-") for _, line in batch]
    if delimiter != ",":
        lines = [line.replace(",", ".") for line in lines]
    lines = [
        re.sub(r'"([^"]*)"', lambda match: match[1].replace(",", "."), line)
        if '"' in line
        else line
        for line in lines
    ]
    dtype = np.complex64 if any("j" in line for line in lines) else np.float32
    try:
        return np.loadtxt(lines, dtype, None, delimiter, ndmin=2)
    except ValueError as error:
        cause = str(error).split(";")[0].rstrip(".")
        raise InputError(f"counting from line {batch[0][0]:,}, {cause}. {_HINT}") from error


class _ColumnCheck:
    """Finds labels or SNRs: a few varying columns of another number type than the others."""

    def __init__(self, num_columns: int) -> None:
        self._is_real, self._is_whole, self._is_constant = np.ones((3, num_columns), bool)
        self._first_row: NDArray[Any] | None = None
        self._num_rows = 0

    def update(self, rows: NDArray[Any]) -> None:
        self._first_row = rows[0] if self._first_row is None else self._first_row
        self._is_real &= ~rows.imag.any(axis=0)
        self._is_whole &= (rows == rows.round()).all(axis=0)
        self._is_constant &= (rows == self._first_row).all(axis=0)
        self._num_rows += len(rows)

    def find_foreign_column(self) -> int | None:
        is_varying = ~self._is_constant
        max_count = min(_MAX_FOREIGN_COLUMNS, int(is_varying.sum()) // 8)
        for is_type in self._is_real, self._is_whole, ~self._is_whole:
            mask = is_type & is_varying
            if self._num_rows >= _MIN_ROWS and 0 < mask.sum() <= max_count:
                return int(mask.argmax())
        return None
