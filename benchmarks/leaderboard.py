"""Times the tables and figures on the committed records and on 1,000 synthetic ones (Unix).

python -m benchmarks.leaderboard [--trials N] [--keep DIRECTORY]
"""

import argparse
import itertools
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from msgspec.structs import replace

from amcbench.data.subset import Setting
from tests.report.factory import make_record, make_timing, save_results

NUM_MODELS, NUM_SEEDS, NUM_EPOCHS = 195, 5, 100
RML10B_SIZED_OPTIONS = {
    "classes": tuple(f"class {number}" for number in range(10)),
    "snrs": tuple(range(-20, 20, 2)),
    "frames_per_cell": 600,
    "recipe": "paper",
}
COMMANDS = (
    "leaderboard --no-figures",
    "leaderboard --format json",
    "leaderboard --format html",
    "leaderboard {rows} --baseline {first} --format latex",
    "plot snr {rows} --to figure.pdf --force",
    "plot cost {rows} --to figure.pdf --force",
    "plot confusion --models {first} {table} --to figure.pdf --force",
)


def save_synthetic_runs(output_directory: Path) -> None:
    """Save one large table, and five of its models with train_fraction=0.1."""
    rows: list[tuple[int, Setting | None]] = [(model, None) for model in range(NUM_MODELS)]
    rows += [(model, Setting(train_fraction=0.1)) for model in range(5)]
    for (model, setting), seed in itertools.product(rows, range(NUM_SEEDS)):
        accuracy = 0.6 - (model + seed) / 5000
        record = make_record(
            f"m{model}", accuracy, seed=seed, setting=setting, **RML10B_SIZED_OPTIONS
        )
        record = replace(record, history=record.history[:1] * NUM_EPOCHS)
        save_results(output_directory, [record], [make_timing(record)])


def measure_cpu_seconds(output_directory: Path, arguments: str) -> float:
    """Return the CPU time of one command, including start-up and writing every page."""
    shutil.rmtree(output_directory / "pages", ignore_errors=True)
    command = [sys.executable, "-m", "amcbench", *arguments.split(), "--out", "."]
    before = os.times()
    result = subprocess.run(command, cwd=output_directory, capture_output=True, text=True)
    if result.returncode or "damaged" in result.stderr:
        sys.exit(result.stderr[:500])
    return sum(os.times()[2:4]) - sum(before[2:4])


def benchmark_commands(
    output_directory: Path, models: str, table: str, num_trials: int, *extra_commands: str
) -> None:
    rows, first_model = f"--models {models} {table}", models.split(",")[0]
    for command in *COMMANDS, *extra_commands:
        arguments = command.format(rows=rows, first=first_model, table=table)
        median = statistics.median(
            measure_cpu_seconds(output_directory, arguments) for _ in range(num_trials)
        )
        print(f"{median:6.2f} s  {arguments}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=3)
    parser.add_argument("--keep", type=Path, help="a directory that keeps the synthetic records")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        committed, synthetic = (
            Path(directory, "committed"),
            arguments.keep or Path(directory, "synthetic"),
        )
        shutil.copytree("leaderboard/results", committed / "results")
        benchmark_commands(
            committed,
            "sprint,tcn_gru,mcldnn,iqformer,tcgdnn",
            "--recipe short --per-cell 0",
            arguments.trials,
        )
        if not synthetic.exists():
            save_synthetic_runs(synthetic)
        benchmark_commands(
            synthetic,
            "m0,m1,m2,m3,m4",
            "",
            arguments.trials,
            "plot data {rows} --to figure.pdf --force",
        )


if __name__ == "__main__":
    main()
