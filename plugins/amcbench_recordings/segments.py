"""Segmentation of a stream into consecutive labelled ranges, one block of samples at a time."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise

from msgspec import Struct, structs

from amcbench_field.band import wrap_frequency
from amcbench_recordings.background import SearchBand
from amcbench_recordings.budget import WorkBudget
from amcbench_recordings.bursts import MAX_GAP_SAMPLES, Burst, BurstDetector
from amcbench_recordings.classification import NOISE_LIKE, Prediction, SegmentClassifier
from amcbench_recordings.labelling import BurstLabeller, PredictedRange
from amcbench_recordings.recording import SampleSource
from amcbench_recordings.streams import SampleBuffer, Stream
from amcbench_recordings.tracking import BackgroundTracker
from amcbench_recordings.tuning import find_search_band

NO_SIGNAL = "no signal"
_BLOCK_SAMPLES = 1 << 18
_MAX_PENDING_SAMPLES = 1 << 20
"""A burst that is still open is classified once this many of its samples are unlabelled."""
_CONTEXT_SAMPLES = 1 << 19
"""The rest of a long burst is classified with earlier samples, up to this many in total."""
_BUFFER_SAMPLES = _MAX_PENDING_SAMPLES + 2 * _BLOCK_SAMPLES + MAX_GAP_SAMPLES
_REPORT_FRACTION = 0.8
"""The fraction of `max_delay` after which a range is reported, leaving time for the next block."""


class Segment(Struct, frozen=True, kw_only=True):
    sample_start: int
    sample_count: int
    start_s: float | None
    end_s: float | None
    """Times are None without a sample rate."""
    label: str
    """A class, a family, `unsure` or `no signal`."""
    family: str | None = None
    confidence: float | None = None
    """The mean of the frames' calibrated probabilities for the label, or if unsure for `guess`."""
    guess: str | None = None
    reason: str | None = None
    """Why the label is `unsure`, or `inferred` if it is that of similar bursts."""
    centre: float | None = None
    bandwidth: float | None = None
    symbol_rate: float | None = None
    """These three are in Hz, or in cycles per sample without a sample rate."""
    frequency: float | None = None
    """The absolute centre frequency, if the receiver's frequency is known."""


_Range = tuple[int, int, Prediction | None]


