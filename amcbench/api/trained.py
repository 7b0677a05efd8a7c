"""Evaluation, export and timing of trained models."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Unpack

from amcbench.api.arguments import (
    DatasetArgument,
    PathArgument,
    create_dataframe,
    to_dataset_name,
    to_optional_path,
    validate_arguments,
)
from amcbench.runs.config import DEFAULT_DEVICE, DEFAULT_OUT

if TYPE_CHECKING:
    from pandas import DataFrame

    from amcbench.inference.export import ExportResult
    from amcbench.inference.scenarios import Scenarios
    from amcbench.leaderboard.evaluations import EvaluationGroup
    from amcbench.leaderboard.query import Selectors
    from amcbench.models.resolve import Models, Preprocessors


@validate_arguments
def evaluate(
    models: Models | None = None,
    dataset: DatasetArgument | None = None,
    *,
    data: PathArgument | None = None,
    scenario: Scenarios = (),
    impair: str | Sequence[str] = (),
    frames: int | None = None,
    force: bool = False,
    out: PathArgument = DEFAULT_OUT,
    preprocess: Preprocessors = (),
    seed: int | None = None,
    device: str = DEFAULT_DEVICE,
    threads: int | None = None,
    **selectors: Unpack[Selectors],
) -> DataFrame:
    """Return the rows of `amcbench evaluate --format json`. `impair="all"` sweeps them all."""
    from amcbench.report.formats import export_evaluations

    groups, errors = run_evaluation(
        out, device, force, models, dataset, data, scenario, impair, frames, preprocess, seed,
        threads, **selectors,
    )  # fmt: skip
    return create_dataframe(export_evaluations(groups), errors)


def run_evaluation(
    out: PathArgument,
    device: str,
    force: bool,
    models: Models | None = None,
    dataset: DatasetArgument | None = None,
    data: PathArgument | None = None,
    scenario: Scenarios = (),
    impair: str | Sequence[str] = (),
    frames: int | None = None,
    preprocess: Preprocessors = (),
    seed: int | None = None,
    threads: int | None = None,
    **selectors: Unpack[Selectors],
) -> tuple[list[EvaluationGroup], list[str]]:
    """Evaluate the selected models, for `evaluate` and its command."""
    from amcbench.devices import configure_device, select_device
    from amcbench.inference.evaluate import evaluate_rows
    from amcbench.inference.load import find_trained_rows
    from amcbench.inference.scenarios import resolve_scenarios

    scenarios, torch_device = resolve_scenarios(scenario, impair), select_device(device)
    # A saved evaluation can be shown without the model's weights.
    rows = find_trained_rows(Path(out), models, preprocess, seed, selectors, needs_weights=False)
    with configure_device(torch_device, threads):
        dataset_name, data_path = to_dataset_name(dataset), to_optional_path(data)
        return evaluate_rows(rows, dataset_name, data_path, scenarios, frames, force, torch_device)


@validate_arguments
def export(
    models: Models | None = None,
    output: PathArgument | None = None,
    *,
    int8: bool = False,
    dataset: DatasetArgument | None = None,
    data: PathArgument | None = None,
    out: PathArgument = DEFAULT_OUT,
    preprocess: Preprocessors = (),
    seed: int | None = None,
    **selectors: Unpack[Selectors],
) -> Path:
    """Write one trained model to a new ONNX file, and return its path."""
    return run_export(out, models, output, int8, dataset, data, preprocess, seed, **selectors).path


def run_export(
    out: PathArgument,
    models: Models | None = None,
    output: PathArgument | None = None,
    int8: bool = False,
    dataset: DatasetArgument | None = None,
    data: PathArgument | None = None,
    preprocess: Preprocessors = (),
    seed: int | None = None,
    **selectors: Unpack[Selectors],
) -> ExportResult:
    """Export the selected model, for `export` and its command."""
    from amcbench.inference.export import export_model, require_onnx
    from amcbench.inference.load import find_trained_rows
    from amcbench.inference.rebuild import open_training_data

    require_onnx()
    trained = find_trained_rows(Path(out), models, preprocess, seed, selectors).load_best_run()
    source = to_dataset_name(dataset), to_optional_path(data)
    calibration_data = open_training_data(trained.record, *source) if int8 else None
    return export_model(trained, to_optional_path(output), calibration_data)


@validate_arguments
def retime(
    models: Models | None = None,
    dataset: DatasetArgument | None = None,
    *,
    data: PathArgument | None = None,
    out: PathArgument = DEFAULT_OUT,
    device: str = DEFAULT_DEVICE,
    threads: int | None = None,
    untrained: bool = False,
    **selectors: Unpack[Selectors],
) -> DataFrame:
    """Time saved models on this device, and return every ranked row."""
    from amcbench.leaderboard.load import load_leaderboard
    from amcbench.report.formats import to_dataframe

    errors = run_retiming(out, device, untrained, models, dataset, data, threads, **selectors)
    return create_dataframe(to_dataframe(load_leaderboard(Path(out))), errors)


def run_retiming(
    out: PathArgument,
    device: str,
    untrained: bool,
    models: Models | None = None,
    dataset: DatasetArgument | None = None,
    data: PathArgument | None = None,
    threads: int | None = None,
    **selectors: Unpack[Selectors],
) -> list[str]:
    """Time the selected models, and return an error message for each that cannot be timed."""
    from amcbench.devices import select_device
    from amcbench.inference.retime import time_saved_runs

    source = to_dataset_name(dataset), to_optional_path(data)
    return time_saved_runs(
        Path(out), models, *source, select_device(device), threads, untrained, selectors
    )
