"""Executes one run, from its job to its record."""

import traceback
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import dataclass

import torch
from msgspec.structs import replace
from safetensors import SafetensorError

from amcbench.device_lock import lock_device_shared
from amcbench.devices import configure_device, get_hardware
from amcbench.inference.retime import time_run
from amcbench.models.pipeline import require_independent_frames
from amcbench.models.state import ModuleState
from amcbench.models.weights import (
    commit_pending_weights,
    copy_weights,
    get_pending_path,
    load_weights,
    save_weights,
)
from amcbench.records.record import Record, Timing
from amcbench.records.store import CorruptFileError, read_file
from amcbench.runs.assembly import LoaderCache, Report, create_trainer, get_checkpoint_path
from amcbench.runs.inheritance import build_pipeline_with_lineage
from amcbench.runs.job import Job
from amcbench.runs.results import build_record, build_weights_metadata, needs_restart
from amcbench.runs.runtime_inputs import record_runtime_inputs
from amcbench.runs.tensorboard import write_curves
from amcbench.training.checkpoint import read_num_restarts
from amcbench.training.objective import validate
from amcbench.training.recipes import has_diverged
from amcbench.training.trainer import Progress, TimeLimitError
from amcbench.utils.errors import ContractError, InputError, format_error
from amcbench.utils.files import lock_without_waiting, locked, remove_temporary_files
from amcbench.utils.logging import log
from amcbench.utils.random_state import seed_everything

MAX_RESTARTS = 2
Outcomes = Iterator[tuple[Job, "Failure | None"]]


@dataclass(frozen=True)
class Failure:
    reason: str
    is_input_error: bool = False
    is_time_limit: bool = False


TIME_LIMIT_FAILURE = Failure("The time limit was reached.", is_time_limit=True)


class Run:
    """A job in progress. The caller holds its lock, fits its `trainer`, then calls `finish`."""

    def __init__(
        self,
        job: Job,
        device: torch.device,
        report: Report,
        loaders: LoaderCache,
        cleanup: ExitStack,
    ) -> None:
        self.job, self.device, self.loaders, self.cleanup = job, device, loaders, cleanup
        path = job.store.get_record_path(job.spec)
        if path.exists() and not job.replaced_finish_time:
            backup = path.replace(path.with_suffix(".damaged"))
            log.warning("%s cannot be read. It is kept as %s and run again.", path, backup.name)
        if get_checkpoint_path(job).exists():
            log.info("%s: resuming.", job.name)
        if job.trainer_options.tensorboard:
            report = cleanup.enter_context(write_curves(job, report))
        self.report = report
        cleanup.enter_context(record_runtime_inputs(job))
        self._start_attempt(read_num_restarts(get_checkpoint_path(job)))

    def _start_attempt(self, num_restarts: int) -> None:
        job, self.num_restarts = self.job, num_restarts
        seed_everything(job.spec.seed, 0)
        self.pipeline, self.inherited = build_pipeline_with_lineage(job)
        if self.pipeline.build_summary:
            log.info("%s is built as %s.", job.model.label, self.pipeline.build_summary)
        job.model.require_unambiguous_layout(self.pipeline, job.data.frame_length)
        require_independent_frames(self.pipeline, job.data.frame_length)
        self.state = ModuleState(self.pipeline)
        self.objective, self.validation, self.trainer = create_trainer(
            job, self.pipeline, self.device, self.report, self.loaders, num_restarts
        )
        if self.trainer:
            self.cleanup.callback(self.trainer.backend.cancel)

    def finish(self) -> bool:
        """Score the model in float32, and save it. Return False if it must train again instead."""
        job, history = self.job, self.trainer.history if self.trainer else []
        if job.spec.pretraining and has_diverged(history):
            get_checkpoint_path(job).unlink(missing_ok=True)
            raise InputError(
                f"The loss of {job.methods[-1].label} is not finite in epoch {len(history)}. "
                "Check the method, or lower the recipe's lr."
            )
        validation = validate(self.objective, self.validation)
        can_restart = history and self.num_restarts < MAX_RESTARTS
        if can_restart and needs_restart(job, history, validation):
            log.warning(
                "%s: ended at chance or diverged. Restarting at a third of the learning rate.",
                job.name,
            )
            self._start_attempt(self.num_restarts + 1)
            return False
        metadata = build_weights_metadata(job, validation, self.inherited)
        record = build_record(job, self.pipeline, self.device, history, validation)
        record = replace(
            record, restarts=self.num_restarts, outside_weights=self.inherited.has_unknown_history
        )
        save_weights(
            get_pending_path(job.store.get_weights_path(job.spec)), self.state, metadata, record
        )
        job.store.save_record(record)
        _remove_temporary_files(job, record)
        status = "finished" if record.converged else "did not converge"
        score = f", validation accuracy {record.validation.accuracy:.1%}"
        log.info("%s: %s%s.", job.name, status, "" if job.spec.pretraining else score)
        return True


