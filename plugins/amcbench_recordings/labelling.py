"""Classification of the bursts of one block, in shared batches."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from amcbench_field.band import ComplexArray, wrap_frequency
from amcbench_recordings.background import Background, SearchBand
from amcbench_recordings.budget import WorkBudget, infer_predictions
from amcbench_recordings.bursts import Burst
from amcbench_recordings.classification import (
    NOISE_LIKE,
    FramePredictions,
    Prediction,
    SegmentClassifier,
)
from amcbench_recordings.tuning import Band, find_band

_WINDOW_FRAMES = 4
_MIN_CHANGE_DISTANCE = 0.75
"""The total variation distance between two windows' mean probabilities that splits a burst."""
_MAX_RELATIVE_OFFSET = 0.15
"""The frequency offset that a model tolerates, as a fraction of the signal's bandwidth."""
_MAX_TUNING_ERROR = 0.025
"""The maximum distance from --tune to a narrow signal, in cycles per sample."""

PredictedRange = tuple[int, int, Prediction]


@dataclass(frozen=True)
class _Request:
    burst_index: int
    start: int
    samples: ComplexArray
    max_classified_samples: int


@dataclass(frozen=True)
class BurstLabeller:
    classifier: SegmentClassifier
    tune: float | None
    bandwidth: float | None
    """`tune` and `bandwidth` are in cycles per sample."""
    budget: WorkBudget

    def label_bursts(self, bursts: Sequence[Burst], background: Background) -> list[PredictedRange]:
        """Return the ranges that hold a signal, in order. A burst may hold several, or none."""
        if not bursts:
            return []
        allocation = self.budget.allocate(bursts)
        requests = [
            _Request(
                index, burst.start, background.read(burst.start, burst.stop), allocation[index]
            )
            for index, burst in enumerate(bursts)
            if index in allocation
        ]
        results, split_requests = [], []
        for request, frame_predictions in self._classify_frames(requests, background):
            if boundaries := _find_change_points(frame_predictions):
                split_requests += _split_request(request, boundaries)
            else:
                results.append((request, frame_predictions))
        ranges, classified_bursts = [], []
        for request, frame_predictions in results + self._classify_frames(
            split_requests, background
        ):
            prediction = self.classifier.classify_segment(request.samples, frame_predictions)
            if not _is_receiver_noise(prediction, background):
                ranges.append((request.start, request.start + len(request.samples), prediction))
            classified_bursts.append((bursts[request.burst_index], prediction))
        if skipped := [burst for index, burst in enumerate(bursts) if index not in allocation]:
            inferred_predictions = infer_predictions(skipped, classified_bursts)
            for burst, prediction in zip(skipped, inferred_predictions, strict=True):
                if self._tune_band(prediction.band):
                    ranges.append((burst.start, burst.stop, prediction))
        return sorted(ranges, key=lambda predicted_range: predicted_range[0])

    def _classify_frames(
        self, requests: list[_Request], background: Background
    ) -> list[tuple[_Request, FramePredictions]]:
        """Classify the frames of the `requests` that hold a signal in the search band."""
        in_band_requests, batch = [], []
        for request in requests:
            if band := self._tune_band(find_band(request.samples, background)):
                in_band_requests.append(request)
                batch.append((request.samples, band, request.max_classified_samples))
            else:
                self.budget.charge(len(request.samples), 0)
        results = list(zip(in_band_requests, self.classifier.classify_frames(batch), strict=True))
        for request, frame_predictions in results:
            self.budget.charge(len(request.samples), frame_predictions.frames.size)
        return results

    def _tune_band(self, band: Band | None) -> Band | None:
        """Apply `tune` and `bandwidth` to a measured band. Return None if it is elsewhere."""
        if not band:
            return None
        centre, width = band.centre, self.bandwidth or band.width
        if self.tune is not None:
            tuning_error = abs(wrap_frequency(self.tune - centre))
            if self.bandwidth or tuning_error <= _MAX_RELATIVE_OFFSET * width:
                centre = self.tune
            elif tuning_error > max(width, _MAX_TUNING_ERROR):
                return None
        return Band(centre, width, max(band.clearance, width))


def _is_receiver_noise(prediction: Prediction, background: Background) -> bool:
    """Return whether a burst is noise that fills most of the passband, as under gain control."""
    if prediction.reason != NOISE_LIKE or background.has_continuous_signal:
        return False
    floor, band = background.floor, prediction.band
    in_band = SearchBand(band.centre, band.width / 2).get_mask(len(floor))
    return bool(floor @ in_band > floor.sum() / 2)


def _split_request(request: _Request, boundaries: list[int]) -> list[_Request]:
    num_samples = len(request.samples)
    return [
        _Request(
            request.burst_index,
            request.start + first,
            request.samples[first:last],
            request.max_classified_samples * (last - first) // num_samples,
        )
        for first, last in pairwise([0, *boundaries, num_samples])
    ]


def _find_change_points(frame_predictions: FramePredictions) -> list[int]:
    """Return the sample indices at which the frames before and after differ most."""
    probabilities, centres = frame_predictions.probabilities, frame_predictions.frame_centres
    if len(probabilities) < 2 * _WINDOW_FRAMES:
        return []
    means = sliding_window_view(probabilities, _WINDOW_FRAMES, axis=0).mean(axis=2)
    distances = np.abs(means[_WINDOW_FRAMES:] - means[:-_WINDOW_FRAMES]).sum(axis=1) / 2
    windows = sliding_window_view(np.pad(distances, _WINDOW_FRAMES), 2 * _WINDOW_FRAMES + 1)
    is_peak = (windows.argmax(axis=1) == _WINDOW_FRAMES) & (distances > _MIN_CHANGE_DISTANCE)
    indices = _WINDOW_FRAMES + np.flatnonzero(is_peak)
    return ((centres[indices - 1] + centres[indices]) // 2).tolist()