@dataclass(frozen=True, kw_only=True)
class Segmenter:
    classifier: SegmentClassifier
    sample_rate: float | None
    tune: float | None
    bandwidth: float | None
    """`tune` and `bandwidth` are from the user's options, in cycles per sample."""
    keep_dc: bool
    max_delay: float = math.inf
    """The most samples that may pass without a segment."""
    max_length: float = math.inf
    """A segment of more samples is divided."""

    def iter_segments(self, stream: Stream) -> Iterator[Segment]:
        for start, stop, prediction in self._iter_ranges(stream):
            count = max(math.ceil((stop - start) / self.max_length), 1)
            edges = (start + (stop - start) * index // count for index in range(count + 1))
            for first, last in pairwise(edges):
                yield self._build_segment(stream, first, last, prediction)

    def _iter_ranges(self, stream: Stream) -> Iterator[_Range]:
        reader, buffer = stream.reader, SampleBuffer(_BUFFER_SAMPLES)
        buffer.append(reader.read(_BLOCK_SAMPLES))
        # After retuning, the requested frequency may be outside the band.
        if not buffer.num_samples or abs(self.tune or 0) > 0.5:
            while not reader.is_finished:
                buffer.append(reader.read(_BLOCK_SAMPLES))
            yield from _RangeMerger().flush(buffer.num_samples)
            return
        tracker = BackgroundTracker(
            buffer, self._find_search_band(buffer), self.keep_dc, self.sample_rate
        )
        budget, detector, merger = WorkBudget(self.sample_rate), BurstDetector(), _RangeMerger()
        labeller = BurstLabeller(self.classifier, self.tune, self.bandwidth, budget)
        max_delay = _REPORT_FRACTION * self.max_delay
        labelled_position, has_signal = 0, False
        while True:
            bursts = detector.detect_bursts(tracker.background, reader.is_finished)
            tracker.count_active(detector.num_active)
            position = detector.position
            if burst := detector.open_burst:
                start = max(burst.start, labelled_position)
                if position - start < min(max_delay, _MAX_PENDING_SAMPLES):
                    position = start
                elif burst.is_confirmed and burst.stop > labelled_position:
                    bursts.append(burst)
            bursts = [_add_context(burst, labelled_position) for burst in bursts]
            bursts = [burst for burst in bursts if burst.stop > labelled_position]
            for start, stop, prediction in labeller.label_bursts(bursts, tracker.background):
                if stop > labelled_position:
                    has_signal, first = True, max(start, labelled_position)
                    tracker.count_labelled(stop - first, prediction.reason == NOISE_LIKE)
                    yield from merger.add_range(first, stop, prediction)
            labelled_position = position
            if reader.is_finished:
                yield from merger.flush(buffer.num_samples)
                return
            yield from merger.advance(position, detector.position - max_delay)

            buffer.append(block := reader.read(_BLOCK_SAMPLES))
            budget.refill(len(block))
            tracker.update(block)
            # Until a signal appears at `tune`, its bandwidth is unknown.
            if not has_signal:
                search_band = self._find_search_band(tracker.get_window())
                if search_band != tracker.background.search_band:
                    tracker.set_search_band(search_band)
                    burst = detector.open_burst
                    if burst and not search_band.contains(burst.centre):
                        detector.open_burst = None

    def _find_search_band(self, samples: SampleSource) -> SearchBand:
        if self.tune is None:
            return SearchBand()
        if self.bandwidth:
            return SearchBand(self.tune, min(0.75 * self.bandwidth, 0.5))
        return find_search_band(samples, self.tune, self.classifier.symbol_rate or 0, self.keep_dc)

    def _build_segment(
        self, stream: Stream, start: int, stop: int, prediction: Prediction | None
    ) -> Segment:
        sample_rate, elapsed = self.sample_rate, stream.start + stream.num_dropped
        segment = Segment(
            sample_start=stream.start + start,
            sample_count=stop - start,
            start_s=(elapsed + start) / sample_rate if sample_rate else None,
            end_s=(elapsed + stop) / sample_rate if sample_rate else None,
            label=NO_SIGNAL,
        )
        if prediction is None:
            return segment
        frequency_scale, band = sample_rate or 1.0, prediction.band
        return structs.replace(
            segment,
            label=prediction.label,
            family=prediction.family,
            confidence=prediction.confidence,
            guess=prediction.guess,
            reason=prediction.reason,
            centre=frequency_scale * band.centre,
            bandwidth=frequency_scale * band.width,
            symbol_rate=prediction.symbol_rate and frequency_scale * prediction.symbol_rate,
            frequency=stream.frequency + sample_rate * band.centre
            if sample_rate and stream.frequency
            else None,
        )


def _add_context(burst: Burst, labelled_position: int) -> Burst:
    """Limit `burst` to its unlabelled samples, or to its last `_CONTEXT_SAMPLES` if more."""
    start = min(labelled_position, burst.stop - _CONTEXT_SAMPLES)
    return burst._replace(start=start) if start > burst.start else burst


class _RangeMerger:
    """Fills the gaps between ranges, and merges like ranges that are adjacent or repeats of OOK."""

    def __init__(self) -> None:
        self._position = 0
        self._pending: PredictedRange | None = None

    def add_range(self, start: int, stop: int, prediction: Prediction) -> Iterator[_Range]:
        if self._pending:
            first, last, previous = self._pending
            max_distance = max(previous.band.width, prediction.band.width, 1 / 256)
            if (
                start - last <= _get_max_gap(min(last - first, stop - start), prediction)
                and (previous.label, previous.reason) == (prediction.label, prediction.reason)
                and abs(wrap_frequency(previous.band.centre - prediction.band.centre))
                < max_distance
            ):
                fraction = (stop - start) / (stop - first)
                self._pending = first, stop, _merge_predictions(previous, prediction, fraction)
                return
        yield from self.flush(start)
        self._pending = start, stop, prediction

    def advance(self, position: int, overdue_position: float) -> Iterator[_Range]:
        """Yield the ranges that are complete, given that no more will start before `position`.

        If a sample before `overdue_position` is unreported, yield everything up to `position`.
        """
        if self._pending:
            first, last, prediction = self._pending
            if position - last > _get_max_gap(last - first, prediction):
                yield from self.flush(last)
        if self._position <= overdue_position:
            yield from self.flush(position)

    def flush(self, position: int) -> Iterator[_Range]:
        """Yield the pending range, and the gap from it to `position`."""
        if self._pending:
            yield self._pending
            self._position, self._pending = self._pending[1], None
        if position > self._position:
            yield self._position, position, None
            self._position = position


def _get_max_gap(num_samples: int, prediction: Prediction) -> float:
    return num_samples / 2 if prediction.family == "ook" else 0


def _merge_predictions(earlier: Prediction, later: Prediction, later_fraction: float) -> Prediction:
    """Return the longer range's prediction, with the length-weighted mean confidence."""
    longer, shorter = (later, earlier) if later_fraction > 0.5 else (earlier, later)
    if earlier.confidence is None or later.confidence is None:
        return longer
    confidence = earlier.confidence + later_fraction * (later.confidence - earlier.confidence)
    return replace(
        longer, confidence=confidence, symbol_rate=longer.symbol_rate or shorter.symbol_rate
    )
