"""`run`, and the commands that inspect models and datasets, or remove a row."""

from collections import Counter
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from amcbench import api
from amcbench.api.training import run_checks, run_profiling
from amcbench.cli import options
from amcbench.cli.options import POSITIVE_INT, command, drop_none
from amcbench.runs.config import (
    DEFAULT_DATASET,
    DEFAULT_MODELS,
    Cluster,
    RunConfig,
    load_run_configs,
)
from amcbench.utils.errors import InputError
from amcbench.utils.logging import format_count, sanitize_text

if TYPE_CHECKING:
    from amcbench.runs.estimate import RunEstimate


@command(RunConfig)
@click.option("--models", help=f"{options.MODELS_HELP}  [default: {DEFAULT_MODELS}]")
@click.option("--config", type=options.FILE_PATH, help="A TOML file of experiments to run.")
@click.option("--paper", help="Run a paper's models and sweeps, on its datasets unless told one.")
@click.option("--dataset", help=f"{options.DATASET_HELP}  [default: {DEFAULT_DATASET}]")
@options.data
@options.preprocess
@click.option("--method", help="Augmentations or losses, a row each: names or file.py:function.")
@click.option("--recipe", help="paper, short or strong, with any changes: short:lr=1e-3:batch=64.")
@click.option("--epochs", type=click.IntRange(0), help="Replace the recipe's epoch budget.")
@click.option("--tune", multiple=True, help="Recipe or method values to try: lr=1e-3,3e-3.")
@click.option("--init", metavar="ROW|FILE", help="Start from these weights.")
@click.option("--freeze", is_flag=True, help="With --init, train only the last layer.")
@click.option("--seeds", type=str, metavar="N", help="Train seeds 0 to N-1, or a list: 1,5,42.")
@options.split
@click.option("--train-fraction", help="Train on these fractions of the training frames: 0.01,0.1.")
@click.option("--train-snr", metavar="LOW:HIGH", help="Train and validate on these SNRs only.")
@click.option("--classes", help="Keep only these classes.")
@click.option("--length", help="Keep only the first samples of each frame: 32,64.")
@options.out
@click.option("--force", is_flag=True, help="Train finished runs again and replace them.")
@click.option("--dry-run", is_flag=True, help="List the runs and estimate the hours left.")
@click.option("--time-limit", type=float, metavar="MINUTES", help="Save and stop after this long.")
@click.option("--device", help="cpu, mps, or cuda:0,cuda:1.")
@click.option(
    "--precision",
    type=click.Choice(["auto", "float32", "tf32", "bfloat16"]),
    help="Of training; scores and times are always float32.",
)
@click.option("--fast-step/--no-fast-step", help="Without it, train in plain float32 PyTorch.")
@click.option(
    "--jobs", type=POSITIVE_INT, help="Train this many runs at once, each in its own process."
)
@click.option("--threads", type=POSITIVE_INT, help="CPU threads per run.  [default: cores / jobs]")
@click.option("--timing/--no-timing", help="Measure prediction times afterwards.")
@click.option("--figures/--no-figures", help="Draw the page's figures afterwards.")
@click.option("--tensorboard", is_flag=True, help="Write curves to OUT/checkpoints/tensorboard.")
@click.option("--slurm", is_flag=True, help="Submit the runs as a SLURM job array, and wait.")
@click.option("--partition", help="SLURM partition.")
@click.option("--gpus", type=click.IntRange(0), help=f"GPUs per job.  [default: {Cluster.gpus}]")
@click.option(
    "--time", "minutes", type=POSITIVE_INT, help=f"Minutes.  [default: {Cluster.minutes}]"
)
@click.option(
    "--memory", "memory_gb", type=POSITIVE_INT, help=f"GB.  [default: {Cluster.memory_gb}]"
)
def run(slurm: bool, **arguments: Any) -> None:
    """Train, score and time models, and update the leaderboard.

    Finished runs are skipped, and interrupted ones resume.
    """
    names = [field.name for field in fields(Cluster)]
    resources = drop_none({name: arguments.pop(name) for name in names})
    if resources and not slurm:
        raise InputError("--partition, --gpus, --time and --memory are for SLURM. Add --slurm.")
    # Pass only the options on the command line, because they override --config.
    get_source = click.get_current_context().get_parameter_source
    overrides = {k: v for k, v in arguments.items() if get_source(k) is ParameterSource.COMMANDLINE}
    with load_run_configs(slurm=Cluster(**resources) if slurm else None, **overrides) as configs:
        from amcbench.report.terminal import print_leaderboard
        from amcbench.runs.scheduler import estimate_runs, run_experiments

        if configs[0].dry_run:
            _print_estimates(estimate_runs(configs))
            return
        summary = run_experiments(configs)
    print_leaderboard(summary.leaderboard)
    if failures := summary.failures:
        click.echo(f"Failed: {'; '.join(failures)}.", err=True)
        raise SystemExit(2 if all(failure.is_input_error for failure in failures.values()) else 1)


