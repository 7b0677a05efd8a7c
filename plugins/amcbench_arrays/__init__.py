"""A reader for frames and labels stored as arrays, in one file or several."""

from amcbench import Reader, hookimpl
from amcbench_arrays.containers import list_array_files, read_arrays
from amcbench_arrays.hdf5 import SIGNATURE as HDF5_SIGNATURE
from amcbench_arrays.labels import RML2018_CLASSES
from amcbench_arrays.reader import OPTIONS, accepts, from_arrays, read
from amcbench_arrays.source_files import (
    ensure_cached_copy,
    get_copy_path,
    is_intact,
    iter_directory_levels,
)
from amcbench_arrays.stored import to_named_arrays
from amcbench_arrays.unpickler import unpickle

__all__ = [
    "HDF5_SIGNATURE",
    "RML2018_CLASSES",
    "accepts",
    "ensure_cached_copy",
    "from_arrays",
    "get_copy_path",
    "is_intact",
    "iter_directory_levels",
    "list_array_files",
    "read",
    "read_arrays",
    "to_named_arrays",
    "unpickle",
]


@hookimpl
def amcbench_readers() -> list[Reader]:
    description = (
        "Frames in NumPy, HDF5, MATLAB, PyTorch or CSV files (one frame per line), "
        "or a directory or zip of them"
    )
    return [Reader("arrays", accepts, read, description, OPTIONS)]
