"""Selects tables and rows. All commands use this query."""

import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, TypedDict

from amcbench.data.subset import Setting, expand_settings
from amcbench.leaderboard.components import RecordedComponent
from amcbench.leaderboard.labels import RowReference
from amcbench.leaderboard.matching import ComponentMatcher
from amcbench.leaderboard.row import Row
from amcbench.leaderboard.tables import Table
from amcbench.plugin.recipe import resolve_recipe_field
from amcbench.utils.errors import InputError, NoResultsError, suggest_name
from amcbench.utils.logging import sanitize_text
from amcbench.utils.options import parse_literal, split_options

QUICKSTART_COMMAND = "amcbench run --models sprint,tcn_gru,mcldnn --recipe strong --per-cell 50"
NO_RESULTS_MESSAGE = (
    f"No results found. Check --out, or make a first table with `{QUICKSTART_COMMAND}`."
)


class Selectors(TypedDict, total=False):
    """Table filters. None matches any table."""

    trained_on: str | None
    """The data's name, or its label as shown."""
    recipe: str | None
    """Its name, or its name and changed values."""
    epochs: int | None
    split: str | None
    per_cell: int | None
    """0 for the whole dataset."""
    train_fraction: float | None
    train_snr: str | None
    classes: str | None
    length: int | None
    table: str | None
    """A table's unique name, for tables that the other fields cannot distinguish."""


@dataclass(frozen=True)
class Query:
    """Selects from the tables of one output directory."""

    output_directory: Path
    tables: Sequence[Table]
    allow_moved_files: bool = False
    """Whether to match a moved model file by name. The caller must then verify its code hash."""

    def find_rows(
        self, reference: RowReference, table: Table, any_preprocessors: bool = False
    ) -> list[Row]:
        matchers = [
            ComponentMatcher(
                component,
                self._components,
                self.output_directory,
                self.allow_moved_files,
                None if index else reference.object_source,
            )
            for index, component in enumerate(reference.components)
        ]
        return [
            row
            for row in table.rows + table.variants
            if (
                reference.precision in (None, row.runs[0].spec.recipe.precision)
                and (any_preprocessors or len(matchers) == len(row.components))
                and all(map(ComponentMatcher.matches_component, matchers, row.components))
            )
            or (reference.text == row.label and not any(m.file_exists for m in matchers))
        ]

    @cached_property
    def _components(self) -> list[RecordedComponent]:
        return [
            alias
            for table in self.tables
            for row in table.rows + table.variants
            for component in row.components
            for alias in component.aliases
        ]

    def select_table(
        self,
        references: Sequence[RowReference],
        selectors: Selectors,
        dataset_option: str,
        bundled_models: Iterable[str] = (),
    ) -> tuple[Table, list[Row]]:
        """Return the one table that matches `selectors` and all `references`, and their rows.

        Rows may be variants. `bundled_models` lists the pretrained models to suggest in errors.
        """
        if not self.tables:
            alternatives = " or ".join(bundled_models)
            bundled_hint = f" Without training, you can use {alternatives}." if alternatives else ""
            raise NoResultsError(NO_RESULTS_MESSAGE + bundled_hint)
        candidates = list(self.tables)
        for reference in references:
            if not (
                tables_with_row := [
                    table for table in self.tables if self.find_rows(reference, table)
                ]
            ):
                labels = {
                    row.model.label for table in self.tables for row in table.rows + table.variants
                }
                hint = suggest_name(reference.text, {*labels, *bundled_models} - {reference.text})
                raise InputError(f"No results for '{reference.text}'. {hint}")
            candidates = [table for table in candidates if table in tables_with_row]
        if not candidates:
            raise InputError(
                f"No table holds {' and '.join(reference.text for reference in references)} "
                "together. Run them with the same data, split, subsample and recipe."
            )
        matches = _filter_closest_tables(selectors, candidates)
        if len(matches) != 1:
            message = (
                "Several tables fit. Choose with"
                if matches
                else "No table fits those options. Check --out, or choose with"
            )
            choices = _format_choices(matches or candidates, candidates, dataset_option)
            raise InputError(f"{message}:\n{choices}")
        return matches[0], [
            self._find_unique_row(reference, matches[0]) for reference in references
        ]

    def _find_unique_row(self, reference: RowReference, table: Table) -> Row:
        rows = self.find_rows(reference, table)
        rows = [row for row in rows if row.label == reference.text] or rows
        if len(rows) > 1:
            labels = " or ".join(sorted(row.label for row in rows))
            raise InputError(f"'{reference.text}' fits several rows. Choose {labels}.")
        return rows[0]


