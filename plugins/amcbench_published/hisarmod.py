"""HisarMod2019.1: its CSV files, plain or zipped, and the third-party MATLAB and HDF5 copies."""

from dataclasses import replace
from pathlib import Path

import numpy as np

import amcbench_arrays as arrays
from amcbench import Dataset, Frames, InputError, Standing
from amcbench_published.common import find_dataset_file, get_standing_by_shape

_FAMILIES = (
    ("BPSK", "QPSK", "8PSK", "16PSK", "32PSK", "64PSK"),
    ("4QAM", "8QAM", "16QAM", "32QAM", "64QAM", "128QAM", "256QAM"),
    ("2FSK", "4FSK", "8FSK", "16FSK"),
    ("4PAM", "8PAM", "16PAM"),
    ("AM-DSB", "AM-DSB-SC", "AM-USB", "AM-LSB", "FM", "PM"),
)
CODES = {
    10 * index + family: name
    for family, names in enumerate(_FAMILIES)
    for index, name in enumerate(names)
}
"""A code's last digit is its family. Files named labels1, and the HDF5 copy, index this order."""
_HDF5_STEM = "HisarMod2019"
_ORIGIN = "HisarMod2019.1.zip from IEEE DataPort (DOI 10.21227/8k12-2g70)"


def locate_hisarmod(hint: Path | None) -> Path:
    """Return the zip, or the directory that contains both splits."""
    prefixes = ("", "[Hh]isar*/", "[Hh]isar*/*/")
    names = ("[Tt]rain/train_data.csv", "train_data.csv", "[Tt]rain/train.mat", "train.mat")
    # Without a hint, ignore a train.mat in the working directory: the name is too generic.
    patterns = [prefix + name for prefix in prefixes[not hint :] for name in names]
    patterns += [*(f"{prefix}{_HDF5_STEM}train.h5" for prefix in prefixes), "[Hh]isar*.zip"]
    path = find_dataset_file("hisarmod", patterns, hint, _ORIGIN)
    if path.suffix == ".zip":
        return path
    directory = path.absolute().parent
    return directory.parent if directory.name.lower() in ("train", "test") else directory


def _read_frames(path: Path) -> tuple[Frames, bool]:
    """Return the frames, and whether their labels may be indices rather than codes."""
    if not (arrays.accepts(path) or (path / f"{_HDF5_STEM}train.h5").is_file()):
        raise InputError(f"{path} is damaged, or is not HisarMod. Get {_ORIGIN}.")
    files = {name.rpartition("/")[2]: file for name, file in arrays.list_array_files(path).items()}
    if f"{_HDF5_STEM}train" in files:
        named_arrays = {
            f"{split_name}/{name}": array
            for split_name in ("train", "test")
            if (file := files.get(_HDF5_STEM + split_name))
            for name, array in arrays.read_arrays(file).items()
        }
        return arrays.from_arrays(named_arrays), True
    renumbered = "train_labels" not in files and "train_labels1" in files
    frames = arrays.read(
        path,
        iq="data" if "train_data" in files else "",
        labels="labels1" if renumbered else "labels",
    )
    return frames, renumbered


def load_hisarmod(path: Path) -> Frames:
    frames, renumbered = _read_frames(path)
    if frames.labels.dtype.kind == "U":
        return frames
    unique_labels, inverse = np.unique(frames.labels, return_inverse=True)
    names_by_code = (
        dict(enumerate(CODES.values())) if renumbered and unique_labels[-1] < len(CODES) else CODES
    )
    if unknown := set(unique_labels.tolist()) - names_by_code.keys():
        raise InputError(
            f"{path} has the label {min(unknown)}, which is none of HisarMod's codes. Two "
            f"numberings from 0 to 25 circulate: name yours with --dataset {path}:classes=FILE."
        )
    return replace(
        frames, labels=np.array([names_by_code[code] for code in unique_labels])[inverse]
    )


def get_standing(path: Path, frames: Frames) -> Standing:
    return get_standing_by_shape(frames, CODES.values(), range(-20, 20, 2), 1500, 1024)


HISARMOD = Dataset(
    "hisarmod",
    load_hisarmod,
    "HisarMod2019.1: 26 classes, 20 SNR labels, 780,000 frames of 1,024 samples",
    locate=locate_hisarmod,
    standing=get_standing,
    faults=(
        "Published scores use its own test part: compare with them under --split official.",
        "Five kinds of channel are mixed, and not labelled.",
        "It has 2 samples a symbol, where the default options of some impairments assume 8.",
        "4QAM and QPSK differ only by a rotation, so a model that tells them apart may have found "
        "a shortcut.",
    ),
)
