"""Sequential access to samples, the same for a file, a pipe and arrays."""

import sys
import threading
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from amcbench import InputError, log
from amcbench_field.band import ComplexArray
from amcbench_recordings.formats import check_signedness, parse_datatype, require_cu8
from amcbench_recordings.recording import Capture, decode_samples, get_component_dtype

STANDARD_INPUT = Path("-")
_CHUNK_SAMPLES = 1 << 18
_READ_BYTES, _MAX_PENDING_BYTES = 1 << 20, 1 << 24
_FIRST_TIMEOUT_SECONDS, _TIMEOUT_SECONDS = 1.0, 0.1
"""How long a read waits for a full block. The first block gives the background estimate."""
_MIN_FIRST_SAMPLES = 4096
_MAX_LAG_SECONDS, _WARNING_INTERVAL_SECONDS = 1.0, 10.0


class SampleReader(Protocol):
    is_finished: bool
    """Whether the last `read` returned the last sample."""

    def read(self, max_samples: int) -> ComplexArray: ...


@dataclass(frozen=True)
class Stream:
    """Contiguous samples at one tuning. The other fields are those of `Capture`."""

    reader: SampleReader
    start: int = 0
    num_dropped: int = 0
    frequency: float | None = None


class ChunkReader:
    """Regroups chunks of any length into blocks."""

    def __init__(self, chunks: Iterator[ComplexArray], interrupted: threading.Event) -> None:
        self.is_finished = False
        self._chunks, self._interrupted = chunks, interrupted
        self._pending: ComplexArray = np.zeros(0, np.complex64)

    def read(self, max_samples: int) -> ComplexArray:
        chunks, num_samples = [self._pending], len(self._pending)
        while num_samples <= max_samples and (chunk := next(self._chunks, None)) is not None:
            chunks.append(chunk)
            num_samples += len(chunk)
        self.is_finished = num_samples <= max_samples or self._interrupted.is_set()
        samples = np.concatenate(chunks)
        self._pending = samples[max_samples:]
        return samples[:max_samples]


def iter_capture_chunks(capture: Capture) -> Iterator[ComplexArray]:
    for start in range(0, capture.num_samples, _CHUNK_SAMPLES):
        yield capture.read(start, min(start + _CHUNK_SAMPLES, capture.num_samples))


def iter_array_chunks(arrays: Iterable[Any]) -> Iterator[ComplexArray]:
    """Convert arrays that are complex, or real with I and Q along an axis of length 2."""
    position = 0
    for item in arrays:
        if not (array := np.asarray(item)).size:
            continue
        if array.ndim == 2 and array.dtype.kind in "fiu" and 2 in array.shape:
            array = array if array.shape[1] == 2 else array.T
        elif array.ndim != 1 or array.dtype.kind != "c":
            raise InputError(
                f"An array of {array.dtype} with shape {array.shape} is not I/Q. Give complex "
                "samples with shape (N,), or real ones with shape (N, 2) or (2, N)."
            )
        for start in range(0, len(array), _CHUNK_SAMPLES):
            chunk = np.ascontiguousarray(array[start : start + _CHUNK_SAMPLES])
            yield decode_samples(chunk.view(chunk.real.dtype).ravel(), "the input", position)
            position += len(chunk)


