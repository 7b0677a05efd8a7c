"""The stored formats: a run's record, and its timings and evaluations.

Field names are JSON keys, and some are hashed into file names. Do not rename them.
"""

import math
import zlib
from datetime import datetime
from typing import Annotated

import numpy as np
from msgspec import Meta, Struct, field, structs

from amcbench.plugin.components import DataStanding, format_data_label
from amcbench.plugin.recipe import Precision
from amcbench.records.origin import Origin
from amcbench.records.spec import ComponentSpec, HexDigest, Spec
from amcbench.utils.array_types import IntArray
from amcbench.utils.files import hash_json
from amcbench.utils.options import Option

FORMAT_VERSION = 1


class Scores(Struct, frozen=True):
    accuracy: float
    f1: float
    precision: float
    recall: float


def compute_confusion_by_snr(
    snr_index: IntArray, labels: IntArray, predicted: IntArray, num_snrs: int, num_classes: int
) -> IntArray:
    """Return the confusion counts, of shape [SNR, true class, predicted class]."""
    flat_index = (snr_index.astype(np.int64) * num_classes + labels) * num_classes + predicted
    counts = np.bincount(flat_index, minlength=num_snrs * num_classes**2)
    return counts.reshape(num_snrs, num_classes, num_classes)


def compute_scores(confusion: IntArray) -> Scores:
    """Compute accuracy and macro averages from a [true, predicted] confusion matrix.

    A class that is never predicted has precision 0.
    """
    actual, predicted = confusion.sum(axis=1), confusion.sum(axis=0)
    present = actual + predicted > 0
    num_correct, actual, predicted = (
        confusion.diagonal()[present],
        actual[present],
        predicted[present],
    )
    return Scores(
        accuracy=float(num_correct.sum() / actual.sum()),
        f1=float(np.mean(2 * num_correct / (actual + predicted))),
        precision=float(np.mean(num_correct / np.maximum(predicted, 1))),
        recall=float(np.mean(num_correct / np.maximum(actual, 1))),
    )


Timestamp = Annotated[datetime, Meta(tz=True)]


class DataInfo(Struct, frozen=True, kw_only=True):
    name: str
    """The name of the registered dataset, or of the file."""
    standing: DataStanding
    """`user` is a file or plugin that claims to be no published dataset."""
    description: str
    classes: tuple[str, ...]
    snrs: tuple[float, ...]
    """Ascending; empty if the data has no SNR labels."""
    frame_length: int
    sizes: tuple[int, int, int]
    """Training, validation and test frames used."""
    duplicates: int
    """Validation and test frames identical to a frame of an earlier split."""
    grouping: str = ""
    """A sentence on how related frames were kept in one split; empty if frames were not grouped."""
    reader: str = ""
    """The `Reader` that opened the file. Empty for a registered dataset, and before 0.3.0."""
    fingerprint: tuple[float, ...] = ()
    """As `LoadedDataset.fingerprint`. Empty up to release 0.3.0."""
    imitates: str = ""
    imitation_note: str = ""

    def __post_init__(self) -> None:
        # Records up to 0.3.0 lack these two fields, which only this dataset had values for.
        if (self.name, self.standing, self.imitates) == ("synth10a", "generated", ""):
            structs.force_setattr(self, "imitates", "rml10a")
            structs.force_setattr(
                self,
                "imitation_note",
                "Nine networks that others trained on the real file score within one point of "
                "their real accuracy on synth10a. docs/synthetic.md in amcbench's repository "
                "lists them.",
            )


class ModelInfo(Struct, frozen=True, kw_only=True):
    """How a model was requested. Tables recompute their labels, since defaults can change."""

    label: str
    """`mcldnn`, `tcn_gru:kernel=3`, `mcldnn+svd_entropy`, `my_net.py:MyNet`."""
    changed_options: dict[str, Option]
    """Options that differ from the defaults. Any makes the run a variant, which is not ranked."""
    added_preprocessors: tuple[str, ...]
    """The `+` suffixes of the label: the user's preprocessors, methods and initial weights."""
    description: str
    citation: str
    developed_on: tuple[str, ...] = ()
    name: str = ""
    """The label without options or preprocessors. Empty in the records of release 0.1.0."""
    origin: str = ""
    """Empty for a plugin, `python` for an object, or a hash of the file's path from `--out`."""
    place: tuple[str, ...] = ()
    """The last components of that file's path: up to two directories, and its name."""
    added_origins: tuple[Origin, ...] | None = None
    """The origin of each of `added_preprocessors`. None in the records of earlier releases."""
    workspace: str = ""
    """The ID of the `--out` that the origins are relative to."""
    call: str = ""
    """How a user's class or function was called."""


