"""Find trained runs by name, and load their models and weights."""

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from amcbench.data.dataset import LoadedDataset
from amcbench.inference.rebuild import apply_recorded_options, rebuild_model
from amcbench.leaderboard.labels import RowReference
from amcbench.leaderboard.query import Query, Selectors, filter_tables
from amcbench.leaderboard.row import Row
from amcbench.leaderboard.tables import build_tables
from amcbench.models.pipeline import Pipeline
from amcbench.models.resolve import (
    ConfiguredModel,
    Models,
    Preprocessors,
    list_model_groups,
    resolve_model,
    to_model_list,
    to_preprocessor_list,
)
from amcbench.models.user.arguments import ModelLike
from amcbench.models.weights import WeightsMetadata, has_weights, load_weights
from amcbench.plugin.components import Preprocessor
from amcbench.plugin.registry import get_registry
from amcbench.records.record import Record
from amcbench.records.store import Store
from amcbench.utils.errors import InputError
from amcbench.utils.logging import log, sanitize_text


@dataclass(frozen=True)
class LoadedRun:
    record: Record
    pipeline: Pipeline
    """On the CPU, in eval mode."""
    metadata: WeightsMetadata


@dataclass(frozen=True)
class TrainedRows:
    """The selected rows of one leaderboard table."""

    store: Store
    runs: dict[str, tuple[Record, ...]]
    """By row label: the runs that make up its score, or the run of the requested seed."""
    requests: dict[str, ModelLike]
    """By run key: the user's model argument. Records omit paths, so only plugins need none."""
    preprocessors: Sequence[str | Preprocessor] = ()

    def load_run(self, run: Record, hint: str = "") -> LoadedRun:
        get_best_run_with_weights(self.store, [run], hint)
        pipeline = rebuild_model(run, self._resolve_model(run), self.preprocessors)
        metadata = load_weights(self.store.get_weights_path(run.spec), pipeline, run)
        if run.spec.pretraining:
            log.warning("The run used no labels, so only its embeddings are meaningful.")
        return LoadedRun(run, pipeline, metadata)

    def build_untrained(self, run: Record) -> Pipeline:
        """Rebuild `run` without weights. No saved logits can verify it, so its code must match."""
        model = self._resolve_model(run)
        current, _ = apply_recorded_options(run, model, self.preprocessors).resolve_identity(
            run.data.frame_length, len(run.data.classes)
        )
        recorded_specs = run.spec.model, *run.spec.preprocessors
        for component, spec in zip((current, *current.preprocessors), recorded_specs, strict=True):
            if replace(component.spec, name=spec.name, options=spec.options) != spec:
                raise InputError(
                    f"The code of {spec.name} is not that of its record, so it cannot be timed "
                    "without weights. Restore the code, or train again."
                )
        return rebuild_model(run, model, self.preprocessors)

    def _resolve_model(self, run: Record) -> ConfiguredModel:
        request = self.requests.get(run.key)
        if not request and (
            run.model.origin or run.spec.model.name not in get_registry().models.list_names()
        ):
            raise InputError(
                f"{run.model.label} is not an installed model. Install its plugin, or give its "
                "file with --models, as when it was trained."
            )
        return resolve_model(request or run.spec.model.name)

    def load_best_run(self) -> LoadedRun:
        """Load the only row's run with the best validation accuracy among those with weights."""
        if len(self.runs) > 1:
            raise InputError(
                sanitize_text(
                    f"Several models match: {', '.join(self.runs)}. Choose one with --models."
                )
            )
        ((label, runs),) = self.runs.items()
        runs_with_weights = [
            run for run in runs if has_weights(self.store.get_weights_path(run.spec), run)
        ]
        best_run = get_best_run_with_weights(self.store, runs)
        loaded_run = self.load_run(best_run)
        log.info(
            sanitize_text(
                f"Using {label}, seed {best_run.spec.seed}, trained on {best_run.data_label}."
            )
        )
        if len(runs_with_weights) > 1 and not best_run.spec.pretraining:
            seeds = ", ".join(
                f"{run.spec.seed} ({run.validation.accuracy:.1%})" for run in runs_with_weights
            )
            log.info("Selected by validation accuracy from seeds %s. --seed overrides.", seeds)
        if not best_run.converged:
            log.warning("The run did not converge, so its predictions are unreliable.")
        return loaded_run


def get_best_run_with_weights(store: Store, runs: Sequence[Record], hint: str = "") -> Record:
    """Return the run with weights that is best on validation. `hint` ends the error message."""
    runs_with_weights = [run for run in runs if has_weights(store.get_weights_path(run.spec), run)]
    if not runs_with_weights:
        message = (
            f"The weights of {runs[0].model.label} are not in {store.checkpoints_directory}. "
            "Name the --out that holds them, or repeat its `amcbench run` command with --force. "
            f"{hint}"
        )
        raise InputError(message.rstrip())
    if runs[0].spec.pretraining:  # Labels must not select among its seeds.
        return min(runs_with_weights, key=lambda run: run.spec.seed)
    return max(runs_with_weights, key=lambda run: run.validation.accuracy)


def iter_search_directories(
    output_directory: Path, names: Sequence[RowReference]
) -> Iterator[Path]:
    """Yield `output_directory`, then the pretrained directory if `names` is a single model."""
    yield output_directory
    if len(names) == 1:
        yield from (
            model.pretrained
            for model in get_registry().models.list_components()
            if model.name == names[0].model and model.pretrained
        )


