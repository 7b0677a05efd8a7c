"""Models, their outputs and the data, for users' own code."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Unpack

from amcbench.api.arguments import (
    DEFAULT_FRAME_LENGTH,
    DEFAULT_NUM_CLASSES,
    DatasetArgument,
    PathArgument,
    open_dataset,
    to_optional_path,
    validate_arguments,
)
from amcbench.plugin.components import Frames
from amcbench.runs.config import DEFAULT_DATASET, DEFAULT_DEVICE, DEFAULT_OUT, DEFAULT_SPLIT

if TYPE_CHECKING:
    import torch
    from numpy.typing import NDArray

    from amcbench.inference.trained_model import PipelineClassifier, TrainedModel
    from amcbench.leaderboard.query import Selectors
    from amcbench.models.resolve import Preprocessors
    from amcbench.models.user.arguments import ModelLike


class SplitIndices(NamedTuple):
    """Ascending indices into the frames of `api.frames`, which are in file order."""

    training: NDArray[Any]
    validation: NDArray[Any]
    test: NDArray[Any]


@dataclass(frozen=True)
class Outputs:
    """A model's outputs, with one row per evaluated frame."""

    logits: NDArray[Any]
    embeddings: NDArray[Any]
    labels: NDArray[Any]
    """Indices into `classes`, which also orders the columns of `logits`."""
    snr: NDArray[Any] | None
    index: NDArray[Any]
    """As in `SplitIndices`."""
    classes: tuple[str, ...]


@validate_arguments
def load(
    row: ModelLike | None = None,
    out: PathArgument = DEFAULT_OUT,
    *,
    seed: int | None = None,
    preprocess: Preprocessors = (),
    **selectors: Unpack[Selectors],
) -> TrainedModel:
    """Load a trained model on the CPU in eval mode. `seed` defaults to the best on validation."""
    from amcbench.inference.load import find_trained_rows
    from amcbench.inference.trained_model import TrainedModel
    from amcbench.inference.weight_sources import register_loaded_model
    from amcbench.utils.user_files import track_file_reads

    # If a method loads a teacher, hash only that model's files, not every record read here.
    with track_file_reads():
        rows = find_trained_rows(Path(out), row, preprocess, seed, selectors)
        trained = rows.load_best_run()
    rows.store.get_record_path(trained.record.spec).open("rb").close()
    model, record = TrainedModel(trained), trained.record
    register_loaded_model(model, f"{record.model.label}#{record.key[:6]}", trained.metadata.lineage)
    return model


@validate_arguments
def build(
    name: ModelLike,
    *,
    classes: int = DEFAULT_NUM_CLASSES,
    length: int = DEFAULT_FRAME_LENGTH,
    preprocess: Preprocessors = (),
) -> PipelineClassifier:
    """Build an untrained model with its preprocessors, in training mode."""
    from amcbench.inference.trained_model import PipelineClassifier
    from amcbench.models.resolve import resolve_model, to_preprocessor_list

    return PipelineClassifier(
        resolve_model(name, to_preprocessor_list(preprocess)).build(length, classes)
    ).train()


@validate_arguments
def outputs(
    row: ModelLike | None = None,
    dataset: DatasetArgument | None = None,
    *,
    data: PathArgument | None = None,
    out: PathArgument = DEFAULT_OUT,
    seed: int | None = None,
    preprocess: Preprocessors = (),
    frames: int | None = None,
    device: str = DEFAULT_DEVICE,
    threads: int | None = None,
    **selectors: Unpack[Selectors],
) -> Outputs:
    """Predict at most `frames` test frames or, on other data, frames that the model never saw."""
    import numpy as np
    import torch

    from amcbench.inference.load import find_trained_rows
    from amcbench.inference.rebuild import open_training_data
    from amcbench.inference.scoring import EvaluationData
    from amcbench.inference.trained_model import PipelineClassifier

    data_path = to_optional_path(data)
    loaded_dataset = None if dataset is None else open_dataset(dataset, data)
    trained = find_trained_rows(
        Path(out), row, preprocess, seed, selectors, loaded_dataset
    ).load_best_run()
    loaded_dataset = loaded_dataset or open_training_data(trained.record, None, data_path)
    target, index = EvaluationData(loaded_dataset, trained, frames), loaded_dataset.index
    with configure_device(device, threads) as torch_device, torch.no_grad():
        model = PipelineClassifier(trained.pipeline).to(torch_device)
        batches = map(model.logits_and_embeddings, target.iter_batches(torch_device))
        logits, embeddings = (
            torch.cat(column).cpu().numpy() for column in zip(*batches, strict=True)
        )
    snr = np.array(index.snrs)[index.snr_index[target.indices]] if index.snrs else None
    rows = index.rows[target.indices]
    return Outputs(logits, embeddings, target.labels, snr, rows, target.model_metadata.classes)


@validate_arguments
def split(
    dataset: DatasetArgument = DEFAULT_DATASET,
    *,
    data: PathArgument | None = None,
    split: str = DEFAULT_SPLIT,
    per_cell: int | None = None,
) -> SplitIndices:
    """Return the indices of the frames that `run` trains, validates and tests on."""
    import numpy as np

    from amcbench.data.split import split_dataset

    index = open_dataset(dataset, data).index
    positions = split_dataset(index, split, per_cell)
    splits = positions.training, positions.validation, positions.test
    return SplitIndices(*(np.sort(index.rows[subset]) for subset in splits))


@validate_arguments
def frames(
    dataset: DatasetArgument = DEFAULT_DATASET, *, data: PathArgument | None = None
) -> Frames:
    """Load a whole dataset into memory, with each frame's class name and SNR."""
    import numpy as np

    from amcbench.data.arrays import read_rows

    loaded_dataset = open_dataset(dataset, data)
    index, order = loaded_dataset.index, np.argsort(loaded_dataset.index.rows)
    snr = np.array(index.snrs)[index.snr_index[order]] if index.snrs else None
    labels = np.array(index.classes)[index.labels[order]]
    return Frames(read_rows(loaded_dataset.iq, index.rows[order]), labels, snr)


@contextmanager
def configure_device(
    device: str = DEFAULT_DEVICE, threads: int | None = None
) -> Iterator[torch.device]:
    """Select the device and configure it as `run` does: deterministic, and in IEEE float32."""
    from amcbench import devices

    devices.keep_freed_memory()
    with devices.configure_device(torch_device := devices.select_device(device), threads):
        yield torch_device
