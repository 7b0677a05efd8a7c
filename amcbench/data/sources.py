"""Resolution of `--dataset` and `--data` to a loaded dataset."""

import glob
import hashlib
import os
import zipfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, cast

import numpy as np

from amcbench.data.cache import load_cached
from amcbench.data.dataset import LoadedDataset, Origin
from amcbench.data.fingerprint import compute_data_fingerprint
from amcbench.data.index import build_index
from amcbench.plugin.components import Dataset, Frames, Reader
from amcbench.plugin.registry import get_registry
from amcbench.utils.code_hash import CodeHasher
from amcbench.utils.errors import InputError
from amcbench.utils.files import atomic_write_path, cache_dir, hash_json
from amcbench.utils.options import resolve_options, split_options


@dataclass(frozen=True)
class DataSource:
    dataset: str
    """A registered dataset name, or `PATH:option=value`."""
    data: Path | None = None

    @classmethod
    def from_argument(
        cls, dataset: object, data: str | os.PathLike[str] | None = None
    ) -> "DataSource":
        """Create a source from a name, a path, `Frames`, `(iq, labels)` or `(iq, labels, snr)`."""
        if not isinstance(dataset, str | os.PathLike):
            dataset = _save_arrays(dataset)
        return cls(os.fspath(dataset), None if data is None else Path(data))

    def open(self) -> LoadedDataset:
        datasets = get_registry().datasets
        if self.dataset in datasets.list_names():
            return _open_named(datasets.get(self.dataset), self.data)
        text, options = split_options(self.dataset)
        path = Path(text).expanduser()
        if not path.exists():
            if path.suffix or len(path.parts) > 1:
                names = ", ".join(datasets.list_names())
                raise InputError(
                    f"There is no file {path}. Check the path, or name one of: {names}."
                )
            datasets.get(self.dataset)
        if self.data:
            raise InputError(
                f"--data applies only to a named dataset. Remove it to use --dataset {path}."
            )
        return _open_file(path.resolve() if path.name in ("", "..") else path, options)


def _save_arrays(dataset: object) -> Path:
    """Save in-memory arrays as an .npz in the cache, for readers and workers. Return its path."""
    if isinstance(dataset, tuple) and len(dataset) in (2, 3):
        dataset = Frames(*dataset)
    if not isinstance(dataset, Frames):
        raise InputError(
            "dataset takes a name, a path, amcbench.Frames, (iq, labels) or (iq, labels, snr), "
            f"not this {type(dataset).__name__}."
        )
    arrays = {
        name: _to_array(name, values)
        for name, values in vars(dataset).items()
        if values is not None and name != "class_order"
    }
    content = hashlib.sha256()
    for name, array in arrays.items():
        content.update(repr((name, array.dtype, array.shape)).encode())
        content.update(repr(array.tolist()).encode() if array.dtype.hasobject else array.data)
    path = cache_dir().absolute() / "given" / content.hexdigest()[:24] / "arrays"
    if not (path.exists() and zipfile.is_zipfile(path)):
        with atomic_write_path(path) as temporary_path, temporary_path.open("wb") as file:
            np.savez(file, **arrays)
    return path


def _to_array(name: str, values: Any) -> Any:
    if hasattr(values, "detach"):  # a tensor on any device
        values = values.detach().cpu()
    elif hasattr(values, "shape") and not hasattr(values, "__array__"):
        values = values[:]
    try:
        return np.asarray(values, order="C")
    except (ValueError, TypeError) as error:
        raise InputError(f"The dataset's {name} must be one array ({error}).") from error


