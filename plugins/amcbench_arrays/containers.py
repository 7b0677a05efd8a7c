"""File format detection, and listing of the array files in a directory or zip."""

import errno
import json
import os
import pickle
import re
import zipfile
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import Any

from amcbench import InputError
from amcbench_arrays.frame_records import read_frame_records
from amcbench_arrays.hdf5 import SIGNATURE, read_hdf5
from amcbench_arrays.matlab import read_matlab_v5, read_matlab_v73
from amcbench_arrays.npy import read_npy
from amcbench_arrays.sample_csv import is_sample_csv, read_sample_csv
from amcbench_arrays.source_files import SourceFile
from amcbench_arrays.stored import ARRAY_SUFFIXES, StoredArray, UnreadableArray, to_named_arrays
from amcbench_arrays.tables import read_table

_IGNORED_SUFFIXES = {
    ".txt",
    ".md",
    ".json",
    ".yaml",
    ".yml",
    ".pdf",
    ".py",
    ".m",
    ".ipynb",
    ".png",
    "",
}
_MAX_ZIP_MEMBERS = 1000
_SIGNATURES = {
    SIGNATURE: "hdf5",
    b"MATLAB 7.": "v7.3",
    b"MATLAB 5.0": "v5",
    b"\x93NUMPY": "npy",
    b"\x80\x02\x8a\nl\xfc\x9cF\xf9 j\xa8P\x19": "torch",
}


def detect_format(file: SourceFile) -> str | None:
    """Detect the format from the file's signature. Only CSV and TSV are detected by suffix."""
    with file.open() as stream:
        header = stream.read(512)
    for signature, file_format in _SIGNATURES.items():
        if header.startswith(signature):
            return file_format
    if header.startswith(b"PK\x03\x04"):
        first_member = header[30 : 30 + int.from_bytes(header[26:28], "little")]
        if first_member.endswith(b"/data.pkl"):
            return "torch"
        # Checking the first member also detects a truncated .npz.
        return (
            "zip"
            if first_member.endswith(b".npy") or contains_arrays(file.get_local_path())
            else None
        )
    if _get_suffix(file.member or file.path.name) in (".csv", ".tsv"):
        return "samples" if is_sample_csv(file) else "table"
    return None


def contains_arrays(path: Path) -> bool:
    """Return whether most files in a directory or zip are array files, rather than recordings."""
    try:
        files = _list_files(path)
    except zipfile.BadZipFile:
        return False
    suffixes = [_get_suffix(name) for name in files if _get_suffix(name) not in _IGNORED_SUFFIXES]
    array_suffixes = [suffix for suffix in suffixes if suffix in ARRAY_SUFFIXES]
    if not path.is_dir() and {".pkl", ".dat", ".hdf5", ".h5"} & set(suffixes):
        # The radioml reader selects one dataset from such a zip, unless the files are splits.
        return len(array_suffixes) > 1 and any(
            re.search("train", name, re.IGNORECASE) for name in files
        )
    if set(array_suffixes) <= {".csv", ".tsv"}:
        return any(
            is_sample_csv(files[name]) for name in files if _get_suffix(name) in array_suffixes
        )
    return 2 * len(array_suffixes) > len(suffixes)


def list_array_files(path: Path) -> dict[str, SourceFile]:
    """Return the array files in a directory or zip, keyed by relative path without the suffix."""
    files = {
        name: file
        for name, file in _list_files(path).items()
        if _get_suffix(name) in ARRAY_SUFFIXES
    }
    if len(files) > _MAX_ZIP_MEMBERS and not path.is_dir():
        raise InputError(
            f"{path} holds {len(files):,} files, above the limit of {_MAX_ZIP_MEMBERS:,} for a "
            "zip. Unpack it and give the directory."
        )
    stems = [name.rpartition(".")[0] for name in files]
    return dict(zip(stems, files.values(), strict=True)) if len(set(stems)) == len(stems) else files


def _list_files(path: Path) -> dict[str, SourceFile]:
    if path.is_dir():
        files: dict[str, SourceFile] = {}
        for root, directories, names in os.walk(path, followlinks=True):
            directories[:] = [name for name in directories if not name.startswith(".")]
            paths = (Path(root, name) for name in names)
            files |= {file.relative_to(path).as_posix(): SourceFile(file) for file in paths}
    else:
        with zipfile.ZipFile(path) as archive:
            files = {
                name: SourceFile(path, name) for name in archive.namelist() if name[-1:] != "/"
            }
    return {name: files[name] for name in sorted(files) if not re.search(r"(^|/)\.", name)}


def _get_suffix(name: str) -> str:
    return PurePosixPath(name).suffix.lower()


def read_arrays(file: SourceFile, is_sidecar: bool = False) -> dict[str, StoredArray]:
    """Return the arrays in `file` by name; a single array has the name "".

    If `is_sidecar`, a file of unknown format is read as JSON or as a table.
    """
    file_format = None
    try:
        file_format = detect_format(file)
        if is_sidecar and file_format in (None, "samples"):
            file_format = "json" if file.path.suffix == ".json" else "table"
        if file_format is None:
            raise ValueError("unknown file signature")
        return _FORMAT_READERS[file_format](file)
    except InputError as error:
        if file_format == "table" and not is_sidecar:
            return {"": UnreadableArray(str(file), str(error))}
        raise InputError(f"{file}: {str(error).removesuffix('.')}.") from error
    except MemoryError as error:
        raise InputError(f"{file} does not fit in memory. Save it as HDF5.") from error
    except Exception as error:  # the exception for a corrupt file depends on the library
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EACCES, errno.EROFS):
            raise
        raise InputError(
            f"{file} is truncated or damaged ({error}). Copy or save it again."
        ) from error


def _read_npz(file: SourceFile) -> dict[str, StoredArray]:
    return {
        "/".join(filter(None, [name, key])): array
        for name, member in list_array_files(file.get_local_path()).items()
        for key, array in read_npy(member).items()
    }


def _read_torch(file: SourceFile) -> dict[str, StoredArray]:
    import torch
    from torch.utils.data import TensorDataset

    def to_numpy(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
        if isinstance(value, dict):
            return {key: to_numpy(item) for key, item in value.items()}
        value = value.tensors if isinstance(value, TensorDataset) else value
        return list(map(to_numpy, value)) if isinstance(value, list | tuple) else value

    try:
        with torch.serialization.safe_globals([TensorDataset]):
            return to_named_arrays(
                to_numpy(torch.load(file.get_local_path(), "cpu", weights_only=True))
            )
    except pickle.UnpicklingError as error:
        raise InputError(
            "the file holds objects other than tensors, lists and strings, or predates torch 1.6, "
            "and loading it could run code. Save it again as a dict of tensors, or as an .npz"
        ) from error


_FORMAT_READERS: dict[str, Callable[[SourceFile], dict[str, StoredArray]]] = {
    "hdf5": lambda file: (
        read_frame_records(file.get_local_path()) or read_hdf5(file.get_local_path())
    ),
    "v5": lambda file: read_matlab_v5(file.get_local_path()),
    "v7.3": lambda file: read_matlab_v73(file.get_local_path()),
    "npy": read_npy,
    "zip": _read_npz,
    "torch": _read_torch,
    "samples": read_sample_csv,
    "table": read_table,
    "json": lambda file: to_named_arrays(json.loads(file.path.read_bytes())),
}
