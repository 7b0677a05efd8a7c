"""The implementation of `predict`: validates options, classifies, and writes the output files."""

import math
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec

from amcbench import InputError, api, atomic_create_path
from amcbench_recordings.classification import FrameClassifier, SegmentClassifier
from amcbench_recordings.inputs import Input
from amcbench_recordings.model_selection import load_reference_model
from amcbench_recordings.output import write_annotations
from amcbench_recordings.segments import Segment, Segmenter

NamedSegment = tuple[str, Segment]
"""The name of an input, and a segment of it."""
_DEFAULT_SAMPLES_PER_SECOND = 250_000
_MAX_SAMPLES_PER_SYMBOL = 32_768


@dataclass(frozen=True, kw_only=True)
class PredictOptions:
    """The fields are the options of `amcbench predict`."""

    tune: float | None
    bandwidth: float | None
    symbol_rate: float | None
    samples_per_symbol: float | None
    trained_samples_per_symbol: float
    keep_dc: bool
    min_confidence: float
    annotate: Path | None
    spectrogram: Path | None
    device: str
    threads: int | None

    def __post_init__(self) -> None:
        for name in "bandwidth", "symbol_rate", "samples_per_symbol", "trained_samples_per_symbol":
            if (value := getattr(self, name)) is not None and not 0 < value < math.inf:
                raise InputError(f"--{name.replace('_', '-')} must be above 0, not {value:g}.")
        if not 1 <= self.trained_samples_per_symbol <= 256:
            raise InputError(
                "--trained-samples-per-symbol must be from 1 to 256, "
                f"not {self.trained_samples_per_symbol:g}."
            )
        if self.symbol_rate and self.samples_per_symbol:
            raise InputError("Give --symbol-rate or --samples-per-symbol, not both.")
        if not 0 <= self.min_confidence <= 1:
            raise InputError(f"--min-confidence must be from 0 to 1, not {self.min_confidence:g}.")
        if self.annotate and self.annotate.suffix != ".sigmf-meta":
            raise InputError(f"--annotate {self.annotate} must end in .sigmf-meta.")
        if self.spectrogram and self.spectrogram.suffix.lower() not in (".png", ".pdf", ".svg"):
            raise InputError(f"--spectrogram {self.spectrogram} must end in .png, .pdf or .svg.")


@contextmanager
def predict_inputs(
    inputs: Sequence[Input], load_model: Callable[[], Any], options: PredictOptions, style: str
) -> Iterator[Iterator[NamedSegment]]:
    """Yield the segments of `inputs` for the output format `style`, and write the output files.

    For text and jsonl they are computed on demand. Otherwise, or if there are output files, they
    are spooled to disk first, so that an error leaves no partial output.
    """
    paths = [path for path in (options.annotate, options.spectrogram) if path]
    if paths and (len(inputs) > 1 or not inputs[0].recording):
        raise InputError("--annotate and --spectrogram need one file, not several or a stream.")
    settings = [
        (
            _normalize_tune(source, options),
            _normalize_bandwidth(source, options),
            _normalize_symbol_rate(source, options),
        )
        for source in inputs
    ]
    with (
        tempfile.TemporaryFile() as spool,
        ExitStack() as outputs,
        api.configure_device(options.device, options.threads) as device,
    ):
        temporary_paths = {path: outputs.enter_context(atomic_create_path(path)) for path in paths}
        reference = selected = FrameClassifier(load_model().to(device), device)
        if not selected.matches_front_end:
            reference = FrameClassifier(load_reference_model().to(device), device)

        def compute_segments() -> Iterator[NamedSegment]:
            for source, (tune, bandwidth, symbol_rate) in zip(inputs, settings, strict=True):
                classifier = SegmentClassifier(
                    selected,
                    reference,
                    options.min_confidence,
                    symbol_rate,
                    options.trained_samples_per_symbol,
                )
                one_second = max(source.sample_rate or _DEFAULT_SAMPLES_PER_SECOND, 1)
                is_live = style == "jsonl" or (style == "text" and not source.recording)
                segmenter = Segmenter(
                    classifier=classifier,
                    sample_rate=source.sample_rate,
                    tune=tune,
                    bandwidth=bandwidth,
                    keep_dc=options.keep_dc,
                    max_delay=one_second if is_live else math.inf,
                    max_length=int(one_second) if style == "jsonl" else math.inf,
                )
                yield from ((source.name, row) for row in _iter_segments(source, segmenter))

        def read_segments() -> Iterator[NamedSegment]:
            spool.seek(0)
            return (msgspec.json.decode(line, type=NamedSegment) for line in spool)

        if style != "json" and not paths:
            yield compute_segments()
            return
        spool.writelines(msgspec.json.encode(row) + b"\n" for row in compute_segments())
        recording, model_label = inputs[0].recording, selected.model.record.model.label
        if paths and inputs[0].interrupted.is_set():
            raise KeyboardInterrupt
        if recording and (path := options.annotate):
            segments = (segment for _, segment in read_segments())
            write_annotations(temporary_paths[path], path, recording, segments, model_label)
        if recording and (path := options.spectrogram):
            # matplotlib takes a while to import.
            from amcbench_recordings.spectrogram import draw_spectrogram

            segments = (segment for _, segment in read_segments())
            figure = draw_spectrogram(recording, segments, model_label)
            figure.savefig(temporary_paths[path], format=path.suffix[1:])
        outputs.close()
        yield read_segments()


