"""Builds the sentences and text tables shared by the pages, the terminal and LaTeX."""

from collections.abc import Iterable, Iterator, Sequence

from amcbench.leaderboard.column import Column
from amcbench.leaderboard.row import OUTSIDE_WEIGHTS_MARK, Row, compute_mean_time_ms
from amcbench.leaderboard.statistics import compute_mean_std
from amcbench.leaderboard.tables import MIN_SEEDS_FOR_TIES, Table
from amcbench.plugin.components import STANDING_DESCRIPTIONS
from amcbench.plugin.recipe import abbreviate_recipe_field
from amcbench.records.record import Timing
from amcbench.report.text import MISSING, TextTable, format_measurement, format_percent
from amcbench.utils.logging import format_count
from amcbench.utils.options import Option, format_range, parse_literal

RADIOML_COMMAND = "amcbench run --models all --dataset rml10a"
TIED_MARK, UNTESTED_MARK, UNCOUNTED_MARK = "≈", "?", "†"
OUTSIDE_WEIGHTS_NOTE = (
    f"{OUTSIDE_WEIGHTS_MARK} started from outside weights, which may have seen the test frames."
)
VALIDATION_HEADINGS = ("Validation accuracy %", "Validation F1 %", "Seeds")
TIME_HEADINGS = ("All test frames (ms)", "Of which preprocessing (ms)", "One frame (ms)", "Batch")


def describe_provenance(
    table: Table, columns: Sequence[Column] = (), follows_title: bool = False
) -> dict[str, str]:
    """Describe the data, training budget and devices of `table`, by topic.

    If `columns` are given, only their prediction times are described. With `follows_title`,
    the data's name and the recipe, which `table.title` gives, are omitted.
    """
    provenance, rows = {"Data": table.data_description}, table.rows + table.variants
    recipe = f"{table.recipe_label} recipe, {table.recipe.epochs_label}, "
    if follows_title:
        standing = STANDING_DESCRIPTIONS[table.data.standing]
        provenance["Data"], recipe = f"{standing}; {table.split_description}", ""
    precisions = " or ".join(sorted({precision for row in rows for precision in row.precisions}))
    if rows:
        provenance["Training"] = (
            f"{recipe}{precisions}, "
            + "dropout off, " * (table.recipe_values.get("dropout") is False)
            + f"on {format_training_devices(rows)}."
        )
    if table.search:
        provenance["Tuning"] = (
            f"every model tried {format_search_space(table)} on its first seed, and kept the "
            "best on validation."
        )
    if table.incomplete_searches and not table.is_selection:
        provenance["Not ranked until all trials finish"] = (
            f"{', '.join(table.incomplete_searches)}."
        )
    for device, name in table.device_names.items():
        if columns and f"{name} ms" not in (column.heading for column in columns):
            continue
        batch_sizes = _format_batch_sizes(
            timing for row in table.rows for timing in row.timings.get(device, ())
        )
        provenance[f"{name} ms"] = (
            f"predicting all test frames in batches of {batch_sizes}, on {device.label}."
        )
    return provenance


def format_search_space(table: Table) -> str:
    def get_sort_key(text: str) -> tuple[bool, Option]:
        return isinstance(value := parse_literal(text), str), value

    return " by ".join(
        f"{abbreviate_recipe_field(field)}={','.join(sorted(values, key=get_sort_key))}"
        for field, values in table.search.items()
    )


def build_tuned_columns(rows: Sequence[Row]) -> dict[str, list[str]]:
    """Return a column with each row's best value for each tuned name that applies to one."""
    trials = [row.runs[0].spec.trial_values for row in rows]
    return {
        abbreviate_recipe_field(name): [trial.get(name, MISSING) for trial in trials]
        for name in sorted({name for trial in trials for name in trial})
    }


def format_training_devices(rows: Iterable[Row]) -> str:
    return "; ".join(sorted({run.hardware.label for row in rows for run in row.runs}))


def format_accuracy_title(snrs: tuple[float, float] | None) -> str:
    return f"Accuracy from {format_range(*snrs, 'dB')}" if snrs else "Accuracy over all SNRs"


def format_seed_count(row: Row) -> str:
    total = len(row.runs)
    if row.num_converged < total:
        return f"{row.num_converged} of {total} converged"
    num_restarted = sum(bool(run.restarts) for run in row.runs)
    return f"{total} ({num_restarted} restarted)" if num_restarted else str(total)


def get_tie_mark(table: Table, row: Row) -> str:
    if not table.ties or row is table.rows[0]:
        return ""
    return {True: f" {TIED_MARK}", False: "", None: f" {UNTESTED_MARK}"}[table.ties.get(row.label)]


