"""Runs a grid as a SLURM job array, through submitit."""

import pickle
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from amcbench.devices import select_device
from amcbench.runs.config import Cluster, RunConfig
from amcbench.runs.execute import Failure, Outcomes, execute_job, time_job
from amcbench.runs.job import Job, SerializedJob
from amcbench.runs.progress import show_progress
from amcbench.utils.errors import InputError, format_error
from amcbench.utils.logging import configure_logging, log

_DEFAULT_THREADS = 2
_POLL_SECONDS = 5
_MAX_REQUEUES = 50
_SIGNAL_DELAY_SECONDS = 20


def train_on_cluster(jobs: Sequence[Job], cluster: Cluster, config: RunConfig) -> Outcomes:
    """Submit `jobs`, which must not be empty, wait for all of them, and yield their outcomes."""
    import submitit

    threads = config.threads or _DEFAULT_THREADS
    log_directory = jobs[0].store.checkpoints_directory / "slurm"
    executor = submitit.SlurmExecutor(log_directory, max_num_timeout=_MAX_REQUEUES)
    executor.update_parameters(
        job_name="amcbench",
        partition=cluster.partition,
        gres=f"gpu:{cluster.gpus}" if cluster.gpus else None,
        time=cluster.minutes,
        mem=f"{cluster.memory_gb}G",
        cpus_per_task=threads,
        array_parallelism=config.jobs or len(jobs),
        signal_delay_s=_SIGNAL_DELAY_SECONDS,
        stderr_to_stdout=True,
        additional_parameters={"requeue": True},
    )
    task = _SlurmTask(list(sys.path), "cuda" if cluster.gpus else "cpu", threads, config.timing)
    try:
        submitted = executor.map_array(task, [job.serialize() for job in jobs])
    except submitit.core.utils.FailedJobError as error:
        raise InputError(f"SLURM refused the jobs: {' '.join(str(error).split())}") from error
    array_id = submitted[0].job_id.partition("_")[0]
    log.info(
        "Submitted %d runs as SLURM job %s, with logs in %s. They continue if this command stops.",
        len(jobs),
        array_id,
        log_directory,
    )
    while _is_queued(array_id):
        time.sleep(_POLL_SECONDS)
    for job, slurm_job in zip(jobs, submitted, strict=True):
        yield job, _read_outcome(slurm_job)


@dataclass(frozen=True)
class _SlurmTask:
    import_path: list[str]
    device: str
    threads: int
    measure_timing: bool

    def __call__(self, payload: bytes) -> Failure | None:
        with _propagate_requeue_exit():
            sys.path = self.import_path
            configure_logging()
            serialized: SerializedJob = pickle.loads(payload)
            try:
                job, device = serialized.to_job(), select_device(self.device)
            except InputError as error:
                return Failure(str(error), is_input_error=True)
            with show_progress() as progress:
                failure = execute_job(job, device, self.threads, progress.add_job(job))
            # Time the model now, while the device is allocated exclusively to this job.
            return failure or (time_job(job, device, self.threads) if self.measure_timing else None)

    def checkpoint(self, payload: bytes) -> Any:
        """Return the same task for submitit to requeue on pre-emption or timeout. It resumes."""
        from submitit.helpers import DelayedSubmission

        return DelayedSubmission(self, payload)


class _Requeued(BaseException):
    pass


@contextmanager
def _propagate_requeue_exit() -> Iterator[None]:
    """Let the `SystemExit` that submitit's signal handler raises after a requeue propagate.

    Otherwise the run's error handler would catch it as the model's, and report a failure.
    """

    def handle_signal(signal_number: int, frame: Any) -> None:
        try:
            handlers[signal_number](signal_number, frame)
        except SystemExit as exit_error:
            raise _Requeued(exit_error.code) from None

    installed = {int(sig): signal.getsignal(sig) for sig in (signal.SIGUSR1, signal.SIGUSR2)}
    handlers = {
        signal_number: handler for signal_number, handler in installed.items() if callable(handler)
    }
    for signal_number in handlers:
        signal.signal(signal_number, handle_signal)
    try:
        yield
    except _Requeued as requeued:
        sys.exit(*requeued.args)
    finally:
        for signal_number, handler in handlers.items():
            signal.signal(signal_number, handler)


def _is_queued(array_id: str) -> bool:
    # Query squeue, because submitit's wait never returns on a cluster without accounting.
    result = subprocess.run(
        ["squeue", "--noheader", "--format=%i", "--jobs", array_id], capture_output=True, text=True
    )
    is_controller_busy = result.returncode != 0 and "Invalid job id" not in result.stderr
    return bool(result.stdout.strip()) or is_controller_busy


def _read_outcome(slurm_job: Any) -> Failure | None:
    hint = f"See {slurm_job.paths.stdout}; the same command resumes it."
    if not slurm_job.paths.result_pickle.exists():
        return Failure(f"SLURM job {slurm_job.job_id} was cancelled or killed. {hint}")
    try:
        return slurm_job.result()
    except RuntimeError as error:
        return Failure(f"{format_error(error)[:200]} {hint}")
