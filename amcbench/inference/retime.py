"""Time saved models on a device, without training."""

from pathlib import Path

import torch
from msgspec.structs import replace

from amcbench.data.dataset import LoadedDataset
from amcbench.data.loader import create_loader
from amcbench.data.sources import DataSource
from amcbench.data.split import Split
from amcbench.devices import configure_device, get_hardware
from amcbench.inference.load import find_all_trained_rows
from amcbench.inference.rebuild import open_training_data, restore_data_and_split
from amcbench.inference.timing import time_predictions
from amcbench.leaderboard.query import Selectors
from amcbench.models.pipeline import Pipeline
from amcbench.models.resolve import Models
from amcbench.models.weights import has_weights
from amcbench.records.record import Record
from amcbench.records.store import Store
from amcbench.utils.errors import InputError
from amcbench.utils.logging import log

_UNTRAINED_HINT = "To time it without weights, add --untrained."


def time_saved_runs(
    output_directory: Path,
    models: Models | None,
    dataset: str | None,
    data_path: Path | None,
    device: torch.device,
    num_threads: int | None,
    untrained: bool,
    selectors: Selectors,
) -> list[str]:
    """Time every matching run in `output_directory`, and return the failures' messages."""
    identity = DataSource(dataset, data_path).open().identity if dataset else None
    records = [
        (rows, run)
        for rows in find_all_trained_rows(output_directory, models, selectors)
        for runs in rows.runs.values()
        for run in runs
        if identity in (None, run.spec.data)
    ]
    if not records:
        raise InputError(
            f"No run under {output_directory} matches. Check --out and the other options."
        )
    errors = []
    with configure_device(device, num_threads):
        for rows, record in records:
            use_untrained = untrained and not has_weights(
                rows.store.get_weights_path(record.spec), record
            )
            try:
                pipeline = (
                    rows.build_untrained(record)
                    if use_untrained
                    else rows.load_run(record, _UNTRAINED_HINT).pipeline
                )
                data = open_training_data(record, dataset, data_path)
            except InputError as error:
                errors.append(str(error))
                continue
            data_and_split = restore_data_and_split(data, record.spec)
            time_run(rows.store, record, pipeline, *data_and_split, device, untrained=use_untrained)
    return list(dict.fromkeys(errors))


def time_run(
    store: Store,
    record: Record,
    pipeline: Pipeline,
    data: LoadedDataset,
    split: Split,
    device: torch.device,
    untrained: bool = False,
) -> None:
    spec = record.spec
    log.info(
        "%s, seed %d: timing on %s.", record.model.label, spec.seed, get_hardware(device).label
    )
    test_loader = create_loader(data, split.test, device)
    timing = time_predictions(
        pipeline.to(device).preprocess_frames, pipeline.network, test_loader, record.key
    )
    store.save_timing(spec, replace(timing, untrained=untrained))
