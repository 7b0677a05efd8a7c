"""Builds the text tables of `evaluate` results."""

from collections import Counter
from collections.abc import Sequence

from amcbench.leaderboard.evaluations import (
    EvaluationGroup,
    compute_impaired_accuracy,
    group_complete_sweeps,
)
from amcbench.leaderboard.labels import group_by
from amcbench.leaderboard.row import SCORE_NAMES
from amcbench.records.record import Evaluation
from amcbench.report.summary import format_non_finite_note
from amcbench.report.text import TextTable, format_percent
from amcbench.utils.logging import format_count


def describe_evaluation(evaluation: Evaluation) -> list[str]:
    """Describe the frames that were scored, excluded or adapted."""
    split_prefix = "the test split of " * evaluation.trial.test_split
    lines = [
        f"Scored on {format_count(evaluation.frames, 'frame')} "
        f"of {split_prefix}{evaluation.data_label}."
    ]
    if evaluation.seen:
        lines.append(
            f"Left out: {format_count(evaluation.seen, 'frame')} seen in training or validation."
        )
    if evaluation.left_out:
        lines.append(
            f"Not in the accuracy, as the model lacks them: {', '.join(evaluation.left_out)}."
        )
    if evaluation.absent:
        lines.append(f"Not in this data, so wrong as answers: {', '.join(evaluation.absent)}.")
    return [*lines, *evaluation.adaptations]


def build_robustness_table(sweeps: Sequence[EvaluationGroup]) -> TextTable:
    rows = []
    for label, model_sweeps in group_complete_sweeps(sweeps).items():
        unimpaired, impaired = (
            model_sweeps[0].get_score("accuracy").mean,
            compute_impaired_accuracy(model_sweeps),
        )
        worst = min(model_sweeps, key=lambda sweep: compute_impaired_accuracy([sweep]))
        scores = (format_percent(rate, 1) for rate in (unimpaired, impaired, unimpaired - impaired))
        rows.append([label, worst.impairment, *scores, str(len(model_sweeps[0].evaluations))])
    headings = ["Model", "Weakest under", "Unimpaired %", "Impaired %", "Drop", "Seeds"]
    excluded = " and ".join(
        sorted({sweep.scenario for sweep in sweeps if not sweep.first.is_averaged})
    )
    note = "Impaired: the mean accuracy over each impairment's levels, then over " + (
        f"all but {excluded}." if excluded else "the impairments."
    )
    return TextTable(
        headings, rows, num_label_columns=2, notes=[note, *get_evaluation_notes(sweeps)]
    )


def build_scores_table(results: Sequence[EvaluationGroup]) -> TextTable:
    rows = [
        [
            result.label,
            *(format_percent(result.get_score(name)) for name in SCORE_NAMES),
            str(len(result.evaluations)),
        ]
        for result in results
    ]
    headings = ["Model", "Accuracy %", "F1 %", "Precision %", "Recall %", "Seeds"]
    return TextTable(headings, rows, notes=get_evaluation_notes(results))


def build_class_table(results: Sequence[EvaluationGroup]) -> TextTable:
    def format_cell(class_name: str, predictions: Counter[str]) -> str:
        ((most_common, _),) = predictions.most_common(1)
        return f"({most_common}) " * (most_common != class_name) + format_percent(
            predictions[class_name] / predictions.total(), 1
        )

    rows = [
        [
            class_name,
            *(format_cell(class_name, result.count_predictions(class_name)) for result in results),
        ]
        for class_name in results[0].first.answers
    ]
    note = "Accuracy % by class. In brackets: the commonest answer, where it is a wrong one."
    return TextTable(["Class", *(result.label for result in results)], rows, notes=[note])


def get_evaluation_notes(results: Sequence[EvaluationGroup]) -> list[str]:
    counts = {
        label: max(evaluation.unanswered for result in group for evaluation in result.evaluations)
        for label, group in group_by(results, lambda result: result.label).items()
    }
    non_finite_notes = (
        f"{label}: {format_non_finite_note(num_frames)}"
        for label, num_frames in counts.items()
        if num_frames
    )
    return [*describe_evaluation(results[0].first), *non_finite_notes]
