"""The leaderboard: all tables and papers of an output directory."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from amcbench.leaderboard.labels import group_by
from amcbench.leaderboard.tables import Table, build_tables
from amcbench.plugin.components import Paper
from amcbench.records.record import Record
from amcbench.records.store import Store, StoredResults
from amcbench.records.verification import Verification
from amcbench.utils.logging import log, sanitize_text


@dataclass(frozen=True)
class Leaderboard:
    tables: tuple[Table, ...]
    """In front-page order."""
    papers: tuple[Paper, ...]
    corrupt_files: dict[Path, str]
    verifications: Mapping[str, list[Verification]] = field(default_factory=dict)
    """By run key."""
    conflicts: Mapping[str, list[tuple[str, Record]]] = field(default_factory=dict)
    """`StoredResults.conflicts`, by run key."""


def load_leaderboard(output_directory: Path) -> Leaderboard:
    """Read the leaderboard in `output_directory` and log each corrupt file. Write nothing."""
    contents = Store(output_directory).read_results()
    for message in contents.read_errors.values():
        log.warning(sanitize_text(message))
    return build_leaderboard(contents)


def build_leaderboard(
    contents: StoredResults, run_keys: Collection[str] | None = None
) -> Leaderboard:
    """Rank the runs in `contents`, optionally restricted to the given run keys."""
    return Leaderboard(
        tuple(build_tables(contents, run_keys)),
        tuple(contents.papers),
        contents.read_errors,
        group_by(contents.verifications, lambda verification: verification.key),
        group_by(contents.conflicts, lambda conflict: conflict[1].key),
    )
