"""Builds synthetic records that pass `Record.verify`, for tests of tables and reports."""

import zlib
from datetime import UTC, datetime, timedelta

import numpy as np
from msgspec.structs import replace

from amcbench.leaderboard.load import build_leaderboard
from amcbench.records.record import (
    Cost,
    DataInfo,
    Epoch,
    Evaluation,
    EvaluationSpec,
    Hardware,
    ModelInfo,
    Record,
    Scores,
    Timing,
    compute_confusion_by_snr,
    compute_scores,
    hash_predictions,
    pack_predictions,
)
from amcbench.records.spec import ComponentSpec, Spec
from amcbench.records.store import Store, StoredResults
from amcbench.training.recipes import resolve_recipe
from amcbench.utils.files import hash_json
from amcbench.utils.options import split_options

CPU = Hardware("cpu", "Test CPU", 2)
GPU = Hardware("cuda", "Test GPU", 2)
START = datetime(2025, 1, 1, tzinfo=UTC)


def make_record(
    label="net",
    accuracy=0.6,
    *,
    seed=0,
    dataset="synth10a",
    standing="generated",
    identity=None,
    classes=("BPSK", "QAM16", "QAM64"),
    snrs=(-12.0, -4.0, 4.0, 10.0),
    frames_per_cell=25,
    duplicates=0,
    split="8:1:1",
    per_cell=None,
    recipe="short",
    setting=None,
    name=None,
    options=None,
    changed=None,
    added=(),
    developed_on=(),
    code="first",
    day=0,
    converged=True,
    cost=Cost(1000, 500_000, ()),  # noqa: B008
    validation=Scores(0.5123, 0.4987, 0.5, 0.5),  # noqa: B008
    predicted=None,
    **recipe_changes,
):
    """Build a record with exactly `accuracy`, higher at high SNR, unless `predicted` is given."""
    num_snrs = len(snrs) or 1
    labels = np.repeat(np.arange(len(classes)), num_snrs * frames_per_cell)
    snr_index = np.tile(np.repeat(np.arange(num_snrs), frames_per_cell), len(classes))
    if predicted is None:
        rng = np.random.default_rng([zlib.crc32(label.encode()), seed])
        signal_strength = snr_index / num_snrs + rng.normal(0, 0.2, len(labels))
        wrong_indices = np.argsort(signal_strength)[: round((1 - accuracy) * len(labels))]
        predicted = labels.copy()
        predicted[wrong_indices] += rng.integers(1, len(classes), len(wrong_indices))
        predicted %= len(classes)
    counts = compute_confusion_by_snr(
        snr_index, labels, np.asarray(predicted), num_snrs, len(classes)
    )
    spec = Spec(
        data=hash_json(identity or dataset),
        split=split,
        per_cell=per_cell,
        preprocessors=tuple(
            ComponentSpec(preprocessor, {}, hash_json(preprocessor)) for preprocessor in added
        ),
        model=ComponentSpec(
            name or split_options(label.partition("+")[0] if added else label)[0],
            {**(options or {}), **(changed or {})},
            hash_json(code),
        ),
        recipe=replace(resolve_recipe(recipe), **{"precision": "float32"} | recipe_changes),
        seed=seed,
        setting=setting,
    )
    return Record(
        key=spec.key,
        finished=START + timedelta(days=day),
        spec=spec,
        model=ModelInfo(
            label=label,
            changed_options=changed or {},
            added_preprocessors=added,
            description=f"About {label}",
            citation="",
            developed_on=developed_on,
        ),
        data=DataInfo(
            name=dataset,
            standing=standing,
            description="",
            classes=classes,
            snrs=snrs,
            frame_length=128,
            sizes=(8 * len(labels), len(labels), len(labels)),
            duplicates=duplicates,
        ),
        cost=cost,
        converged=converged,
        test=compute_scores(counts.sum(axis=0)),
        validation=validation,
        validation_loss=1.25 if converged else None,
        best_epoch=3,
        hardware=CPU,
        versions={},
        history=tuple(_make_epoch(epoch, converged, spec.recipe.precision) for epoch in (1, 2, 3)),
        confusion=counts.tolist(),
        packed_predictions=pack_predictions(np.asarray(predicted)),
    )


def _make_epoch(epoch, is_finite, precision):
    loss = 1 + 1 / epoch if is_finite else None
    return Epoch(
        training_loss=loss,
        training_accuracy=0.6 - 0.3 / epoch,
        validation_loss=loss and loss + 0.1,
        selection_loss=loss,
        validation_accuracy=0.55 - 0.3 / epoch,
        learning_rate=1e-3,
        seconds=10.0,
        precision=precision,
    )


def make_seed_records(label, accuracies, **keywords):
    return [
        make_record(label, accuracy, seed=seed, **keywords)
        for seed, accuracy in enumerate(accuracies)
    ]


def make_timing(record, ms=100.0, hardware=CPU, day=0):
    return Timing(
        key=record.key,
        finished=START + timedelta(days=day),
        hardware=hardware,
        versions={},
        precision="float32",
        batch_size=400,
        frames=record.data.sizes[2],
        trials_ms=(0.9 * ms, ms, 1.1 * ms),
        preprocessing_ms=ms / 10,
        latency_ms=ms / 50,
    )


def make_leaderboard(records, timings=(), papers=()):
    return build_leaderboard(StoredResults(list(records), list(timings), list(papers)))


def save_results(output_directory, records, timings=(), papers=(), evaluations=()):
    store, specs = Store(output_directory), {record.key: record.spec for record in records}
    for record in records:
        store.save_record(record)
    for timing in timings:
        store.save_timing(specs[timing.key], timing)
    for evaluation in evaluations:
        store.save_evaluation(specs[evaluation.key], evaluation)
    for paper in papers:
        store.save_paper(paper)
    return output_directory


def make_evaluation(record, scenario, *scores, levels=(), hardware=CPU, **fields):
    """Build the result of `scenario` on the test split. `scores` are `ScoreSeries`."""
    return Evaluation(
        key=record.key,
        run=hash_predictions(record),
        finished=START,
        trial=EvaluationSpec(
            data=record.spec.data,
            test_split=True,
            most_frames=None,
            scenario=ComponentSpec(scenario, {}, hash_json(scenario)),
            levels=levels,
            unit="dB" * bool(levels),
        ),
        data_label=record.data_label,
        hardware=hardware,
        versions={},
        frames=record.data.sizes[2],
        seen=0,
        left_out=(),
        absent=(),
        adaptations=(),
        scores=record.test,
        answers={},
        accuracy_by_snr=(),
        scenario_scores=scores,
        **fields,
    )
