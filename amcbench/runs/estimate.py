"""Estimates the remaining work of a grid, and its duration on this device."""

import statistics
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import torch

from amcbench.data.dataset import sample_evenly
from amcbench.data.loader import create_loader
from amcbench.devices import configure_device, synchronize
from amcbench.records.record import Epoch
from amcbench.runs.assembly import build_objective, get_checkpoint_path
from amcbench.runs.job import Job
from amcbench.runs.plan import get_blocked_jobs, get_ready_jobs
from amcbench.training.backends import select_backend
from amcbench.training.checkpoint import read_history
from amcbench.training.recipes import get_last_epoch
from amcbench.utils.errors import format_error
from amcbench.utils.files import hash_json

_MAX_STEPS, _MAX_SECONDS = 20, 0.3
_FORWARD_COST = 1 / 3  # The cost of a forward pass, relative to a training step.


@dataclass(frozen=True)
class RunEstimate:
    run: str
    state: Literal["finished", "half done", "missing"]
    epochs_done: int
    hours_left: float | None
    """None where it cannot be estimated yet."""
    note: str = ""


def count_epoch_frames(job: Job) -> float:
    """Count the frames of one epoch, with each validation frame weighted by its cost."""
    return len(job.split.training) + _FORWARD_COST * len(job.split.validation)


def estimate_remaining_frames(job: Job, history: Sequence[Epoch] = ()) -> float:
    recipe = job.spec.recipe
    # Under early stopping, published runs reach their best epoch after about `stop_after` epochs.
    expected_epochs = max(
        get_last_epoch(recipe, history), min(recipe.epochs, 2 * (recipe.stop_after or 0))
    )
    return (expected_epochs - len(history)) * count_epoch_frames(job)


def get_speed_key(job: Job) -> str:
    """Return a key that jobs with the same time per frame have in common."""
    spec, recipe = job.spec, job.spec.recipe
    step = recipe.batch_size, recipe.optimiser, recipe.augmentations, recipe.precision
    return hash_json([spec.model, spec.preprocessors, spec.methods, job.data.frame_length, step])


def estimate_jobs(
    jobs: Sequence[Job], device: torch.device, threads: int, num_slots: int
) -> Iterator[RunEstimate]:
    """Time a few steps for each speed key. Nothing is written."""
    speeds: dict[str, float | str] = {}
    blocked_keys = {job.spec.key for job in get_blocked_jobs(jobs)}
    for job in [*get_ready_jobs(jobs), *(job for job in jobs if job.spec.key in blocked_keys)]:
        is_ready = job.spec.key not in blocked_keys
        if is_ready and (record := job.read_record()):
            yield RunEstimate(job.name, "finished", len(record.history), 0.0)
            continue
        can_resume = is_ready and get_checkpoint_path(job).exists()
        history = read_history(get_checkpoint_path(job)) if can_resume else []
        if get_speed_key(job) not in speeds:
            speeds[get_speed_key(job)] = _measure_seconds_per_frame(job, device, threads)
        speed = speeds[get_speed_key(job)]
        name = job.name if is_ready else job.format_name("the best trial")
        hours = (
            None
            if isinstance(speed, str)
            else speed * estimate_remaining_frames(job, history) / 3600 / num_slots
        )
        note = f"The run would fail: {speed}" if isinstance(speed, str) else ""
        yield RunEstimate(name, "half done" if can_resume else "missing", len(history), hours, note)


def _measure_seconds_per_frame(job: Job, device: torch.device, threads: int | None) -> float | str:
    """Return the time per frame, or the error with which the run would fail."""
    batch_size = job.spec.recipe.batch_size
    try:
        with configure_device(device, threads):
            objective = build_objective(job, job.build_pipeline(), 0, device)[0].train()
            loader = create_loader(job.data, sample_evenly(job.split.training, batch_size), device)
            batch = next(loader.iter_shuffled(batch_size, 0))
            frames, labels = loader.get_example_batch(batch_size)
            backend = select_backend(
                objective, job.spec.recipe, (frames, labels), (), job.trainer_options.fast_step
            )
            # The first step allocates memory, and on a GPU the second captures a graph.
            num_warmup = 1 + frames.is_cuda
            seconds: list[float] = []
            while len(seconds) < _MAX_STEPS and sum(seconds[num_warmup:]) < _MAX_SECONDS:
                start_time = time.perf_counter()
                backend.train_steps(batch, [0.0])
                backend.wait()
                synchronize(device)
                seconds.append(time.perf_counter() - start_time)
    except (Exception, SystemExit) as error:
        return format_error(error)
    return statistics.median(seconds[num_warmup:]) / len(labels)
