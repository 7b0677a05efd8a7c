"""Classification of one segment of a recording."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray

from amcbench_field.band import OCCUPIED_FRACTION, ComplexArray, RealArray
from amcbench_recordings.context import (
    NOISE,
    OTHER,
    estimate_ask_rate,
    fill_pauses,
    is_clipped,
    merge_outlier_classes,
    separate_ask_from_am,
    separate_ofdm_from_noise,
)
from amcbench_recordings.families import get_family, get_field_classes
from amcbench_recordings.open_set import NoveltyDetector, load_detector
from amcbench_recordings.spectra import compute_periodograms, resample_spectrum
from amcbench_recordings.symbol_rate import estimate_symbol_rate
from amcbench_recordings.tuning import Band, extract_frames

if TYPE_CHECKING:
    from amcbench.commands import TrainedModel

UNSURE = "unsure"
TOO_SHORT, LOW_CONFIDENCE, UNLIKE_TRAINING = "too short", "low confidence", "unlike training"
NOISE_LIKE, UNKNOWN_MODULATION, CLIPPED = "like noise", "unknown modulation", "clipped"
_LEGACY_DESCRIPTION = "cut into frames as by `predict`"
"""Identifies this plugin's reader in records of release 0.2.0, which lack `data.reader`."""
_BATCH_SAMPLES = 1 << 16
_MIN_CLASSIFIED_SAMPLES, _MAX_CLASSIFIED_SAMPLES = 1 << 14, 1 << 17
"""Bounds on the frame samples classified per segment, otherwise a third of its length."""
_MIN_SYMBOLS = 16
_MIN_BANDWIDTH = 1 / 64
"""Replaces a width of 0, which is what a very short burst measures."""
_MIN_CLASS_FRACTION = 0.7
"""The fraction of its family's probability that a class needs to become the label."""
_MIN_SPECTRAL_OVERLAP = 0.5
_MIN_REFERENCE_PROBABILITY = 0.5
_RADIOML_AUDIO_BANDWIDTH = 0.04
"""The approximate bandwidth of AM and FM in RadioML, in cycles per sample."""