def _iter_pretrained_names() -> Iterator[str]:
    """Yield the names of pretrained models. It is lazy because it loads every plugin."""
    yield from (model.name for model in get_registry().models.list_components() if model.pretrained)


def load_query(output_directory: Path) -> Query:
    """Return a query over all stored tables, which also matches model files that have moved."""
    tables = build_tables(Store(output_directory).read_results())
    return Query(output_directory, tables, allow_moved_files=True)


def find_trained_rows(
    output_directory: Path,
    models: Models | None = None,
    preprocess: Preprocessors = (),
    seed: int | None = None,
    selectors: Selectors | None = None,
    preferred_data: LoadedDataset | None = None,
    needs_weights: bool = True,
) -> TrainedRows:
    """Select rows of one table by label, with a path for a model file. None selects all.

    Rows trained on `preferred_data` take precedence.
    """
    store, added = Store(output_directory), to_preprocessor_list(preprocess)
    query = load_query(output_directory)
    references = resolve_references(query, models, added)
    names = [name for name, _ in references]
    for directory in list(iter_search_directories(output_directory, names))[1:]:
        model_runs = (
            run
            for table in query.tables
            for row in query.find_rows(names[0], table)
            for run in row.runs
        )
        if not any(has_weights(store.get_weights_path(run.spec), run) for run in model_runs):
            store = Store(directory)
            query = Query(directory, build_tables(store.read_results()))
    if preferred_data and not (selectors or {}).get("trained_on"):
        preferred_tables = [
            table for table in query.tables if table.data_label == preferred_data.label
        ]
        if any(all(query.find_rows(name, table) for name in names) for table in preferred_tables):
            query = dataclasses.replace(query, tables=preferred_tables)
    matching_rows = [
        row for table in query.tables for name in names for row in query.find_rows(name, table)
    ]
    if matching_rows and needs_weights:  # report missing weights before an ambiguous table
        get_best_run_with_weights(store, [run for row in matching_rows for run in row.runs])
    table, rows = query.select_table(
        names, selectors or {}, "--trained-on", _iter_pretrained_names()
    )
    runs = {row.label: _select_runs(row, seed) for row in rows or table.rows or table.variants}
    requests = {
        run.key: request
        for row, (_, request) in zip(rows, references, strict=True)
        for run in row.runs
    }
    row_preprocessors = [preprocessor for name in names for preprocessor in name.preprocessors]
    return TrainedRows(store, runs, requests, [*added, *row_preprocessors])


def find_all_trained_rows(
    output_directory: Path, models: Models | None, selectors: Selectors
) -> list[TrainedRows]:
    """Return the rows of `models` in every matching table, with any preprocessors and seeds."""
    store, selections = Store(output_directory), []
    query = load_query(output_directory)
    references = resolve_references(query, models, ())
    for table in filter_tables(selectors, query.tables):
        rows = [
            (row, request)
            for name, request in references
            for row in query.find_rows(name, table, any_preprocessors=not name.preprocessors)
        ]
        runs = {
            row.label: row.runs
            for row in ([row for row, _ in rows] if references else table.rows + table.variants)
        }
        requests = {run.key: request for row, request in rows for run in row.runs}
        selections.append(
            TrainedRows(
                store,
                runs,
                requests,
                [preprocessor for name, _ in references for preprocessor in name.preprocessors],
            )
        )
    return selections


def to_row_reference(model: ModelLike, preprocessors: Sequence[str] = ()) -> RowReference:
    if isinstance(model, str):
        return RowReference.parse(model, preprocessors)
    configured = resolve_model(model)
    name = RowReference.parse(configured.label, preprocessors)
    return dataclasses.replace(name, object_source=configured.source)


def resolve_references(
    query: Query, models: Models | None, added: Sequence[str | Preprocessor]
) -> list[tuple[RowReference, ModelLike]]:
    """Pair each row reference with its model request. A group expands to its trained members."""
    if models is None:
        return []
    references = []
    preprocessor_names = [
        request if isinstance(request, str) else request.name for request in added
    ]
    for request in to_model_list(models):
        name = to_row_reference(request, preprocessor_names)
        if not isinstance(request, str) or name.model not in list_model_groups():
            references.append((name, name.request if isinstance(request, str) else request))
            continue
        for member in list_model_groups()[name.model]:
            member_name = RowReference.parse(member + name.text.removeprefix(name.model))
            if any(query.find_rows(member_name, table) for table in query.tables):
                references.append((member_name, member))
    if query.tables and not references:
        labels = sorted(
            {row.label for table in query.tables for row in table.rows + table.variants}
        )
        raise InputError(
            sanitize_text(f"--models names no trained model. Choose from: {', '.join(labels)}.")
        )
    return references


def _select_runs(row: Row, seed: int | None) -> tuple[Record, ...]:
    if seed is None:
        return row.scored_runs
    if runs := tuple(run for run in row.runs if run.spec.seed == seed):
        return runs
    seeds = ", ".join(str(run.spec.seed) for run in row.runs)
    raise InputError(sanitize_text(f"{row.label} has no seed {seed}. Choose --seed from: {seeds}."))
