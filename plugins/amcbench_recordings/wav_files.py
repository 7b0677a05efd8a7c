"""The header of a WAV file. SciPy's reader trusts the declared length, which is often wrong."""

import struct
from pathlib import Path
from typing import BinaryIO

from amcbench import InputError, log
from amcbench_recordings.recording import SampleFile

_CHUNK_HEADER = struct.Struct("<4sI")
_FORMAT = struct.Struct("<HHIIHH")  # tag, channels, sample rate, byte rate, block size, bits
_EXTENSIBLE_TAG = 0xFFFE
_DATATYPES = {
    (1, 8): "cu8",
    (1, 16): "ci16_le",
    (1, 32): "ci32_le",
    (3, 32): "cf32_le",
    (3, 64): "cf64_le",
}
"""Maps the format tag and the bits per value to the SigMF datatype."""


def locate_wav_samples(path: Path) -> tuple[SampleFile, int]:
    """Return the samples and the sample rate of a WAV file of I and Q."""
    file_size = path.stat().st_size
    with path.open("rb") as file:
        try:
            format_chunk, num_bytes = _read_header(file)
            tag, num_channels, sample_rate, _, _, bits = _FORMAT.unpack_from(format_chunk)
            if tag == _EXTENSIBLE_TAG:
                (tag,) = struct.unpack_from("<H", format_chunk, 24)
            datatype = _DATATYPES[tag, bits]
        except (ValueError, KeyError, struct.error) as error:
            raise InputError(
                f"{path} is not a complete WAV file of 8, 16 or 32 bits. If it has 24 bits, "
                "convert it: sox --ignore-length OLD.wav -b 32 NEW.wav"
            ) from error
        if num_channels != 2:
            raise InputError(
                f"{path} does not hold I and Q in two channels, so it may be audio. Record the "
                "baseband instead."
            )
        offset = file.tell()
        # A recorder that crashed, or passed 4 GiB, leaves the wrong length.
        if not _has_only_chunks(file, offset + num_bytes, file_size):
            log.info(f"The header of {path.name} has the wrong length, so it is read to its end.")
            num_bytes = file_size - offset
    return SampleFile.from_byte_range(path, datatype, offset, num_bytes), sample_rate


def _read_header(file: BinaryIO) -> tuple[bytes, int]:
    """Read up to the first sample. Return the format chunk and the data's declared size."""
    riff = file.read(12)
    chunks: dict[bytes, bytes] = {}
    if riff[:4] not in (b"RIFF", b"RF64", b"BW64") or riff[8:] != b"WAVE":
        raise ValueError("not a WAV file")
    while True:
        name, size = _CHUNK_HEADER.unpack(file.read(_CHUNK_HEADER.size))
        if name == b"data":
            if b"ds64" in chunks:
                (size,) = struct.unpack_from("<Q", chunks[b"ds64"], 8)
            return chunks[b"fmt "], size
        end = file.tell() + size + size % 2
        chunks[name] = file.read(min(size, 64))
        file.seek(end)


def _has_only_chunks(file: BinaryIO, position: int, file_size: int) -> bool:
    """Return whether the bytes from `position` to the end of the file are whole chunks."""
    while position + _CHUNK_HEADER.size <= file_size:
        file.seek(position + position % 2)
        name, size = _CHUNK_HEADER.unpack(file.read(_CHUNK_HEADER.size).ljust(8, b"\0"))
        if not name.replace(b" ", b"").isalnum():
            return False
        position = file.tell() + size
    return 0 <= file_size - position <= 1
