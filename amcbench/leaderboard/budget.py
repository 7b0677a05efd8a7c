"""Applies --columns and --budget to tables."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from decimal import Decimal

from amcbench.leaderboard.column import Column
from amcbench.leaderboard.column_names import build_score_column, resolve_column
from amcbench.leaderboard.row import SCORE_NAMES, Row
from amcbench.leaderboard.tables import Table
from amcbench.utils.errors import InputError
from amcbench.utils.logging import log, sanitize_text
from amcbench.utils.options import split_comma_list

BudgetArgument = str | Mapping[str, float | str]
_MULTIPLIERS = {"": 1, "k": 10**3, "M": 10**6, "G": 10**9}
_LIMIT = re.compile(r"(\d+\.?\d*|\.\d+)([eE][-+]?\d{1,2})?([kMG]?)")


def parse_column_names(columns: str | Sequence[str] | None) -> list[str]:
    names = [] if columns is None else [str(name) for name in split_comma_list(columns)]
    if columns is not None and not names:
        raise InputError("--columns is empty. Give names such as accuracy,parameters.")
    if repeated := [name for name in names if names.count(name) > 1]:
        raise InputError(f"--columns names {repeated[0]} twice. Name it once.")
    return names


def parse_budget(budget: BudgetArgument | None) -> dict[str, float]:
    """Parse `COST=MAXIMUM,...`, where a maximum may end in k, M or G."""
    items = (
        split_comma_list(budget)
        if isinstance(budget, str)
        else [f"{name}={limit}" for name, limit in (budget or {}).items()]
    )
    limits = {}
    for item in items:
        name, _, text = map(str.strip, item.rpartition("="))
        if not name or not (match := _LIMIT.fullmatch(text)):
            raise InputError(
                f"--budget takes COST=MAXIMUM, such as parameters=100k,latency=0.5, not {item!r}."
            )
        if name in limits:
            raise InputError(f"--budget names {name} twice. Name it once.")
        # In floating point, 4.1 * 10**6 is below 4,100,000, which would exclude that cost.
        limits[name] = float(Decimal(text.removesuffix(match[3])) * _MULTIPLIERS[match[3]])
    return limits


def set_budget(table: Table, limits: Mapping[str, float]) -> Table:
    """Return `table` with `limits` as its budget, and all of its rows."""
    budget = {resolve_column(table, name): limit for name, limit in limits.items()}
    for column in budget:
        if not column.is_cost:
            raise InputError(f"--budget limits costs, such as parameters, not {column.name!r}.")
    return replace(table, budget=budget)


def select_columns(
    tables: Sequence[Table], names: Sequence[str], limits: Mapping[str, float]
) -> tuple[Table, ...]:
    """Set the columns of each table that has them all, and keep its rows within `limits`.

    Raise the first table's InputError if no table remains.
    """
    selected, errors = [], []
    for table in (table for table in tables if table.rows):
        try:
            selected.append(_select_table_columns(set_budget(table, limits), names))
        except InputError as error:
            errors.append((table, error))
    if errors and not selected:
        raise errors[0][1]
    for table, reason in errors:
        log.warning("%s", sanitize_text(f"Skipped the table {table.name}: {reason}"))
    return tuple(selected)


def _select_table_columns(table: Table, names: Sequence[str]) -> Table:
    columns = [resolve_column(table, name) for name in names]
    if not table.budget:
        return replace(table, columns=tuple(columns))
    columns = columns or [resolve_default_score(table, list(table.budget))]
    columns[0].require_direction()
    columns += [cost for cost in table.budget if cost.name not in names]
    rows = [row for row in table.rows if table.is_within_budget(row)]
    if not rows:
        raise InputError(f"No model is within --budget. {_describe_minimum_costs(table)}")

    def get_sort_key(row: Row) -> tuple[bool, float]:
        mean = columns[0].get_mean(row)
        loss = math.inf if mean is None else mean if columns[0].is_cost else -mean
        return row.num_converged < len(row.runs), loss

    return replace(
        table,
        rows=tuple(sorted(rows, key=get_sort_key)),
        columns=tuple(columns),
        excluded_rows=tuple(row for row in table.rows if row not in rows),
        is_selection=True,
    )


def resolve_cost_axes(
    table: Table, against: str | None, score: str | None, snr_range: str | None
) -> tuple[Column, Column]:
    """Return the cost and the score of a cost plot. The cost defaults to the budget's first."""
    default_cost = next((column.name for column in table.budget), "flops")
    cost = resolve_column(table, against or default_cost)
    score_column = (
        resolve_column(table, score)
        if score
        else resolve_default_score(table, [cost, *table.budget])
    )
    if snr_range is None:
        return cost, score_column
    if score_column.name not in SCORE_NAMES:
        raise InputError(f"--snr does not apply to {score_column.name}. Give --score accuracy.")
    return cost, build_score_column(table, score_column.name, snr_range)


def resolve_default_score(table: Table, costs: Sequence[Column]) -> Column:
    """Return the headline score of the first scenario among `costs`, or else the accuracy.

    The cost of a converted model belongs with the accuracy of that conversion.
    """
    headlines = (resolve_column(table, cost.scenario) for cost in costs if cost.scenario)
    scores = (headline for headline in headlines if headline.has_direction and not headline.is_cost)
    return next(scores, None) or resolve_column(table, "accuracy")


def _describe_minimum_costs(table: Table) -> str:
    minimums = []
    for cost in table.budget:
        measured = {row: mean for row in table.rows if (mean := cost.get_mean(row)) is not None}
        if not measured:
            return f"No row has {cost.name} measured."
        row = min(measured, key=measured.__getitem__)
        minimums.append(f"{cost.name}={round(measured[row], 4):.10g} ({row.label})")
    return sanitize_text(f"The lowest costs are {', '.join(minimums)}.")
