"""The component types that plugins return from their hooks."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Protocol

from amcbench.utils.options import Option

if TYPE_CHECKING:
    import click
    from numpy.typing import NDArray
    from torch import Tensor, nn

Standing = Literal["verified", "plausible", "other"]
DataStanding = Standing | Literal["generated", "user"]
STANDING_DESCRIPTIONS: dict[DataStanding, str] = {
    "verified": "verified: the official file, by its hash",
    "plausible": "plausible: shaped like the official data, but not a known file",
    "generated": "generated data, not RadioML",
    "other": "other: not the official data of that name",
    "user": "custom data",
}
"""Ordered from most to least trusted."""


class FrameArray(Protocol):
    """Real samples of shape [n, 2, L]: an array, or an object that reads a slice on demand."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __getitem__(self, rows: slice, /) -> NDArray[Any]: ...


@dataclass(frozen=True)
class Frames:
    """Labelled frames, in any order. Row 0 of a frame is I and row 1 is Q."""

    iq: FrameArray
    labels: NDArray[Any]
    """A class name (or an integer) for each frame."""
    snr: NDArray[Any] | None = None
    """Each frame's SNR label in dB, if the data has one."""
    groups: NDArray[Any] | None = None
    """Each frame's capture, by name or number. A capture's frames stay in one split."""
    parts: NDArray[Any] | None = None
    """For `--split official`: `training`, `validation` or `test` for each frame."""
    class_order: tuple[str, ...] | None = None
    """The class names in the order in which a file numbers them, for `--init` of a `state_dict`."""


@dataclass(frozen=True)
class Dataset:
    name: str
    load: Callable[[Path], Frames] | Callable[[], Frames]
    """Takes the path that `locate` returns, or no argument if `locate` is None."""
    description: str = ""
    version: str | None = None
    """For generated data: names the generator and its seed, and replaces a content hash."""
    locate: Callable[[Path | None], Path] | None = None
    """Finds or downloads the file, given the user's `--data` or `AMCBENCH_DATA` if any."""
    standing: Callable[[Path, Frames], Standing] | None = None
    """For a published dataset: whether this file and its frames are the official ones."""
    faults: tuple[str, ...] = ()
    imitates: str = ""
    """For generated data: the dataset whose published accuracies the pages compare with."""
    imitation_note: str = ""
    """The evidence that the imitation is close, which those pages show."""


@dataclass(frozen=True)
class Reader:
    """Opens a file given as `--dataset PATH`."""

    name: str
    accepts: Callable[[Path], bool]
    read: Callable[..., Frames]
    """`read(path, **options)`."""
    description: str = ""
    options: Mapping[str, Option] = field(default_factory=dict)
    """Defaults, which `--dataset PATH:option=value` overrides."""


@dataclass(frozen=True)
class Impairment:
    """Marks a preprocessor as a receiver impairment, which `evaluate --impair` sweeps."""

    option: str
    levels: tuple[float, ...]
    """The values that the option takes in turn, ascending."""
    unit: str
    rescale: bool = True
    """Whether to normalize each impaired frame as the training frames were, if they were."""
    averaged: bool = True
    """Whether it counts towards a model's mean impaired accuracy."""


@dataclass(frozen=True)
class Preprocessor:
    name: str
    build: Callable[..., nn.Module]
    """`build(**options)`: a module that maps frames, one by one, to frames."""
    description: str = ""
    options: Mapping[str, Option] = field(default_factory=dict)
    cached: bool = False
    """Whether training caches the output on disk. Set it for a slow preprocessor."""
    impairment: Impairment | None = None
    version: str | None = None
    """Replaces the code hash in a run's key. Change it whenever the results can change."""


