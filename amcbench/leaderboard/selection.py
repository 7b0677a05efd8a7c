"""Selects the rows that a user names for a paper's table or figure."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from msgspec import structs

from amcbench.data.subset import Setting
from amcbench.leaderboard.labels import RowReference, group_by
from amcbench.leaderboard.query import Query, Selectors, filter_tables
from amcbench.leaderboard.row import Row
from amcbench.leaderboard.scenario_columns import find_scenario_score, list_scenario_scores
from amcbench.leaderboard.tables import Table
from amcbench.utils.errors import InputError, suggest_name
from amcbench.utils.logging import format_count, sanitize_text

SETTING_OPTIONS = tuple(field.replace("_", "-") for field in Setting.__struct_fields__)


@dataclass(frozen=True)
class SettingCurve:
    """Tables that differ only in one data setting."""

    setting: str
    """The name of the `run` option that varies."""
    table: Table
    points: dict[Row, dict[Table, Row]]
    """For each selected row, the same model's row in each table that has it."""


@dataclass(frozen=True)
class RowSelection:
    query: Query
    models: Sequence[RowReference]
    """Empty selects every ranked row."""
    names: Sequence[str]
    baseline: RowReference | None
    selectors: Selectors

    def __post_init__(self) -> None:
        if self.names and len(self.names) != len(self.models):
            raise InputError(
                f"--names has {format_count(len(self.names), 'name')} for "
                f"{format_count(len(self.models), 'model')} in --models. Give one for each."
            )
        if len(set(self.names)) < len(self.names) or not all(self.names):
            raise InputError(f"--names must be unique and non-empty, not {list(self.names)}.")

    def build_table(self) -> Table:
        """Return the one matching table, restricted to the selected rows."""
        models = list(self.models)
        baseline = [self.baseline] if self.baseline else []
        if self.baseline and self.baseline.text in self.names:
            baseline = [models[self.names.index(self.baseline.text)]]
        table, matches = self.query.select_table(models + baseline, self.selectors, "--dataset")
        rows: list[Row] = matches[: len(models)] or list(table.rows)
        for row in matches:
            row.require_scores()
        for row in rows:
            if rows.count(row) > 1:
                raise InputError(sanitize_text(f"--models names {row.label} twice. Name it once."))
            if row.rank is None and not baseline:
                raise InputError(
                    sanitize_text(
                        f"{row.label} is a variant (its options were changed), so its test "
                    )
                    + "scores show only in an ablation. Add --baseline with the model to compare."
                )
        if baseline and matches[-1] not in rows:
            rows.insert(0, matches[-1])
        if not rows:
            raise InputError(f"Table {table.name} has only variants. Give --models and --baseline.")
        aliases = dict(zip(matches, self.names, strict=False))
        aliased_rows = {row: replace(row, alias=aliases.get(row, "")) for row in rows}
        return replace(
            table,
            rows=tuple(aliased_rows.values()),
            variants=(),
            is_selection=bool(models),
            baseline=aliased_rows[matches[-1]] if baseline else None,
        )

    def filter_by_scenario(self, scenario: str | None) -> "RowSelection":
        """Keep the tables that hold the models and `scenario`, or any scenario if it is None.

        If there is no such table, keep all, so that the later error names what is missing.
        """
        tables = [
            table
            for table in self.query.tables
            if (find_scenario_score(table, scenario) if scenario else list_scenario_scores(table))
            and all(self.query.find_rows(reference, table) for reference in self.models)
        ]
        return replace(self, query=replace(self.query, tables=tables or self.query.tables))

    def build_curve(self, against: str | None) -> SettingCurve:
        """Return the one matching series of tables. `against` names the setting if several vary."""
        if against and (against := against.replace("_", "-")) not in SETTING_OPTIONS:
            raise InputError(
                f"There is no setting {against!r}. {suggest_name(against, SETTING_OPTIONS)}"
            )
        row_counts = {
            table: sum(bool(self.query.find_rows(reference, table)) for reference in self.models)
            if self.models
            else len(table.rows)
            for table in self.query.tables
        }
        # Represent each series by one table, so that the selectors can choose among the series.
        series: dict[Table, dict[str, list[Table]]] = {}
        for setting in [against] if against else SETTING_OPTIONS:
            for tables in group_by(
                filter(row_counts.get, row_counts), partial(_get_series_key, setting)
            ).values():
                matches = filter_tables(self.selectors, tables)
                if matches and len(tables) > 1:
                    representative = max(
                        matches,
                        key=lambda table: (row_counts[table], -len(table.setting.option_values)),
                    )
                    series.setdefault(representative, {})[setting] = tables
        if not series:
            if not any(row_counts.values()):
                self.build_table()  # raises InputError for the unknown model
            options = ", ".join(
                f"--{option}" for option in ([against] if against else SETTING_OPTIONS)
            )
            raise InputError(
                f"No tables of these models differ only in {options}. Give `amcbench run` several "
                "values, such as --train-fraction 0.01,0.1,1."
            )
        selected = replace(self, query=replace(self.query, tables=list(series))).build_table()
        tables_by_setting = next(
            by_setting
            for representative, by_setting in series.items()
            if representative.name == selected.name
        )
        if len(tables_by_setting) > 1:
            raise InputError(
                f"Several settings vary. Give --against {' or '.join(tables_by_setting)}."
            )
        ((setting, tables),) = tables_by_setting.items()
        return SettingCurve(
            setting, selected, {row: _match_row_across_tables(row, tables) for row in selected.rows}
        )


def _get_series_key(setting: str, table: Table) -> Hashable:
    spec = (table.rows + table.variants)[0].runs[0].spec
    other_settings = structs.replace(table.setting, **{setting.replace("-", "_"): None})
    training = tuple(table.recipe_values.items()), tuple(table.search.items())
    return (
        spec.data,
        spec.split,
        spec.per_cell,
        spec.protocol,
        spec.grouping,
        training,
        other_settings,
    )


def _match_row_across_tables(row: Row, tables: Sequence[Table]) -> dict[Table, Row]:
    def get_code_hashes(row: Row) -> list[str]:
        spec = row.runs[0].spec
        return [
            component.code for component in (spec.model, *spec.preprocessors, *(spec.methods or ()))
        ]

    matches = {
        table: other
        for table in tables
        for other in table.rows + table.variants
        if other.label == row.label
    }
    if any(get_code_hashes(other) != get_code_hashes(row) for other in matches.values()):
        raise InputError(
            sanitize_text(f"The code of {row.label} differs between these tables, so they make no ")
            + "curve. Run it again with every value of the setting."
        )
    return matches
