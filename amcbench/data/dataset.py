"""A loaded dataset: its frames, index and origin, with sampling and summary functions."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from msgspec import Struct

from amcbench.data.arrays import read_rows
from amcbench.data.index import Index
from amcbench.data.split import OFFICIAL, Split
from amcbench.plugin.components import DataStanding, FrameArray, format_data_label
from amcbench.utils.array_types import Float32Array, IntArray

_UNGROUPED_DESCRIPTION = "Split frame by frame: no two frames are identical or share samples."
_CAPTURE_HINT = (
    " If several frames were cut from one capture, add an array named capture that says which, "
    "or the scores will be too high."
)

DataFingerprint = tuple[float, ...]


class Origin(Struct, frozen=True):
    name: str
    standing: DataStanding
    description: str = ""
    faults: tuple[str, ...] = ()
    reader: str = ""
    imitates: str = ""
    imitation_note: str = ""


@dataclass(frozen=True)
class LoadedDataset:
    origin: Origin
    identity: str
    iq: FrameArray
    index: Index
    fingerprint: DataFingerprint = ()
    """Set for generated data only, whose `identity` is no hash of its frames."""

    @property
    def label(self) -> str:
        return format_data_label(self.origin.name, self.origin.standing, self.identity)

    @property
    def frame_length(self) -> int:
        return int(self.iq.shape[2])


def sample_evenly(positions: IntArray, max_count: int) -> IntArray:
    num_samples = min(max_count, len(positions))
    return positions[np.arange(num_samples) * len(positions) // num_samples]


def sample_frames(data: LoadedDataset, positions: IntArray, max_frames: int = 1000) -> Float32Array:
    return read_rows(data.iq, data.index.rows[sample_evenly(positions, max_frames)])


def _describe_split(data: LoadedDataset, split: Split) -> str:
    index = data.index
    text = split.description
    if index.groups is None and split.ratio != OFFICIAL:
        text = f"{_UNGROUPED_DESCRIPTION} {text}".strip()
    if data.origin.standing == "user" and not index.has_captures:
        text += _CAPTURE_HINT
    if index.parts is not None and np.ptp(index.parts) and split.ratio != OFFICIAL:
        text += " The data has parts of its own, which --split official keeps."
    return text


def summarize_dataset(data: LoadedDataset, split: Split) -> dict[str, Any]:
    index = data.index
    _, cell_sizes = np.unique(index.cells, return_counts=True)
    return {
        "dataset": data.label,
        "description": data.origin.description,
        "standing": data.origin.standing,
        "digest": data.identity,
        "frames": len(index.rows),
        "frame_length": data.frame_length,
        "classes": dict(zip(index.classes, np.bincount(index.labels).tolist(), strict=True)),
        "snrs": list(index.snrs),
        "cells": len(cell_sizes),
        "smallest_cell": int(cell_sizes.min()),
        "largest_cell": int(cell_sizes.max()),
        "split": split.ratio,
        **dict(zip(("training", "validation", "test"), split.sizes, strict=True)),
        "grouping": split.grouping,
        "split_description": _describe_split(data, split),
        "duplicates": split.count_duplicates(index),
        "faults": list(data.origin.faults),
    }
