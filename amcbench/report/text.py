"""Number formatting and plain-text tables, for both the pages and the terminal."""

from collections.abc import Sequence
from dataclasses import dataclass

import msgspec

from amcbench.leaderboard.statistics import MeanStd

MISSING = "–"


@dataclass(frozen=True)
class TextTable:
    """A plain-text table. The first `num_label_columns` columns identify a row."""

    headings: Sequence[str]
    rows: Sequence[Sequence[str]]
    num_label_columns: int = 1
    notes: Sequence[str] = ()


def format_number(value: float | None, format_spec: str) -> str:
    return MISSING if value is None else format(value, format_spec)


def format_percent(fraction: float | MeanStd | None, decimals: int = 2) -> str:
    if isinstance(fraction, MeanStd):
        mean = format_percent(fraction.mean)
        return mean if fraction.sd is None else f"{mean} ± {format_percent(fraction.sd)}"
    return MISSING if fraction is None else f"{100 * fraction:.{decimals}f}"


def format_measurement(value: float | None) -> str:
    """Format a time or a count of millions with at least three significant digits."""
    if value is None:
        return MISSING
    return f"{value:,.{0 if value >= 1000 else 1}f}" if value >= 10 else f"{value:#.3g}"


def format_json(value: object) -> str:
    """Return indented JSON, with null for non-finite numbers."""
    return msgspec.json.format(msgspec.json.encode(value)).decode() + "\n"
