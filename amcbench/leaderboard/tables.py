"""Groups runs into tables and rows."""

import dataclasses
import math
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from statistics import fmean

import numpy as np
from msgspec.structs import replace

from amcbench.data.subset import Setting
from amcbench.leaderboard.column import Column
from amcbench.leaderboard.evaluations import (
    EvaluationGroup,
    compute_impaired_accuracy,
    group_complete_sweeps,
    select_comparable_sweeps,
)
from amcbench.leaderboard.labels import group_by
from amcbench.leaderboard.row import Row
from amcbench.leaderboard.statistics import Difference, compute_difference, find_ties_with_leader
from amcbench.leaderboard.versions import RunEvent, label_current_runs
from amcbench.plugin.components import STANDING_DESCRIPTIONS
from amcbench.plugin.recipe import Recipe, abbreviate_recipe_field
from amcbench.records.frame_sets import identify_frame_sets
from amcbench.records.record import DataInfo, Evaluation, Hardware, Record, Timing
from amcbench.records.store import StoredResults
from amcbench.utils.files import hash_json, slugify
from amcbench.utils.logging import format_count
from amcbench.utils.options import join_options

MIN_SEEDS_FOR_TIES = 3


@dataclass(frozen=True, eq=False, kw_only=True)
class Table:
    """The rows of the runs with the same data, split, subsample, protocol and recipe."""

    name: str
    """Unique, stable, and safe in a path."""
    title: str
    data: DataInfo
    data_label: str
    split: str
    per_cell: int | None
    protocol: int
    recipe: Recipe
    """`recipe.precision` is always float32. See `Row.precisions` for the actual ones."""
    rows: tuple[Row, ...]
    """Sorted by rank."""
    variants: tuple[Row, ...]
    """Unranked rows: changed options, with validation scores only, and pre-training, with none."""
    num_superseded: int
    """The number of runs excluded because other code was requested later under their name."""
    recipe_label: str
    """The recipe's name with any changed values, as `--recipe` takes it."""
    setting: Setting
    search: dict[str, tuple[str, ...]]
    """The values that `--tune` tried. For these fields, `recipe` holds an arbitrary trial's."""
    incomplete_searches: tuple[str, ...]
    """The labels of models that have no row because some of their trials are unfinished."""
    evaluation_groups: tuple[EvaluationGroup, ...]
    """The results of `evaluate`, in row order."""
    is_selection: bool = False
    """Whether the user selected and ordered `rows`."""
    baseline: Row | None = None
    columns: tuple[Column, ...] = ()
    """The columns that the user selected. If empty, each format shows its defaults."""
    budget: dict[Column, float] = dataclasses.field(default_factory=dict)
    """The maximum of each cost."""
    excluded_rows: tuple[Row, ...] = ()
    """The rows that were removed from `rows` because they are not within `budget`."""

    @property
    def is_official(self) -> bool:
        return self.data.standing in ("verified", "plausible")

    @property
    def data_description(self) -> str:
        standing = STANDING_DESCRIPTIONS[self.data.standing]
        return f"{self.data_label} ({standing}); {self.split_description}"

    @property
    def split_description(self) -> str:
        data = self.data
        training, validation, test = data.sizes
        sentence = (
            f"{len(data.classes)} classes; "
            f"{training:,} training, {validation:,} validation and {test:,} test frames."
        )
        if data.grouping:
            sentence += f" {data.grouping}"
        if data.duplicates:
            sentence += f" Duplicates across these parts: {format_count(data.duplicates, 'frame')}."
        return sentence

    @property
    def recipe_values(self) -> dict[str, Hashable]:
        """The recipe's values, excluding tuned fields."""
        return {
            name: value for name, value in self.recipe.settings.items() if name not in self.search
        }

    @property
    def all_snr_indices(self) -> range:
        """The indices of the counts' SNR axis, which has length 1 without SNR labels."""
        return range(len(self.data.snrs) or 1)

    def is_within_budget(self, row: Row) -> bool:
        """Return whether every cost in `budget` is known for `row`, and at most its limit."""
        return all(
            (cost := column.get_mean(row)) is not None and cost <= limit
            for column, limit in self.budget.items()
        )

    def compute_differences(self, snr_indices: Sequence[int]) -> dict[Row, Difference]:
        """Return each other row's accuracy minus the baseline's, at `snr_indices`."""
        if self.baseline is None:
            return {}
        is_selected = np.isin(self.baseline.runs[0].get_test_cells()[1], snr_indices)
        baseline_mask = self.baseline.get_correct_mask()[:, is_selected]
        return {
            row: compute_difference(row.get_correct_mask()[:, is_selected], baseline_mask)
            for row in self.rows
            if row is not self.baseline
        }

    @cached_property
    def devices(self) -> list[Hardware]:
        """The devices with timings, in descending order of row count."""
        row_counts = Counter(device for row in self.rows for device in row.timings)
        return sorted(
            row_counts, key=lambda device: (-row_counts[device], device.kind == "cpu", device.label)
        )

    @cached_property
    def device_names(self) -> dict[Hardware, str]:
        """The heading of each device: `CPU` or `GPU`, numbered if there are several."""
        kinds = ["CPU" if device.kind == "cpu" else "GPU" for device in self.devices]
        return {
            device: kind if kinds.count(kind) == 1 else f"{kind} #{kinds[: index + 1].count(kind)}"
            for index, (device, kind) in enumerate(zip(self.devices, kinds, strict=True))
        }

    @cached_property
    def ties(self) -> dict[str, bool]:
        """By label, whether a row is statistically tied with the leader. Omits untested rows."""
        tested = [row for row in self.rows if row.num_converged >= MIN_SEEDS_FOR_TIES]
        if self.is_selection or len(tested) < 2 or tested[0] is not self.rows[0]:
            return {}
        tied = find_ties_with_leader(row.get_correct_mask() for row in tested)
        return {row.label: is_tied for row, is_tied in zip(tested[1:], tied, strict=True)}

    @cached_property
    def sweeps(self) -> list[EvaluationGroup]:
        return select_comparable_sweeps(self.evaluation_groups)

    @cached_property
    def impaired_accuracies(self) -> dict[str, float]:
        """By label, the mean accuracy under impairments, for rows evaluated under all of them."""
        return {
            label: compute_impaired_accuracy(sweeps)
            for label, sweeps in group_complete_sweeps(self.sweeps).items()
        }

    @cached_property
    def snr_bands(self) -> dict[str, list[int]]:
        """SNR indices up to -10 dB, up to 0 dB and above 0 dB, keyed by their SNR range."""
        snrs = self.data.snrs
        groups = groupby(range(len(snrs)), lambda index: (snrs[index] > -10) + (snrs[index] > 0))
        return {
            " to ".join(f"{snrs[end]:g}" for end in sorted({band[0], band[-1]})) + " dB": band
            for band in (list(indices) for _, indices in groups)
        }


