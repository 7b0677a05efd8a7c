"""Side tables in text, as spreadsheets export them."""

import io
import re
import unicodedata
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from amcbench import InputError
from amcbench_arrays.joins import KeyedColumn, is_row_numbering
from amcbench_arrays.roles import (
    FILE_KEY,
    FRAME_KEY,
    ROLE_PATTERNS,
    ArrayCollection,
    normalize_name,
)
from amcbench_arrays.source_files import SourceFile
from amcbench_arrays.stored import NamedArrays, StoredArray, UnreadableArray, is_real, is_text

if TYPE_CHECKING:
    from pandas import DataFrame, Series

_DELIMITERS = "\t;|,"
_HEADER_PATTERN = "|".join([*ROLE_PATTERNS.values(), FRAME_KEY, FILE_KEY, "index|id|name"])
_IDENTIFIER_PATTERN = r".*(id|index)|key|name|number|sample"


def detect_delimiter(lines: list[str]) -> str:
    unquoted = [re.sub(r'"[^"]*"', "", line) for line in lines]
    return next(
        (
            delimiter
            for delimiter in _DELIMITERS
            if 2 * sum(delimiter in line for line in unquoted) > len(lines)
        ),
        ",",
    )


def read_table(file: SourceFile) -> dict[str, StoredArray]:
    """Return the columns by header, or by number if there is no header row.

    A single column without a header has the name "".
    """
    cells = _read_cells(file)
    header_row = _find_header_row(cells)
    body = cells if header_row is None else cells.iloc[header_row + 1 :]
    body = body.loc[:, cells.iloc[header_row or 0 :].ne("").any()]
    if len(body) and body.iloc[0].str.fullmatch(r"\W*(dB)?\W*").all():  # a row of units
        body = body.iloc[1:]
    if body.empty:
        raise InputError("the table has no rows. Save one row for each frame")
    columns: NamedArrays = {}
    texts = {}
    for number, column in enumerate(body.columns, 1):
        name = str(number) if header_row is None else str(cells[column].iloc[header_row])
        if not name and column > body.columns[0]:
            raise InputError(
                f"column {number} has no heading. Give it one, and write decimals with a point"
            )
        if name in columns:
            raise InputError(f"two columns are headed {name!r}. Rename one")
        values = _parse_column(f"{file}/{name}", body[column])
        if name or isinstance(values, np.ndarray):  # pandas writes its index without a header
            columns[name or "index"], texts[name or "index"] = values, body[column]
    if header_row is None:
        if len(columns) == 1:
            return {"": columns["1"]}
        if all(
            array.dtype.kind != "O" and np.isin(array[()], (0, 1)).all()
            for array in columns.values()
        ):
            return {"": np.stack([array[()] for array in columns.values()], axis=1)}
    return _attach_key(columns, texts)


def _read_cells(file: SourceFile) -> "DataFrame":
    """Return the stripped cells as strings, indexed by line, without empty rows."""
    import pandas as pd

    with file.open() as stream:
        try:
            text = unicodedata.normalize("NFKC", io.TextIOWrapper(stream, "utf-8-sig").read())
        except UnicodeDecodeError as error:
            raise InputError("the file is not UTF-8 text. Save it as CSV UTF-8") from error
    lines = text.split("\n")
    delimiter = detect_delimiter([line for line in lines[-200:] if line.strip()])
    cells = pd.read_csv(
        io.StringIO(text or "\n"),
        sep=delimiter,
        names=range(max(line.count(delimiter) for line in lines) + 1),
        dtype=str,
        na_filter=False,
        skipinitialspace=True,
        skip_blank_lines=False,
    )
    cells = cells.apply(lambda column: column.str.strip())
    cells = cells[cells.ne("").any(axis=1)]
    return cells.T.reset_index(drop=True) if len(cells) == 1 else cells


def _find_header_row(cells: "DataFrame") -> int | None:
    """Return the index of the row with a known header or with text above numbers, or None.

    Title rows may precede the header row.
    """
    for row in reversed(range(min(len(cells) - 1, 10))):
        for _, column in cells.iloc[row:].items():
            text = column.iloc[0]
            is_known_header = (
                len(text) < 30
                and normalize_name(text)
                and re.fullmatch(_HEADER_PATTERN, normalize_name(text))
            )
            if is_known_header and not column.iloc[1:].eq(text).any():
                return row
    for _, column in cells.items():
        numeric = np.isfinite(_parse_numbers(column))
        if numeric.any() and 0 < (first := int(numeric.argmax())) <= 10 and numeric[first:].all():
            return first - 1
    return None


def _parse_numbers(column: "Series[str]") -> NDArray[Any]:
    """Parse `column` as numbers, with NaN for non-numeric cells."""
    import pandas as pd

    codes, values = pd.factorize(column)
    text = values.str.replace("−", "-").str.replace(r"(?i)\s*dB$|^'", "", regex=True)
    return pd.to_numeric(text.str.replace(",", ".").to_numpy(), errors="coerce")[codes]


def _parse_identifiers(column: "Series[str]") -> NDArray[Any]:
    """Parse `column` as numbers, without a prefix that all cells share, as in `frame_7`."""
    prefix = re.sub(r"^[-−]?\d.*|\d.*", "", column.iloc[0])
    return _parse_numbers(column.str.removeprefix(prefix))


def _parse_column(name: str, column: "Series[str]") -> StoredArray:
    def build_unreadable(invalid: Any, problem: str) -> UnreadableArray:
        line, value = column.index[invalid][0] + 1, column[invalid].iloc[0]
        return UnreadableArray(name, f"line {line:,} has {problem.format(value)}")

    if (empty := column.eq("")).any():
        return build_unreadable(empty, "no value. Fill it in")
    numbers = _parse_numbers(column)
    if (numeric := np.isfinite(numbers)).all():
        return numbers
    if numeric.mean() > 0.5:
        return build_unreadable(~numeric, "{!r} among numbers. Correct it")
    spellings = column.value_counts().index
    variants = spellings[spellings.str.casefold().str.strip(".").duplicated()]
    if len(variants):
        return build_unreadable(
            column.isin(variants), "{!r}, which is spelt otherwise elsewhere. Choose one"
        )
    return column.to_numpy(str)


def _attach_key(columns: NamedArrays, texts: dict[str, "Series[str]"]) -> NamedArrays:
    """Key the columns by the one that numbers the rows, if any, and drop that one."""
    if len(columns) == 1:
        return columns
    collection = ArrayCollection(columns)
    role_names = collection.match_names("|".join([*ROLE_PATTERNS.values(), FILE_KEY]))
    steps = {
        name: np.diff(column[()])
        for name, column in columns.items()
        if name not in role_names and is_real(column) and is_row_numbering(column[()])
    }
    identifiers = {
        name: _parse_identifiers(texts[name])
        for name, column in columns.items()
        if name in steps
        or (
            name not in role_names
            and (is_text(column) or re.fullmatch(_IDENTIFIER_PATTERN, normalize_name(name)))
        )
    }
    key_names = collection.match_names(FRAME_KEY) or [
        name
        for name, numbers in identifiers.items()
        if len(np.unique(numbers)) == len(numbers) and (np.diff(numbers) < 0).any()
    ]
    columns = {
        name: column
        for name, column in columns.items()
        if not (name in key_names and is_real(column))
        and not (name in steps and (steps[name] == 1).all())
    }
    if not key_names:
        return columns
    keys = _parse_identifiers(texts[key_names[0]])
    return {
        name: KeyedColumn(column, key_names[0], keys) if isinstance(column, np.ndarray) else column
        for name, column in columns.items()
    }
