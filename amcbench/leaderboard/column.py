"""A measured quantity of a table's rows, which every format and the cost plot can show."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from amcbench.leaderboard.row import Row
from amcbench.leaderboard.statistics import MeanStd
from amcbench.records.record import Hardware
from amcbench.utils.errors import InputError


@dataclass(frozen=True, eq=False, kw_only=True)
class Column:
    name: str
    """The name as typed in --columns, which is also the key in JSON and CSV."""
    heading: str
    get_value: Callable[[Row], MeanStd | None]
    """Returns the unscaled value over seeds, or None if it was not measured."""
    is_cost: bool = False
    """Whether lower values are better."""
    has_direction: bool = True
    """False if it is unknown whether lower or higher values are better."""
    scale: float = 1
    """The factor from the value to its displayed form: 100 for a percentage."""
    decimals: int | None = None
    """None shows at least three significant digits."""
    show_sd: bool = True
    axis_label: str = ""
    """The label in a plot, if it is not `heading`."""
    note: str = ""
    """A sentence that defines the quantity."""
    snr_indices: Sequence[int] = ()
    """For an accuracy of the stored predictions, its SNRs. Such a column has paired statistics."""
    device: Hardware | None = None
    scenario: str = ""
    counts_operators: bool = False
    """Whether the value is a lower bound for a row with uncounted operators."""

    def get_mean(self, row: Row) -> float | None:
        return value.mean if (value := self.get_value(row)) else None

    def to_displayed(self, number: float) -> float:
        """Scale `number` for a plot, rounded so that figure stamps are equal on every machine."""
        return round(number * self.scale, 3 if self.scale == 100 else 6)

    def require_direction(self) -> None:
        if not self.has_direction:
            raise InputError(
                f"{self.name} has no best value. Wrap its function in an amcbench.Scenario whose "
                "scores declare higher_is_better, and evaluate that."
            )

    def is_lower_bound(self, row: Row) -> bool:
        return self.counts_operators and bool(row.cost.uncounted)