def execute_job(
    job: Job, device: torch.device, threads: int | None, report: Report
) -> Failure | None:
    """Train and score `job`, unless another command finishes it first."""

    def report_and_yield_device(progress: Progress) -> None:
        report(progress)
        yield_device()

    if job.trainer_options.is_past_deadline:
        return TIME_LIMIT_FAILURE
    try:
        with configure_device(device, threads), lock_run(job), ExitStack() as cleanup:
            if not job.read_record():
                yield_device = cleanup.enter_context(lock_device_shared(device))
                run, is_finished = Run(job, device, report_and_yield_device, {}, cleanup), False
                while not is_finished:
                    is_finished = (not run.trainer or run.trainer.fit()) and run.finish()
    except (Exception, SystemExit) as error:
        return create_failure(job, error)
    return None


def time_job(job: Job, device: torch.device, threads: int | None) -> Failure | None:
    """Time a finished run, unless it has a timing on this device or its weights are missing."""
    weights_path = job.store.get_weights_path(job.spec)
    try:
        with configure_device(device, threads), lock_run(job):
            if not (record := job.read_record()) or not weights_path.exists():
                return None
            with suppress(CorruptFileError):
                timing = read_file(
                    job.store.get_timing_path(job.spec, get_hardware(device)), Timing
                )
                if not job.replaced_finish_time or timing.finished > record.finished:
                    return None
            seed_everything(job.spec.seed, 0)
            pipeline = job.build_pipeline()
            load_weights(weights_path, pipeline, record)
            time_run(job.store, record, pipeline, job.data, job.split, device)
    except (Exception, SystemExit) as error:
        return create_failure(job, error)
    return None


def reuse_equivalent_run(job: Job, equivalent_run: Record) -> None:
    """Copy the results of a run that differs from `job` only in the search that it belongs to."""
    spec, store = job.spec, job.store
    model = job.get_model_info(equivalent_run.model.call)  # Its label omits tuned options.
    record = replace(
        equivalent_run, key=spec.key, spec=spec, model=model, recipe_changes=job.recipe_changes
    )
    with lock_run(job), suppress(SafetensorError, ValueError, OSError):
        copy_weights(
            store.get_weights_path(equivalent_run.spec), store.get_weights_path(spec), record
        )
        store.save_record(record)


def finalize_run(job: Job, record: Record) -> None:
    """Complete a run whose command was interrupted just after it saved the record."""
    if get_pending_path(job.store.get_weights_path(job.spec)).exists():
        with lock_run(job):
            _remove_temporary_files(job, record)


def _remove_temporary_files(job: Job, record: Record) -> None:
    get_checkpoint_path(job).unlink(missing_ok=True)
    job.get_scratch_path(".log").unlink(missing_ok=True)
    remove_temporary_files(job.store.checkpoints_directory, job.get_scratch_path(".*").name)
    commit_pending_weights(job.store.get_weights_path(job.spec), record)


def lock_run(job: Job, blocking: bool = True) -> AbstractContextManager[None]:
    path = job.store.checkpoints_directory / "locks" / f"{job.spec.key}.lock"
    if not blocking:
        return lock_without_waiting(path)
    return locked(path, f"{job.name}: waiting for another command that is running it.")


def create_failure(job: Job, error: BaseException) -> Failure:
    """Describe `error` in one line. An unexpected error's traceback goes to the job's log file."""
    match error:
        case InputError() | ContractError():
            return Failure(str(error), is_input_error=isinstance(error, InputError))
        case TimeLimitError():
            return TIME_LIMIT_FAILURE
        case OSError():
            return Failure(f"{format_error(error)}. Once that is fixed, the same command resumes.")
    with suppress(OSError):
        job.get_scratch_path(".log").write_text(
            "".join(traceback.format_exception(error)), encoding="utf-8"
        )
    return Failure(f"{format_error(error)} (details in {job.get_scratch_path('.log')})")