class Cost(Struct, frozen=True):
    parameters: int
    """The learned real numbers, frozen ones included. Before 0.3.0, only trainable elements."""
    macs: int | None
    """Multiply-adds per frame; None if the model could not be traced."""
    uncounted: tuple[str, ...]
    """Operators that `macs` excludes."""
    trainable_parameters: int | None = None
    """None if all `parameters` are trainable."""

    @property
    def num_trainable(self) -> int:
        return self.parameters if self.trainable_parameters is None else self.trainable_parameters

    @property
    def flops(self) -> int | None:
        return None if self.macs is None else 2 * self.macs


class Epoch(Struct, frozen=True, kw_only=True, gc=False):
    """A loss is None where it was not finite. Pre-training has no accuracy or validation loss."""

    training_loss: float | None
    training_accuracy: float | None
    validation_loss: float | None
    """Plain cross-entropy."""
    selection_loss: float | None
    """The model's total loss on the validation split, which selects the best epoch.

    In pre-training it is the training loss, which drives only the schedule and early stopping.
    """
    validation_accuracy: float | None
    learning_rate: float
    precision: Precision = "float32"
    """The precision used: float32 if the model failed its parity check in the recipe's."""
    seconds: float


class Hardware(Struct, frozen=True):
    kind: str
    """`cpu`, `cuda` or `mps`."""
    name: str
    threads: int

    @property
    def label(self) -> str:
        if self.kind != "cpu":
            return f"GPU: {self.name}"
        return f"CPU: {self.name}, {self.threads} thread{'s' * (self.threads > 1)}"


class Record(Struct, frozen=True, kw_only=True):
    format: int = FORMAT_VERSION
    key: HexDigest
    finished: Timestamp
    spec: Spec
    model: ModelInfo
    data: DataInfo
    cost: Cost
    converged: bool
    """False at chance on validation, or after a loss that was not finite. True in pre-training."""
    test: Scores
    validation: Scores
    validation_loss: float | None
    best_epoch: int
    """Counted from 1; 0 if no epoch had a finite loss."""
    hardware: Hardware
    versions: dict[str, str]
    history: tuple[Epoch, ...]
    confusion: list[list[list[int]]]
    """Test counts by [SNR][true][predicted]; one layer if the data has no SNR labels."""
    packed_predictions: bytes
    """The class predicted for each test frame, ordered by true class, then SNR."""
    unanswered: int = 0
    """Test frames whose logits were not finite. Each is stored as its true class + 1."""
    recipe_changes: tuple[str, ...] = ()
    """The fields, besides the epochs, in which the recipe differed from the named recipe."""
    restarts: int = 0
    """How often the run did not converge and started again at a third of the learning rate."""
    plugins: dict[str, str] = {}
    """The version of each distribution that provided a component. Empty up to release 0.3.0."""
    outside_weights: bool = False
    """Whether weights entered the run for which it cannot be verified that they saw no test frame.

    Records before 0.3.0 have only `spec.init.outside`.
    """

    @property
    def data_label(self) -> str:
        return format_data_label(self.data.name, self.data.standing, self.spec.data)

    def get_confusion_counts(self) -> IntArray:
        return np.array(self.confusion, dtype=np.int64)

    def unpack_predictions(self) -> IntArray:
        return np.frombuffer(zlib.decompress(self.packed_predictions), dtype="<u2")

    def get_test_cells(self) -> tuple[IntArray, IntArray]:
        """Return each test frame's true class and SNR index, in the order of the predictions."""
        sizes = self.get_confusion_counts().sum(axis=2).T
        labels, snr_index = np.indices(sizes.shape, dtype=np.int32).reshape(2, -1)
        return np.repeat(labels, sizes.ravel()), np.repeat(snr_index, sizes.ravel())

    def validate_consistency(self) -> None:
        """Raise ValueError if the key, confusion, predictions and scores are inconsistent."""
        counts, num_classes = self.get_confusion_counts(), len(self.data.classes)
        if self.key != self.spec.key:
            raise ValueError(f"key {self.key} does not match the spec's hash {self.spec.key}")
        if counts.shape != (len(self.data.snrs) or 1, num_classes, num_classes):
            raise ValueError(f"confusion has shape {counts.shape}, not [snrs, classes, classes]")
        predicted = self.unpack_predictions()
        if not 0 < len(predicted) == counts.sum() == self.data.sizes[2]:
            raise ValueError(
                f"{len(predicted)} predictions and {counts.sum()} confusion counts do not match "
                f"{self.data.sizes[2]} test frames"
            )
        by_cell = counts.swapaxes(0, 1).reshape(-1, num_classes)  # in the order of the predictions
        flat_index = np.repeat(np.arange(0, by_cell.size, num_classes), by_cell.sum(axis=1))
        flat_index += predicted
        if predicted.max() >= num_classes or not np.array_equal(
            by_cell.ravel(), np.bincount(flat_index, minlength=by_cell.size)
        ):
            raise ValueError("confusion does not match packed_predictions")
        expected_scores = structs.astuple(compute_scores(counts.sum(axis=0)))
        if not all(map(math.isclose, structs.astuple(self.test), expected_scores)):
            raise ValueError("the test scores do not match packed_predictions")


