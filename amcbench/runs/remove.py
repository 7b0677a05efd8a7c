"""Finds and removes the files of one leaderboard row."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path

from msgspec import structs

from amcbench.leaderboard.components import get_row_id
from amcbench.leaderboard.labels import RowReference
from amcbench.leaderboard.query import Query, Selectors, filter_tables
from amcbench.leaderboard.row import Row
from amcbench.leaderboard.tables import Table, build_tables
from amcbench.records.origin import Origin
from amcbench.records.record import RunRequest
from amcbench.records.store import Store, StoredResults
from amcbench.report.layout import FIGURES_DIRECTORY
from amcbench.report.publish import publish_leaderboard
from amcbench.utils.errors import InputError
from amcbench.utils.logging import log, sanitize_text
from amcbench.utils.options import join_options


def remove_row(
    output_directory: Path,
    reference: RowReference,
    selectors: Selectors,
    confirm: Callable[[list[Path]], bool] | None = None,
) -> list[Path]:
    """Remove a row's files, unless `confirm(files)` returns False, and return those removed."""
    store = Store(output_directory)
    stored = store.read_results()
    table, row = _select_row(Query(output_directory, build_tables(stored)), reference, selectors)
    log.info(sanitize_text(f"{row.label}, in {table.title}:"))
    other_rows = [other for other in table.rows + table.variants if other is not row]
    other_keys, keys = _get_run_keys(other_rows), set[str]()
    # Also remove the runs of older code that would replace the row.
    new_keys, remaining_rows = _get_run_keys([row]), list[Row]()
    while new_keys:
        keys |= new_keys
        remaining_rows = _build_remaining_rows(stored, keys, table)
        row_id = get_row_id(row.components)
        successors = (other for other in remaining_rows if get_row_id(other.components) == row_id)
        new_keys = _get_run_keys(successors) - other_keys
    files = store.list_run_files(keys)
    if confirm and not confirm(files):
        return []
    _preserve_options(store, stored, other_rows, remaining_rows)
    for path in files:
        path.unlink(missing_ok=True)
    publish_leaderboard(output_directory, figures=(output_directory / FIGURES_DIRECTORY).exists())
    return files


def _select_row(query: Query, reference: RowReference, selectors: Selectors) -> tuple[Table, Row]:
    table, (row,) = query.select_table([reference], selectors, "--dataset")
    # Other commands prefer the plainest table, but deletion must not guess.
    tables = filter_tables(selectors, query.tables)
    matches = [match for match in tables if query.find_rows(reference, match)]
    if len(matches) > 1:
        choices = "".join(f"\n  --table {m.name}  ({sanitize_text(m.title)})" for m in matches)
        raise InputError(f"Several tables match. Choose one with:{choices}")
    return table, row


def _get_run_keys(rows: Iterable[Row]) -> set[str]:
    return {run.key for row in rows for run in (*row.runs, *row.trials)}


def _build_remaining_rows(stored: StoredResults, keys: set[str], table: Table) -> list[Row]:
    """Return the rows that `table` would have without the runs in `keys`."""
    remaining = replace(
        stored,
        records=[run for run in stored.records if run.key not in keys],
        requests=[request for request in stored.requests if request.key not in keys],
    )
    tables = (rebuilt for rebuilt in build_tables(remaining) if rebuilt.name == table.name)
    return [row for rebuilt in tables for row in rebuilt.rows + rebuilt.variants]


def _preserve_options(
    store: Store, stored: StoredResults, rows: Iterable[Row], remaining_rows: Iterable[Row]
) -> None:
    """Request each of `rows` that the removal would otherwise relabel or hide.

    The removed row may be the only evidence of the present defaults and code.
    """
    remaining = {(row.runs[0].key, get_row_id(row.components)) for row in remaining_rows}
    for row in rows:
        if ((run := row.runs[0]).key, get_row_id(row.components)) not in remaining:
            model, *additions = row.components
            model_info = structs.replace(
                row.model,
                origin=model.id.origin,
                workspace=model.workspace,
                changed_options=dict(model.changed_options),
                added_preprocessors=tuple(
                    join_options(str(added.reference), added.changed_options) for added in additions
                ),
                added_origins=tuple(added.origin or Origin() for added in additions),
            )
            request = RunRequest(key=run.key, asked=stored.get_next_timestamp(), model=model_info)
            store.save_request(run.spec, request)
