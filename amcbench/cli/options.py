"""The options that several commands have in common, and their defaults from the API."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

Function = Callable[..., Any]


def command(api_function: Function) -> Callable[[Function], click.Command]:
    """Create a click command whose option defaults come from the signature of `api_function`."""
    parameters = inspect.signature(api_function).parameters.values()
    defaults = {p.name: p.default for p in parameters if p.default not in (p.empty, None, ())}
    return click.command(context_settings={"default_map": defaults, "show_default": True})


def drop_none(arguments: dict[str, Any]) -> dict[str, Any]:
    """Drop the options that the user omitted, so that the callee's defaults apply."""
    return {name: value for name, value in arguments.items() if value is not None}


def combine_options(*options: Callable[[Function], Function]) -> Callable[[Function], Function]:
    def apply_options(function: Function) -> Function:
        for option in reversed(options):
            function = option(function)
        return function

    return apply_options


POSITIVE_INT = click.IntRange(min=1)
FILE_PATH = click.Path(dir_okay=False, path_type=Path)
MODELS_HELP = "Names, groups, name:option=value or file.py:callable, separated by commas."
DATASET_HELP = "A dataset's name, or a file."

out = click.option(
    "--out",
    type=click.Path(file_okay=False, path_type=Path),
    help="The directory of records, weights and pages.",
)
data = click.option(
    "--data",
    type=click.Path(path_type=Path),
    help="The file, directory or archive of a named dataset.  [env: AMCBENCH_DATA]",
)
preprocess = click.option("--preprocess", help="Preprocessors to put before every model's own.")
split = combine_options(
    click.option("--split", help="A ratio such as 6:2:2, or official for the data's own split."),
    click.option("--per-cell", type=POSITIVE_INT, help="Keep this many frames per class and SNR."),
)
device = combine_options(
    click.option("--device", help="cpu, mps, cuda or cuda:N."),
    click.option("--threads", type=POSITIVE_INT, help="CPU threads.  [default: every core]"),
)
input_shape = combine_options(
    click.option("--classes", type=click.IntRange(2, 1000)),
    click.option("--length", type=click.IntRange(1, 65536), help="Samples per frame."),
)
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
text_or_json = click.option(
    "--format", "output_format", type=click.Choice(["text", "json"]), default="text"
)


def create_selector_options(dataset_option: str) -> Callable[[Function], Function]:
    """Create an option for each field of `Selectors`."""
    return combine_options(
        click.option(dataset_option, help="Where several tables match: their training data."),
        click.option("--recipe", help="... their recipe."),
        click.option("--epochs", type=int, help="... their epoch budget."),
        click.option("--split", help="... their split, such as 8:1:1."),
        click.option("--per-cell", type=int, help="... their subsample; 0 for all frames."),
        click.option(
            "--train-fraction", type=float, help="... their fraction of the training frames."
        ),
        click.option("--train-snr", help="... their training SNRs."),
        click.option("--classes", help="... their classes."),
        click.option("--length", type=int, help="... their frame length."),
        click.option("--table", help="... or the table's name."),
    )


def trained(models: str, seed: str) -> Callable[[Function], Function]:
    """Create the options that select a trained model. `models` and `seed` describe defaults."""
    return combine_options(
        click.option(
            "--models",
            help=f"As the leaderboard shows them; a file by its path.  [default: {models}]",
        ),
        click.option("--preprocess", help="As given to `run`, for rows named MODEL+NAME."),
        out,
        click.option(
            "--seed", type=click.IntRange(min=0), help=f"One training seed.  [default: {seed}]"
        ),
        create_selector_options("--trained-on"),
    )