@dataclass(frozen=True)
class FrameClassifier:
    model: "TrainedModel"
    device: torch.device

    @property
    def matches_front_end(self) -> bool:
        """Whether the model was trained on frames tuned and resampled as `predict` does it."""
        data = self.model.record.data
        is_recordings = data.reader == "recordings" or _LEGACY_DESCRIPTION in data.description
        return is_recordings or (data.name, data.standing) == ("field", "generated")

    @cached_property
    def has_field_classes(self) -> bool:
        """Whether the classes that `context` corrects are present, with `field`'s meanings."""
        required = {NOISE, OTHER, "carrier", "OFDM", "ASK", "AM"}
        return self.model.record.data.name == "field" and required <= set(self.model.classes)

    @cached_property
    def detector(self) -> NoveltyDetector | None:
        return load_detector(self.model)

    @cached_property
    def families(self) -> NDArray[Any]:
        return np.array([get_family(name) for name in self.model.classes], object)

    def extract_frames(
        self, samples: ComplexArray, band: Band, decimation: float, max_samples: int
    ) -> tuple[ComplexArray, NDArray[np.intp]]:
        """Extract frames that total at most `max_samples`, but at least one frame."""
        frame_length = self.model.frame_length
        num_samples = min(max(len(samples) // 3, _MIN_CLASSIFIED_SAMPLES), _MAX_CLASSIFIED_SAMPLES)
        max_frames = max(min(num_samples, max_samples) // frame_length, 1)
        return extract_frames(
            samples, band, decimation, frame_length, max_frames, max(frame_length // 2, 1)
        )

    @torch.no_grad()
    def predict_frames(
        self, burst_frames: Sequence[ComplexArray]
    ) -> list[tuple[RealArray, RealArray]]:
        """Return the class probabilities and novelty of each burst's frames, in shared batches."""
        scaling = self.model.scaling
        bursts = [torch.from_numpy(np.stack([z.real, z.imag], 1)) for z in burst_frames]
        if not scaling.per_frame:
            bursts = [burst * scaling.compute_gain(burst) for burst in bursts]
        frames = scaling.apply(torch.cat(bursts)).float().to(self.device)
        batches = frames.tensor_split(-(-frames[:, 0].numel() // _BATCH_SAMPLES))
        outputs = [self._predict_batch(batch) for batch in batches if len(batch)]
        lengths = [len(burst) for burst in bursts]
        probabilities, novelty = (
            [rows.numpy() for rows in torch.cat(output).split(lengths)]
            for output in zip(*outputs, strict=True)
        )
        return list(zip(probabilities, novelty, strict=True))

    def _predict_batch(self, frames: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        if self.detector:
            logits, embeddings = self.model.logits_and_embeddings(frames)
            novelty = self.detector.compute_novelty(embeddings.cpu())
        else:
            logits, novelty = self.model(frames), torch.zeros(len(frames))
        # A frame with non-finite logits gets probability 0 for every class.
        return (logits.cpu().double() / self.model.temperature).softmax(dim=1).nan_to_num(), novelty


@dataclass(frozen=True)
class Prediction:
    band: Band
    label: str = UNSURE
    family: str | None = None
    confidence: float | None = None
    guess: str | None = None
    reason: str | None = None
    symbol_rate: float | None = None
    """In cycles per sample of the recording."""


@dataclass(frozen=True)
class FramePredictions:
    """A segment's frames and the reference model's class probabilities for each."""

    band: Band
    decimation: float
    frames: ComplexArray
    frame_centres: NDArray[np.intp]
    probabilities: RealArray
    novelty: RealArray
    """Over 1 for a frame that is unlike every class; 0 for a model without a detector."""


@dataclass(frozen=True)
class SegmentClassifier:
    selected: FrameClassifier
    reference: FrameClassifier
    """`selected` if it matches the front end, or else the bundled model."""
    min_confidence: float
    symbol_rate: float | None
    """From the user's options, in cycles per sample."""
    trained_samples_per_symbol: float

    def classify_frames(
        self, bursts: Sequence[tuple[ComplexArray, Band, int]]
    ) -> list[FramePredictions]:
        """Classify bursts in shared batches. Each is (samples, band, max_samples to classify)."""
        extracted = []
        for samples, band, max_samples in bursts:
            decimation = band.get_decimation(len(samples), self.reference.model.frame_length)
            # Wide FSK would not fit a frame at the rate that suits its symbol rate.
            if self.symbol_rate and band.width < 1.5 * self.symbol_rate:
                decimation = OCCUPIED_FRACTION / max(self.symbol_rate, band.width)
            frames, centres = self.reference.extract_frames(samples, band, decimation, max_samples)
            extracted.append((band, decimation, frames, centres))
        if not extracted:
            return []
        outputs = self.reference.predict_frames([burst[2] for burst in extracted])
        return [
            self._apply_context(FramePredictions(*burst, *output), samples)
            for burst, output, (samples, _, _) in zip(extracted, outputs, bursts, strict=True)
        ]

    def _apply_context(self, burst: FramePredictions, samples: ComplexArray) -> FramePredictions:
        if not self.reference.has_field_classes:
            return burst
        classes, width = self.reference.model.classes, burst.band.width * burst.decimation
        probabilities = merge_outlier_classes(burst.probabilities, classes)
        probabilities = separate_ask_from_am(probabilities, classes, burst.frames, width)
        probabilities = separate_ofdm_from_noise(probabilities, classes, samples, burst.band)
        return replace(burst, probabilities=fill_pauses(probabilities, classes))

    def classify_segment(
        self, samples: ComplexArray, frame_predictions: FramePredictions
    ) -> Prediction:
        # The frames' errors are correlated, so average their probabilities; do not multiply them.
        band, reference_probabilities = (
            frame_predictions.band,
            frame_predictions.probabilities.mean(axis=0),
        )
        symbol_rate = self.symbol_rate
        if not symbol_rate and (estimated_rate := self._estimate_symbol_rate(frame_predictions)):
            symbol_rate = (
                estimated_rate / frame_predictions.decimation
                if estimated_rate < 1.05 * frame_predictions.decimation
                else None
            )
        if self.selected is not self.reference:
            return self._classify_with_reference(
                samples, band, symbol_rate, reference_probabilities
            )
        if self.min_confidence and (band.width or _MIN_BANDWIDTH) * len(samples) < _MIN_SYMBOLS:
            return Prediction(band, reason=TOO_SHORT)
        prediction = self._select_label(band, symbol_rate, reference_probabilities)
        reason = self._get_rejection(samples, prediction, frame_predictions)
        if self.min_confidence and reason:
            return replace(prediction, label=UNSURE, family=None, reason=reason, symbol_rate=None)
        return prediction

    def _estimate_symbol_rate(self, burst: FramePredictions) -> float | None:
        class_index = int(burst.probabilities.mean(axis=0).argmax())
        width = burst.band.width * burst.decimation
        if self.reference.model.classes[class_index] == "ASK":
            return estimate_ask_rate(burst.frames, width)
        return estimate_symbol_rate(burst.frames, self.reference.families[class_index], width)

    def _get_rejection(
        self, samples: ComplexArray, prediction: Prediction, frames: FramePredictions
    ) -> str | None:
        """Return the reason why the model's label for the segment cannot be trusted, if any."""
        if self.reference.has_field_classes:
            if prediction.guess in (NOISE, OTHER):
                return NOISE_LIKE if prediction.guess == NOISE else UNKNOWN_MODULATION
            # QAM without its amplitude resembles PSK of a high order.
            if prediction.label in ("8PSK", "psk") and is_clipped(samples):
                return CLIPPED
        return UNKNOWN_MODULATION if np.median(frames.novelty) > 1 else None

    def _classify_with_reference(
        self,
        samples: ComplexArray,
        band: Band,
        symbol_rate: float | None,
        reference_probabilities: RealArray,
    ) -> Prediction:
        """Classify with the selected model, and reject signals unlike its training data.

        Its confidence does not drop on such signals, so the prediction is checked against the
        class's training spectrum and against the reference model.
        """
        model, is_analog = (
            self.selected.model,
            self.reference.families[reference_probabilities.argmax()] in ("am", "fm", "carrier"),
        )
        if is_analog and not symbol_rate:
            decimation = max(_RADIOML_AUDIO_BANDWIDTH / band.width, 1) if band.width else 1
        else:
            decimation = 1 / (
                self.trained_samples_per_symbol * (symbol_rate or band.width or 0.125)
            )
        if len(samples) < decimation * model.frame_length:
            return Prediction(band, reason=TOO_SHORT, symbol_rate=symbol_rate)
        frames, _ = self.selected.extract_frames(samples, band, decimation, _MAX_CLASSIFIED_SAMPLES)
        probabilities = self.selected.predict_frames([frames])[0][0].mean(axis=0)
        class_index = int(probabilities.argmax())
        guess, training_spectrum = model.classes[class_index], model.spectra[class_index]
        spectrum = compute_periodograms(frames, min(len(training_spectrum), frames.shape[1])).mean(
            axis=(0, 1)
        )
        overlap = np.minimum(
            _normalize_above_noise(resample_spectrum(spectrum, len(training_spectrum))),
            _normalize_above_noise(training_spectrum),
        ).sum()
        field_classes = get_field_classes(guess)
        reference_probability = (
            reference_probabilities @ np.isin(self.reference.model.classes, field_classes)
            if field_classes
            else 1
        )
        if self.min_confidence and (
            overlap < _MIN_SPECTRAL_OVERLAP or reference_probability < _MIN_REFERENCE_PROBABILITY
        ):
            confidence = float(probabilities[class_index])
            return Prediction(band, UNSURE, None, confidence, guess, UNLIKE_TRAINING, symbol_rate)
        return self._select_label(band, symbol_rate, probabilities)

    def _select_label(
        self, band: Band, symbol_rate: float | None, probabilities: RealArray
    ) -> Prediction:
        families, min_confidence = self.selected.families, self.min_confidence
        same_family = (families[:, None] == families) & families.astype(bool) | np.eye(
            len(families), dtype=bool
        )
        family_probabilities = same_family @ probabilities
        # The likeliest class of the likeliest family.
        class_index = int(
            np.argmax(
                probabilities * same_family[family_probabilities.argmax()]
                if min_confidence
                else probabilities
            )
        )
        guess, family = self.selected.model.classes[class_index], families[class_index]
        class_probability, family_probability = (
            float(probabilities[class_index]),
            float(family_probabilities[class_index]),
        )
        if not min_confidence or class_probability >= max(
            min_confidence, _MIN_CLASS_FRACTION * family_probability
        ):
            return Prediction(band, guess, family, class_probability, guess, None, symbol_rate)
        if family_probability >= min_confidence:
            return Prediction(band, family, family, family_probability, guess, None, symbol_rate)
        return Prediction(band, UNSURE, None, class_probability, guess, LOW_CONFIDENCE, symbol_rate)


def _normalize_above_noise(spectrum: RealArray) -> RealArray:
    """Return the fraction of the signal's power in each bin, after subtracting the noise floor."""
    excess = np.maximum(spectrum - np.quantile(spectrum, 0.4), 0)
    return excess / (excess.sum() or 1)
