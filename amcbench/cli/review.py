"""`verify` and `merge`."""

from collections import Counter
from pathlib import Path
from typing import Any

import click

from amcbench import api
from amcbench.api.review import iter_checks
from amcbench.cli import options
from amcbench.cli.options import command, drop_none
from amcbench.utils.logging import format_count, sanitize_text


@command(api.verify)
@click.argument("rows", metavar="[ROW]...", nargs=-1)
@click.option("--dataset", help="Only the runs on this data; needed if it came from a file.")
@options.data
@click.option("--retrain", is_flag=True, help="Also train a new seed, and compare its accuracy.")
@options.out
@options.device
@options.text_or_json
@options.create_selector_options("--trained-on")
def verify(rows: tuple[str, ...], output_format: str, **arguments: Any) -> None:
    """Check the cost and predictions that rows claim; exit with 1 on a mismatch.

    ROW is as the leaderboard shows it, with the path of any file. The default is every row.
    """
    from amcbench.report.terminal import print_json

    results, table = [], ""
    for result in iter_checks(models=",".join(rows) or None, **drop_none(arguments)):
        results.append(result)
        if output_format == "text" and result.status != "skipped":
            if result.table != table:
                click.secho(f"Table {(table := result.table)}", bold=True)
            seed = f", seed {result.seed}" * (result.seed is not None)
            line = f"{result.status:6}  {result.model}{seed}, {result.check}: {result.detail}"
            click.echo(sanitize_text(line))
    counts = Counter(result.status for result in results)
    if output_format == "json":
        print_json(list(map(vars, results)))
    else:
        skipped = Counter(result.detail for result in results if result.status == "skipped")
        for reason, num_runs in skipped.items():
            runs = format_count(num_runs, "run")
            click.echo(sanitize_text(f"The predictions of {runs} were not checked. {reason}"))
        click.echo(
            f"{format_count(counts['passed'], 'check')} passed, {counts['failed']:,} failed, and "
            f"{counts['skipped'] + counts['error']:,} could not be run."
        )
    raise SystemExit(1 if counts["failed"] else 2 if counts["error"] else 0)


@command(api.merge)
@click.argument(
    "directories",
    metavar="DIRECTORY...",
    nargs=-1,
    required=True,
    type=click.Path(exists=True, file_okay=False, path_type=Path),
)
@options.out
@options.text_or_json
def merge(directories: tuple[Path, ...], out: Path, output_format: str) -> None:
    """Add the results and weights of other --out directories to this one, replacing nothing."""
    from amcbench.report.terminal import print_json
    from amcbench.runs.merge import merge_directories

    report = merge_directories(directories, out)
    counts = Counter(entry.status for entry in report)
    if output_format == "json":
        print_json(list(map(vars, report)))
    else:
        for entry in filter(lambda entry: entry.detail, report):
            click.echo(sanitize_text(f"{entry.status.title()}: {entry.detail}"))
        click.echo(
            f"{format_count(counts['added'], 'run')} added, {counts['duplicate']:,} already here, "
            f"{format_count(counts['conflict'], 'conflict')}."
        )
    click.echo("`amcbench leaderboard` updates the pages.", err=True)
    raise SystemExit(1 if counts["unreadable"] else 0)