def _print_estimates(estimates: list["RunEstimate"]) -> None:
    for estimate in estimates:
        eta = _format_duration(estimate.hours_left) if estimate.hours_left else ""
        done = f" ({format_count(estimate.epochs_done, 'epoch')} done)" * (
            estimate.state == "half done"
        )
        line = f"{estimate.state:9}  {eta:>10}  {estimate.run}{done}  {estimate.note}"
        click.echo(sanitize_text(line.rstrip()))
    counts = Counter(estimate.state for estimate in estimates)
    states = ", ".join(f"{counts[state]} {state}" for state in ("finished", "half done", "missing"))
    hours = [estimate.hours_left for estimate in estimates]
    total_hours = sum(filter(None, hours))
    caveat = ", and more for those without an estimate" * (None in hours)
    click.echo(
        f"{states}."
        + f" About {_format_duration(total_hours)} of training left here{caveat}."
        * bool(total_hours)
    )


def _format_duration(hours: float) -> str:
    return f"{hours:,.1f} hours" if hours >= 1 else f"{max(60 * hours, 0.1):.1f} min"


@command(api.remove)
@click.argument("row")
@options.out
@click.option("--yes", is_flag=True, help="Do not ask.")
@options.create_selector_options("--dataset")
def remove(yes: bool, **arguments: Any) -> None:
    """Remove the records, weights, times and evaluations of ROW, after listing them."""

    def confirm_removal(files: list[Path]) -> bool:
        for path in files:
            click.echo(sanitize_text(str(path)))
        return yes or click.confirm(
            f"Remove {format_count(len(files), 'file')} permanently?", abort=True
        )

    click.echo(
        f"Removed {format_count(len(api.remove(confirm=confirm_removal, **arguments)), 'file')}."
    )


@command(api.check)
@click.argument("models")
@options.preprocess
@options.input_shape
def check(**arguments: Any) -> None:
    """Try MODELS for the usual mistakes, in seconds, and say how to fix them."""
    from amcbench.report.terminal import print_paragraph

    failed = False
    for label, findings in run_checks(**drop_none(arguments)).items():
        print_paragraph(label, bold=True)
        for finding in findings:
            failed |= finding.problem is not None
            state, detail = "FAIL" if finding.problem else "ok  ", finding.problem or finding.note
            click.echo(f"  {state} {finding.check}{f': {detail}' if detail else ''}")
    raise SystemExit(int(failed))


@command(api.profile)
@click.option("--models", help=options.MODELS_HELP)
@options.preprocess
@options.input_shape
@click.option("--frames", type=click.IntRange(1, 1_000_000), help="Frames in a timed pass.")
@options.device
@options.as_json
def profile(as_json: bool, **arguments: Any) -> None:
    """Count parameters and operations, and time predictions, without training."""
    from amcbench.report.terminal import print_json, print_profile

    (print_json if as_json else print_profile)(run_profiling(**drop_none(arguments)))


@command(api.data)
@click.argument("name", required=False)
@click.option("--dataset", help=options.DATASET_HELP)
@options.data
@options.split
@options.as_json
def data(name: str | None, dataset: str, as_json: bool, **arguments: Any) -> None:
    """Describe a dataset: classes, sizes, digest, split and known faults.

    NAME stands for --dataset NAME.
    """
    from amcbench.report.terminal import print_dataset, print_json

    (print_json if as_json else print_dataset)(api.data(name or dataset, **arguments))
