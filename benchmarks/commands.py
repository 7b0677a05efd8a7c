"""Runs amcbench as a user would, and prints its wall time and peak memory (Linux)."""

import os
import subprocess
import sys
import time
from pathlib import Path

from amcbench.records.store import Store


def measure_command(
    title: str, directory: Path, *arguments: object, program: tuple[str, str] = ("-m", "amcbench")
) -> None:
    command = [sys.executable, *program, *map(str, arguments)]
    environment = os.environ | {"AMCBENCH_CACHE": str(directory / "cache"), "AMCBENCH_OFFLINE": "1"}
    start = time.perf_counter()
    with subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{title} failed")
    seconds, mebibytes = time.perf_counter() - start, usage.ru_maxrss / 1024
    cpu_seconds = usage.ru_utime + usage.ru_stime
    print(
        f"{title}: {seconds:.2f} s ({cpu_seconds:.1f} s of CPU), peak {mebibytes:,.0f} MiB",
        flush=True,
    )


def measure_data(directory: Path, path: Path) -> None:
    print(f"{path.name}: {path.stat().st_size / 1e6:,.0f} MB")
    for attempt in "first", "second":
        measure_command(f"amcbench data, {attempt} time", directory, "data", "--dataset", path)


def measure_epoch(title: str, directory: Path, path: Path, model: str) -> None:
    output_directory = directory / f"{path.stem}-out"
    arguments = ["run", "--dataset", path, "--models", model, "--out", output_directory]
    arguments += ["--recipe", "short", "--epochs", 1, "--no-timing", "--no-figures"]
    measure_command(f"amcbench run, {title}", directory, *arguments)
    (record,) = Store(output_directory).read_results().records
    num_frames, seconds = record.data.sizes[0], record.history[0].seconds
    print(f"  one epoch of {num_frames:,} frames: {num_frames / seconds:,.0f} frames a second")
