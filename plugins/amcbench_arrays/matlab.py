"""MATLAB files: v5 to v7 through SciPy, and the HDF5-based v7.3 through h5py."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from amcbench_arrays.hdf5 import read_hdf5_dataset
from amcbench_arrays.stored import StoredArray, UnreadableArray, expand_fields, to_plain_array

_OPAQUE_TYPE_HINT = (
    "only MATLAB reads its string, categorical, table and sparse arrays. "
    "Save numbers as a full array, and text as cellstr(...)"
)


def read_matlab_v5(path: Path) -> dict[str, StoredArray]:
    from scipy.io.matlab import loadmat, varmats_from_mat

    with path.open("rb") as stream:
        # Load each variable separately, since those that SciPy cannot name share one key.
        variables = [loadmat(variable_stream) for _, variable_stream in varmats_from_mat(stream)]
    return {
        name: array
        for loaded in variables
        for variable, value in loaded.items()
        if not variable.startswith("__")
        for name, array in _iter_v5_fields(variable, value)
    }


def _iter_v5_fields(name: str, value: Any) -> Iterator[tuple[str, StoredArray]]:
    from scipy.io.matlab import MatlabOpaque

    if isinstance(value, MatlabOpaque) or not isinstance(value, np.ndarray):
        # SciPy stores an opaque variable under "None", with its name in the first field.
        name = value[0][0].decode() if name == "None" else name
        yield name, UnreadableArray(name, _OPAQUE_TYPE_HINT)
    elif value.dtype.names is None:
        yield name, to_plain_array(name, value)
    elif value.size == 1:
        for field in value.dtype.names:
            yield from _iter_v5_fields(f"{name}/{field}", value[field].item())
    else:
        yield from expand_fields(name, value).items()


def read_matlab_v73(path: Path) -> dict[str, StoredArray]:
    import h5py

    with h5py.File(path) as file:
        return dict(_iter_v73_fields(path, file))


def _iter_v73_fields(path: Path, group: Any) -> Iterator[tuple[str, StoredArray]]:
    import h5py

    for key, node in group.items():
        name = node.name.lstrip("/")
        if key.startswith("#"):  # MATLAB's internal groups
            continue
        if "MATLAB_object_decode" in node.attrs or "MATLAB_sparse" in node.attrs:
            yield name, UnreadableArray(name, _OPAQUE_TYPE_HINT)
        elif isinstance(node, h5py.Group):
            yield from _iter_v73_fields(path, node)
        elif node.dtype.hasobject:
            cells = (_read_v73_value(group[reference]) for reference in node[()].flat)
            yield name, to_plain_array(name, np.fromiter(cells, object).reshape(node.shape).T)
        elif _is_char(node) or "MATLAB_empty" in node.attrs:
            yield name, _read_v73_value(node)
        else:
            yield from read_hdf5_dataset(path, node, column_major=True).items()


def _is_char(node: Any) -> bool:
    return node.attrs.get("MATLAB_class") in (b"char", "char")


def _read_v73_value(node: Any) -> NDArray[Any]:
    """Read a char matrix or the content of one cell."""
    if not hasattr(node, "dtype") or node.dtype.hasobject:
        return np.array(None)
    if "MATLAB_empty" in node.attrs:
        return np.empty(0)
    values = node[()].T
    if _is_char(node):
        return np.array([row.astype("<u2").tobytes().decode("utf-16-le") for row in values])
    return to_plain_array(node.name, values)[()]
