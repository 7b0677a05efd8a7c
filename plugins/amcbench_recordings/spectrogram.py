"""The recording's spectrogram below a strip of labels, at a fixed size for any recording length."""

from bisect import bisect_right
from collections.abc import Iterable
from itertools import groupby
from operator import attrgetter

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import EngFormatter

from amcbench import sanitize_text
from amcbench_field.band import RealArray
from amcbench_recordings.classification import UNSURE
from amcbench_recordings.recording import Recording, SampleFile
from amcbench_recordings.segments import NO_SIGNAL, Segment

_NUM_COLUMNS, _FFT_SIZE = 1200, 256
_MAX_SPECTRA_PER_COLUMN = 32
_COLUMNS_PER_CHARACTER = 10


def draw_spectrogram(recording: Recording, segments: Iterable[Segment], model_label: str) -> Figure:
    samples, sample_rate = recording.samples, recording.sample_rate or 1.0
    figure = Figure(figsize=(12, 5), dpi=120, layout="constrained")
    strip, axes = figure.subplots(2, sharex=True, height_ratios=[1, 12])
    strip.set_title(
        sanitize_text(f"{recording.path.name}, by {model_label}"), loc="left", parse_math=False
    )
    decibels, duration = _compute_spectrogram_db(samples), samples.num_samples / sample_rate
    peak_db = decibels.max()
    image = axes.imshow(
        decibels - peak_db,
        extent=(0, duration, -sample_rate / 2, sample_rate / 2),
        origin="lower",
        aspect="auto",
        cmap="magma",
        vmin=np.clip(np.median(decibels) - peak_db - 8, -80, -20),
    )
    figure.colorbar(image, ax=axes, label="dB relative to the peak", pad=0.01)
    if recording.sample_rate:
        axes.set(xlabel="Time (s)", ylabel="Offset from the centre (Hz)")
        axes.yaxis.set_major_formatter(EngFormatter())
        if recording.captures[-1].num_dropped:
            axes.xaxis.set_major_formatter(lambda time, _: _format_time(time, recording))
    else:
        axes.set(xlabel="Sample", ylabel="Cycles per sample")
    labels, edges = _assign_columns(segments, samples.num_samples)
    times = np.linspace(0, duration, _NUM_COLUMNS)
    axes.plot(times, edges, color="cyan", linewidth=0.8, scalex=False, scaley=False)
    _draw_label_strip(figure, strip, labels, duration / _NUM_COLUMNS)
    return figure


def _format_time(axis_time: float, recording: Recording) -> str:
    """Add the duration of the samples dropped before `axis_time`, as the segments' times do."""
    sample_rate, captures = recording.sample_rate or 1.0, recording.captures
    index = bisect_right(captures, axis_time * sample_rate, lo=1, key=attrgetter("start")) - 1
    return f"{axis_time + captures[index].num_dropped / sample_rate:g}"


def _compute_spectrogram_db(samples: SampleFile) -> RealArray:
    """Compute each column from the samples at the centre of its time range."""
    num_spectra = int(
        np.clip(samples.num_samples // (_NUM_COLUMNS * _FFT_SIZE), 1, _MAX_SPECTRA_PER_COLUMN)
    )
    spectra = np.empty((_FFT_SIZE, _NUM_COLUMNS))
    for column in range(_NUM_COLUMNS):
        start = (2 * column + 1) * samples.num_samples // (
            2 * _NUM_COLUMNS
        ) - num_spectra * _FFT_SIZE // 2
        windows = samples.read(start, start + num_spectra * _FFT_SIZE).reshape(
            num_spectra, _FFT_SIZE
        )
        spectra[:, column] = np.mean(
            np.abs(np.fft.fft(windows * np.hanning(_FFT_SIZE))) ** 2, axis=0
        )
    return 10 * np.log10(np.fft.fftshift(spectra, axes=0) + (1e-12 * spectra.max() or 1))


def _assign_columns(segments: Iterable[Segment], num_samples: int) -> tuple[list[str], RealArray]:
    """Return each column's label and band edges, from the longest signal that overlaps it."""
    edges = np.full((_NUM_COLUMNS, 2), np.nan)
    labels, lengths = np.full(_NUM_COLUMNS, NO_SIGNAL, object), np.zeros(_NUM_COLUMNS, np.int64)
    for segment in segments:
        if segment.label != NO_SIGNAL:
            ends = (segment.sample_start, segment.sample_start + segment.sample_count - 1)
            first, last = (end * _NUM_COLUMNS // num_samples for end in ends)
            columns = first + np.flatnonzero(lengths[first : last + 1] < segment.sample_count)
            labels[columns], lengths[columns] = segment.label, segment.sample_count
            edges[columns] = (segment.centre or 0) + np.array([-0.5, 0.5]) * (
                segment.bandwidth or 0
            )
    return labels.tolist(), edges


def _draw_label_strip(figure: Figure, strip: Axes, labels: list[str], column_width: float) -> None:
    palette, start = matplotlib.colormaps["Set3"], 0
    hues = [palette(index) for index in range(palette.N) if index != 8]  # grey is for `unsure`
    classes = sorted(set(labels) - {NO_SIGNAL, UNSURE})
    colours = {name: hues[index % len(hues)] for index, name in enumerate(classes)}
    colours |= {UNSURE: (0.75, 0.75, 0.75, 1.0), NO_SIGNAL: (1.0, 1.0, 1.0, 1.0)}
    for label, run in groupby(labels):
        width = len(list(run))
        strip.axvspan(
            start * column_width, (start + width) * column_width, color=colours[label], lw=0
        )
        if width > _COLUMNS_PER_CHARACTER * len(label):
            middle = (start + width / 2) * column_width
            strip.text(
                middle,
                0.5,
                sanitize_text(label),
                ha="center",
                va="center",
                size=8,
                parse_math=False,
            )
        start += width
    strip.tick_params(bottom=False, left=False, labelleft=False)
    legend_labels = [name for name in colours if name in labels]
    patches = [Patch(facecolor=colours[name], edgecolor="grey") for name in legend_labels]
    legend = figure.legend(
        patches,
        map(sanitize_text, legend_labels),
        loc="outside lower center",
        ncols=9,
        frameon=False,
    )
    for text in legend.get_texts():
        text.set_parse_math(False)