def build_tables(contents: StoredResults, run_keys: Collection[str] | None = None) -> list[Table]:
    """Build the tables of the runs in `run_keys`, or of all runs if it is None.

    Official data sorts first, then whole datasets, then tables with more rows.
    """
    timings: dict[str, dict[Hardware, Timing]] = defaultdict(dict)
    for timing in sorted(contents.timings, key=lambda timing: timing.finished):
        # The thread count distinguishes CPU devices only.
        device = timing.hardware
        timings[timing.key][device if device.kind == "cpu" else replace(device, threads=0)] = timing
    evaluations = group_by(contents.evaluations, lambda evaluation: evaluation.key)
    frame_set_ids = identify_frame_sets(contents.records)

    def get_table_key(run: Record) -> Hashable:
        return _get_table_key(run, frame_set_ids.get(run.key, ""))

    labeled_runs = {
        labeled.run.key: labeled for labeled in label_current_runs(contents, get_table_key)
    }
    selected = (run for run in contents.records if run_keys is None or run.key in run_keys)
    sorted_runs = sorted(selected, key=lambda run: (run.finished, run.key))
    all_tables = [
        _build_table(table_key, runs, labeled_runs, timings, evaluations)
        for table_key, runs in group_by(sorted_runs, get_table_key).items()
    ]
    all_tables.sort(
        key=lambda table: (
            not table.is_official,
            bool(table.per_cell),
            -len(table.rows),
            table.name,
        )
    )
    # Titles can collide, since they omit values such as a generator's version.
    title_counts = Counter(table.title for table in all_tables)
    return [
        dataclasses.replace(table, title=f"{table.title} ({table.name})")
        if title_counts[table.title] > 1
        else table
        for table in all_tables
    ]


def _get_table_key(run: Record, frame_set_id: str) -> Hashable:
    spec, data = run.spec, run.data
    data_key = (spec.data, data.classes, data.snrs, data.sizes)
    recipe_values = tuple(
        item for item in spec.recipe.settings.items() if item[0] not in (spec.search or ())
    )
    base_key = data_key, spec.split, spec.per_cell, spec.protocol, recipe_values
    # Omit unset fields that were added after 0.1.0, so that existing table names are stable.
    return *base_key, *filter(
        None, [spec.grouping, spec.setting, tuple((spec.search or {}).items()), frame_set_id]
    )


