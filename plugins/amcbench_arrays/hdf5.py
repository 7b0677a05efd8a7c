"""HDF5 files, whose numeric arrays are read lazily."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from amcbench import InputError
from amcbench_arrays.stored import (
    MAX_FRAMES,
    MAX_FRAMES_HINT,
    DiskArray,
    StoredArray,
    UnreadableArray,
    expand_fields,
    to_plain_array,
)

SIGNATURE = b"\x89HDF\r\n\x1a\n"


@dataclass(frozen=True)
class Hdf5Array(DiskArray):
    """An HDF5 dataset. Each read reopens the file, which is safe across threads and forks."""

    def __getitem__(self, index: tuple[slice, ...]) -> NDArray[Any]:
        import h5py

        index += (slice(None),) * (len(self.shape) - len(index))
        try:
            with h5py.File(self.path) as file:
                dataset = file[self.name]
                values = dataset[index[::-1]].T if self.column_major else dataset[index]
        except OSError as error:
            raise InputError(f"{self.name!r} in {self.path} is damaged ({error})") from error
        return to_plain_array(self.name, np.asarray(values))[()]


def read_hdf5_dataset(
    path: Path, dataset: Any, column_major: bool = False
) -> dict[str, StoredArray]:
    name = dataset.name.lstrip("/")
    if dataset.shape is None:
        return {name: UnreadableArray(name, "the dataset is empty")}
    if max(dataset.shape, default=0) > MAX_FRAMES:
        return {
            name: UnreadableArray(
                name, f"the dataset has the shape {list(dataset.shape)}, and {MAX_FRAMES_HINT}"
            )
        }
    if dataset.size > 1 << 20 and not (dataset.is_virtual or dataset.id.get_storage_size()):
        return {
            name: UnreadableArray(
                name, "the dataset was declared but never written. Save the file again"
            )
        }
    dtype = to_plain_array(name, np.empty(0, dataset.dtype)).dtype
    if dataset.dtype.hasobject or dtype.kind not in "biufc" or not dataset.shape:
        return expand_fields(name, np.asarray(dataset[()]))
    order = slice(None, None, -1 if column_major else 1)
    shape, chunks = dataset.shape[order], dataset.chunks and dataset.chunks[order]
    return {name: Hdf5Array(path.absolute(), name, shape, dtype, chunks, column_major)}


def read_hdf5(path: Path) -> dict[str, StoredArray]:
    """Return every dataset and every attribute, since attributes often hold class names."""
    import h5py

    arrays: dict[str, StoredArray] = {}

    def add_node(name: str, node: Any) -> None:
        if isinstance(node, h5py.Dataset):
            arrays.update(read_hdf5_dataset(path, node))
        for key, value in node.attrs.items():
            arrays.update(expand_fields(f"{name}@{key}", np.asarray(value)))

    with h5py.File(path) as file:
        add_node("", file)
        file.visititems(add_node)
    return arrays


def append_rows(file: Any, rows: NDArray[Any]) -> None:
    """Append `rows` to the dataset `iq` of an open HDF5 file, creating it if necessary."""
    if "iq" not in file:
        shape, chunk_rows = rows.shape[1:], max(1, (1 << 17) // rows[0].nbytes)
        file.create_dataset(
            "iq", (0, *shape), rows.dtype, maxshape=(None, *shape), chunks=(chunk_rows, *shape)
        )
    dataset = file["iq"]
    if rows.shape[1:] != dataset.shape[1:] or rows.dtype != dataset.dtype:
        raise InputError(
            f"the frames have mixed lengths or types: {dataset.dtype} {list(dataset.shape[1:])} "
            f"and {rows.dtype} {list(rows.shape[1:])}. Cut them to one length"
        )
    dataset.resize(len(dataset) + len(rows), axis=0)
    dataset[-len(rows) :] = rows
