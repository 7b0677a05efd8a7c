"""Random access to the samples of a recording."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from amcbench import InputError, log
from amcbench_field.band import ComplexArray

_DATATYPE_PATTERN = re.compile(r"([cr])(f32|f64|[iu](?:8|16|32))(?:_([lb])e)?")
_MIN_MAGNITUDE = 1e-15
"""A smaller float is read as 0, because spectra of such values underflow in float32."""


class SampleSource(Protocol):
    @property
    def num_samples(self) -> int: ...

    def read(self, start: int, stop: int) -> ComplexArray:
        """Return a copy of samples `start` to `stop`, zero-padded beyond the source."""
        ...


@dataclass(frozen=True)
class SampleFile:
    """Interleaved I and Q values in a file."""

    file: Path
    datatype: str
    """A SigMF datatype, such as `ci16_le`."""
    offset: int
    """In bytes."""
    num_samples: int

    @classmethod
    def from_byte_range(
        cls, file: Path, datatype: str, offset: int, num_bytes: int
    ) -> "SampleFile":
        num_samples, remainder = divmod(num_bytes, 2 * get_component_dtype(datatype).itemsize)
        if num_samples < 1:
            raise InputError(f"{file} holds no samples. Record or copy it again.")
        if remainder:
            log.warning(f"{file} ends with an incomplete sample, which is ignored.")
        return cls(file, datatype, offset, num_samples)

    @property
    def num_bytes(self) -> int:
        return 2 * self.num_samples * get_component_dtype(self.datatype).itemsize

    def read(self, start: int, stop: int) -> ComplexArray:
        """Read samples `start` to `stop`, with a full scale of 1, zero-padded beyond the file."""
        samples = np.zeros(stop - start, np.complex64)
        first, last, dtype = (
            max(start, 0),
            min(stop, self.num_samples),
            get_component_dtype(self.datatype),
        )
        if first >= last:
            return samples
        count = 2 * (last - first)
        stored = np.fromfile(
            self.file, dtype, count, offset=self.offset + 2 * first * dtype.itemsize
        )
        if len(stored) < count:
            raise InputError(f"{self.file} shrank while it was read. Try again once it is saved.")
        samples[first - start : last - start] = decode_samples(stored, str(self.file), first)
        return samples


def decode_samples(stored: NDArray[Any], name: str, position: int) -> ComplexArray:
    """Convert interleaved I and Q to a full scale of 1. `position` is their index in `name`."""
    with np.errstate(over="ignore", invalid="ignore"):
        components = stored.astype(np.float32)
    # No receiver writes 64-bit integers. They are NumPy's default, and far from full scale.
    if stored.dtype.kind != "f" and stored.itemsize < 8:
        components *= 2.0 ** (1 - 8 * stored.itemsize)
        components -= stored.dtype.kind == "u"
        return components.view(np.complex64)
    magnitudes = np.abs(components)
    if not (is_valid := magnitudes < 1e12).all():
        raise InputError(
            f"Sample {position + is_valid.argmin() // 2:,} of {name} is NaN, infinite or "
            "over 1e12. Check its datatype, or repair it."
        )
    components[magnitudes < _MIN_MAGNITUDE] = 0
    return components.view(np.complex64)


def get_component_dtype(datatype: str) -> np.dtype[Any]:
    if not (match := _DATATYPE_PATTERN.fullmatch(datatype)):
        raise ValueError(f"SigMF has no datatype {datatype!r}")
    _, component, byte_order = match.groups()
    return np.dtype(f"{'>' if byte_order == 'b' else '<'}{component[0]}{int(component[1:]) // 8}")


@dataclass(frozen=True)
class Capture:
    """A contiguous range of a recording, without dropped samples or retuning."""

    samples: SampleSource
    start: int
    num_samples: int
    num_dropped: int = 0
    """The number of samples dropped between the start of the recording and this capture."""
    frequency: float | None = None
    """The receiver's centre frequency, in Hz."""

    def read(self, start: int, stop: int) -> ComplexArray:
        """Read samples `start` to `stop`, relative to the capture and zero-padded beyond it."""
        samples = self.samples.read(self.start + start, self.start + stop)
        samples[: max(-start, 0)] = samples[max(self.num_samples - start, 0) :] = 0
        return samples


@dataclass(frozen=True)
class Recording:
    path: Path
    samples: SampleFile
    sample_rate: float | None
    captures: tuple[Capture, ...]
    metadata: dict[str, Any] = field(repr=False)
    """SigMF metadata, synthesized if the file has none."""
