"""Progress on stderr: a line for each epoch, under live bars on a terminal."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from statistics import fmean

from rich.console import Console
from rich.progress import BarColumn, TaskID, TextColumn
from rich.progress import Progress as ProgressBars
from rich.table import Column

from amcbench.runs.assembly import Report
from amcbench.runs.estimate import count_epoch_frames, estimate_remaining_frames, get_speed_key
from amcbench.runs.job import Job
from amcbench.training.trainer import Progress
from amcbench.utils.logging import log

_LOG_INTERVAL_SECONDS = 60


class ProgressDisplay:
    def __init__(self, bars: ProgressBars, jobs: Sequence[Job], num_slots: int) -> None:
        """Track the pending `jobs`, of which `num_slots` run concurrently."""
        self.bars, self.num_slots = bars, num_slots
        self.tasks: dict[str, TaskID] = {}
        self.pending = {
            job.spec.key: (get_speed_key(job), estimate_remaining_frames(job)) for job in jobs
        }
        self.remaining_seconds: dict[str, float] = {}
        """Of each running job, by run key."""
        self.seconds_per_frame: dict[str, float] = {}
        """By speed key, which jobs with equal throughput have in common."""

    def _format_total_eta(self) -> str:
        """Estimate the time for all jobs, assuming the mean speed where none is measured yet."""
        remaining = self.remaining_seconds.values()
        if len(self.pending) + len(remaining) < 2:
            return ""
        mean_seconds = fmean(self.seconds_per_frame.values())
        pending_seconds = sum(
            num_frames * self.seconds_per_frame.get(speed_key, mean_seconds)
            for speed_key, num_frames in self.pending.values()
        )
        seconds = max((pending_seconds + sum(remaining)) / self.num_slots, *remaining)
        return f", about {timedelta(seconds=round(seconds))} for all runs"

    def add_job(self, job: Job) -> Report:
        """Add a progress bar for `job`, and return the callback that updates it."""
        title, speed_key = f"{job.label} #{job.spec.seed}", get_speed_key(job)
        self.pending.pop(job.spec.key, None)
        task = self.tasks[job.spec.key] = self.bars.add_task(title, total=None, status="starting")
        first_update: tuple[float, float] | None = None
        last_log_time, metrics = time.monotonic(), ""

        def report_progress(progress: Progress) -> None:
            nonlocal first_update, last_log_time, metrics
            now, epochs_done = time.monotonic(), progress.epoch - 1 + progress.fraction
            start_time, start_epoch = first_update = first_update or (now, epochs_done)
            if progress.loss is not None:
                metrics = f" loss {progress.loss:.3f}"
                metrics += "" if progress.accuracy is None else f" acc {progress.accuracy:.1%}"
            suffix = "+" if progress.is_open_ended else ""
            status = f"epoch {progress.epoch}/{progress.last_epoch}{suffix}{metrics}"
            if epochs_done > start_epoch:
                epoch_seconds = (now - start_time) / (epochs_done - start_epoch)
                eta = epoch_seconds * (progress.last_epoch - epochs_done)
                self.remaining_seconds[job.spec.key] = eta
                self.seconds_per_frame[speed_key] = epoch_seconds / count_epoch_frames(job)
                status += f" {timedelta(seconds=round(eta))}{suffix} left{self._format_total_eta()}"
            self.bars.update(task, completed=epochs_done, total=progress.last_epoch, status=status)
            if (epoch := progress.finished) and epoch.validation_accuracy is not None:
                loss = (
                    "not finite"
                    if epoch.validation_loss is None
                    else f"{epoch.validation_loss:.3f}"
                )
                status += f"; validation loss {loss} acc {epoch.validation_accuracy:.1%}"
            if epoch or (self.bars.disable and now - last_log_time > _LOG_INTERVAL_SECONDS):
                log.info("%s: %s", job.name, status)
                last_log_time = now

        return report_progress

    def remove_job(self, job: Job) -> None:
        self.remaining_seconds.pop(job.spec.key, None)
        if job.spec.key in self.tasks:
            self.bars.remove_task(self.tasks.pop(job.spec.key))


@contextmanager
def show_progress(jobs: Sequence[Job] = (), num_slots: int = 1) -> Iterator[ProgressDisplay]:
    console = Console(stderr=True)
    bars = ProgressBars(
        TextColumn("{task.description}", markup=False, table_column=Column(max_width=30)),
        BarColumn(bar_width=None),
        TextColumn("{task.fields[status]}", markup=False),
        console=console,
        disable=not console.is_interactive,
        transient=True,
        expand=True,
        refresh_per_second=4,
        redirect_stdout=False,
    )
    with bars:
        yield ProgressDisplay(bars, jobs, num_slots)
