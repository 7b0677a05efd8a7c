"""Tests a row's accuracy against a new run with another seed."""

import dataclasses
import math
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from msgspec.structs import asdict, replace

from amcbench.inference.verify import Outcome, describe_other_code
from amcbench.leaderboard.row import Row
from amcbench.plugin.reference import split_label
from amcbench.records.record import Record
from amcbench.records.spec import Spec
from amcbench.records.store import Store
from amcbench.runs.config import RunConfig
from amcbench.runs.execute import execute_job
from amcbench.runs.plan import plan_jobs
from amcbench.runs.progress import show_progress
from amcbench.training.trainer import TrainerOptions
from amcbench.utils.errors import InputError
from amcbench.utils.logging import log, sanitize_text
from amcbench.utils.options import join_options

_MIN_TOLERANCE = 0.005
_CODE_FIELDS = {"model", "preprocessors", "methods"}


def retrain_row(
    row: Row, options: Mapping[str, Any], store: Store, device: torch.device, threads: int | None
) -> Outcome:
    """Train the next seed of `row` in a temporary directory. `options` are those of its runs."""
    if row.is_pretraining:
        return Outcome("skipped", "a run without labels claims no accuracy")
    spec, seed = row.runs[0].spec, 1 + max(run.spec.seed for run in row.runs)
    # The recorded spec holds the winning trial's values, so no search is repeated.
    overrides = {"recipe": spec.recipe, "tune": (), "precision": "auto", "seeds": [seed]}
    # `options` holds command-line strings, which `RunConfig` rejects for these fields.
    overrides |= {"epochs": spec.recipe.epochs, "per_cell": spec.per_cell, "freeze": spec.is_frozen}
    if spec.methods:
        requests = zip(split_label(options["method"]), spec.methods, strict=True)
        overrides["method"] = "+".join(
            join_options(request, spec.get_tuned_options(method)) for request, method in requests
        )
    config = RunConfig.from_dict({**options, **overrides})
    # Planned in `store`, which holds the row of --init and the aliases of older keys.
    [job] = plan_jobs(config, store, [device], TrainerOptions())
    changed_fields = _list_changed_fields(spec, job.spec)
    if changed_fields - _CODE_FIELDS:
        raise InputError(
            f"A new run would differ from the record in: {', '.join(sorted(changed_fields))}. "
            "Use the record's release of amcbench, and its initial weights."
        )
    planned_specs = job.spec.model, *job.spec.preprocessors, *(job.spec.methods or ())
    planned_codes = {planned.code for planned in planned_specs}
    for component in row.components:
        is_user_code = component.kind != "init" and component.id.origin
        if is_user_code and component.spec.code not in planned_codes:
            raise InputError(describe_other_code(component))
    with TemporaryDirectory(prefix="amcbench-verify-") as directory:
        job = dataclasses.replace(job, store=Store(Path(directory)))
        log.info("Training %s.", sanitize_text(job.name))
        with show_progress([job]) as progress:
            failure = execute_job(job, device, threads, progress.add_job(job))
        if failure:
            log_note = f" (details in {job.get_scratch_path('.log')})"  # is deleted on exit
            raise InputError(f"Training failed: {failure.reason.removesuffix(log_note)}")
        [record] = job.store.read_results().records
    outcome = compare_accuracy(row, record)
    note = "; the code here differs from the record's" * bool(changed_fields)
    return Outcome(outcome.status, outcome.detail + note)


def _list_changed_fields(recorded: Spec, planned: Spec) -> set[str]:
    recipe = replace(planned.recipe, precision=recorded.recipe.precision)
    values = asdict(replace(planned, recipe=recipe))
    changed = {name for name, value in asdict(recorded).items() if value != values[name]}
    return changed - {"seed", "search", "frames"}


def compare_accuracy(row: Row, new_run: Record) -> Outcome:
    """Pass within half a point of the row's mean, or two standard deviations if that is more.

    With one seed, the deviation is that of the difference of two binomial proportions.
    """
    # A variant's test scores stay hidden.
    split, claim, accuracy = (
        ("validation", row.get_validation_score("accuracy"), new_run.validation.accuracy)
        if not row.is_ranked
        else ("test", row.get_test_score("accuracy"), new_run.test.accuracy)
    )
    sd, basis = claim.sd, "two standard deviations over seeds"
    if sd is None:
        num_frames = new_run.data.sizes[2 if row.is_ranked else 1]
        pooled_accuracy = (accuracy + claim.mean) / 2
        sd = math.sqrt(2 * pooled_accuracy * (1 - pooled_accuracy) / num_frames)
        basis = f"two sampling standard deviations on {num_frames:,} frames"
    tolerance = max(_MIN_TOLERANCE, 2 * sd)
    return Outcome(
        "passed" if round(abs(accuracy - claim.mean) - tolerance, 9) <= 0 else "failed",
        f"{split} accuracy {accuracy:.2%} with seed {new_run.spec.seed}, {claim.mean:.2%} claimed, "
        f"tolerance {100 * tolerance:.2f} points "
        f"({basis if tolerance > _MIN_TOLERANCE else 'the minimum'})",
    )
