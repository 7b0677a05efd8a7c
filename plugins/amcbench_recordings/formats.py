"""Readers for the recording formats of SDR programs."""

import math
import re
import struct
import zlib
from dataclasses import replace
from pathlib import Path
from tokenize import TokenError

import numpy as np

from amcbench import InputError, log
from amcbench_field.band import ComplexArray, RealArray
from amcbench_recordings.file_names import DATATYPES, GQRX_NAME_PATTERN, SIGMF_SUFFIXES, has_header
from amcbench_recordings.recording import Capture, Recording, SampleFile
from amcbench_recordings.sigmf_files import open_sigmf
from amcbench_recordings.spectra import compute_periodograms
from amcbench_recordings.wav_files import locate_wav_samples

_RTL_433_NAME_PATTERN = re.compile(r"_(\d+(?:\.\d+)?)M_(\d+(?:\.\d+)?)k$")
_QUANTITY_PATTERN = re.compile(
    r"(?<![\d.,])(\d+(?:[.,]\d+)?) ?([kmg]?)(hz|sps)(?![a-z])", re.IGNORECASE
)
_PREFIXES = {"": "", "k": "e3", "m": "e6", "g": "e9"}
_PORTAPACK_PATTERN = re.compile(r"^(sample_rate|center_frequency)=(\d+)\s*$", re.MULTILINE)
_DATATYPE_HINT = (
    "give --datatype: cu8 (rtl_sdr), ci8 (hackrf_transfer), ci16, cf32 (GNU Radio) or cf64."
)
_MIN_AXIS_POWER_RATIO = 1e-4
_MAX_FLATNESS_RATIO = 0.5
_SDRIQ_HEADER = struct.Struct("<IQQIII")  # rate, frequency, time, bits, padding, checksum


def open_recording(
    path: Path,
    datatype: str | None = None,
    sample_rate: float | None = None,
    member: str | None = None,
) -> Recording:
    if not path.is_file():
        raise InputError(
            f"There is no file {path}. Give a SigMF, WAV, .sdriq, .npy or raw I/Q file."
        )
    if path.name.lower().endswith((".gz", ".xz", ".zip", ".bz2", ".zst")):
        raise InputError(f"{path} is compressed, so it cannot be streamed. Unpack it first.")
    suffix = path.suffix.lower()
    validate_member(member, path)
    if not has_header(path) and suffix != ".npy":
        recording = _open_raw(path, datatype)
    elif datatype:
        raise InputError(f"The metadata of {path} gives its datatype. Leave out --datatype.")
    elif suffix in SIGMF_SUFFIXES:
        recording = open_sigmf(path, member)
    else:
        recording = {".sdriq": _open_sdriq, ".npy": _open_npy, ".wav": _open_wav}[suffix](path)
    sample_rate = recording.sample_rate if sample_rate is None else sample_rate
    return replace(recording, sample_rate=validate_sample_rate(sample_rate, str(path)))


def validate_member(member: str | None, path: Path) -> None:
    if member and path.suffix.lower() != ".sigmf":
        raise InputError(f"--member requires a .sigmf archive, but {path} is not one. Remove it.")


def validate_sample_rate(sample_rate: float | None, name: str) -> float | None:
    if sample_rate is not None and not (
        isinstance(sample_rate, int | float) and 0 < sample_rate < math.inf
    ):
        raise InputError(
            f"The sample rate {sample_rate!r} of {name} is not a positive number. Give "
            "--sample-rate, such as 2.4M."
        )
    return sample_rate


def parse_datatype(path: Path, datatype: str | None) -> str:
    """Return the SigMF datatype of raw samples, from `datatype` or else the name of `path`."""
    name = datatype or ("cf32" if GQRX_NAME_PATTERN.fullmatch(path.name) else path.suffix)
    if sigmf_datatype := DATATYPES.get(name.lower().removeprefix(".").removesuffix("_le")):
        return sigmf_datatype
    # Suggest no similar name: signed and unsigned datatypes differ by one letter.
    cause = (
        f"No datatype is named '{datatype}'."
        if datatype
        else f"The name {path.name} does not specify a datatype."
    )
    raise InputError(f"{cause} If it is raw I/Q, {_DATATYPE_HINT}")


