"""A bound on the classification work per sample, so that no burst rate outruns real time.

Work is counted in frames, not in seconds, so the result does not depend on the machine's load.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import compress

import numpy as np

from amcbench_field.band import FRAME_LENGTH, RealArray
from amcbench_recordings.bursts import Burst
from amcbench_recordings.classification import UNSURE, Prediction
from amcbench_recordings.tuning import Band

INFERRED, TOO_MANY_BURSTS = "inferred", "too many bursts"
_FRAMES_PER_SECOND, _REFERENCE_SAMPLE_RATE = 950, 2.4e6
"""The budget. A higher or unknown sample rate gets the same per sample as the reference rate."""
_CAPACITY = 1024
_BURST_COST, _SAMPLE_COST = 3, 1 / 8192
"""The cost of measuring a burst's band and symbol rate, in frames: fixed, and per sample."""
_SKIPPED_BURST_COST = 0.45
"""The cost of a burst that is only detected, compared and written."""
_MIN_BURSTS = 4
_MIN_AGREEMENT = 0.9


class WorkBudget:
    """A token bucket that fills with each sample."""

    def __init__(self, sample_rate: float | None) -> None:
        self._frames_per_sample = _FRAMES_PER_SECOND / min(
            sample_rate or np.inf, _REFERENCE_SAMPLE_RATE
        )
        self._balance: float = _CAPACITY

    def refill(self, num_samples: int) -> None:
        self._balance = min(self._balance + num_samples * self._frames_per_sample, _CAPACITY)

    def charge(self, num_samples: int, num_classified_samples: int) -> None:
        cost = _BURST_COST + _SAMPLE_COST * num_samples + num_classified_samples / FRAME_LENGTH
        self._balance = max(self._balance - cost, -_CAPACITY)

    def allocate(self, bursts: Sequence[Burst]) -> dict[int, int]:
        """Select the bursts to classify. Map each one's index to its most samples to classify."""
        lengths = np.array([burst.stop - burst.start for burst in bursts])
        cost = _BURST_COST + _SAMPLE_COST * lengths.mean()
        max_bursts = max(int(self._balance / (cost + 1)), _MIN_BURSTS)
        indices = (
            list(range(len(bursts)))
            if len(bursts) <= max_bursts
            else _select_diverse_bursts(bursts, max_bursts)
        )
        self._balance -= _SKIPPED_BURST_COST * (len(bursts) - len(indices))
        max_samples = FRAME_LENGTH * max(self._balance - cost * len(indices), 0)
        fractions = np.maximum(lengths / lengths[indices].sum(), 1 / len(indices))
        return {index: int(max_samples * fractions[index]) for index in indices}


def _compute_features(bursts: Sequence[Burst]) -> RealArray:
    """Return each burst's centre, and the logarithms of its width, power and length."""
    features = np.array([(b.centre, b.width, b.power, b.stop - b.start) for b in bursts])
    features[:, 1:] = np.log2(features[:, 1:] + 1e-30)
    return features


def _compute_distances(features: RealArray, others: RealArray) -> RealArray:
    """Return pairwise distances. Under 1, the bands overlap and the rest is within 3 dB."""
    differences = np.abs(features[:, None] - others)
    offsets = np.minimum(differences[..., 0], 1 - differences[..., 0])
    differences[..., 0] = 2 * offsets / 2 ** features[:, None, 1]
    return differences.max(axis=2)


def _select_diverse_bursts(bursts: Sequence[Burst], num_selected: int) -> list[int]:
    """Select by farthest-point sampling, so that a rare transmitter is not left out."""
    features = _compute_features(bursts)
    indices, distances = [], np.full(len(bursts), np.inf)
    for _ in range(num_selected):
        indices.append(index := int(distances.argmax()))
        distances = np.minimum(distances, _compute_distances(features, features[[index]])[:, 0])
        distances[index] = -1
    return indices


def infer_predictions(
    bursts: Sequence[Burst], known: Sequence[tuple[Burst, Prediction]]
) -> list[Prediction]:
    """Label each of `bursts` as the similar bursts in `known`, if those agree."""
    predictions = []
    is_similar = (
        _compute_distances(_compute_features(bursts), _compute_features([b for b, _ in known])) < 1
        if known
        else np.zeros((len(bursts), 0), bool)
    )
    consensus_cache: dict[bytes, Prediction | None] = {}
    for burst, mask in zip(bursts, is_similar, strict=True):
        if (key := mask.tobytes()) not in consensus_cache:
            consensus_cache[key] = _find_consensus([pair[1] for pair in compress(known, mask)])
        predictions.append(
            consensus_cache[key]
            or Prediction(Band(burst.centre, burst.width), reason=TOO_MANY_BURSTS)
        )
    return predictions


def _find_consensus(predictions: list[Prediction]) -> Prediction | None:
    """Return the label, or else the family, that nearly all the labelled `predictions` share."""
    labelled = [prediction for prediction in predictions if prediction.label != UNSURE]
    if 2 * len(labelled) <= len(predictions):
        return None
    for field in "label", "family":
        ((value, count),) = Counter(getattr(p, field) for p in labelled).most_common(1)
        if value and count >= _MIN_AGREEMENT * len(labelled):
            agreeing = [p for p in labelled if getattr(p, field) == value]
            confidence = sum(p.confidence or 0 for p in agreeing) / len(predictions)
            return replace(
                agreeing[0], label=value, confidence=confidence, reason=INFERRED, symbol_rate=None
            )
    return None
