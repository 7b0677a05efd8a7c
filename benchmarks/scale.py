"""Measures start-up time, and time and memory on noise at 1 and 0.1 times RadioML2016.10b's size.

python -m benchmarks.scale
"""

import multiprocessing
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.commands import measure_command, measure_data, measure_epoch

NUM_CLASSES, SNRS = 10, range(-20, 20, 2)
FIRST_BATCH_SCRIPT = """
import os
from amcbench.cli import main
from amcbench.training.backends.eager import EagerBackend
train_steps = EagerBackend.train_steps
EagerBackend.train_steps = lambda *arguments: (train_steps(*arguments), os._exit(0))
main()
"""


def write_noise(path: Path, num_frames: int) -> None:
    cells = np.arange(num_frames) % (NUM_CLASSES * len(SNRS))
    iq = np.random.default_rng(0).standard_normal((num_frames, 2, 128), np.float32)
    np.savez(path, iq=iq, labels=cells // len(SNRS), snr=np.array(SNRS)[cells % len(SNRS)])


def measure_first_batch(directory: Path, model: str, dataset: object, recipe: str) -> None:
    arguments = ["run", "--models", model, "--dataset", dataset, "--recipe", recipe]
    title = f"to the end of the first batch, {model}, {recipe}"
    measure_command(
        title, directory, *arguments, "--out", directory / "out", program=("-c", FIRST_BATCH_SCRIPT)
    )


def measure_experiments(directory: Path, path: Path) -> None:
    """Measure commands that reuse the `cumulants` run of `measure_epoch`."""
    output_directory = directory / f"{path.stem}-out"
    arguments = [
        "run",
        "--dataset",
        path,
        "--out",
        output_directory,
        "--recipe",
        "short",
        "--no-timing",
        "--no-figures",
    ]
    measure_command(
        "run --dry-run", directory, *arguments, "--models", "tcn_gru,mcldnn", "--dry-run"
    )
    measure_command(
        "run --init --epochs 0", directory, *arguments, "--init", "cumulants", "--epochs", 0
    )
    for call in "load('cumulants', OUT)", "outputs('cumulants', DATA, out=OUT)", "split(DATA)":
        script = f"import sys; from amcbench import api; OUT, DATA = sys.argv[1:]; api.{call}"
        measure_command(f"api.{call}", directory, output_directory, path, program=("-c", script))
    measure_command(
        "remove", directory, "remove", "cumulants+init", "--out", output_directory, "--yes"
    )


def main() -> None:
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        measure_command("amcbench --help", directory, "--help")
        measure_command("generating and caching synth10a", directory, "data")
        for model in "tcn_gru", "mcldnn":
            measure_first_batch(directory, model, "synth10a", "short")
        for num_frames in 120_000, 1_200_000:
            path = directory / f"noise-{num_frames}.npz"
            # A child's peak memory starts from its parent's, so this process must stay small.
            with multiprocessing.Pool(1) as writer:
                writer.apply(write_noise, (path, num_frames))
            measure_data(directory, path)
            measure_epoch("cumulants", directory, path, "cumulants")
            measure_first_batch(directory, "mcldnn", path, "paper")
            measure_experiments(directory, path)


if __name__ == "__main__":
    main()
