"""Panoradio HF: one .npy of frames, with its tags in a CSV file beside it."""

from pathlib import Path

import amcbench_arrays as arrays
from amcbench import Dataset, Frames, InputError, Standing
from amcbench_published.common import find_dataset_file, get_standing_by_shape

_FILE = "dataset_panoradio_hf.npy"
_MODES = (
    *("morse", "psk31", "psk63", "qpsk31", "rtty45_170", "rtty50_170", "rtty100_850"),
    *("olivia8_250", "olivia16_500", "olivia16_1000", "olivia32_1000", "dominoex11"),
    *("mt63_1000", "navtex", "usb", "lsb", "am", "fax"),
)


def locate_panoradio(hint: Path | None) -> Path:
    origin = f"{_FILE} and its tags from https://www.panoradio-sdr.de"
    return find_dataset_file("panoradio", [_FILE, f"*[Pp]anoradio*/{_FILE}"], hint, origin)


def load_panoradio(path: Path) -> Frames:
    tags_path = path.with_name(f"{path.stem}_tags.csv")
    if not tags_path.is_file():
        raise InputError(f"Panoradio's labels are missing. Save its tags as {tags_path}.")
    return arrays.read(path, labels=str(tags_path.absolute()), layout="nl")


def get_standing(path: Path, frames: Frames) -> Standing:
    return get_standing_by_shape(frames, _MODES, range(-10, 30, 5), 1200, 2048)


PANORADIO = Dataset(
    "panoradio",
    load_panoradio,
    "Panoradio HF: 18 transmission modes, 8 SNR labels, 172,800 frames of 2,048 samples",
    locate=locate_panoradio,
    standing=get_standing,
    faults=(
        "The classes are transmission modes, not modulations, and the channel is simulated.",
        "usb and lsb are separate classes, so conjugating a frame changes its label.",
    ),
)
