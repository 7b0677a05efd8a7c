"""Evaluate trained models on other datasets and in scenarios."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cache, partial
from pathlib import Path

import torch
from msgspec.structs import replace

from amcbench.data.dataset import LoadedDataset
from amcbench.data.sources import DataSource
from amcbench.devices import keep_freed_memory
from amcbench.inference.load import TrainedRows
from amcbench.inference.rebuild import open_training_data
from amcbench.inference.scenario_inputs import RunContext, ScenarioModel
from amcbench.inference.scenarios import ConfiguredScenario
from amcbench.inference.scoring import EvaluationData, evaluate_frames
from amcbench.leaderboard.evaluations import EvaluationGroup
from amcbench.records.record import Evaluation, EvaluationSpec, Record
from amcbench.records.store import CorruptFileError, read_file
from amcbench.utils.errors import ContractError, InputError
from amcbench.utils.logging import log, sanitize_text


def evaluate_rows(
    rows: TrainedRows,
    dataset: str | None,
    data_path: Path | None,
    scenarios: Sequence[ConfiguredScenario],
    max_frames: int | None,
    force: bool,
    device: torch.device,
) -> tuple[list[EvaluationGroup], list[str]]:
    """Return a group per model and scenario, and the error messages of those that failed."""
    first_run, *_ = next(iter(rows.runs.values()))
    groups, errors = [], []
    data = (
        DataSource(dataset, data_path).open()
        if dataset
        else open_training_data(first_run, None, data_path)
    )
    test_split = data.identity == first_run.spec.data
    base_spec = EvaluationSpec(data=data.identity, test_split=test_split, most_frames=max_frames)

    @cache
    def get_training_data() -> LoadedDataset:
        if test_split:
            return data
        if first_run.data.reader:
            raise InputError(
                f"The scenario needs the training data, {first_run.data_label}, which came "
                "from a file. Give that file as --dataset."
            )
        return open_training_data(first_run, None, None)

    requested: Sequence[ConfiguredScenario | None] = scenarios or (None,)
    keep_freed_memory()
    for label, runs in rows.runs.items():
        evaluators = [
            _RunEvaluator(rows, label, run, data, get_training_data, device) for run in runs
        ]
        for scenario in requested:
            by_seed = []
            for evaluator in evaluators:
                try:
                    by_seed.append(evaluator.get_evaluation(base_spec, scenario, force))
                except InputError as error:
                    errors.append(sanitize_text(str(error)))
            if by_seed:
                groups.append(EvaluationGroup(label, tuple(by_seed)))
    errors = list(dict.fromkeys(errors))
    if not groups:
        raise InputError("\n".join(errors))
    return groups, errors


@dataclass
class _RunEvaluator:
    rows: TrainedRows
    label: str
    run: Record
    data: LoadedDataset
    get_training_data: Callable[[], LoadedDataset]
    device: torch.device
    _baselines: dict[int | None, tuple[Evaluation, RunContext]] = field(default_factory=dict)
    """By frame limit: the evaluation without a scenario, and the context of the same frames."""

    def get_evaluation(
        self, base_spec: EvaluationSpec, scenario: ConfiguredScenario | None, force: bool
    ) -> Evaluation:
        """Compute and save the evaluation. Return a stored one instead, unless `force` is set."""
        spec = scenario.add_to_spec(base_spec) if scenario else base_spec
        with suppress(CorruptFileError):
            stored = read_file(self.rows.store.get_evaluation_path(self.run.spec, spec), Evaluation)
            if stored.matches_record(self.run) and not force:
                return stored
        task = f"running {scenario.spec.name}" if scenario else "scoring"
        log.info(
            sanitize_text(f"{self.label}, seed {self.run.spec.seed}: {task} on {self.data.label}.")
        )
        if spec.most_frames not in self._baselines:
            self._baselines[spec.most_frames] = self._evaluate_baseline(
                replace(base_spec, most_frames=spec.most_frames)
            )
        evaluation, context = self._baselines[spec.most_frames]
        if scenario:
            try:
                evaluation = self._run_scenario(scenario, spec, evaluation, context)
            except (InputError, ContractError) as error:
                raise InputError(f"{scenario.spec.name} on {self.label}: {error}") from error
        self.rows.store.save_evaluation(self.run.spec, evaluation)
        return evaluation

    def _evaluate_baseline(self, spec: EvaluationSpec) -> tuple[Evaluation, RunContext]:
        load_run = partial(self.rows.load_run, self.run)
        evaluation_data = EvaluationData(self.data, load_run(), spec.most_frames)
        context = RunContext(evaluation_data, self.get_training_data, load_run, self.device)
        return evaluate_frames(evaluation_data, spec, self.device), context

    def _run_scenario(
        self,
        scenario: ConfiguredScenario,
        spec: EvaluationSpec,
        baseline: Evaluation,
        context: RunContext,
    ) -> Evaluation:
        evaluation_data, results, num_non_finite = context.evaluation_data, [], baseline.unanswered
        for arguments in scenario.level_arguments:
            # A scenario may modify its arguments, as pruning does, so each level gets new ones.
            # An impairment has no access to the model.
            loaded_run = (
                evaluation_data.loaded_run if scenario.impairment else self.rows.load_run(self.run)
            )
            model = ScenarioModel(loaded_run).to(self.device)
            frames = evaluation_data.read_frames(evaluation_data.indices).to(self.device)
            labels = torch.tensor(evaluation_data.labels, dtype=torch.long, device=self.device)
            results.append(scenario.call_function(model, frames, labels, context, arguments))
            num_non_finite = max(num_non_finite, model.num_non_finite)
        return replace(
            baseline,
            trial=spec,
            finished=datetime.now(UTC),
            scenario_scores=scenario.collect_series(results),
            is_impairment=bool(scenario.impairment),
            is_averaged=bool(scenario.impairment and scenario.impairment.averaged),
            unanswered=num_non_finite,
        )
