"""NumPy .npy files and .npz members. Object arrays are read with the restricted unpickler."""

from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from amcbench import InputError
from amcbench_arrays.source_files import SourceFile
from amcbench_arrays.stored import (
    MAX_FRAMES,
    MAX_FRAMES_HINT,
    DiskArray,
    StoredArray,
    UnreadableArray,
    expand_fields,
)
from amcbench_arrays.unpickler import unpickle

ZIPPED_BYTES = 1 << 30
"""A zipped array larger than this is extracted to the cache and read lazily."""


@dataclass(frozen=True)
class NpyArray(DiskArray):
    """An .npy array. Each read maps the file again, which bounds resident memory."""

    offset: int = 0

    def __getitem__(self, index: tuple[slice, ...]) -> NDArray[Any]:
        order: Any = "F" if self.column_major else "C"
        return np.array(
            np.memmap(self.path, self.dtype, "r", self.offset, self.shape, order)[index]
        )


def read_npy(file: SourceFile) -> dict[str, StoredArray]:
    name = Path(file.member or file.path).stem
    with file.open() as stream:
        is_version_1 = npy.read_magic(stream) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_version_1 else npy.read_array_header_2_0
        shape, fortran_order, dtype = read_header(stream)
        size, offset = prod(shape) * dtype.itemsize, stream.tell()
        if max(shape, default=0) > MAX_FRAMES:
            return {
                "": UnreadableArray(
                    name, f"the array has the shape {list(shape)}, and {MAX_FRAMES_HINT}"
                )
            }
        if dtype.hasobject:
            try:
                return expand_fields("", np.asarray(unpickle(stream)), name)
            except InputError as error:
                return {"": UnreadableArray(name, str(error))}
        if offset + size > file.size:
            raise ValueError(f"the file has {file.size:,} of {offset + size:,} bytes")
        if dtype.kind in "biufc" and len(shape) > 1 and size > ZIPPED_BYTES * bool(file.member):
            return {
                "": NpyArray(
                    file.get_local_path().absolute(),
                    name,
                    shape,
                    dtype,
                    None,
                    fortran_order,
                    offset,
                )
            }
        stream.seek(0)
        return expand_fields("", npy.read_array(stream), name)
