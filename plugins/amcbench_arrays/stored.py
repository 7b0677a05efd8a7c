"""The format-independent interface to named arrays."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn, Protocol

import numpy as np
from numpy.typing import NDArray

from amcbench import InputError

MAX_FRAMES = 20_000_000
MAX_FRAMES_HINT = f"amcbench reads up to {MAX_FRAMES:,} frames. Save a subset"
ARRAY_SUFFIXES = {".npy", ".npz", ".mat", ".h5", ".hdf5", ".hdf", ".pt", ".pth", ".csv", ".tsv"}
_COMPLEX_FIELDS = {("real", "imag"), ("re", "im"), ("r", "i"), ("i", "q")}


class StoredArray(Protocol):
    """An array in memory or on disk."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype[Any]: ...

    def __getitem__(self, index: tuple[slice, ...], /) -> NDArray[Any]: ...


NamedArrays = dict[str, StoredArray]


@dataclass(frozen=True)
class UnreadableArray:
    """A placeholder for an unsupported entry, which raises only when it is read."""

    name: str
    reason: str
    shape = ()
    dtype = np.dtype(object)

    def __getitem__(self, index: object) -> NoReturn:
        raise InputError(f"{self.name!r} cannot be read: {self.reason}")


@dataclass(frozen=True)
class DiskArray:
    """A numeric array that is read a slice at a time."""

    path: Path
    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    chunks: tuple[int, ...] | None = None
    column_major: bool = False
    """Whether the file stores its axes in reverse, as MATLAB does.

    `shape` and `chunks` are in logical order.
    """

    def get_read_granularity(self, axis: int) -> int:
        """Return how many entries along `axis` must be read from disk to get one."""
        if self.chunks:
            return self.chunks[axis]
        slower_axes = self.shape[axis + 1 :] if self.column_major else self.shape[:axis]
        return 1 if all(size == 1 for size in slower_axes) else self.shape[axis]


def get_parent(name: str) -> str:
    """Return the file, directory or group that holds the array `name`."""
    return name.rpartition("/")[0]


def get_squeezed_shape(array: StoredArray) -> tuple[int, ...]:
    """Return the shape without its singleton axes."""
    return tuple(size for size in array.shape if size != 1)


def read_squeezed(array: StoredArray) -> NDArray[Any]:
    return np.asarray(array[()]).reshape(get_squeezed_shape(array))


def slice_axis(array: StoredArray, axis: int, rows: slice) -> NDArray[Any]:
    """Slice `axis` of the squeezed shape, and drop the singleton axes."""
    kept_axes = [index for index, size in enumerate(array.shape) if size != 1]
    singleton_axes = tuple(index for index, size in enumerate(array.shape) if size == 1)
    return array[(*[slice(None)] * kept_axes[axis], rows)].squeeze(singleton_axes)


def is_text(array: StoredArray) -> bool:
    return array.dtype.kind == "U"


def is_real(array: StoredArray) -> bool:
    return array.dtype.kind in "biuf"


def expand_fields(
    name: str, values: NDArray[Any], display_name: str = ""
) -> dict[str, StoredArray]:
    """Return each field of a record array or dict as "name/field", or else the array itself."""
    if values.dtype.names and not _is_complex_pair(values):
        columns = {field: values[field] for field in values.dtype.names}
    elif values.shape == () and isinstance(values.item(), dict):
        columns = {str(key): np.fromiter([column], object) for key, column in values.item().items()}
    else:
        return {name: to_plain_array(display_name or name, values)}
    named_columns = {f"{name}/{key}".removeprefix("/"): column for key, column in columns.items()}
    return {key: to_plain_array(key, column) for key, column in named_columns.items()}


def to_named_arrays(content: Any) -> dict[str, StoredArray]:
    """Name the arrays of a dict, `(frames, labels)`, `(frames, labels, snr)` or one array."""
    if isinstance(content, list | tuple) and len(content) in (2, 3) and np.ndim(content[0]) > 1:
        swapped = len(content) == 3 and _score_as_labels(content[2]) > _score_as_labels(content[1])
        names = ("X", "snr", "labels") if swapped else ("X", "labels", "snr")
        content = dict(zip(names, content, strict=False))
    if not isinstance(content, dict):
        return {"": to_plain_array("the array", np.fromiter([content], object).reshape(()))}
    return {
        "/".join(filter(None, [str(key), inner_name])): array
        for key, value in content.items()
        for inner_name, array in to_named_arrays(value).items()
    }


def _score_as_labels(values: Any) -> int:
    """Score `values` as labels, not SNRs: 2 for text or one-hot, 1 for integers >= -1, else 0."""
    array = np.asarray(values).squeeze()
    if array.dtype.kind not in "biuf" or array.ndim > 1:
        return 2
    return int(((array >= -1) & (array % 1 == 0)).all())


def _is_complex_pair(values: NDArray[Any]) -> bool:
    return tuple(field.lower() for field in values.dtype.names or ()) in _COMPLEX_FIELDS


def to_plain_array(name: str, values: NDArray[Any]) -> StoredArray:
    """Convert `values` to a numeric or str array, or return an `UnreadableArray`."""
    if values.dtype.names and _is_complex_pair(values):
        complex_values = np.empty(values.shape, np.result_type(values.dtype[0], np.complex64))
        complex_values.real, complex_values.imag = (values[field] for field in values.dtype.names)
        return complex_values
    if values.dtype.kind == "S":
        return np.asarray(np.strings.decode(values, "utf-8", "backslashreplace"))
    if values.dtype.kind == "O":
        return _stack_objects(name, values)
    if values.dtype.kind not in "biufcU":
        return UnreadableArray(
            name, "the array holds records or dates. Save plain arrays of numbers or text"
        )
    return values


def _stack_objects(name: str, cells: NDArray[Any]) -> StoredArray:
    """Stack an object array, such as pandas labels or a MATLAB cell array, into one array."""
    try:
        items = [np.asarray(cell).squeeze() for cell in cells.flat]
    except ValueError:
        return UnreadableArray(name, "the entries have mixed lengths. Cut them to one length")
    kinds = {item.dtype.kind for item in items}
    if not (kinds <= set("SU") or kinds <= set("biufc")):
        return UnreadableArray(name, "some entries are missing, or are not all numbers or all text")
    shapes = sorted({item.shape for item in items})
    if len(shapes) > 1:
        sizes = f"{list(shapes[0])} to {list(shapes[-1])}"
        return UnreadableArray(
            name, f"the entries have mixed lengths, {sizes}. Cut them to one length"
        )
    stacked = np.array(items)
    return to_plain_array(name, stacked.reshape(cells.shape + stacked.shape[1:]))