def describe_budget(table: Table) -> str:
    limits = " and ".join(
        f"{cost.name} at most {limit:,.10g}" for cost, limit in table.budget.items()
    )
    excluded = [
        row for row in (*table.rows, *table.excluded_rows) if not table.is_within_budget(row)
    ]
    unmeasured = sum(any(cost.get_value(row) is None for cost in table.budget) for row in excluded)
    return (
        f"Budget: {limits}. Over it: {format_count(len(excluded) - unmeasured, 'model')}."
        + f" Not measured: {format_count(unmeasured, 'model')}." * bool(unmeasured)
    )


def get_footnotes(table: Table, columns: Sequence[Column]) -> Iterator[str]:
    """Yield the footnotes that explain the marks and omissions of `table`."""
    if table.baseline and any(column.snr_indices for column in columns):
        yield (
            f"Difference is the accuracy less that of {table.baseline.name}, in points. "
            "Its interval is paired, and is not corrected for multiple comparisons."
        )
        if len(table.baseline.scored_runs) == 1 and any(
            len(row.scored_runs) == 1 for row in table.rows if row is not table.baseline
        ):
            yield "With one seed each, it compares two trained networks, not two architectures."
    if any(row.has_outside_weights for row in table.rows):
        yield OUTSIDE_WEIGHTS_NOTE
    for row in table.rows:
        if (init := row.runs[0].spec.init) and init.seen:
            frames = format_count(init.seen, "frame")
            yield f"{row.name} started from weights that had seen {frames}: {init.options['from']}."
    if any(table.ties.values()):
        yield f"{TIED_MARK} cannot be told from the leader (5% level, corrected for all pairs)."
    elif table.ties:
        yield "Every tested model differs from the leader (5% level, corrected for all pairs)."
    if table.ties and len(table.ties) < len(table.rows) - 1:
        yield (
            f"{UNTESTED_MARK} was not tested against it: "
            f"that takes {MIN_SEEDS_FOR_TIES} converged seeds."
        )
    developed_on_data = [
        row.name for row in table.rows if table.data.name in row.model.developed_on
    ]
    if developed_on_data:
        yield f"Developed on this data, and so favoured by it: {', '.join(developed_on_data)}."
    if any(row.num_converged < len(row.runs) for row in table.rows):
        consequence = "is never shown as the best" if table.is_selection else "ranks below the rest"
        yield (
            f"A model with a run that did not converge {consequence}. Its scores are those "
            "of its converged runs, or of all its runs if none converged."
        )
    if restarted := [
        f"{row.label} ({', '.join(f'seed {run.spec.seed} ÷ {3**run.restarts}' for run in runs)})"
        for row in table.rows
        if (runs := [run for run in row.runs if run.restarts])
    ]:
        yield f"Restarted at a lower learning rate after a failed attempt: {', '.join(restarted)}."
    operators = sorted({name for row in table.rows for name in row.cost.uncounted})
    if operators and any(column.counts_operators for column in columns):
        yield f"{UNCOUNTED_MARK} leaves out operators that are not counted: {', '.join(operators)}."
    for row in table.rows:
        if num_non_finite := sum(run.unanswered for run in row.runs):
            yield f"{row.name}: {format_non_finite_note(num_non_finite)}"
    if table.num_superseded and not table.is_selection:
        yield f"Not shown: {format_count(table.num_superseded, 'run')} of other code."


def build_validation_table(rows: Sequence[Row]) -> TextTable:
    tuned_columns = build_tuned_columns(rows)
    cells = [
        [row.name, *format_validation_cells(row), *tuned_cells]
        for row, *tuned_cells in zip(rows, *tuned_columns.values(), strict=True)
    ]
    notes = [OUTSIDE_WEIGHTS_NOTE] * any(row.has_outside_weights for row in rows)
    if labels := [row.label for row in rows if row.is_pretraining]:
        notes.append(f"Pre-trained without labels, for use with --init: {', '.join(labels)}.")
    return TextTable(["Model", *VALIDATION_HEADINGS, *tuned_columns], cells, notes=notes)


def format_validation_cells(row: Row) -> list[str]:
    if row.is_pretraining:
        return [MISSING, MISSING, format_seed_count(row)]
    return [
        format_percent(row.get_validation_score("accuracy")),
        format_percent(row.get_validation_score("f1")),
        format_seed_count(row),
    ]


def format_time_cells(timings: Sequence[Timing]) -> list[str]:
    """Format one device's times, with the standard deviation over all trials."""
    sd = compute_mean_std(trial for timing in timings for trial in timing.trials_ms).sd
    mean = format_measurement(compute_mean_time_ms(timings, "prediction"))
    return [
        mean if sd is None else f"{mean} ± {format_measurement(sd)}",
        format_measurement(compute_mean_time_ms(timings, "preprocessing")),
        format_measurement(compute_mean_time_ms(timings, "latency")),
        _format_batch_sizes(timings),
    ]


def _format_batch_sizes(timings: Iterable[Timing]) -> str:
    return " or ".join(map(str, sorted({timing.batch_size for timing in timings})))


def format_non_finite_note(num_frames: int) -> str:
    return (
        f"the logits for {format_count(num_frames, 'frame')} were not finite, "
        "which counts as wrong."
    )
