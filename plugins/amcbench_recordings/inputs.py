"""The inputs of `predict`: files, pipes and arrays, each as streams of samples."""

import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import chain, islice
from os import PathLike
from pathlib import Path
from typing import Any

from amcbench import InputError
from amcbench_recordings.formats import (
    open_recording,
    parse_name,
    validate_member,
    validate_sample_rate,
)
from amcbench_recordings.recording import Recording
from amcbench_recordings.streams import (
    STANDARD_INPUT,
    ChunkReader,
    PipeReader,
    Stream,
    iter_array_chunks,
    iter_capture_chunks,
)

_MIN_SAMPLES = 128


@dataclass(frozen=True)
class Input:
    name: str
    sample_rate: float | None
    streams: list[Stream]
    interrupted: threading.Event
    """Once it is set, the streams end early."""
    recording: Recording | None = None
    """None for a pipe or arrays."""


@contextmanager
def open_inputs(
    recording: Any,
    datatype: str | None,
    sample_rate: float | None,
    member: str | None,
    interrupted: threading.Event,
) -> Iterator[list[Input]]:
    """Open a path, an array, or an iterable of paths or of consecutive arrays."""
    is_single = isinstance(recording, str | PathLike) or hasattr(recording, "__array__")
    items = [recording] if is_single else recording
    if not isinstance(items, Iterable):
        raise InputError(
            "recording must be a path, a list of paths, an array or an iterable of arrays, "
            f"not {type(recording).__name__}."
        )
    remaining_items = iter(items)
    if not (first_items := list(islice(remaining_items, 1))):
        raise InputError("recording is empty. Give at least one path or array.")
    items = chain(first_items, remaining_items)
    if not isinstance(first_items[0], str | PathLike):
        if datatype or member:
            raise InputError("An array has its own dtype. Leave out datatype and member.")
        validate_sample_rate(sample_rate, "the input")
        reader = ChunkReader(iter_array_chunks(items), interrupted)
        yield [Input("the input", sample_rate, [Stream(reader)], interrupted)]
        return
    with ExitStack() as cleanup:
        inputs = []
        for item in items:
            if not isinstance(item, str | PathLike):
                raise InputError(
                    f"recording mixes paths with {type(item).__name__}. Give one kind."
                )
            path = Path(item)
            if path == STANDARD_INPUT and sys.stdin.isatty():
                raise InputError("Standard input is a terminal. Pipe samples in, or give a file.")
            if path == STANDARD_INPUT or path.is_fifo():
                validate_member(member, path)
                pipe_rate, frequency = parse_name(path)
                pipe_rate = pipe_rate if sample_rate is None else sample_rate
                pipe = PipeReader(path, datatype, pipe_rate, interrupted)
                cleanup.callback(pipe.close)
                validate_sample_rate(pipe_rate, pipe.name)
                stream = Stream(pipe, frequency=frequency)
                inputs.append(Input(pipe.name, pipe_rate, [stream], interrupted))
            else:
                opened = open_recording(path, datatype, sample_rate, member)
                inputs.append(_open_file_input(opened, interrupted))
        yield inputs


def _open_file_input(recording: Recording, interrupted: threading.Event) -> Input:
    if (num_samples := recording.samples.num_samples) < _MIN_SAMPLES:
        raise InputError(
            f"{recording.path} has {num_samples:,} samples, and one frame takes {_MIN_SAMPLES} or "
            "more. Give a longer recording."
        )
    streams = [
        Stream(
            ChunkReader(iter_capture_chunks(capture), interrupted),
            capture.start,
            capture.num_dropped,
            capture.frequency,
        )
        for capture in recording.captures
    ]
    return Input(str(recording.path), recording.sample_rate, streams, interrupted, recording)
