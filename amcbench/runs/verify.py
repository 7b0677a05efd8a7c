"""Verifies leaderboard rows, and stores the outcome of each check beside their records."""

import shlex
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

import torch

from amcbench.data.dataset import LoadedDataset
from amcbench.data.sources import DataSource
from amcbench.devices import configure_device, get_hardware, get_library_versions
from amcbench.inference.cost import count_cost, list_parameter_sizes
from amcbench.inference.last_layer import find_class_axes
from amcbench.inference.load import resolve_references
from amcbench.inference.rebuild import build_recorded_model, open_training_data
from amcbench.inference.verify import (
    Outcome,
    Status,
    compare_costs,
    compare_predictions,
    describe_other_code,
    find_origin_mismatch,
)
from amcbench.leaderboard.query import NO_RESULTS_MESSAGE, Query, Selectors, filter_tables
from amcbench.leaderboard.row import Row
from amcbench.leaderboard.run_options import get_run_options
from amcbench.leaderboard.tables import Table, build_tables
from amcbench.models.pipeline import Pipeline
from amcbench.models.resolve import Models, resolve_model
from amcbench.models.user.arguments import ModelLike
from amcbench.models.weights import has_weights, load_weights
from amcbench.plugin.reference import ComponentReference
from amcbench.records.record import Cost, Record
from amcbench.records.store import NewerFormatError, Store
from amcbench.records.verification import CheckName, Verification, hash_claim
from amcbench.report.layout import FRONT_PAGE
from amcbench.report.publish import publish_leaderboard
from amcbench.runs.retrain import retrain_row
from amcbench.utils.errors import InputError, NoResultsError, format_error
from amcbench.utils.files import hash_json
from amcbench.utils.logging import log, sanitize_text


@dataclass(frozen=True)
class CheckResult:
    """One row of `amcbench verify --format json`."""

    table: str
    model: str
    seed: int | None
    """None for a check of the whole row."""
    check: str
    status: Status
    detail: str


@dataclass(frozen=True)
class _Subject:
    """A row, with the user's arguments that supply the paths that records omit."""

    table: Table
    row: Row
    request: ModelLike | None = None
    typed_components: Sequence[ComponentReference] = ()

    def get_model_request(self) -> ModelLike:
        if self.request:
            return self.request
        # A record is not trusted to name a file to import.
        references = [component.reference for component in self.row.components]
        for run in self.row.runs:
            references += (ComponentReference.parse(spec.name) for spec in run.spec.preprocessors)
        if any(reference.file for reference in references):
            raise InputError(
                "The row runs code from a file. Name it, with the file's path: "
                f"amcbench verify {shlex.quote(self.row.label)}"
            )
        if self.row.model.origin:
            raise InputError("The model was a Python object. Pass it to `api.verify`.")
        return references[0].label


