"""Recordings: `amcbench predict`, and directories of captures as datasets.

`amcbench --help` imports this module, so the signal processing is imported lazily.
"""

from pathlib import Path
from typing import Any

from amcbench import Command, Frames, Reader, hookimpl
from amcbench_recordings.command import predict, predict_command
from amcbench_recordings.file_names import SIGMF_SUFFIXES, find_recordings


@hookimpl
def amcbench_commands() -> list[Command]:
    return [Command("predict", predict_command, predict)]


@hookimpl
def amcbench_readers() -> list[Reader]:
    description = "recordings in class folders, or annotated SigMF, cut into frames as by `predict`"
    options: dict[str, str | int] = {
        "datatype": "",
        "keep_dc": False,
        "most": 500,
        "groups": "recording",
    }
    return [Reader("recordings", _is_recording_path, _read_dataset, description, options)]


def _is_recording_path(path: Path) -> bool:
    return any(find_recordings(path)) if path.is_dir() else path.suffix in SIGMF_SUFFIXES


def _read_dataset(path: Path, **options: Any) -> Frames:
    from amcbench_recordings.dataset import read_recordings

    return read_recordings(path, **options)