def _iter_segments(source: Input, segmenter: Segmenter) -> Iterator[Segment]:
    first_frequency, is_empty = source.streams[0].frequency, True
    for stream in source.streams:
        if source.interrupted.is_set():
            return
        tune = segmenter.tune
        # Keep the same absolute frequency after retuning.
        if tune is not None and first_frequency and stream.frequency and source.sample_rate:
            tune += (first_frequency - stream.frequency) / source.sample_rate
        for segment in replace(segmenter, tune=tune).iter_segments(stream):
            is_empty = False
            yield segment
    if is_empty and not source.interrupted.is_set():
        raise InputError(
            f"There are no samples in {source.name}. Check the program that writes it."
        )


def _normalize_symbol_rate(source: Input, options: PredictOptions) -> float | None:
    """Return the requested symbol rate in cycles per sample, or None."""
    samples_per_symbol = options.samples_per_symbol
    if options.symbol_rate:
        if source.sample_rate is None and options.symbol_rate > 1:
            raise _build_sample_rate_error("--symbol-rate in Hz", source)
        samples_per_symbol = (source.sample_rate or 1) / options.symbol_rate
    if samples_per_symbol is not None and not 1 <= samples_per_symbol <= _MAX_SAMPLES_PER_SYMBOL:
        raise InputError(
            f"The options give {samples_per_symbol:g} samples per symbol; the range is 1 to "
            f"{_MAX_SAMPLES_PER_SYMBOL:,}. Check the rates, which are in Hz."
        )
    return samples_per_symbol and 1 / samples_per_symbol


def _normalize_tune(source: Input, options: PredictOptions) -> float | None:
    sample_rate = source.sample_rate
    if options.tune is None or abs(options.tune / (sample_rate or 1)) <= 0.5:
        return options.tune and options.tune / (sample_rate or 1)
    if sample_rate is None:
        raise _build_sample_rate_error("--tune in Hz", source)
    raise InputError(
        f"--tune {options.tune:g} is outside the recording. Give the offset from its centre, "
        f"within ±{sample_rate / 2:g} Hz."
    )


def _normalize_bandwidth(source: Input, options: PredictOptions) -> float | None:
    sample_rate = source.sample_rate or 1
    if options.bandwidth is None or 1 <= sample_rate / options.bandwidth <= _MAX_SAMPLES_PER_SYMBOL:
        return options.bandwidth and options.bandwidth / sample_rate
    if source.sample_rate is None and options.bandwidth > 1:
        raise _build_sample_rate_error("--bandwidth in Hz", source)
    raise InputError(
        f"--bandwidth must be from {sample_rate / _MAX_SAMPLES_PER_SYMBOL:g} to {sample_rate:g} "
        f"for this recording, not {options.bandwidth:g}."
    )


def _build_sample_rate_error(option: str, source: Input) -> InputError:
    return InputError(f"{option} needs the sample rate of {source.name}. Give --sample-rate.")
