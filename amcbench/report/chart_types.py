"""The data of each kind of chart.

The field names are hashed into figure stamps and read by page.js.
"""

from collections.abc import Sequence

from msgspec import Struct

COLORS = (
    *("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000"),
    *("#882255", "#999933", "#332288"),
)
"""Color-blind safe: Okabe and Ito's palette without yellow, then three of Tol's colors."""
Values = Sequence[float | None]


class Series(Struct, omit_defaults=True):
    label: str
    x: Sequence[float]
    y: Values
    style: int | None
    """The index of the color and marker. None draws a gray background line."""
    sd: Values = ()
    """The standard deviation over seeds, drawn as a band."""
    dashed: bool = False


class Panel(Struct):
    y_label: str
    series: Sequence[Series]


class LineChart(Struct, omit_defaults=True):
    title: str
    source: str
    """The data and training budget, shown as a subtitle."""
    x_label: str
    panels: Sequence[Panel]
    x_names: Sequence[str] = ()
    """Tick labels for x = 0, 1, 2 and so on, if x is categorical."""
    logarithmic: bool = False


class HeatmapChart(Struct):
    title: str
    source: str
    x_label: str
    y_label: str
    columns: Sequence[str]
    rows: Sequence[str]
    panels: dict[str, Sequence[Values]]
    """Percentages by [row][column], keyed by panel title."""


class Point(Struct, omit_defaults=True):
    label: str
    cost: float
    accuracy: float
    """The score on the y axis, which need not be an accuracy."""
    on_front: bool
    sd: float | None = None
    style: int | None = None
    over_budget: bool = False


class TradeoffChart(Struct, omit_defaults=True):
    title: str
    source: str
    x_label: str
    points: Sequence[Point]
    y_label: str = "Test accuracy (%)"
    has_budget: bool = False
    limit: float | None = None
    """The budget's maximum of the cost on the x axis."""


class EmbeddingChart(Struct):
    title: str
    source: str
    classes: Sequence[str]
    panels: dict[str, Sequence[tuple[float, float, int, float | None, int]]]
    """Each frame's x, y, class, SNR and dataset index, keyed by panel title."""


class DumbbellChart(Struct):
    title: str
    source: str
    x_label: str
    rows: Sequence[str]
    sides: dict[str, Values]
    """Two series with one value for each row, keyed by legend label."""


Plot = LineChart | HeatmapChart | TradeoffChart | EmbeddingChart
"""The chart types of `amcbench plot`."""
Chart = Plot | DumbbellChart
