"""Seconds per epoch, validation included, of amcbench and of other trainers, as a Markdown table.

python -m benchmarks.training --models tcn_gru,mcldnn --command
python -m benchmarks.training --models all --peers plain --batches 16 --length 1024 --jobs 6
"""

import gc
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from itertools import batched, product
from pathlib import Path
from typing import Any

import click
import numpy as np

from benchmarks import trainers
from benchmarks.trainers import Task

TRAINERS: dict[str, Callable[[Task], Any]] = {
    "amcbench": trainers.train_with_amcbench,
    "plain": trainers.train_with_plain_script,
    "tuned": trainers.train_with_tuned_script,
    "compiled": trainers.train_with_compiled_script,
    "keras": trainers.train_with_keras,
}


def measure_seconds(function: Callable[[], object]) -> float:
    start_time = time.perf_counter()
    function()
    return time.perf_counter() - start_time


def time_epoch(trainer: str, task: Task, num_trials: int, barrier: Any, lock: Any) -> float:
    """Return the median epoch after a warm-up epoch. Other workers are idle while it is timed."""
    try:
        with ExitStack() as cleanup:
            try:
                run_epoch = cleanup.enter_context(TRAINERS[trainer](task))
                run_epoch()
            finally:
                barrier.wait()
            with lock:
                return statistics.median(measure_seconds(run_epoch) for _ in range(num_trials))
    except Exception as error:
        click.echo(f"{task.model} failed with {trainer}: {error!r:.200}", err=True)
        return np.nan
    finally:
        if trainer != "keras":
            import torch

            gc.collect()  # An unfinished trainer is in a reference cycle with its graphs.
            torch.cuda.empty_cache()


def time_epochs(
    cases: Sequence[tuple[Task, str]], num_trials: int, num_jobs: int
) -> Iterator[float]:
    """Time each case. `num_jobs` of them warm up at once, in processes of their own."""
    context = multiprocessing.get_context("spawn")
    # TensorFlow and torch do not share a process.
    max_tasks = 1 if any(trainer == "keras" for _, trainer in cases) else None
    with (
        context.Manager() as manager,
        ProcessPoolExecutor(num_jobs, context, max_tasks_per_child=max_tasks) as pool,
    ):
        for group in batched(cases, num_jobs):
            barrier, lock = manager.Barrier(len(group)), manager.Lock()
            futures = [
                pool.submit(time_epoch, trainer, task, num_trials, barrier, lock)
                for task, trainer in group
            ]
            yield from [future.result() for future in futures]


def time_command(tasks: Sequence[Task], num_epochs: int) -> float:
    """Return the time that one more epoch of every model adds to `amcbench run`."""
    from amcbench import api

    task = tasks[0]
    with tempfile.TemporaryDirectory() as directory:
        os.environ["AMCBENCH_CACHE"] = str(Path(directory, "cache"))
        dataset = Path(directory, "noise.npz")
        frames, labels = task.generate_data(num_eighths=10)
        np.savez(dataset, iq=frames, labels=labels)

        def time_run(epochs: int) -> float:
            options: dict[str, Any] = {"recipe": task.recipe, "precision": task.precision}
            options |= {"device": task.device, "out": tempfile.mkdtemp(dir=directory)}
            options |= {"epochs": epochs, "timing": False, "figures": False}
            return measure_seconds(lambda: api.run([t.model for t in tasks], dataset, **options))

        time_run(1)  # Fills the cache and loads the kernels.
        return (time_run(1 + num_epochs) - time_run(1)) / num_epochs


def format_row(name: str, seconds: Sequence[float]) -> str:
    ratios = (f"{peer / seconds[0]:.2f}" for peer in seconds[1:])
    return f"| {' | '.join([name, *(f'{value:.3f}' for value in seconds), *ratios])} |"


@click.command()
@click.option("--models", default="tcn_gru,mcldnn", show_default=True)
@click.option("--peers", help="Of plain, tuned, compiled and keras.  [default: by the device]")
@click.option("--recipe", "recipe_name", default="paper", show_default=True)
@click.option("--precision", type=click.Choice(["float32", "tf32", "bfloat16"]))
@click.option("--device", "device_name", default="auto", show_default=True)
@click.option("--threads", type=click.IntRange(1), help="[default: torch's]")
@click.option("--batches", type=click.IntRange(8), help="Per epoch.  [default: 8; on a GPU, 440]")
@click.option("--length", type=click.IntRange(1), default=128, help="Samples per frame.")
@click.option("--trials", type=click.IntRange(1), default=3, help="Timed epochs.")
@click.option("--jobs", type=click.IntRange(1), default=1, help="Trainers that warm up at once.")
@click.option("--command", is_flag=True, help="Also time `amcbench run` with all the models.")
def main(
    models: str,
    peers: str | None,
    recipe_name: str,
    precision: Any,
    device_name: str,
    threads: int | None,
    batches: int | None,
    length: int,
    trials: int,
    jobs: int,
    command: bool,
) -> None:
    import torch

    from amcbench.devices import get_default_precision, get_hardware, select_device
    from amcbench.models.resolve import resolve_models
    from amcbench.training.recipes import resolve_recipe

    device, recipe = select_device(device_name), resolve_recipe(recipe_name)
    is_gpu, threads = device.type == "cuda", threads or torch.get_num_threads()
    torch.set_num_threads(threads)
    os.environ["OMP_NUM_THREADS"] = str(threads)
    peer_names = (peers or ("plain,tuned,compiled" if is_gpu else "plain")).split(",")
    precision = precision or get_default_precision(device, recipe.precision)
    sizes = recipe.batch_size, batches or (440 if is_gpu else 8), length
    tasks = [
        Task(model.label, recipe_name, precision, *sizes, str(device), threads)
        for model in resolve_models(models, ())
    ]
    names = ["amcbench", *peer_names]
    headings = ["model", *(f"{name}, s" for name in names), *(f"× {name}" for name in peer_names)]
    click.echo(
        f"{get_hardware(device).label}, torch {torch.__version__}, {recipe_name} in {precision}, "
        f"{tasks[0].num_training:,} training frames of {length} samples.\n\n"
        f"| {' | '.join(headings)} |\n|---|{'--:|' * (len(headings) - 1)}"
    )
    results = time_epochs(list(product(tasks, names)), trials, jobs)
    totals = np.zeros(len(names))
    for task, seconds in zip(tasks, batched(results, len(names)), strict=True):
        click.echo(format_row(task.model, seconds))
        totals += seconds
    if command:
        click.echo(format_row("one command", [time_command(tasks, 4 * trials), *totals[1:]]))


if __name__ == "__main__":
    main()
