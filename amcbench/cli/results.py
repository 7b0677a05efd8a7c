"""`leaderboard`, `plot` and `compare`."""

import sys
from pathlib import Path
from typing import Any

import click

from amcbench import api
from amcbench.api.results import FORMATS_BY_SUFFIX, PLOT_KINDS, create_report
from amcbench.cli import options
from amcbench.cli.options import command, drop_none
from amcbench.utils.errors import InputError

_row_options = options.combine_options(
    click.option("--models", help="Rows as the leaderboard shows them, in the order to print."),
    click.option("--names", help="What to call them, separated by commas."),
    click.option("--baseline", help="The row that an ablation compares with; admits variants."),
)
_budget_option = click.option(
    "--budget",
    metavar="COST=MAX,...",
    help="The highest costs allowed, such as parameters=100k,latency=0.5.",
)
_force_option = click.option("--force", is_flag=True, help="Replace the file of --to.")
_PAGE_OPTIONS = ("figures", "front_figures_only", "snr", "force")


@command(api.leaderboard)
@options.out
@_row_options
@click.option(
    "--columns",
    help="accuracy, f1, precision or recall, each also as accuracy@0:18; peak; impaired; "
    "parameters, flops, macs, time or latency; SCENARIO[.SCORE][@LEVEL]. Separated by commas.",
)
@_budget_option
@click.option(
    "--format",
    type=click.Choice(list(FORMATS_BY_SUFFIX.values())),
    help="Print in this format. markdown, the default, writes the pages unless rows are selected.",
)
@click.option(
    "--to", type=options.FILE_PATH, help="Write a file instead, in the format of its suffix."
)
@_force_option
@options.create_selector_options("--dataset")
@click.option("--figures/--no-figures", help="Draw the pages' figures.")
@click.option(
    "--front-figures-only",
    is_flag=True,
    help="Keep only the front page's figures, as for a commit.",
)
@click.option(
    "--snr",
    type=float,
    metavar="DB",
    help="Draw confusion matrices at the SNR nearest to this.  [default: the papers']",
)
@click.option(
    "--check",
    is_flag=True,
    help="Test consistency only: exit with 1 if a record is damaged or a page is out of date.",
)
def leaderboard(out: Path, format: str | None, check: bool, **arguments: Any) -> None:
    """Rank the recorded runs and write the pages, or make a table of selected rows."""
    from amcbench.leaderboard.query import NO_RESULTS_MESSAGE
    from amcbench.report.terminal import print_leaderboard

    has_selection = any(
        value is not None for name, value in arguments.items() if name not in _PAGE_OPTIONS
    )
    if not arguments["to"]:
        format = format or "markdown" if has_selection else None if format == "markdown" else format
    if check and (has_selection or format):
        raise InputError("--check is for the Markdown pages. Leave out the other options.")
    if check:
        _check_pages(out)
        return
    if format == "html" and not arguments["to"] and sys.stdout.isatty():
        raise InputError("The page is too long for a terminal. Add --to leaderboard.html.")
    board, text = create_report(out, format=format, **drop_none(arguments))
    if not board.tables:
        if not board.papers:
            raise InputError(NO_RESULTS_MESSAGE)
        click.echo(NO_RESULTS_MESSAGE, err=True)
    if text is not None:
        click.echo(text, nl=False)
    elif arguments["to"]:
        click.echo(f"Wrote {arguments['to']}", err=True)
    else:
        print_leaderboard(board)
        click.echo(f"The pages start at {out / 'README.md'}", err=True)


def _check_pages(output_directory: Path) -> None:
    from amcbench.leaderboard.load import load_leaderboard
    from amcbench.leaderboard.query import NO_RESULTS_MESSAGE
    from amcbench.report.publish import find_outdated_pages

    board = load_leaderboard(output_directory)
    if board.corrupt_files:
        raise click.exceptions.Exit(1)
    if not board.tables and not board.papers:
        raise InputError(NO_RESULTS_MESSAGE)
    outdated = find_outdated_pages(output_directory, board)
    for path in outdated:
        click.echo(f"{path} is not what the records produce.", err=True)
    if outdated:
        raise click.ClickException("Run `amcbench leaderboard` and commit what it changes.")
    click.echo(
        "The records are consistent and the pages match them. This tests consistency only: "
        "`amcbench verify` checks what the records claim."
    )


@command(api.plot)
@click.argument("kind", type=click.Choice(PLOT_KINDS))
@_row_options
@click.option(
    "--to",
    type=options.FILE_PATH,
    multiple=True,
    required=True,
    help="A .pdf, .png or .svg file, or a .csv file for the points. May be repeated.",
)
@_force_option
@click.option("--size", metavar="WxH", help="In inches.  [default: to fit a paper's column]")
@click.option("--snr", metavar="DB|LOW:HIGH", help="Use only the test frames at these SNRs.")
@click.option(
    "--against",
    help="cost: a cost among `leaderboard --columns`.  [default: the first of --budget, or flops] "
    "data: the setting, if several vary.",
)
@click.option(
    "--score",
    help="The y axis. cost: a column. scenario: one of its scores. training: validation_accuracy "
    "(the default), training_accuracy, validation_loss, training_loss or learning_rate.",
)
@click.option("--scenario", help="scenario: its name, if several were evaluated.")
@_budget_option
@click.option(
    "--frames",
    type=options.POSITIVE_INT,
    help="embedding: the maximum number of test frames to draw.",
)
@click.option(
    "--seed",
    type=click.IntRange(min=0),
    help="embedding: the training seed.  [default: the best on validation]",
)
@options.data
@options.out
@options.create_selector_options("--dataset")
def plot(**arguments: Any) -> None:
    """Draw a figure for a paper, without a title.

    snr, cost and data draw test accuracy against the SNR, a cost, or a data setting such as
    --train-fraction. scenario draws a result of `evaluate --scenario` against its levels, and
    training the validation accuracy by epoch. embedding draws a t-SNE of the last layer's input.
    """
    api.plot(**drop_none(arguments))
    click.echo(f"Wrote {', '.join(map(str, arguments['to']))}", err=True)


@command(api.compare)
@click.argument("a")
@click.argument("b")
@options.out
@options.create_selector_options("--dataset")
@options.text_or_json
def compare(output_format: str, **arguments: Any) -> None:
    """Test whether models A and B differ in accuracy, on the same test frames."""
    from amcbench.report.terminal import print_comparison, print_json

    (print_json if output_format == "json" else print_comparison)(api.compare(**arguments))