class PipeReader:
    """Reads raw samples from a pipe, which a thread drains so that the writer never blocks."""

    def __init__(
        self,
        path: Path,
        datatype: str | None,
        sample_rate: float | None,
        interrupted: threading.Event,
    ) -> None:
        self.is_finished = False
        self._path, self._sample_rate, self._interrupted = path, sample_rate, interrupted
        self.name = "standard input" if path == STANDARD_INPUT else str(path)
        self._is_datatype_assumed = not datatype and not path.suffix
        self._datatype = "cu8" if self._is_datatype_assumed else parse_datatype(path, datatype)
        self._pending, self._changed = bytearray(), threading.Condition()
        self._is_closed = False
        self._error: OSError | None = None
        self._position = 0
        self._deadline = self._next_warning_time = 0.0
        self._lag_seconds = 0.0

    def read(self, max_samples: int) -> ComplexArray:
        dtype = get_component_dtype(self._datatype)
        sample_size = 2 * dtype.itemsize
        if self._position:
            self._check_lag()
            self._wait_for_bytes(sample_size, max_samples * sample_size, _TIMEOUT_SECONDS)
        else:
            threading.Thread(target=self._drain_pipe, daemon=True).start()
            self._wait_for_bytes(
                _MIN_FIRST_SAMPLES * sample_size, max_samples * sample_size, _FIRST_TIMEOUT_SECONDS
            )
        with self._changed:
            num_bytes = sample_size * min(len(self._pending) // sample_size, max_samples)
            content = self._pending[:num_bytes]
            del self._pending[:num_bytes]
            self.is_finished = self._is_closed and len(self._pending) < sample_size
            self._changed.notify_all()
        if self._error:
            raise self._error
        samples = decode_samples(np.frombuffer(content, dtype), self.name, self._position)
        if not self._position and len(samples):
            if self._is_datatype_assumed:
                require_cu8(samples, self.name)
            check_signedness(samples, self._datatype, self.name)
        self._position += len(samples)
        self._deadline = time.monotonic() + len(samples) / (self._sample_rate or np.inf)
        return samples

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()

    def _wait_for_bytes(self, min_bytes: int, max_bytes: int, timeout_seconds: float) -> None:
        """Wait for over `max_bytes`, or for `timeout_seconds` once there are `min_bytes`."""
        deadline = np.inf
        with self._changed:
            while not self._is_closed and len(self._pending) <= max_bytes:
                now = time.monotonic()
                if len(self._pending) >= min_bytes:
                    deadline = min(deadline, now + timeout_seconds)
                self._is_closed = self._interrupted.is_set()
                if now >= deadline:
                    return
                self._changed.wait(min(deadline - now, _TIMEOUT_SECONDS))
            self._is_closed |= self._interrupted.is_set()

    def _check_lag(self) -> None:
        """Warn if processing has taken longer than the duration of the samples."""
        if not self._sample_rate:
            return
        now = time.monotonic()
        self._lag_seconds = max(self._lag_seconds + now - self._deadline, 0)
        if self._lag_seconds > _MAX_LAG_SECONDS and now >= self._next_warning_time:
            log.warning(
                f"Processing is {self._lag_seconds:.1f} s behind {self.name}, so a receiver may "
                "drop samples. Lower the sample rate, or record to a file."
            )
            self._next_warning_time = now + _WARNING_INTERVAL_SECONDS
            self._lag_seconds = 0

    def _drain_pipe(self) -> None:
        try:
            if self._path == STANDARD_INPUT:
                # A daemon thread that holds the lock of a buffered file aborts Python at exit.
                self._read_until_closed(getattr(sys.stdin.buffer, "raw", sys.stdin.buffer))
            else:
                with self._path.open("rb", buffering=0) as file:
                    self._read_until_closed(file)
        except OSError as error:
            self._error = error
        finally:
            self.close()

    def _read_until_closed(self, file: Any) -> None:
        while content := file.read(_READ_BYTES):
            with self._changed:
                self._changed.wait_for(
                    lambda: self._is_closed or len(self._pending) < _MAX_PENDING_BYTES
                )
                if self._is_closed:
                    return
                self._pending += content
                self._changed.notify_all()


class SampleBuffer:
    """A ring buffer of a stream's latest `capacity` samples, indexed from the stream's start."""

    def __init__(self, capacity: int) -> None:
        self.num_samples = 0
        self._ring = np.empty(capacity, np.complex64)

    def append(self, samples: ComplexArray) -> None:
        head, tail = self._get_views(self.num_samples, len(samples))
        head[:], tail[:] = samples[: len(head)], samples[len(head) :]
        self.num_samples += len(samples)

    def read(self, start: int, stop: int) -> ComplexArray:
        """Return a copy of samples `start` to `stop`, zero-padded beyond the stream."""
        assert start >= self.num_samples - len(self._ring), "the samples were overwritten"
        samples, first = np.zeros(stop - start, np.complex64), max(start, 0)
        if (count := min(stop, self.num_samples) - first) > 0:
            np.concatenate(self._get_views(first, count), out=samples[first - start :][:count])
        return samples

    def _get_views(self, start: int, count: int) -> tuple[ComplexArray, ComplexArray]:
        head = self._ring[start % len(self._ring) :][:count]
        return head, self._ring[: count - len(head)]