@dataclass
class Verifier:
    store: Store
    dataset: str | None
    data_path: Path | None
    device: torch.device
    threads: int | None
    _costs: dict[str, tuple[Cost, list[int]]] = field(default_factory=dict)
    """By configuration: its cost, and the size of each parameter tensor."""
    _datasets: dict[str, LoadedDataset] = field(default_factory=dict)
    _versions: dict[str, str] = field(default_factory=get_library_versions)
    _has_new_verifications: bool = False

    def verify_rows(
        self, models: Models | None, selectors: Selectors, retrain: bool
    ) -> Iterator[CheckResult]:
        """Check the rows of `models`, or all rows, in every matching table."""
        stored = self.store.read_results()
        for path, message in stored.read_errors.items():
            if models is None:
                yield CheckResult("", path.name, None, "consistency", "failed", message)
            else:
                log.warning(sanitize_text(message))
        query = Query(self.store.root, build_tables(stored), allow_moved_files=True)
        if not query.tables and (models is not None or not stored.read_errors):
            raise NoResultsError(NO_RESULTS_MESSAGE)
        for subject in self._select_subjects(query, models, selectors) if query.tables else ():
            for run in subject.row.runs:
                with configure_device(self.device, self.threads):
                    outcomes = self._check_run(subject, run)
                for check, outcome in outcomes.items():
                    yield self._save_outcome(subject, [run], check, outcome)
            if retrain:
                outcome = _capture_errors(partial(self._retrain_row, subject, query.tables))
                yield self._save_outcome(subject, subject.row.runs, "retraining", outcome)
        if self._has_new_verifications and (self.store.root / FRONT_PAGE).exists():
            try:
                publish_leaderboard(self.store.root, figures=False)
            except InputError as error:
                log.warning("The checks are saved, but not the pages. %s", error)

    def _select_subjects(
        self, query: Query, models: Models | None, selectors: Selectors
    ) -> list[_Subject]:
        tables = filter_tables(selectors, query.tables)
        if self.dataset:
            identity = DataSource(self.dataset, self.data_path).open().identity
            tables = [
                table
                for table in tables
                if any(row.runs[0].spec.data == identity for row in table.rows + table.variants)
            ]
        subjects = [_Subject(table, row) for table in tables for row in table.rows + table.variants]
        if models is not None:
            subjects = []
            for reference, request in resolve_references(query, models, ()):
                if not any(query.find_rows(reference, table) for table in query.tables):
                    query.select_table([reference], {}, "--trained-on")  # raises, with a suggestion
                matches = [
                    _Subject(table, row, request, reference.components)
                    for table in tables
                    for row in query.find_rows(reference, table)
                ]
                if not matches:
                    raise InputError(
                        f"No run of {reference.text} matches --dataset and the other options."
                    )
                subjects += matches
        if not subjects:
            raise InputError(f"No run under {self.store.root} matches --dataset and the options.")
        return subjects

    def _check_run(self, subject: _Subject, run: Record) -> dict[CheckName, Outcome]:
        def build_pipeline(num_extra_classes: int = 0) -> Pipeline:
            model = resolve_model(subject.get_model_request())
            preprocessors = list(map(str, subject.typed_components[1:]))
            return build_recorded_model(run, model, preprocessors, num_extra_classes)

        weights_path = self.store.get_weights_path(run.spec)
        try:
            pipeline = build_pipeline() if has_weights(weights_path, run) else None
            predictions = (
                _capture_errors(partial(self._check_predictions, run, pipeline))
                if pipeline
                else self._check_origin(run)
                or Outcome("skipped", f"The weights are not in {weights_path.parent}.")
            )
            # Without weights, the seeds of a configuration have the same cost in every table.
            spec, data = run.spec, run.data
            shape = data.frame_length, len(data.classes)
            key = hash_json(
                [
                    str(subject.get_model_request()),
                    spec.model,
                    spec.preprocessors,
                    shape,
                    spec.is_frozen,
                ]
            )
            if pipeline or key not in self._costs:
                pipeline = (pipeline or build_pipeline()).cpu()
                if spec.is_frozen:
                    head_keys = find_class_axes(build_pipeline, data.frame_length)
                    for name, parameter in pipeline.named_parameters():
                        parameter.requires_grad &= name in head_keys
                sizes = [size for size, _ in list_parameter_sizes(pipeline)]
                self._costs[key] = count_cost(pipeline), sizes
        except (Exception, SystemExit) as error:
            return {"cost": Outcome("error", format_error(error))}
        # Users' code can freeze parameters during training, which the weights do not record.
        has_user_code = bool(run.plugins.keys() - {"amcbench"}) or any(
            component.kind != "init" and (component.id.origin or component.reference.file)
            for component in subject.row.components
        )
        actual_cost, sizes = self._costs[key]
        cost = compare_costs(run.cost, actual_cost, sizes if has_user_code else ())
        if data.frame_length != (expected := subject.table.data.frame_length):
            detail = f"frame length: {data.frame_length} stored, {expected} in its table"
            cost = Outcome("failed", detail)
        # A mismatch under another author's code is no evidence against the record.
        if (
            "failed" in (cost.status, predictions.status)
            and run.model.origin
            and resolve_model(subject.get_model_request()).spec.code != run.spec.model.code
        ):
            return {"cost": Outcome("error", describe_other_code(subject.row.components[0]))}
        return {"cost": cost, "predictions": predictions}

    def _check_predictions(self, run: Record, pipeline: Pipeline) -> Outcome:
        path = self.store.get_weights_path(run.spec)
        try:
            lineage = load_weights(path, pipeline, run).lineage
        except NewerFormatError:
            raise
        except InputError as error:
            return Outcome("failed", str(error).replace(str(path), path.name))
        is_marked = run.outside_weights or (run.spec.init and run.spec.init.outside)
        if lineage.has_unknown_history and not is_marked:
            return Outcome("failed", "the record omits that outside weights entered the run")
        try:
            data = self._open_data(run)
        except InputError as error:
            return Outcome("skipped", str(error))
        mismatch = find_origin_mismatch(run.data, data.origin)
        return mismatch or compare_predictions(run, pipeline, data, self.device)

    def _check_origin(self, run: Record) -> Outcome | None:
        """Check the data's name and standing in a run without weights, if --dataset is given."""
        with suppress(InputError):
            if self.dataset:
                return find_origin_mismatch(run.data, self._open_data(run).origin)
        return None

    def _open_data(self, run: Record) -> LoadedDataset:
        key = hash_json([run.spec.data, run.data.fingerprint])
        if key not in self._datasets:
            self._datasets = {key: open_training_data(run, self.dataset, self.data_path)}
        return self._datasets[key]

    def _retrain_row(self, subject: _Subject, tables: Sequence[Table]) -> Outcome:
        table, row, request = subject.table, subject.row, subject.get_model_request()
        for run in row.runs:
            if mismatch := find_origin_mismatch(run.data, self._open_data(run).origin):
                return mismatch
        options: dict[str, object] = {
            **get_run_options(table, row, tables, subject.typed_components),
            "dataset": self.dataset or table.data.name,
            "data": self.data_path,
        }
        if not isinstance(request, str):
            options["models"] = request
        return retrain_row(row, options, self.store, self.device, self.threads)

    def _save_outcome(
        self, subject: _Subject, runs: Sequence[Record], check: CheckName, outcome: Outcome
    ) -> CheckResult:
        if outcome.status in ("passed", "failed"):
            verification = Verification(
                key=runs[0].key,
                check=check,
                claim=hash_claim(runs, check),
                passed=outcome.status == "passed",
                detail=outcome.detail,
                finished=datetime.now(UTC),
                hardware=get_hardware(self.device),
                versions=self._versions,
            )
            try:
                self._has_new_verifications |= self.store.save_verification(
                    runs[0].spec, verification
                )
            except OSError as error:  # a reviewer may have no write access
                log.warning("The outcome of the check is not saved: %s", format_error(error))
        seed = None if check == "retraining" else runs[0].spec.seed
        return CheckResult(
            subject.table.name, subject.row.label, seed, check, outcome.status, outcome.detail
        )


def _capture_errors(check: Callable[[], Outcome]) -> Outcome:
    """Run `check`, so that an error in one row's code does not stop the others."""
    try:
        return check()
    except (Exception, SystemExit) as error:
        return Outcome("error", format_error(error))
