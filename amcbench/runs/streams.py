"""Trains several runs on one GPU at once, as CUDA graphs on separate streams of this process.

This thread sets up, validates and scores one run at a time, while each backend's thread replays its
graph. A run that has no graph therefore trains to its end before the others continue.
"""

import gc
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ALL_COMPLETED, FIRST_COMPLETED, wait
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from weakref import WeakValueDictionary

import torch
from filelock import Timeout

from amcbench.device_lock import lock_device_shared
from amcbench.devices import configure_device
from amcbench.runs.assembly import LoaderCache, Report
from amcbench.runs.execute import (
    TIME_LIMIT_FAILURE,
    Failure,
    Outcomes,
    Run,
    create_failure,
    lock_run,
)
from amcbench.runs.job import Job
from amcbench.runs.workers import train_in_workers
from amcbench.training.backends.eager import EagerBackend
from amcbench.utils.logging import log

NUM_STREAMS = 6
_RETRY_ALONE = Failure("The run must train alone.")


@dataclass(eq=False)
class _Slot:
    job: Job
    stream: torch.cuda.Stream
    report: Report
    cleanup: ExitStack = field(default_factory=ExitStack)
    run: Run | None = None

    @property
    def backend(self) -> EagerBackend | None:
        return self.run.trainer.backend if self.run and self.run.trainer else None

    def advance(self, loaders: LoaderCache) -> bool:
        """Do the run's host work until its GPU has steps queued. Return whether it has finished."""
        with torch.cuda.stream(self.stream):
            if not self.run:
                # Waiting here could deadlock with a command that waits for one of our runs.
                self.cleanup.enter_context(lock_run(self.job, blocking=False))
                if self.job.read_record():
                    return True
                self.run = Run(self.job, self.stream.device, self.report, loaders, self.cleanup)
            trainer = self.run.trainer
            return (not trainer or trainer.fit(blocking=False)) and self.run.finish()

    def close(self) -> None:
        self.cleanup.close()
        with suppress(RuntimeError):
            self.stream.synchronize()
        self.run = None


class _StreamScheduler:
    def __init__(self, jobs: Sequence[Job], device: torch.device) -> None:
        self.pending, self.active, self.device = deque(jobs), deque[_Slot](), device
        self.free_streams = [torch.cuda.Stream(device) for _ in range(NUM_STREAMS)]
        self.loaders: LoaderCache = WeakValueDictionary()
        self.max_run_bytes = 0

    def get_free_bytes(self) -> int:
        return torch.cuda.mem_get_info(self.device)[0]

    def select_slot(self, get_report: Callable[[Job], Report]) -> _Slot:
        """Return a run that waits for the host, or else a new run if memory allows, or block."""
        while True:
            for slot in self.active:
                if not (slot.backend and slot.backend.is_busy):
                    self.active.remove(slot)
                    return slot
            has_memory = not self.active or self.get_free_bytes() > 2 * self.max_run_bytes
            if self.pending and self.free_streams and has_memory:
                job = self.pending.popleft()
                return _Slot(job, self.free_streams.pop(), get_report(job))
            self.wait_for_launches(FIRST_COMPLETED)

    def wait_for_launches(self, return_when: str = ALL_COMPLETED) -> None:
        launches = (slot.backend.launch for slot in self.active if slot.backend)
        wait(list(filter(None, launches)), return_when=return_when)

    def advance(self, slot: _Slot) -> Failure | None:
        """Advance `slot`, which stays in `active` unless it has finished or failed."""
        self.active.append(slot)
        failure = None
        try:
            if not slot.run and slot.job.trainer_options.is_past_deadline:
                failure = TIME_LIMIT_FAILURE
            else:
                free_bytes = self.get_free_bytes()
                if not slot.advance(self.loaders):
                    self.max_run_bytes = max(self.max_run_bytes, free_bytes - self.get_free_bytes())
                    return None
        except (Exception, SystemExit) as error:
            is_shared_cause = (
                isinstance(error, torch.OutOfMemoryError | Timeout) or not self.is_usable()
            )
            failure = _RETRY_ALONE if is_shared_cause else create_failure(slot.job, error)
        self.active.pop().close()
        self.free_streams.append(slot.stream)
        gc.collect()
        with suppress(RuntimeError):
            torch.cuda.empty_cache()
        return failure

    def is_usable(self) -> bool:
        """Check the CUDA context: an error in any kernel invalidates it for the whole process."""
        with suppress(RuntimeError):
            torch.cuda.synchronize(self.device)
            return True
        return False


def train_on_streams(
    jobs: Sequence[Job],
    devices: Sequence[torch.device],
    threads: int,
    create_report: Callable[[Job], Report],
) -> Outcomes:
    """Yield each job as it ends. Those that cannot share the GPU resume alone, in a new process."""
    (device,) = devices
    reports: dict[str, Report] = {}

    def get_report(job: Job) -> Report:
        return reports.get(job.spec.key) or reports.setdefault(job.spec.key, create_report(job))

    deferred_jobs = []
    scheduler = _StreamScheduler(jobs, device)
    with (
        configure_device(device, threads),
        lock_device_shared(device, scheduler.wait_for_launches) as yield_device,
    ):
        try:
            while scheduler.pending or scheduler.active:
                slot = scheduler.select_slot(get_report)
                if (failure := scheduler.advance(slot)) is _RETRY_ALONE:
                    deferred_jobs.append(slot.job)
                    if not scheduler.is_usable():
                        break
                elif slot not in scheduler.active:
                    yield slot.job, failure
                yield_device()
        finally:
            for slot in scheduler.active:
                slot.close()
    deferred_jobs += [*(slot.job for slot in scheduler.active), *scheduler.pending]
    if deferred_jobs:
        log.warning("Runs that could not share the GPU, and resume alone: %d.", len(deferred_jobs))
        yield from train_in_workers(deferred_jobs, devices, threads, get_report)
