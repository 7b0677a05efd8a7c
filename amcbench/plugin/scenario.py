"""The `Scenario` component, and the types of its function's arguments."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol

if TYPE_CHECKING:
    from torch import Tensor

FrameSet = Literal["training", "validation", "unknown"]


@dataclass(frozen=True)
class Score:
    name: str
    unit: str = "%"
    """`%` marks a fraction, which tables show as a percentage."""
    higher_is_better: bool | None = True
    """None if neither direction is known to be better."""


@dataclass(frozen=True)
class Scenario:
    """A test of a trained model, for `evaluate --scenario`."""

    name: str
    function: Callable[..., Mapping[str, Any]]
    """`function(model, frames, labels, **options)` returns scores by name, the headline first.

    A parameter named `context` receives a `ScenarioContext`. Parameters with defaults are options.
    If a default is a tuple of numbers, those are the levels, and the function is called with each.
    """
    description: str = ""
    options: Mapping[str, Any] = field(default_factory=dict)
    """Defaults that override those in the function's signature."""
    unit: str = ""
    """The unit of the levels."""
    scores: tuple[Score, ...] = ()
    """Units and directions. An undeclared score other than `accuracy` has neither."""
    max_frames: int | None = None
    """The default of `--frames`. None is all test frames."""
    version: str | None = None
    """Replaces the code hash in a stored result. Change it whenever the results can change."""


class LabeledFrames(NamedTuple):
    frames: Tensor
    labels: Tensor
    """Indices into the model's classes; -1 for a class that it lacks."""
    snr: Tensor | None


class ScenarioContext(Protocol):
    """What a scenario may need besides the model and its test frames."""

    @property
    def snr(self) -> Tensor | None:
        """Each test frame's SNR label, or None if the data has none."""

    def load_frames(self, frame_set: FrameSet, max_frames: int | None = None) -> LabeledFrames:
        """Load the run's training or validation frames, or test frames of unknown classes."""

    def export_onnx(self, int8: bool = False) -> bytes:
        """Return the content of the file that `amcbench export` writes."""

    def measure_latency_ms(self, function: Callable[[], object]) -> float:
        """Return the median CPU latency of `function`, while other amcbench commands pause."""
