"""`evaluate`, `export` and `retime`."""

from typing import Any

import click

from amcbench import api
from amcbench.api.trained import run_evaluation, run_export, run_retiming
from amcbench.cli import options
from amcbench.cli.options import command, drop_none
from amcbench.utils.logging import sanitize_text


@command(api.evaluate)
@click.option("--dataset", help=f"{options.DATASET_HELP}  [default: the models' test split]")
@options.data
@click.option(
    "--scenario", help="Names, name:option=value or file.py:function, separated by commas."
)
@click.option(
    "--impair",
    is_flag=False,
    flag_value="all",
    metavar="[NAMES]",
    help="Sweep these receiver impairments, or all of them.",
)
@click.option(
    "--frames",
    type=options.POSITIVE_INT,
    help="Score at most this many, evenly spaced.  [default: all, or 4400 for a sweep]",
)
@click.option("--force", is_flag=True, help="Repeat and replace finished evaluations.")
@options.text_or_json
@options.device
@options.trained("all", "the mean of all")
def evaluate(output_format: str, **arguments: Any) -> None:
    """Score trained models on other data, or in scenarios such as attacks."""
    from amcbench.report.formats import export_evaluations
    from amcbench.report.terminal import print_evaluations, print_json

    groups, errors = run_evaluation(**drop_none(arguments))
    if output_format == "json":
        print_json(export_evaluations(groups))
    else:
        print_evaluations(groups)
    for error in errors:
        click.echo(f"Not scored: {error}", err=True)
    click.echo("`amcbench leaderboard` puts the results on its pages.", err=True)
    raise SystemExit(2 if errors else 0)


@command(api.export)
@click.option("--output", "-o", type=options.FILE_PATH, help="A new file.  [default: MODEL.onnx]")
@click.option("--int8", is_flag=True, help="Quantize it, calibrating on training frames.")
@click.option("--dataset", help="For --int8: the training data, if it came from a file.")
@options.data
@options.trained("the only one", "the best on validation")
def export(**arguments: Any) -> None:
    """Write a trained model as ONNX, from raw frames to probabilities."""
    exported = run_export(**drop_none(arguments))
    metadata, qualifier = exported.model_metadata, ""
    if exported.validation_accuracies:
        before, after = exported.validation_accuracies
        qualifier = f" before quantization. Validation accuracy: {before:.1%}, in int8 {after:.1%}"
    click.echo(
        sanitize_text(
            f"Wrote {exported.path}: frames [batch, 2, {metadata.frame_length}] to probabilities "
            f"[batch, {len(metadata.classes)}]. ONNX Runtime agrees with PyTorch to "
            f"{exported.max_difference:.1g}{qualifier}."
        )
    )


@command(api.retime)
@click.option("--models", help=f"{options.MODELS_HELP}  [default: every saved model]")
@click.option("--dataset", help="Only the runs on this data; needed if it came from a file.")
@options.data
@options.out
@options.device
@click.option(
    "--untrained",
    is_flag=True,
    help="Where a run's weights are missing, time its untrained network.",
)
@options.create_selector_options("--trained-on")
def retime(**arguments: Any) -> None:
    """Time saved models on this device, without training them again."""
    errors = run_retiming(**drop_none(arguments))
    for error in errors:
        click.echo(f"Not timed: {error}", err=True)
    if errors:
        raise SystemExit(2)
    click.echo("`amcbench leaderboard` shows the times.", err=True)
