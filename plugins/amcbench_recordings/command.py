"""`amcbench predict` and `api.predict`."""

from __future__ import annotations

import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

import click

from amcbench import commands

if TYPE_CHECKING:
    from pandas import DataFrame

    from amcbench_recordings.prediction import NamedSegment

PathArgument = commands.PathArgument
_FILE = click.Path(dir_okay=False, path_type=Path)


@commands.validate_arguments
def predict(
    recording: Any,
    models: Any = None,
    *,
    datatype: str | None = None,
    member: str | None = None,
    sample_rate: float | None = None,
    tune: float | None = None,
    bandwidth: float | None = None,
    symbol_rate: float | None = None,
    samples_per_symbol: float | None = None,
    trained_samples_per_symbol: float = 8.0,
    keep_dc: bool = False,
    min_confidence: float = 0.5,
    annotate: PathArgument | None = None,
    spectrogram: PathArgument | None = None,
    out: PathArgument = commands.OUT,
    preprocess: Any = (),
    seed: int | None = None,
    device: str = commands.DEVICE,
    threads: int | None = None,
    **selectors: Unpack[commands.Selectors],
) -> DataFrame:
    """Return a row per segment of `recording`, as `amcbench predict --format json` prints them.

    `recording` is a path, a list of paths, an array of samples, or an iterable of consecutive
    arrays. With several paths, the column `file` names each row's.
    """
    arguments = {name: value for name, value in locals().items() if name != "selectors"}

    from pandas import DataFrame

    from amcbench_recordings.output import to_row

    with _open_predictions("json", threading.Event(), **arguments, **selectors) as predictions:
        segments, has_names = predictions
        return DataFrame(to_row(name, segment, has_names) for name, segment in segments)


@contextmanager
def _open_predictions(
    style: str,
    interrupted: threading.Event,
    recording: Any,
    datatype: str | None,
    member: str | None,
    sample_rate: float | None,
    annotate: PathArgument | None,
    spectrogram: PathArgument | None,
    **arguments: Any,
) -> Iterator[tuple[Iterator[NamedSegment], bool]]:
    """Yield the segments of `recording`, and whether it names several files.

    `arguments` holds the other fields of `PredictOptions`, and the arguments of `load_model`.
    """
    from amcbench_recordings.inputs import open_inputs
    from amcbench_recordings.model_selection import load_model
    from amcbench_recordings.prediction import PredictOptions, predict_inputs

    option_names = arguments.keys() & {field.name for field in fields(PredictOptions)}
    options = PredictOptions(
        annotate=None if annotate is None else Path(annotate),
        spectrogram=None if spectrogram is None else Path(spectrogram),
        **{name: arguments.pop(name) for name in option_names},
    )
    with (
        open_inputs(recording, datatype, sample_rate, member, interrupted) as inputs,
        predict_inputs(inputs, partial(load_model, **arguments), options, style) as segments,
    ):
        yield segments, len(inputs) > 1


@contextmanager
def _defer_interrupt() -> Iterator[threading.Event]:
    """Make the first Ctrl-C set the event, and raise it on exit. A second one is immediate."""
    interrupted, previous_handler = threading.Event(), signal.getsignal(signal.SIGINT)

    def handle_interrupt(*_: object) -> None:
        signal.signal(signal.SIGINT, previous_handler)
        interrupted.set()

    signal.signal(signal.SIGINT, handle_interrupt)
    try:
        yield interrupted
    finally:
        signal.signal(signal.SIGINT, previous_handler)
    if interrupted.is_set():
        raise KeyboardInterrupt


def _parse_hertz(text: str) -> float:
    """Parse a frequency as SDR programs do: 250000, 250e3 or 250k."""
    exponent = {"k": "e3", "K": "e3", "M": "e6", "G": "e9"}.get(text[-1:])
    try:
        return float(text[:-1] + exponent if exponent else text)
    except ValueError:
        raise ValueError(f"{text!r} is not a number such as 250e3, 250k or 2.4M.") from None


def _make_hertz_option(name: str, help_text: str) -> Any:
    return click.option(name, type=_parse_hertz, metavar="HZ", help=help_text)


@commands.command(predict)
@click.argument(
    "recording", nargs=-1, required=True, type=click.Path(dir_okay=False, allow_dash=True)
)
@click.option("--datatype", help="Of raw samples: cf32, ci16, ci8 or cu8.  [default: by the name]")
@click.option("--member", help="The recording to take from a SigMF archive of several.")
@_make_hertz_option("--sample-rate", "[default: from the metadata or the name]")
@_make_hertz_option("--tune", "The signal's offset from 0 Hz.  [default: the strongest signal's]")
@_make_hertz_option("--bandwidth", "The signal's.  [default: measured]")
@_make_hertz_option("--symbol-rate", "The signal's.  [default: measured]")
@click.option("--samples-per-symbol", type=float, help="In place of --symbol-rate.")
@click.option("--trained-samples-per-symbol", type=float, help="Of training data like RadioML.")
@click.option("--keep-dc", is_flag=True, help="Treat a steady line at 0 Hz as a carrier.")
@click.option(
    "--min-confidence",
    type=float,
    help="Below it a segment is unsure; 0 always gives the model's guess.",
)
@click.option("--annotate", type=_FILE, help="Write the segments to a new .sigmf-meta file.")
@click.option("--spectrogram", type=_FILE, help="Draw a new .png, .pdf or .svg file.")
@click.option(
    "--format", "output_format", type=click.Choice(["text", "json", "jsonl"]), default="text"
)
@commands.device
@commands.trained("the only one trained on captures or field, else scout", "the best on validation")
def predict_command(output_format: str, **arguments: Any) -> None:
    """Find and classify the signals in each RECORDING: SigMF, WAV, raw I/Q, or - for a pipe."""
    from amcbench_recordings.output import print_json, print_jsonl, print_table

    print_segments = {"text": print_table, "json": print_json, "jsonl": print_jsonl}[output_format]
    stdout = sys.stdout  # `configure_device` redirects it, in case the model prints
    try:
        with (
            _defer_interrupt() as interrupted,
            _open_predictions(output_format, interrupted, **arguments) as (segments, has_names),
        ):
            print_segments(segments, has_names, stdout)
    except BrokenPipeError:
        # Python flushes stdout again at exit, which would print the error.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stdout.fileno())
