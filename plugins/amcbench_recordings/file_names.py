"""Recording formats by file name. `amcbench --help` imports this module, so keep imports light."""

import re
from collections.abc import Iterator
from pathlib import Path

DATATYPES = {
    **dict.fromkeys(("cf32", "fc32", "cfile", "complex"), "cf32_le"),
    **dict.fromkeys(("cf64", "fc64"), "cf64_le"),
    **dict.fromkeys(("ci32", "cs32", "sc32"), "ci32_le"),
    **dict.fromkeys(("ci16", "cs16", "sc16", "complex32s", "c16"), "ci16_le"),
    **dict.fromkeys(("ci8", "cs8", "sc8", "complex16s", "c8"), "ci8"),
    **dict.fromkeys(("cu8", "complex16u"), "cu8"),
}
"""Maps a file suffix or a --datatype value to the SigMF datatype."""
SIGMF_SUFFIXES = (".sigmf", ".sigmf-meta", ".sigmf-data")
_UNTYPED_SUFFIXES = (".raw", ".iq", ".bin")
GQRX_NAME_PATTERN = re.compile(r"gqrx_\d{8}_\d{6}_(\d+)_(\d+)_fc\.raw")


def has_header(path: Path) -> bool:
    """Return whether a header or metadata file specifies the datatype of `path`."""
    if path.suffix == ".sigmf-data":
        return path.with_suffix(".sigmf-meta").is_file()
    return path.suffix.lower() in (*SIGMF_SUFFIXES, ".wav", ".sdriq")


def find_recordings(directory: Path) -> Iterator[Path]:
    """Yield one path per recording under `directory`, recursively, skipping hidden files."""
    for path in directory.rglob("*"):
        suffix = path.suffix.lower()
        is_recording = suffix[1:] in DATATYPES or suffix in _UNTYPED_SUFFIXES or has_header(path)
        is_hidden = any(
            component.startswith(".") for component in path.relative_to(directory).parts
        )
        if is_recording and suffix != ".sigmf-data" and not is_hidden and path.is_file():
            yield path
