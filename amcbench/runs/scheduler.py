"""Schedules a command's jobs: trains the missing ones, times them, and publishes the results."""

from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cache
from itertools import chain, cycle, islice, pairwise
from pathlib import Path

import msgspec
import torch
from msgspec import structs

from amcbench.data.arrays import get_frame_bytes
from amcbench.devices import select_device
from amcbench.inference.warm_start import RowNotFoundError, RunOrder
from amcbench.leaderboard.labels import RowReference
from amcbench.leaderboard.load import Leaderboard, build_leaderboard
from amcbench.plugin.registry import get_registry
from amcbench.records.frame_sets import has_other_frames
from amcbench.records.origin import save_workspace_id
from amcbench.records.record import Record
from amcbench.records.store import Store
from amcbench.report.publish import publish_leaderboard
from amcbench.runs.config import RunConfig
from amcbench.runs.estimate import RunEstimate, estimate_jobs, estimate_remaining_frames
from amcbench.runs.execute import (
    TIME_LIMIT_FAILURE,
    Failure,
    execute_job,
    finalize_run,
    reuse_equivalent_run,
    time_job,
)
from amcbench.runs.job import Job
from amcbench.runs.plan import get_best_trial_jobs, get_blocked_jobs, get_ready_jobs, plan_jobs
from amcbench.runs.progress import show_progress
from amcbench.runs.requests import save_requests
from amcbench.runs.slurm import train_on_cluster
from amcbench.runs.streams import NUM_STREAMS, train_on_streams
from amcbench.runs.tensorboard import require_tensorboard
from amcbench.runs.workers import train_in_workers
from amcbench.training.trainer import TrainerOptions
from amcbench.utils.errors import InputError
from amcbench.utils.files import hash_json, write_atomically
from amcbench.utils.logging import log
from amcbench.utils.options import split_comma_list

# Limits within which two CPU runs train concurrently by default.
_PAIRING_MAX_CORES, _PAIRING_MIN_FRAMES, _PAIRING_MAX_BYTES = 4, 25_000, 256 << 20


@dataclass(frozen=True)
class RunSummary:
    leaderboard: Leaderboard
    """The requested rows, whether they were trained now or earlier."""
    failures: dict[str, Failure]
    """By job name. Reaching the time limit is not a failure."""


def run_experiments(configs: Sequence[RunConfig]) -> RunSummary:
    """Train the missing runs of `configs`, time them, and update the leaderboard."""
    scheduler, config = Scheduler(configs), configs[0]
    for jobs, blocked_jobs in scheduler.iter_missing_jobs():
        # Hand `jobs` to one executor: SLURM, this process, CUDA streams or worker processes.
        if config.slurm:
            for job, failure in train_on_cluster(jobs, config.slurm, config):
                scheduler.record_outcome(job, failure)
            continue
        _log_training_start(jobs, scheduler.devices)
        slots, threads = scheduler.allocate_slots(jobs)
        is_in_process = config.jobs is None and len(slots) == 1
        use_streams = is_in_process and slots[0].type == "cuda" and config.fast_step and jobs[1:]
        num_slots = NUM_STREAMS if use_streams else len(slots)
        with show_progress([*jobs, *blocked_jobs], num_slots) as progress:
            if is_in_process and not use_streams:
                for job in jobs:
                    failure = execute_job(job, slots[0], config.threads, progress.add_job(job))
                    progress.remove_job(job)
                    scheduler.record_outcome(job, failure)
            else:
                executor = train_on_streams if use_streams else train_in_workers
                for job, failure in executor(jobs, slots, threads, progress.add_job):
                    progress.remove_job(job)
                    scheduler.record_outcome(job, failure)
    return scheduler.publish_results()


def estimate_runs(configs: Sequence[RunConfig]) -> list[RunEstimate]:
    """List the runs of `configs`, each with its remaining hours divided by the number of slots."""
    scheduler = Scheduler(configs)
    jobs, (slots, threads) = _deduplicate(chain(*scheduler.plans), ()), scheduler.allocate_slots(())
    if scheduler.config.force:
        jobs = _mark_for_replacement(jobs, _get_finish_times(jobs))
    return [
        *estimate_jobs(jobs, scheduler.devices[0], threads, len(slots)),
        *(
            RunEstimate(f"The runs from {config.init}", "missing", 0, None, "Waiting for that row.")
            for config, plan in zip(configs, scheduler.plans, strict=True)
            if not plan
        ),
    ]