def _open_named(dataset: Dataset, data_path: Path | None) -> LoadedDataset:
    load = cast(Callable[..., Frames], dataset.load)
    if dataset.locate:
        search_path = data_path or os.environ.get("AMCBENCH_DATA")
        path = dataset.locate(Path(search_path).expanduser() if search_path else None)

        def index_file(frames: Frames) -> LoadedDataset:
            standing = dataset.standing(path, frames) if dataset.standing else None
            origin = Origin(dataset.name, standing or "user", dataset.description, dataset.faults)
            if standing == "other":
                origin = Origin(dataset.name, standing, f"Read as {dataset.name}, but unlike it.")
            return _index_by_content(frames, origin, path.name)

        source = [dataset.name, str(path.resolve())]
        state = [_stat_source_files(path), CodeHasher(load, dataset.standing).digest]
        return load_cached(path.name, source, state, partial(load, path), index_file)
    if data_path:
        raise InputError(
            f"{dataset.name} is not read from a file, so --data does not apply. "
            "Name the dataset that the file holds with --dataset."
        )
    if dataset.version is None:
        origin = Origin(dataset.name, "user", dataset.description, dataset.faults)
        return _index_by_content(load(), origin, dataset.name)

    origin = Origin(
        dataset.name,
        "generated",
        dataset.description,
        dataset.faults,
        imitates=dataset.imitates,
        imitation_note=dataset.imitation_note,
    )

    def index_generated(frames: Frames) -> LoadedDataset:
        index = build_index(frames, dataset.name, generated=True)
        return LoadedDataset(
            origin, hash_json([dataset.name, dataset.version]), frames.iq, index.bin_snrs()
        )

    state = [dataset.version, CodeHasher(load).digest, dataset.description, dataset.faults]
    data = load_cached(dataset.name, [dataset.name], state, load, index_generated)
    return replace(data, origin=origin, fingerprint=compute_data_fingerprint(data))


def _open_file(path: Path, overrides: dict[str, str]) -> LoadedDataset:
    reader = _find_reader(path)
    options = resolve_options(f"The {reader.name} reader", reader.options, overrides)

    def index_frames(frames: Frames) -> LoadedDataset:
        return _index_by_content(frames, _identify_origin(path, frames, reader), path.name)

    source = [reader.name, str(path.resolve()), path.name, options]
    state = [_stat_source_files(path, overrides.values()), CodeHasher(reader.read).digest]
    return load_cached(
        path.name, source, state, partial(reader.read, path, **options), index_frames
    )


def _find_reader(path: Path) -> Reader:
    if path.is_file() and path.stat().st_size == 0:
        raise InputError(f"{path} is empty. Download or save it again.")
    readers = get_registry().readers
    reader_names = [reader.name for reader in readers.list_components() if reader.accepts(path)]
    if len(reader_names) > 1:
        raise InputError(
            f"The readers {' and '.join(reader_names)} both claim {path}. Uninstall one."
        )
    if reader_names:
        return readers.get(reader_names[0])
    formats = "; ".join(reader.description or reader.name for reader in readers.list_components())
    if path.is_dir():
        raise InputError(
            f"{path} is a directory with no file in a format that amcbench reads. "
            f"Use --dataset NAME --data DIRECTORY, or one of: {formats}."
        )
    raise InputError(f"{path} is not in a format that amcbench reads. Use one of: {formats}.")


def _identify_origin(path: Path, frames: Frames, reader: Reader) -> Origin:
    for dataset in get_registry().datasets.list_components():
        # The user did not name this dataset, so require "verified", not just "plausible".
        if dataset.standing and dataset.standing(path, frames) == "verified":
            return Origin(dataset.name, "verified", dataset.description, dataset.faults)
    return Origin(path.name, "user", reader.description, reader=reader.name)


def _index_by_content(frames: Frames, origin: Origin, name: str) -> LoadedDataset:
    index = build_index(frames, name)
    if origin.standing in ("verified", "plausible"):  # split as in the literature
        index = replace(index, copies=None)
    return LoadedDataset(origin, index.hash_content(), frames.iq, index.bin_snrs())


def _stat_source_files(path: Path, options: Iterable[str] = ()) -> list[tuple[str, int, int, int]]:
    """Return (path, size, mtime, ctime) of each file that can affect the parsed dataset.

    These are `path` or its contents, sibling files with its stem, and files named in `options`.
    """
    if path.is_dir():
        files = {
            Path(root, name) for root, _, names in os.walk(path, followlinks=True) for name in names
        }
    else:
        files = {path, *path.parent.glob(f"{glob.escape(path.stem)}[._-]*")}
    for text in options:
        for directory in Path(), path if path.is_dir() else path.parent:
            option_path = directory / os.path.expanduser(text)  # noqa: PTH111
            files |= {option_path, *option_path.parents}  # FILE/NAME is an array inside a file
    file_stats = ((file.resolve(), file.stat()) for file in files if os.path.isfile(file))  # noqa: PTH113
    # ctime detects a replacement that preserves the size and mtime.
    return sorted(
        (ascii(file), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for file, stat in file_stats
    )