def parse_name(path: Path) -> tuple[float | None, float | None]:
    """Return the sample rate and the frequency in the name of `path`."""
    if match := GQRX_NAME_PATTERN.fullmatch(path.name):
        return float(match[2]), float(match[1])
    if match := _RTL_433_NAME_PATTERN.search(path.stem):
        return float(f"{match[2]}e3"), float(f"{match[1]}e6")
    values: dict[str, float] = {}
    for number, prefix, unit in _QUANTITY_PATTERN.findall(path.stem.lower()):
        values.setdefault(unit, float(number.replace(",", ".") + _PREFIXES[prefix]))
    return values.get("sps"), values.get("hz")


def _open_raw(path: Path, datatype: str | None) -> Recording:
    samples = SampleFile.from_byte_range(
        path, parse_datatype(path, datatype), 0, path.stat().st_size
    )
    check_signedness(_sample_file(samples), samples.datatype, path.name)
    sample_rate, frequency = parse_name(path)
    # A PortaPack writes its settings to a text file of the same name.
    for text_path in filter(Path.is_file, map(path.with_suffix, (".TXT", ".txt"))):
        with text_path.open(encoding="ascii", errors="replace") as file:
            settings = dict(_PORTAPACK_PATTERN.findall(file.read(4096)))
        sample_rate = float(settings.get("sample_rate", 0)) or sample_rate
        frequency = float(settings.get("center_frequency", 0)) or frequency
    return _build_recording(samples, sample_rate, frequency)


def _sample_file(samples: SampleFile) -> ComplexArray:
    starts = np.linspace(0, max(samples.num_samples - 256, 0), 64, dtype=int)
    return np.concatenate([samples.read(start, start + 256) for start in starts])


def _is_at_full_scale(samples: ComplexArray) -> bool:
    """Detect bytes read with the wrong signedness, which maps small values to full scale."""
    return bool(np.mean(np.abs(samples.view(np.float32)) > 0.5) > 0.85)


def check_signedness(samples: ComplexArray, datatype: str, name: str) -> None:
    opposite_datatype = {"cu8": "ci8", "ci8": "cu8"}.get(datatype)
    if opposite_datatype and _is_at_full_scale(samples):
        log.warning(
            f"Read as {datatype}, {name} is at full scale almost throughout, so its labels may "
            f"be wrong. Unless the receiver was overloaded, its datatype is {opposite_datatype}."
        )