class Scheduler:
    """Decides which jobs to train next, and collects their outcomes."""

    def __init__(self, configs: Sequence[RunConfig]) -> None:
        """Validate and plan every experiment, before any of them trains."""
        self.configs, self.config = configs, (config := configs[0])
        self.store = Store(config.out)
        self.trainer_options = TrainerOptions(config.fast_step, config.deadline, config.tensorboard)
        if config.tensorboard:
            require_tensorboard()
        if config.slurm:
            config.slurm.require_slurm()
        device_names = ["cpu"] if config.slurm else split_comma_list(config.device) or ["auto"]
        self.devices = [select_device(name) for name in device_names]
        self.plans: list[list[Job]] = [[] for _ in configs]
        self._plan_experiments()
        self.jobs, self.failures = list[Job](), dict[str, Failure]()
        self.force_markers: list[Path] = []

    def _plan_experiment(self, index: int) -> None:
        earlier_keys = {job.spec.key for job in chain(*self.plans[:index])}
        later_keys = {job.spec.key for job in chain(*self.plans[index:])} - earlier_keys
        run_order = RunOrder(earlier_keys, later_keys)
        self.plans[index] = plan_jobs(
            self.configs[index], self.store, self.devices, self.trainer_options, run_order
        )

    def _plan_experiments(self) -> None:
        """Plan each experiment, unless an earlier one has yet to train its `init`."""
        # Those with `init` come last, since they must know the runs of all others.
        for index, config in sorted(enumerate(self.configs), key=lambda item: bool(item[1].init)):
            try:
                self._plan_experiment(index)
            except RowNotFoundError:
                init_model = RowReference.parse(str(config.init).partition("@")[0]).model
                earlier_models = {
                    Path(RowReference.parse(job.label).model).name
                    for job in chain(*self.plans[:index])
                }
                if Path(init_model).name not in earlier_models:
                    raise

    def iter_missing_jobs(self) -> Iterator[tuple[list[Job], list[Job]]]:
        """Yield the jobs to train now, and those blocked by a search. Time each finished grid.

        The caller must train the jobs before it advances the iterator: with `--tune`, the
        trials' records decide which later seeds follow.
        """
        write_atomically(self.store.checkpoints_directory / ".gitignore", b"*\n")
        save_workspace_id(self.store.root)
        for paper in get_registry().papers.list_components():
            self.store.save_paper(paper)
        for grid in self._iter_grids():
            self.jobs += grid
            scheduled_keys: set[str] = set()
            while ready_jobs := _deduplicate(get_ready_jobs(grid), scheduled_keys):
                scheduled_keys |= {job.spec.key for job in ready_jobs}
                if missing_jobs := self._skip_finished(ready_jobs):
                    # Until these finish, no earlier code's score may be shown under their names.
                    save_requests(missing_jobs, self.store)
                    yield missing_jobs, get_blocked_jobs(grid)
            # A SLURM job times its model itself, on the device that it was allocated.
            if self.config.timing and not self.config.slurm:
                self._time_jobs(get_best_trial_jobs(grid))

    def _iter_grids(self) -> Iterator[list[Job]]:
        """Merge consecutive experiments into grids. One with `init` waits for those before it."""
        barriers = [index for index, config in enumerate(self.configs) if config.init and index]
        for start, stop in pairwise([0, *barriers, len(self.configs)]):
            if start and self.trainer_options.is_past_deadline:
                self.failures["Later experiments"] = TIME_LIMIT_FAILURE
                return
            if start:
                self._plan_experiment(start)
            earlier_keys = {job.spec.key for job in self.jobs}
            grid = _deduplicate(chain(*self.plans[start:stop]), earlier_keys)
            if self.config.force:
                # The marker is kept until the command ends, so that an interrupted --force resumes.
                grid_hash = hash_json(sorted(job.spec.key for job in grid))[:16]
                self.force_markers.append(self.store.checkpoints_directory / f"{grid_hash}.forced")
                grid = _mark_for_replacement(grid, _load_force_marker(self.force_markers[-1], grid))
            yield grid

    def _skip_finished(self, jobs: Sequence[Job]) -> list[Job]:
        """Return the jobs that have no record and cannot reuse an equivalent run's."""
        missing_jobs, index_records = [], cache(self._index_records_without_search)
        for job in jobs:
            record = job.read_record()
            if not self.config.force and not record:
                key = structs.replace(job.spec, search=None).key
                equivalent_run = index_records(job.spec.model.name).get(key)
                if (
                    equivalent_run
                    and equivalent_run.key != job.spec.key
                    and not has_other_frames(equivalent_run, job.data.fingerprint)
                ):
                    reuse_equivalent_run(job, equivalent_run)
                    record = job.read_record()
            if record:
                finalize_run(job, record)
            else:
                missing_jobs.append(job)
        if num_finished := len(jobs) - len(missing_jobs):
            log.info(
                f"Skipping {num_finished} of {len(jobs)} runs: already finished "
                "(--force repeats them)."
            )
        return missing_jobs

    def _index_records_without_search(self, model_name: str) -> dict[str, Record]:
        records = self.store.read_model_records(model_name)
        return {structs.replace(record.spec, search=None).key: record for record in records}

    def allocate_slots(self, jobs: Sequence[Job]) -> tuple[list[torch.device], int]:
        """Return a device for each concurrent run, and the number of CPU threads per run."""
        config, num_cores = self.config, torch.get_num_threads()
        if (
            config.jobs is config.threads is None
            and self.devices == [torch.device("cpu")]
            and 1 < num_cores <= _PAIRING_MAX_CORES
            and len(jobs) > 1
            and all(map(_can_pair, jobs))
        ):
            # Both runs keep all threads, so their results equal those of serial runs.
            return 2 * self.devices, num_cores
        # Independent of len(jobs), or a resumed grid would use another thread count.
        num_slots = config.jobs or len(self.devices)
        threads = config.threads or max(1, num_cores // num_slots)
        return list(islice(cycle(self.devices), num_slots)), threads

    def _time_jobs(self, jobs: Sequence[Job]) -> None:
        for job in jobs:
            if self.trainer_options.is_past_deadline:
                self.record_outcome(job, TIME_LIMIT_FAILURE)
            elif job.read_record():
                self.record_outcome(job, time_job(job, self.devices[0], self.config.threads))

    def record_outcome(self, job: Job, failure: Failure | None) -> None:
        if failure:
            self.failures[job.name] = failure
            if not failure.is_time_limit:
                log.error("%s failed: %s", job.name, failure.reason)

    def publish_results(self) -> RunSummary:
        """Write the leaderboard's pages, and return the rows of the scheduled jobs."""
        errors = {name: error for name, error in self.failures.items() if not error.is_time_limit}
        if timed_out := errors != self.failures:
            log.warning("Stopped at the time limit. The same command resumes from here.")
        for marker in () if timed_out else self.force_markers:
            marker.unlink(missing_ok=True)
        keys = {job.spec.key for job in self.jobs}
        stored = save_requests([job for job in self.jobs if job.read_record()], self.store)
        leaderboard = build_leaderboard(stored, run_keys=keys)
        if leaderboard.tables or any(request.key in keys for request in stored.requests):
            try:
                publish_leaderboard(self.store.root, self.config.figures and not timed_out)
                log.info("The leaderboard is in %s.", self.store.root / "README.md")
            except InputError as error:
                log.warning("The records are saved, but not the page. %s", error)
        return RunSummary(leaderboard, errors)


def _log_training_start(jobs: Sequence[Job], devices: Sequence[torch.device]) -> None:
    recipe = jobs[0].spec.recipe
    if devices[0].type == "cpu" and recipe.epochs > (recipe.stop_after or recipe.epochs):
        log.warning(
            f"The {recipe.name} recipe trains until {recipe.stop_after} epochs bring no gain, "
            "which takes many hours per model on a CPU. For a table in minutes, add: "
            "--recipe strong --per-cell 50"
        )
    log.info("Runs to train: %d, on %s.", len(jobs), ", ".join(map(str, devices)))


def _can_pair(job: Job) -> bool:
    """Check that `job` amortizes a worker's start-up, fits in memory twice, and is serializable."""
    return (
        len(job.split.training) * get_frame_bytes(job.data.iq) <= _PAIRING_MAX_BYTES
        and all(isinstance(component.request, str) for component in job.components)
        and estimate_remaining_frames(job) >= _PAIRING_MIN_FRAMES
    )


def _deduplicate(jobs: Iterable[Job], excluded_keys: Container[str]) -> list[Job]:
    return list({job.spec.key: job for job in jobs if job.spec.key not in excluded_keys}.values())


def _get_finish_times(jobs: Sequence[Job]) -> dict[str, datetime]:
    return {job.spec.key: record.finished for job in jobs if (record := job.read_record())}


def _load_force_marker(path: Path, jobs: Sequence[Job]) -> dict[str, datetime]:
    """Return the finish times of the records to replace, and write them to `path` if it is new."""
    if not path.exists():
        write_atomically(path, msgspec.json.encode(_get_finish_times(jobs)))
    return msgspec.json.decode(path.read_bytes(), type=dict[str, datetime])


def _mark_for_replacement(jobs: Sequence[Job], finish_times: dict[str, datetime]) -> list[Job]:
    return [replace(job, replaced_finish_time=finish_times.get(job.spec.key)) for job in jobs]
