"""Training, and the inspection of models and datasets that precedes it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

from amcbench.api.arguments import (
    DEFAULT_FRAME_LENGTH,
    DEFAULT_NUM_CLASSES,
    DatasetArgument,
    PathArgument,
    create_dataframe,
    open_dataset,
    validate_arguments,
)
from amcbench.runs.config import (
    DEFAULT_DATASET,
    DEFAULT_DEVICE,
    DEFAULT_MODELS,
    DEFAULT_OUT,
    DEFAULT_SPLIT,
    Cluster,
    load_run_configs,
)
from amcbench.utils.logging import configure_logging

if TYPE_CHECKING:
    from pandas import DataFrame

    from amcbench.data.subset import OptionValues
    from amcbench.inference.check import Finding
    from amcbench.leaderboard.query import Selectors
    from amcbench.models.resolve import Models, Preprocessors
    from amcbench.plugin.recipe import Recipe
    from amcbench.training.methods import Methods
    from amcbench.training.recipes import Tune


def run(
    models: Models | None = None,
    dataset: DatasetArgument | None = None,
    *,
    config: PathArgument | None = None,
    paper: str | None = None,
    data: PathArgument | None = None,
    preprocess: Preprocessors | None = None,
    method: Methods | None = None,
    recipe: str | Recipe | None = None,
    epochs: int | None = None,
    tune: Tune | None = None,
    init: PathArgument | None = None,
    freeze: bool | None = None,
    seeds: int | Sequence[int] | None = None,
    split: str | None = None,
    per_cell: int | None = None,
    train_fraction: OptionValues = None,
    train_snr: OptionValues = None,
    classes: OptionValues = None,
    length: OptionValues = None,
    out: PathArgument | None = None,
    force: bool | None = None,
    dry_run: bool | None = None,
    time_limit: float | None = None,
    device: str | None = None,
    precision: str | None = None,
    fast_step: bool | None = None,
    jobs: int | None = None,
    threads: int | None = None,
    slurm: Cluster | None = None,
    timing: bool | None = None,
    figures: bool | None = None,
    tensorboard: bool | None = None,
) -> DataFrame:
    """Train the missing runs and return a ranked row for each model, as `amcbench run` does.

    `models` holds names as on the command line, `nn.Module` classes, build functions or `Model`s.
    An argument that is None takes its value from the file `config`, or else the command's default.
    Variants come last, with `validation_accuracy` and `validation_f1` and no test scores.
    So do pre-training runs, which have neither.
    With `dry_run`, the rows are the runs, each with its `state` and `hours_left`.
    """
    with load_run_configs(**locals()) as configs:
        import pandas

        from amcbench.report.formats import to_dataframe, variants_to_dataframe
        from amcbench.runs.scheduler import estimate_runs, run_experiments

        configure_logging()
        if configs[0].dry_run:
            return create_dataframe(map(vars, estimate_runs(configs)))
        summary = run_experiments(configs)
    rows = to_dataframe(summary.leaderboard)
    if not (variants := variants_to_dataframe(summary.leaderboard)).empty:
        rows = pandas.concat([rows, variants], ignore_index=True) if len(rows) else variants
    return create_dataframe(
        rows, (f"{name} failed: {failure.reason}" for name, failure in summary.failures.items())
    )


@validate_arguments
def profile(
    models: Models = DEFAULT_MODELS,
    *,
    preprocess: Preprocessors = (),
    classes: int = DEFAULT_NUM_CLASSES,
    length: int = DEFAULT_FRAME_LENGTH,
    frames: int = 400,
    device: str = DEFAULT_DEVICE,
    threads: int | None = None,
) -> DataFrame:
    """Return a row with the parameters, operations and prediction time of each untrained model."""
    return create_dataframe(
        run_profiling(models, classes, length, frames, device, preprocess, threads)
    )


def run_profiling(
    models: Models,
    classes: int,
    length: int,
    frames: int,
    device: str,
    preprocess: Preprocessors = (),
    threads: int | None = None,
) -> list[dict[str, Any]]:
    """Profile `models`, for `profile` and its command."""
    from amcbench.devices import select_device
    from amcbench.inference.profile import profile_models
    from amcbench.models.resolve import resolve_models

    return profile_models(
        resolve_models(models, preprocess), classes, length, frames, select_device(device), threads
    )


@validate_arguments
def check(
    models: Models,
    *,
    preprocess: Preprocessors = (),
    classes: int = DEFAULT_NUM_CLASSES,
    length: int = DEFAULT_FRAME_LENGTH,
) -> DataFrame:
    """Return a row for each model and check, with `passed`, and any `problem` or `note`."""
    return create_dataframe(
        {"model": label, "check": finding.check, "passed": not finding.problem} | vars(finding)
        for label, findings in run_checks(models, classes, length, preprocess).items()
        for finding in findings
    )


def run_checks(
    models: Models, classes: int, length: int, preprocess: Preprocessors = ()
) -> dict[str, list[Finding]]:
    """Check `models`, and return the findings by model label."""
    from amcbench.inference.check import check_model
    from amcbench.models.resolve import resolve_models

    return {
        model.label: list(check_model(model, classes, length))
        for model in resolve_models(models, preprocess)
    }


@validate_arguments
def data(
    dataset: DatasetArgument = DEFAULT_DATASET,
    *,
    data: PathArgument | None = None,
    split: str = DEFAULT_SPLIT,
    per_cell: int | None = None,
) -> dict[str, Any]:
    """Return what `amcbench data --json` prints: classes, sizes, digest, split and known faults."""
    from amcbench.data.dataset import summarize_dataset
    from amcbench.data.split import split_dataset

    loaded_dataset = open_dataset(dataset, data)
    return summarize_dataset(loaded_dataset, split_dataset(loaded_dataset.index, split, per_cell))


@validate_arguments
def remove(
    row: str,
    out: PathArgument = DEFAULT_OUT,
    *,
    confirm: Callable[[list[Path]], bool] | None = None,
    dataset: str | None = None,
    **selectors: Unpack[Selectors],
) -> list[Path]:
    """Remove a row's files, unless `confirm(files)` returns False, and return those removed."""
    from amcbench.leaderboard.labels import RowReference
    from amcbench.runs.remove import remove_row

    selectors.setdefault("trained_on", dataset)
    return remove_row(Path(out), RowReference.parse(row), selectors, confirm)
