"""The model that `predict` uses."""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch

from amcbench import InputError, api, commands, log
from amcbench_field import PRETRAINED
from amcbench_recordings.classification import FrameClassifier


def load_model(
    out: commands.PathArgument, models: Any, preprocess: Any, seed: int | None, **selectors: Any
) -> "commands.TrainedModel":
    """Load the requested model, or the only one in `out` that suits `predict`, or the bundled one.

    A model that was trained on other frames, such as RadioML's, is never the default.
    """
    selectors = commands.drop_none(selectors)
    if models is not None or preprocess or selectors:
        return api.load(models, out, seed=seed, preprocess=preprocess or (), **selectors)
    candidates = []
    for data_name in _list_training_data(Path(out)):
        with _capture_log() as messages, suppress(InputError):
            model = api.load(None, out, seed=seed, trained_on=data_name)
            if FrameClassifier(model, torch.device("cpu")).matches_front_end:
                candidates.append((model, messages))
    if len(candidates) == 1:
        ((model, messages),) = candidates
        for message in messages:
            log.handle(message)
        return model
    model = load_reference_model(seed)
    log.info("Using the bundled scout, trained on field. --models selects another.")
    return model


def load_reference_model(seed: int | None = None) -> "commands.TrainedModel":
    """Load the bundled model, without announcing it."""
    with _capture_log():
        return api.load("scout", out=PRETRAINED, seed=seed)


def _list_training_data(output_directory: Path) -> set[str]:
    """List the datasets of the runs that have weights, which those of a fresh clone lack."""
    names = set()
    for weights_path in output_directory.glob("checkpoints/*.safetensors"):
        with suppress(OSError, ValueError, LookupError):
            record_path = output_directory / "results" / f"{weights_path.stem}.json"
            names.add(json.loads(record_path.read_bytes())["data"]["name"])
    return names


@contextmanager
def _capture_log() -> Iterator[list[logging.LogRecord]]:
    records: list[logging.LogRecord] = []

    def capture_record(record: logging.LogRecord) -> bool:
        records.append(record)
        return False

    log.addFilter(capture_record)
    try:
        yield records
    finally:
        log.removeFilter(capture_record)