@dataclass(frozen=True)
class Model:
    name: str
    build: Callable[..., nn.Module]
    """`build(shape, num_classes, **options)`: a module from [batch, *shape] to logits."""
    description: str = ""
    preprocessors: tuple[str, ...] = ()
    """Applied in order to raw I/Q. The option `view=NAME` replaces the last."""
    options: Mapping[str, Option] = field(default_factory=dict)
    extra_loss: Callable[[Any, Tensor], tuple[Tensor, Tensor]] | None = None
    """`extra_loss(network, inputs)`: the logits, and a scalar added to the cross-entropy."""
    cross_entropy_weight: float = 1.0
    citation: str = ""
    groups: tuple[str, ...] = ()
    """Names under which `--models` selects it together with others."""
    developed_on: tuple[str, ...] = ()
    """The datasets on which its design was chosen. Their tables say that they favour it."""
    version: str | None = None
    """Replaces the code hash in a run's key. Change it whenever the results can change."""
    former_options: Mapping[str, Option] = field(default_factory=dict)
    """For options added since a release: the values that rebuild that release's network."""
    pretrained: Path | None = None
    """An output directory of `run`, in which `--init` and `api.load` find weights by this name."""


@dataclass(frozen=True)
class Method:
    """An augmentation or loss for any model. It is applied to training batches only."""

    name: str
    function: Callable[..., Any]
    """`function(model, frames, labels)` returns the loss; `function(frames)`, augmented frames.

    An `nn.Module` class with such a `forward` works too. Parameters with defaults are options.
    """
    description: str = ""
    options: Mapping[str, Option] = field(default_factory=dict)
    """Defaults that override those in the function's signature."""
    suits: Callable[[Sequence[str]], bool] | None = None
    """`suits(class_names)`: whether it preserves these labels. If not, a recipe omits it."""
    version: str | None = None
    """Replaces the code hash in a run's key. Change it whenever the results can change."""
    labels: bool = True
    """False pre-trains: `function(model, frames)` returns the loss, and the run is not ranked."""


@dataclass(frozen=True)
class Command:
    name: str
    cli: click.Command
    function: Callable[..., Any] | None = None
    """Becomes `amcbench.api.NAME`."""

    @property
    def description(self) -> str:
        return self.cli.get_short_help_str(100)


def format_data_label(name: str, standing: DataStanding, identity: str) -> str:
    """Return `name` for official or generated data, and `name@HASH` for any other."""
    if standing in ("verified", "plausible", "generated"):
        return name
    return f"{'unofficial-' if standing == 'other' else ''}{name}@{identity[:8]}"


Quantity = Literal[
    "parameters",
    "validation_loss",
    "epochs",
    "prediction_ms",
    "latency_ms",
    "accuracy",
    "f1",
    "precision",
    "recall",
    "peak_accuracy",
    "confusion",
]


@dataclass(frozen=True)
class Metric:
    """One column of a paper's table. Rates are fractions, not percentages."""

    heading: str
    quantity: Quantity
    snr: tuple[float, float] | None = None
    """Only test frames with an SNR label in this closed range."""
    pairs: tuple[tuple[str, str], ...] = ()
    """For `confusion`: (true, predicted) classes, whose rates are averaged."""


@dataclass(frozen=True)
class PaperTable:
    title: str
    dataset: str
    metrics: tuple[Metric, ...]
    published: dict[str, tuple[float | None, ...]]
    """For each model, one value per metric; None where the paper reports none."""
    note: str = ""


@dataclass(frozen=True)
class Sweep:
    """A grid search over one or two options of a model, scored on validation data."""

    title: str
    dataset: str
    model: str
    options: dict[str, tuple[int | float | str, ...]]
    group: str = ""
    """The name under which `--models` selects every point of the sweep."""


@dataclass(frozen=True)
class Paper:
    name: str
    """`run --paper NAME` reruns it, and `--models NAME_paper` selects its models."""
    title: str
    models: tuple[str, ...]
    tables: tuple[PaperTable, ...] = ()
    sweeps: tuple[Sweep, ...] = ()
    confusion_snr: float | None = None
    """The SNR at which the paper draws confusion matrices; None for all test frames."""
