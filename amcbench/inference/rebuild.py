"""Rebuild the model, the data and the split of a recorded run."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace
from torch import nn

from amcbench.data.dataset import LoadedDataset
from amcbench.data.sources import DataSource
from amcbench.data.split import Split, restore_split
from amcbench.data.subset import apply_subset
from amcbench.inference.cost import count_parameters
from amcbench.models.pipeline import Pipeline
from amcbench.models.resolve import (
    ConfiguredModel,
    resolve_recorded_preprocessor,
)
from amcbench.models.user.importing import use_fixed_seed
from amcbench.plugin.components import Preprocessor
from amcbench.plugin.registry import get_registry
from amcbench.records.frame_sets import has_other_frames
from amcbench.records.record import Record
from amcbench.records.spec import Spec
from amcbench.utils.errors import ContractError, InputError, format_error
from amcbench.utils.random_state import seed_everything


def apply_recorded_options(
    run: Record, model: ConfiguredModel, preprocessors: Sequence[str | Preprocessor]
) -> ConfiguredModel:
    """Return `model` with the options and preprocessors of `run`, whatever the defaults are."""
    requests = [*preprocessors, *(stage.request for stage in model.preprocessors)]
    stages = tuple(resolve_recorded_preprocessor(spec, requests) for spec in run.spec.preprocessors)
    options = {**model.spec.options, **model.model.former_options, **run.spec.model.options}
    spec = replace(model.spec, options=options)
    return dataclasses.replace(
        model, spec=spec, added_preprocessors=(), builtin_preprocessors=stages
    )


def build_recorded_model(
    run: Record,
    model: ConfiguredModel,
    preprocessors: Sequence[str | Preprocessor],
    num_extra_classes: int = 0,
) -> Pipeline:
    recorded = apply_recorded_options(run, model, preprocessors)
    try:
        with use_fixed_seed():
            seed_everything(run.spec.seed, 0)  # reproduces random state that is not in the weights
            return recorded.build(run.data.frame_length, len(run.data.classes) + num_extra_classes)
    except (TypeError, ContractError) as error:
        if num_extra_classes:  # `find_class_axes` handles code that fixes the number of classes
            raise
        raise InputError(
            f"The code of {run.model.label} has changed since it was trained, and no longer builds "
            f"it: {format_error(error)}"
        ) from error


def rebuild_model(
    run: Record, model: ConfiguredModel, preprocessors: Sequence[str | Preprocessor] = ()
) -> Pipeline:
    """Build the model of `run`, and check that it has the recorded number of parameters."""
    pipeline = build_recorded_model(run, model, preprocessors)
    is_materialized = not any(map(nn.parameter.is_lazy, pipeline.parameters()))
    num_parameters = count_parameters(pipeline)[0] if is_materialized else run.cost.parameters
    # Records before 0.3.0 count only trainable tensors, and a complex element once.
    if num_parameters != run.cost.parameters and run.cost.parameters != sum(
        parameter.numel() for parameter in pipeline.parameters() if parameter.requires_grad
    ):
        raise InputError(
            f"The code of {run.model.label} has changed since it was trained: it builds "
            f"{num_parameters:,} parameters, not {run.cost.parameters:,}. "
            "Restore it, or train again."
        )
    return pipeline


def open_training_data(
    record: Record, dataset: str | None, data_path: Path | None
) -> LoadedDataset:
    """Open the dataset that `record` was trained on, by its name or from the user's file."""
    if dataset is None and record.data.name not in get_registry().datasets.list_names():
        if data_path is None:
            raise InputError(f"{record.model.label} was trained on a file. Give it with --dataset.")
        dataset, data_path = str(data_path), None
    data = DataSource(dataset or record.data.name, data_path).open()
    if data.identity != record.spec.data or has_other_frames(record, data.fingerprint):
        raise InputError(
            f"{record.model.label} was trained on other frames than those of {data.label} here. "
            "Give its data with --dataset or --data."
        )
    return data


def restore_data_and_split(data: LoadedDataset, spec: Spec) -> tuple[LoadedDataset, Split]:
    """Return the data subset and the split that the run of `spec` used."""
    full_split = restore_split(data.index, spec.split, spec.per_cell, spec.grouping)
    return apply_subset(data, full_split, spec.setting)
