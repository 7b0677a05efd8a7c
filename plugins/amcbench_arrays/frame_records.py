"""HDF5 files with a record for each frame: TorchSig 2's three layouts, and RadComOta's.

Iterating over the records is slow, so they are converted once to a cached copy of plain arrays.
"""

import ast
import base64
import io
import json
import re
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from amcbench import InputError
from amcbench_arrays.hdf5 import append_rows, read_hdf5
from amcbench_arrays.source_files import ensure_cached_copy
from amcbench_arrays.stored import StoredArray

Records = Iterator[tuple[NDArray[Any], str, float]]
"""Each frame's samples, class and SNR."""
_BATCH_FRAMES = 64


def read_frame_records(path: Path) -> dict[str, StoredArray] | None:
    """Return the records as arrays, or None if the file has none of these layouts."""
    import h5py

    with h5py.File(path) as file:
        iter_records = _detect_record_format(file)
        if iter_records is None:
            return None
        info_path = path.with_name("writer_info.yaml")
        unfinished = info_path.is_file() and re.search(
            rb"(?m)^complete: false", info_path.read_bytes()
        )
        if unfinished or not file.attrs.get("complete", True):
            raise InputError("TorchSig did not finish writing the file. Generate it again")

        def write_copy(target: Path) -> None:
            records = iter_records(file)
            labels: list[str] = []
            snrs: list[float] = []
            with h5py.File(target, "w") as copy:
                while batch := list(islice(records, _BATCH_FRAMES)):
                    append_rows(copy, _stack_frames([samples for samples, *_ in batch]))
                    labels += [label for _, label, _ in batch]
                    snrs += [snr for *_, snr in batch]
                copy["labels"], copy["snr"] = np.strings.encode(np.array(labels, str)), snrs

        return read_hdf5(ensure_cached_copy(path, "records", path.stat().st_size, write_copy))


def _stack_frames(frames: list[NDArray[Any]]) -> NDArray[Any]:
    pairs = [np.stack([frame.real, frame.imag]) if frame.ndim == 1 else frame for frame in frames]
    if len({frame.shape for frame in pairs}) > 1 or pairs[0].shape[:-1] != (2,):
        raise InputError(
            f"the records, such as one of shape {list(frames[0].shape)}, are not I/Q frames of "
            "one length. Generate the file without a spectrogram transform"
        )
    return np.array(pairs, np.float32)


def _detect_record_format(file: Any) -> Callable[[Any], Records] | None:
    iterators = {
        "torchsig-homogeneous": _iter_homogeneous_records,
        "torchsig-packed": _iter_packed_records,
    }
    if iter_records := iterators.get(str(file.attrs.get("format"))):
        return iter_records
    if all(hasattr(file.get(name), "keys") for name in ("data", "index", "metadata")):
        return _iter_default_records
    return (
        _iter_radcom_records
        if re.fullmatch(r"\('.+', '.+', '?-?\d+'?, .+\)", next(iter(file), ""))
        else None
    )


def _iter_radcom_records(file: Any) -> Records:
    """Yield datasets named like ('bpsk', 'SATCOM', SNR, number), which store all I before Q."""
    for name, node in file.items():
        modulation, application, snr, _ = ast.literal_eval(name)
        yield node[()].reshape(2, -1), f"{modulation} {application}", float(snr)


def _iter_default_records(file: Any) -> Records:
    """Yield the frames listed in `index`. `data` also holds the noise-free signals."""
    index, data, metadata = file["index"], file["data"], file["metadata"]
    components = file.get("component_signals", {})

    def read_field(key: bytes, name: str) -> Any:
        for _ in range(100):
            record = metadata[key]
            if name in record:
                return record[name][()]
            key = record["parent_metadata_id"][()]
        raise KeyError(name)

    for frame_index in range(len(index)):
        key = index[str(frame_index)][()]
        frame_keys = [key] if "class_name" in metadata.get(key, ()) else []
        signal = _get_single_signal(
            components[key][()] if key in components else frame_keys, frame_index
        )
        yield data[key][()], read_field(signal, "class_name").decode(), read_field(signal, "snr_db")


def _iter_homogeneous_records(file: Any) -> Records:
    data, metadata = file["data"], file["component_metadata"]
    offsets = file["component_offsets"][()]
    for frame_index in range(len(data)):
        signal = _get_single_signal(
            range(offsets[frame_index], offsets[frame_index + 1]), frame_index
        )
        yield data[frame_index], *_parse_class_and_snr(metadata[signal])


def _iter_packed_records(file: Any) -> Records:
    records, shapes, components = (file[name][()] for name in ("records", "shapes", "components"))
    metadata, streams = file["metadata"], dict(file["data"])
    for frame_index, key in enumerate(file["index"][()]):
        record = dict(zip(records.dtype.names, records[key].tolist(), strict=True))
        signal = _get_single_signal(
            components[record["component_offset"] :][: record["component_count"]], frame_index
        )
        start = record["data_offset"]
        samples = streams[str(record["dtype_id"])][start : start + record["data_length"]]
        shape = shapes[record["shape_offset"] :][: record["shape_count"]]
        yield samples.reshape(shape), *_parse_class_and_snr(metadata[signal])


def _parse_class_and_snr(text: bytes) -> tuple[str, float]:
    items = json.loads(text)["items"]
    name, snr = (
        np.load(io.BytesIO(base64.b64decode(item["data"]))) if isinstance(item, dict) else item
        for item in (items["class_name"], items["snr_db"])
    )
    return str(name), float(snr)


def _get_single_signal(signals: Any, frame_index: int) -> Any:
    if len(signals) != 1:
        raise InputError(
            f"frame {frame_index:,} holds {len(signals)} signals, and a classifier needs one. "
            "Generate the file with num_signals_min and num_signals_max set to 1"
        )
    return signals[0]