def pack_predictions(predicted: IntArray) -> bytes:
    return zlib.compress(predicted.astype("<u2").tobytes(), level=9)


class Timing(Struct, frozen=True, kw_only=True):
    """Times from raw frames to logits, for one run on one device."""

    format: int = FORMAT_VERSION
    key: HexDigest
    finished: Timestamp
    hardware: Hardware
    versions: dict[str, str]
    precision: str
    batch_size: int
    frames: int
    trials_ms: Annotated[tuple[float, ...], Meta(min_length=1)]
    """The duration of each pass over the whole test split."""
    preprocessing_ms: float
    """The time per pass spent in the preprocessors."""
    latency_ms: float | None
    """The median time at batch size 1. None if the model fails on a single frame."""
    untrained: bool = False
    """The run's weights were missing, so its network was timed with its initial weights."""

    @property
    def prediction_ms(self) -> float:
        return sum(self.trials_ms) / len(self.trials_ms)


class EvaluationSpec(Struct, frozen=True, kw_only=True):
    """The data and scenario of an evaluation. Only evaluations with equal ones are compared."""

    data: HexDigest
    test_split: bool
    """The run's own test split; otherwise all of the data."""
    most_frames: int | None
    scenario: ComponentSpec | None = field(default=None, name="impairment")
    """Its name includes the overridden options. Its options exclude the swept one."""
    levels: tuple[float, ...] = ()
    """Empty if the scenario sweeps no option."""
    unit: str = ""


class ScoreSeries(Struct, frozen=True):
    """One score of a scenario, with one value per level, or one value if there are no levels."""

    name: str
    values: tuple[float, ...]
    unit: str = "%"
    """`%` marks a fraction, which tables show as a percentage."""
    higher_is_better: bool | None = True
    """None if the scenario does not declare it."""
    by_snr: tuple[dict[str, float], ...] = ()
    """Per level, the score by SNR label. Empty if the scenario does not report it."""


class Evaluation(Struct, frozen=True, kw_only=True):
    format: int = FORMAT_VERSION
    key: HexDigest
    run: HexDigest
    """A hash of the run's predictions, since retraining keeps the key."""
    finished: Timestamp
    trial: EvaluationSpec
    data_label: str
    hardware: Hardware
    versions: dict[str, str]
    frames: Annotated[int, Meta(gt=0)]
    seen: int
    """The number of frames excluded because the model trained or validated on them."""
    left_out: tuple[str, ...]
    """The data's classes that the model does not have."""
    absent: tuple[str, ...]
    """The model's classes that the data does not have. Predicting one is an error."""
    adaptations: tuple[str, ...]
    """Descriptions of the conversions that adapted the frames to the model."""
    scores: Scores
    """Without the scenario, as are the next two."""
    answers: dict[str, dict[str, int]]
    """Prediction counts by true class, then by predicted class, with the model's class names."""
    accuracy_by_snr: tuple[tuple[float, float], ...]
    scenario_scores: tuple[ScoreSeries, ...] = ()
    """The first is the headline score."""
    is_impairment: bool = False
    is_averaged: bool = False
    """Whether it is an impairment that counts towards the mean impaired accuracy."""
    impaired: tuple[float, ...] = ()
    """An impairment's accuracies in files up to 0.3.0. Decoding moves them to `scenario_scores`."""
    unanswered: int = 0
    """Frames whose logits were not finite, at any level. They count as wrong."""

    def __post_init__(self) -> None:
        if self.impaired and self.trial.scenario:
            migrated = {
                "scenario_scores": (ScoreSeries("accuracy", self.impaired),),
                "is_impairment": True,
                # These releases excluded this impairment from the mean by its name.
                "is_averaged": self.trial.scenario.name.partition(":")[0] != "gain",
                "impaired": (),
            }
            for name, value in migrated.items():
                structs.force_setattr(self, name, value)
        expected_lengths = {len(self.trial.levels) or 1} if self.trial.scenario else set()
        if {len(series.values) for series in self.scenario_scores} != expected_lengths:
            raise ValueError(f"scenario_scores does not match the levels {self.trial.levels}")

    def matches_record(self, record: Record) -> bool:
        return (self.key, self.run) == (record.key, hash_predictions(record))


def hash_predictions(record: Record) -> str:
    return hash_json(record.unpack_predictions().tobytes())[:16]


class RunRequest(Struct, frozen=True, kw_only=True):
    """A request for a run. Tables show the most recently requested code."""

    format: int = FORMAT_VERSION
    key: HexDigest
    asked: Timestamp
    model: ModelInfo
    spec: Spec | None = None
    """Set if the run was unfinished, and so had no record that holds it."""


class CodeAlias(Struct, frozen=True, kw_only=True):
    """Maps a component's `identity` to the `name` and `code` hash in an earlier release's keys."""

    format: int = FORMAT_VERSION
    identity: HexDigest
    name: str
    code: HexDigest
