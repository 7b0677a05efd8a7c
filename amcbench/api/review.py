"""Verification and merging of results."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from os import PathLike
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

    from amcbench.leaderboard.query import Selectors
    from amcbench.models.resolve import Models
    from amcbench.runs.verify import CheckResult


@validate_arguments
def verify(
    models: Models | None = None,
    dataset: DatasetArgument | None = None,
    *,
    data: PathArgument | None = None,
    retrain: bool = False,
    out: PathArgument = DEFAULT_OUT,
    device: str = DEFAULT_DEVICE,
    threads: int | None = None,
    **selectors: Unpack[Selectors],
) -> DataFrame:
    """Return a row per run and check, with its `status` and `detail`.

    If a check fails or cannot be run, raise `RunError` with all rows in its `table`.
    """
    results = list(iter_checks(out, device, retrain, models, dataset, data, threads, **selectors))
    errors = (
        f"{result.model}, {result.check}: {result.detail}"
        for result in results
        if result.status in ("failed", "error")
    )
    return create_dataframe(list(map(vars, results)), errors)


def iter_checks(
    out: PathArgument,
    device: str,
    retrain: bool,
    models: Models | None = None,
    dataset: DatasetArgument | None = None,
    data: PathArgument | None = None,
    threads: int | None = None,
    **selectors: Unpack[Selectors],
) -> Iterator[CheckResult]:
    """Verify the selected rows, for `verify` and its command."""
    from amcbench.devices import select_device
    from amcbench.records.store import Store
    from amcbench.runs.verify import Verifier

    source = to_dataset_name(dataset), to_optional_path(data)
    verifier = Verifier(Store(Path(out)), *source, select_device(device), threads)
    return verifier.verify_rows(models, selectors, retrain)


@validate_arguments
def merge(
    directories: PathArgument | Sequence[PathArgument], out: PathArgument = DEFAULT_OUT
) -> DataFrame:
    """Add the results in `directories` to `out`. Return a row per run, and per other conflict.

    If a file is unreadable, merge the others and raise `RunError` with all rows in its `table`.
    """
    from amcbench.runs.merge import merge_directories

    paths = [directories] if isinstance(directories, str | PathLike) else directories
    report = merge_directories(list(map(Path, paths)), Path(out))
    errors = (entry.detail for entry in report if entry.status == "unreadable")
    return create_dataframe(list(map(vars, report)), errors)
