"""Renders a model page's sections on repeating, verifying and merging its runs."""

from collections.abc import Sequence

from amcbench.leaderboard.load import Leaderboard
from amcbench.leaderboard.row import Row
from amcbench.leaderboard.run_options import format_run_command, get_run_options
from amcbench.leaderboard.tables import Table
from amcbench.records.record import Record
from amcbench.records.verification import CheckName, Verification, hash_claim, list_checked_runs
from amcbench.report import markdown
from amcbench.report.text import TextTable, format_percent
from amcbench.utils.logging import format_count, sanitize_text

_CHECK_TITLES: dict[CheckName, str] = {
    "cost": "Parameters and FLOPs",
    "predictions": "Predictions from the weights",
    "retraining": "Retraining with a new seed",
}
_CLAIM_NOTE = (
    "Anyone who can edit a record can also edit these marks. They count only if you, or a "
    "maintainer whom you trust, ran `amcbench verify` on the row."
)


def render_provenance(leaderboard: Leaderboard, table: Table, row: Row) -> list[str]:
    """Return the Markdown blocks of the row's command, checks and conflicting results."""
    command = format_run_command(get_run_options(table, row, leaderboard.tables))
    checks = {
        title: _describe_check(leaderboard, check, row.runs)
        for check, title in _CHECK_TITLES.items()
    }
    return [
        "## Command",
        f"    {sanitize_text(command)}",  # unlike a fenced block, this cannot be closed by its text
        markdown.format_definitions(_describe_requirements(table, row)),
        "## Checks",
        markdown.format_definitions(checks),
        _CLAIM_NOTE,
        *_render_conflicts(leaderboard, row),
    ]


def _describe_requirements(table: Table, row: Row) -> dict[str, str]:
    def format_versions(run: Record) -> str:
        versions = run.plugins | run.versions
        return ", ".join(f"{name} {version}" for name, version in versions.items())

    notes = {
        "The model was a Python object: replace its name by FILE.py:NAME.": (
            row.model.origin and not row.components[0].reference.file
        ),
        "Give the data's path, with any reader options that the run had.": table.data.reader,
    }
    return {
        "Software": "; ".join(dict.fromkeys(map(format_versions, row.runs))),
        "Note": " ".join(note for note, applies in notes.items() if applies),
    }


def _describe_check(leaderboard: Leaderboard, check: CheckName, runs: Sequence[Record]) -> str:
    def find_verifications(subject: Sequence[Record]) -> list[Verification]:
        stored = leaderboard.verifications.get(subject[0].key, ())
        return [
            mark
            for mark in stored
            if mark.check == check and mark.claim == hash_claim(subject, check)
        ]

    by_subject = [find_verifications(subject) for subject in list_checked_runs(check, runs)]
    marks = [mark for verifications in by_subject for mark in verifications]
    if not marks:
        return "not checked"
    if failures := [mark.detail for mark in marks if not mark.passed]:
        return f"FAILED ({'; '.join(dict.fromkeys(failures))})"
    latest = max(marks, key=lambda mark: mark.finished)
    scope = f" for {sum(map(bool, by_subject))} of {format_count(len(runs), 'seed')}"
    return (
        f"passed{scope * (not all(by_subject))} on {latest.finished:%Y-%m-%d}"
        + f" ({latest.detail})" * (check == "retraining")
    )


def _render_conflicts(leaderboard: Leaderboard, row: Row) -> list[str]:
    cells = [
        [directory, other.hardware.label, str(run.spec.seed), format_percent(other.test.accuracy)]
        for run in row.runs
        for directory, other in leaderboard.conflicts.get(run.key, ())
    ]
    if not cells:
        return []
    return [
        "## Other results of the same runs",
        "`amcbench merge` found these beside the ranked ones. Each directory works as an `--out`.",
        markdown.format_table(
            TextTable(["Directory", "Trained on", "Seed", "Accuracy %"], cells, 2)
        ),
    ]