def _build_table(
    table_key: Hashable,
    runs: list[Record],
    labeled_runs: dict[str, RunEvent],
    timings: dict[str, dict[Hardware, Timing]],
    evaluations: dict[str, list[Evaluation]],
) -> Table:
    rows, incomplete_searches = [], []
    current = [labeled_runs[run.key] for run in runs if run.key in labeled_runs]
    for label, same_label in group_by(current, lambda labeled: labeled.model.label).items():
        model, components = same_label[0].model, tuple(same_label[0].components)
        runs_by_precision = group_by(
            (labeled.run for labeled in same_label), lambda run: run.spec.recipe.precision
        )
        for precision, seed_runs in runs_by_precision.items():
            seed_runs.sort(key=lambda run: run.spec.seed)
            name = f"{label}@{precision}" if len(runs_by_precision) > 1 else label
            trials = rank_trials(seed_runs)
            if trials is None:
                incomplete_searches.append(name)
                continue
            best_trial_runs = tuple(
                run
                for run in seed_runs
                if not trials or run.spec.trial_values == trials[0].spec.trial_values
            )
            rows.append(
                Row(
                    name,
                    model,
                    best_trial_runs,
                    components,
                    trials,
                    _collect_timings(best_trial_runs, timings),
                )
            )
    rows.sort(key=_get_row_sort_key)
    ranked_rows = tuple(
        dataclasses.replace(row, rank=rank)
        for rank, row in enumerate((row for row in rows if row.is_ranked), start=1)
    )
    # The same frames may have been read from a verified file and from a copy of it.
    reference_run = min(runs, key=lambda run: list(STANDING_DESCRIPTIONS).index(run.data.standing))
    spec, data = reference_run.spec, reference_run.data
    changes = {
        abbreviate_recipe_field(field): spec.recipe.format_value(field)
        for field in runs[-1].recipe_changes
    }
    recipe_label, setting = join_options(spec.recipe.name, changes), spec.setting or Setting()
    title_segments = [reference_run.data_label, f"{recipe_label} recipe", spec.recipe.epochs_label]
    if spec.search:
        title_segments.append(f"{' and '.join(map(abbreviate_recipe_field, spec.search))} tuned")
    if spec.per_cell:
        title_segments.append(
            f"{format_count(spec.per_cell, 'frame')} per class{' and SNR' * bool(data.snrs)}"
        )
    return Table(
        name=f"{slugify(data.name)}-{slugify(spec.recipe.name)}-{hash_json(table_key)[:8]}",
        title=", ".join([*title_segments, *setting.descriptions, f"split {spec.split}"]),
        data=data,
        data_label=reference_run.data_label,
        split=spec.split,
        per_cell=spec.per_cell,
        protocol=spec.protocol,
        recipe=replace(spec.recipe, precision="float32"),
        rows=ranked_rows,
        variants=tuple(row for row in rows if not row.is_ranked),
        num_superseded=len(runs) - len(current),
        recipe_label=recipe_label,
        setting=setting,
        search=spec.search or {},
        incomplete_searches=tuple(incomplete_searches),
        evaluation_groups=tuple(
            result for row in ranked_rows for result in _group_evaluations(row, evaluations)
        ),
    )


def _collect_timings(
    runs: Sequence[Record], timings: dict[str, dict[Hardware, Timing]]
) -> dict[Hardware, list[Timing]]:
    by_run = [timings.get(run.key, {}) for run in runs]
    return {
        device: [run_timings[device] for run_timings in by_run if device in run_timings]
        for device in dict.fromkeys(device for run_timings in by_run for device in run_timings)
    }


def _group_evaluations(row: Row, evaluations: dict[str, list[Evaluation]]) -> list[EvaluationGroup]:
    row_evaluations = (
        evaluation for run in row.scored_runs for evaluation in evaluations.get(run.key, ())
    )
    by_spec = group_by(row_evaluations, lambda evaluation: hash_json(evaluation.trial))
    return [EvaluationGroup(row.marked_label, tuple(by_seed)) for by_seed in by_spec.values()]


def rank_trials(runs: Sequence[Record]) -> tuple[Record, ...] | None:
    """Return seed 0 of each trial in one model's `runs`, best validation accuracy first.

    Return None if a trial is missing, and an empty tuple if there is no search.
    """
    if not runs:
        return None
    if not (search := runs[0].spec.search):
        return ()
    trials = [run for run in runs if run.spec.seed == 0]
    if len(trials) < math.prod(len(search[name]) for name in runs[0].spec.trial_values):
        return None

    def get_sort_key(run: Record) -> tuple[bool, float, float, str]:
        loss = math.inf if run.validation_loss is None else run.validation_loss
        return not run.converged, -run.validation.accuracy, loss, run.key

    return tuple(sorted(trials, key=get_sort_key))


def _get_row_sort_key(row: Row) -> tuple[bool, bool, float, str]:
    scores = [run.test if row.is_ranked else run.validation for run in row.scored_runs]
    accuracy = fmean(score.accuracy for score in scores)
    return row.num_converged < len(row.runs), not row.num_converged, -accuracy, row.label