def require_cu8(samples: ComplexArray, name: str) -> None:
    """Reject other datatypes read as cu8. In those, some byte of each value is never small.

    A strong signal's bytes are not small either, but reading them as signed flattens its spectrum.
    """
    components = np.resize(samples, (max(len(samples) // 512, 1), 512)).view(np.float32)
    large_fractions = (np.abs(components) > 0.5).reshape(len(components), -1, 8).mean(axis=1)
    flatness_ratio = _compute_flatness(components) / _compute_flatness(components % 2 - 1)
    if np.quantile(large_fractions.max(axis=1), 0.05) <= 0.35:
        is_cu8 = flatness_ratio < 1 / _MAX_FLATNESS_RATIO
    else:  # the bytes of a wider value differ in their distribution
        byte_spread = float(np.ptp(large_fractions.reshape(-1, 4).mean(axis=0)))
        is_cu8 = flatness_ratio < _MAX_FLATNESS_RATIO and byte_spread < 0.2
    if not is_cu8:
        raise InputError(f"The samples of {name} are not cu8, or are clipped. So {_DATATYPE_HINT}")
    log.info(f"Reading {name} as cu8, as rtl_sdr writes it. --datatype overrides.")


def _compute_flatness(components: RealArray) -> float:
    """Return the spectral flatness of rows of interleaved I and Q, less any period of 8 values."""
    groups = components.reshape(len(components), -1, 8)
    rows = (groups - groups.mean(axis=1, keepdims=True)).reshape(components.shape)
    spectrum = compute_periodograms(rows.view(np.complex64), 128).mean(axis=(0, 1)) + 1e-12
    return float(np.exp(np.log(spectrum).mean()) / spectrum.mean())


def _open_wav(path: Path) -> Recording:
    samples, sample_rate = locate_wav_samples(path)
    excerpt = _sample_file(samples)
    if samples.datatype == "cu8" and _is_at_full_scale(excerpt):
        raise InputError(
            f"{path} is at full scale almost throughout, so its bytes may be signed, which a WAV "
            "file's are not. Rename it to end in .ci8 (or .cu8, if the receiver was overloaded)."
        )
    # Audio in both channels, or in one, lies on a line in the I/Q plane, and so does its noise.
    smallest, largest = np.linalg.eigvalsh(np.cov(excerpt.real, excerpt.imag))
    if smallest < _MIN_AXIS_POWER_RATIO * largest:
        raise InputError(
            f"The two channels of {path} are the same, or one is silent, so it is audio and not "
            "I/Q. Record the baseband instead."
        )
    return _build_recording(samples, sample_rate, parse_name(path)[1])


def _open_npy(path: Path) -> Recording:
    try:
        array = np.lib.format.open_memmap(path, mode="r")
    except (ValueError, EOFError, SyntaxError, TokenError) as error:
        raise InputError(f"{path} is not a complete NumPy array. Save it again.") from error
    dtype = array.real.dtype
    is_interleaved = (
        max(array.shape, default=0) == array.size
        if array.dtype.kind == "c"
        else array.ndim == 2 and array.shape[-1 if array.flags.c_contiguous else 0] == 2
    )
    datatype = f"c{dtype.kind}{8 * dtype.itemsize}"
    if not is_interleaved or datatype not in DATATYPES:
        raise InputError(
            f"{path} holds {array.dtype} with shape {array.shape}. Save one recording as complex "
            "samples with shape (N,), as in np.save(NAME, i + 1j * q)."
        )
    datatype += {"<": "_le", ">": "_be", "|": ""}[dtype.str[0]]
    samples = SampleFile.from_byte_range(path, datatype, array.offset, array.nbytes)
    return _build_recording(samples, *parse_name(path))


def _open_sdriq(path: Path) -> Recording:
    with path.open("rb") as file:
        header = file.read(_SDRIQ_HEADER.size).ljust(_SDRIQ_HEADER.size, b"\0")
    sample_rate, frequency, _, bits, _, checksum = _SDRIQ_HEADER.unpack(header)
    if checksum != zlib.crc32(header[:-4]) or bits not in (16, 24):
        raise InputError(f"The header of {path} is damaged. Repair it with SDRangel's rescuesdriq.")
    datatype, num_bytes = (
        "ci16_le" if bits == 16 else "ci32_le",
        path.stat().st_size - _SDRIQ_HEADER.size,
    )
    return _build_recording(
        SampleFile.from_byte_range(path, datatype, _SDRIQ_HEADER.size, num_bytes),
        sample_rate,
        frequency,
    )


def _build_recording(
    samples: SampleFile, sample_rate: float | None, frequency: float | None
) -> Recording:
    num_bytes = samples.offset + samples.num_bytes
    fields = {
        "core:datatype": samples.datatype,
        "core:version": "1.2.0",
        "core:trailing_bytes": samples.file.stat().st_size - num_bytes,
    }
    capture = {"core:frequency": frequency, "core:header_bytes": samples.offset}
    metadata = {
        "global": {name: value for name, value in fields.items() if value},
        "captures": [
            {"core:sample_start": 0} | {key: value for key, value in capture.items() if value}
        ],
        "annotations": [],
    }
    only_capture = Capture(samples, 0, samples.num_samples, frequency=frequency or None)
    return Recording(samples.file, samples, sample_rate, (only_capture,), metadata)