def _get_selector_values(table: Table) -> dict[str, object]:
    """Return the value of each selector for `table`. An unused data setting is None."""
    return {
        "trained_on": table.data_label,
        "recipe": table.recipe_label,
        "epochs": table.recipe.epochs,
        "split": table.split,
        "per_cell": table.per_cell or 0,
        **dict.fromkeys(Setting.__struct_fields__),
        **table.setting.option_values,
        "table": table.name,
    }


def filter_tables(selectors: Selectors, tables: Sequence[Table]) -> list[Table]:
    for key in selectors.keys() - Selectors.__annotations__.keys():
        raise InputError(
            f"There is no argument '{key}'. {suggest_name(key, Selectors.__annotations__)}"
        )
    setting, fields = _parse_setting(selectors), Setting.__struct_fields__
    filters = [
        (key, value) for key, value in selectors.items() if value is not None and key not in fields
    ]
    return [
        table
        for table in tables
        if _matches_setting(table, setting)
        and all(_matches_selector(table, *item) for item in filters)
    ]


def _filter_closest_tables(selectors: Selectors, tables: Sequence[Table]) -> list[Table]:
    """Filter `tables`, preferring those without options that `selectors` omits, as in `run`."""
    matches = filter_tables(selectors, tables)
    setting = _parse_setting(selectors)
    num_recipe_options = len(split_options(recipe := selectors.get("recipe") or "")[1])

    def count_unrequested_options(table: Table) -> int:
        num_settings = len(table.setting.option_values.keys() - setting.option_values)
        if not recipe:
            return num_settings
        num_changed = len(split_options(table.recipe_label)[1]) - num_recipe_options
        is_subsample = bool(table.per_cell) and selectors.get("per_cell") is None
        return num_settings + num_changed + len(table.search) + is_subsample

    return [table for table in matches if count_unrequested_options(table) <= 0] or matches


def _parse_setting(selectors: Mapping[str, Any]) -> Setting:
    return expand_settings(*map(selectors.get, Setting.__struct_fields__))[0]


def _matches_selector(table: Table, selector: str, expected: Any) -> bool:
    if selector == "recipe":
        name, values = split_options(expected)
        return name == table.recipe.name and all(
            resolve_recipe_field(key) not in table.search
            and parse_literal(text.lower())
            == parse_literal(table.recipe.format_value(resolve_recipe_field(key)).lower())
            for key, text in values.items()
        )
    return expected == _get_selector_values(table)[selector] or (selector, expected) == (
        "trained_on",
        table.data.name,
    )


def _matches_setting(table: Table, expected: Setting) -> bool:
    actual, data = table.setting, table.data
    low, high = expected.train_snr or (0, 0)
    snrs_in_range = [snr for snr in data.snrs if low <= snr <= high]
    return (
        expected.train_fraction in (None, actual.train_fraction or 1)
        and expected.length in (None, data.frame_length)
        and set(expected.classes or data.classes) == set(data.classes)
        and (
            not expected.train_snr
            or tuple(snrs_in_range[:1] + snrs_in_range[-1:])
            == (actual.train_snr or data.snrs[:1] + data.snrs[-1:])
        )
    )


def _format_choices(tables: list[Table], candidates: list[Table], dataset_option: str) -> str:
    """Format, for each of `tables`, the options that distinguish it from the other `candidates`."""
    lines = []
    for table in tables:
        options, others = (
            [],
            [_get_selector_values(candidate) for candidate in candidates if candidate is not table],
        )
        for selector, value in _get_selector_values(table).items():
            if value is None:
                others = [other for other in others if other[selector] is None]
            elif any(other[selector] != value for other in others):
                option = (
                    dataset_option
                    if selector == "trained_on"
                    else f"--{selector.replace('_', '-')}"
                )
                options += [option, str(value)]
                others = [other for other in others if other[selector] == value]
        runs = (run for row in table.rows + table.variants for run in row.runs)
        last_finished = max(
            (f"; {run.finished.astimezone():%Y-%m-%d %H:%M}" for run in runs), default=""
        )
        lines.append(f"  {shlex.join(options) or 'no options'}  ({table.title}{last_finished})")
    return "\n".join(map(sanitize_text, lines))
