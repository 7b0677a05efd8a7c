"""Runs jobs concurrently in worker processes, so that a crash affects only one run."""

import logging
import os
import pickle
import signal
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from queue import SimpleQueue
from typing import Any, cast

import torch
from loky.backend import get_context

from amcbench.runs.assembly import Report
from amcbench.runs.execute import TIME_LIMIT_FAILURE, Failure, Outcomes, execute_job
from amcbench.runs.job import Job
from amcbench.training.trainer import Progress
from amcbench.utils.errors import InputError
from amcbench.utils.logging import log


class _Worker:
    """A process that takes one job after another, so that it imports torch only once."""

    def __init__(self, device: torch.device, threads: int, is_oversubscribed: bool) -> None:
        environment = {"OMP_NUM_THREADS": str(threads)}
        if is_oversubscribed:
            environment["OMP_WAIT_POLICY"] = "passive"  # A spinning thread would waste a core.
        # Unlike multiprocessing's own, loky's processes do not run the user's script again.
        context = get_context("loky")
        self.device, (self.pipe, child_pipe) = device, context.Pipe()
        self.process = context.Process(
            target=_serve_jobs, args=(child_pipe, device, threads), env=environment
        )
        self.process.start()
        child_pipe.close()

    def send(self, serialized_job: bytes) -> None:
        with suppress(OSError):  # `receive` reports the worker's exit.
            self.pipe.send_bytes(serialized_job)

    def receive(self) -> Any:
        with suppress(EOFError, OSError):
            return self.pipe.recv()
        self.process.join()
        if self.process.exitcode >= 0:
            return Failure(f"The run's worker exited with status {self.process.exitcode}.")
        name = signal.Signals(-self.process.exitcode).name
        hint = " If it ran out of memory, lower --jobs." * (name == "SIGKILL")
        return Failure(f"The run's worker was ended by {name}.{hint}")

    def stop(self) -> None:
        self.pipe.close()
        self.process.terminate()
        self.process.join()


def train_in_workers(
    jobs: Sequence[Job],
    slots: Sequence[torch.device],
    threads: int,
    create_report: Callable[[Job], Report],
) -> Outcomes:
    """Yield each job as it ends. One job at a time runs in each slot."""
    is_oversubscribed = threads * len(slots) > torch.get_num_threads()
    pending_jobs, free_devices, idle_workers = list(jobs), list(slots), list[_Worker]()
    running: dict[Connection, tuple[_Worker, Job, Report]] = {}
    try:
        while pending_jobs or running:
            while pending_jobs and (idle_workers or free_devices):
                job = pending_jobs.pop(0)
                if job.trainer_options.is_past_deadline:
                    yield job, TIME_LIMIT_FAILURE
                    continue
                try:
                    serialized_job = job.serialize()
                except (TypeError, pickle.PicklingError) as error:
                    reason = f"The model cannot be sent to a worker ({error}). Leave out `jobs`."
                    yield job, Failure(reason)
                    continue
                worker = (
                    idle_workers.pop()
                    if idle_workers
                    else _Worker(free_devices.pop(0), threads, is_oversubscribed)
                )
                running[worker.pipe] = worker, job, create_report(job)
                worker.send(serialized_job)
            while idle_workers:
                idle_workers.pop().stop()
            for pipe in cast(list[Connection], wait(list(running)) if running else []):
                worker, job, report = running[pipe]
                match worker.receive():
                    case Progress() as progress:
                        report(progress)
                    case (level, text):
                        log.log(level, "%s", text)
                    case failure:
                        del running[pipe]
                        if failure:
                            # A CUDA error invalidates the process's context, so replace the
                            # worker after any failure.
                            worker.stop()
                            free_devices.append(worker.device)
                        else:
                            idle_workers.append(worker)
                        yield job, failure
    finally:
        for worker in [*idle_workers, *(worker for worker, *_ in running.values())]:
            worker.stop()


def _serve_jobs(parent: Connection, device: torch.device, threads: int) -> None:
    """Execute jobs in the worker, and send progress, log lines and outcomes to the parent."""
    job_queue = SimpleQueue[bytes]()

    class ForwardingHandler(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            parent.send((record.levelno, record.getMessage()))

    def receive_until_parent_exits() -> None:
        # Never on stdin: on Windows, SciPy cannot load while a thread reads from that.
        with suppress(EOFError, OSError):
            while True:
                job_queue.put(parent.recv_bytes())
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent handles Ctrl-C.
    os.dup2(2, 1)
    threading.Thread(target=receive_until_parent_exits, daemon=True).start()
    log.addHandler(ForwardingHandler())
    log.setLevel(logging.INFO)
    log.propagate = False
    while True:
        try:
            job = pickle.loads(job_queue.get()).to_job()
            parent.send(execute_job(job, device, threads, parent.send))
        except InputError as error:
            parent.send(Failure(str(error), is_input_error=True))
