"""Writes training curves for TensorBoard."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from itertools import product

from amcbench.runs.assembly import Report, get_checkpoint_path
from amcbench.runs.job import Job
from amcbench.training.checkpoint import read_history
from amcbench.training.trainer import Progress
from amcbench.utils.errors import InputError
from amcbench.utils.files import slugify


def require_tensorboard() -> None:
    if not find_spec("tensorboard"):
        raise InputError("--tensorboard needs its extra: pip install 'amcbench[tensorboard]'.")


@contextmanager
def write_curves(job: Job, report: Report) -> Iterator[Report]:
    """Yield a callback that calls `report`, and logs each finished epoch."""
    from torch.utils.tensorboard import SummaryWriter

    def report_and_write(progress: Progress) -> None:
        report(progress)
        if epoch := progress.finished:
            for split, metric in product(("training", "validation"), ("loss", "accuracy")):
                value = getattr(epoch, f"{split}_{metric}")
                writer.add_scalar(
                    f"{metric}/{split}", math.nan if value is None else value, progress.epoch
                )
            writer.add_scalar("learning_rate", epoch.learning_rate, progress.epoch)
            writer.flush()

    directory = (
        job.store.checkpoints_directory / "tensorboard" / f"{slugify(job.name)}-{job.spec.key}"
    )
    next_epoch = len(read_history(get_checkpoint_path(job))) + 1
    with SummaryWriter(str(directory), purge_step=next_epoch) as writer:
        yield report_and_write
