"""The decorators and options that give a plugin's command the behaviour of the built-in ones."""

from typing import TYPE_CHECKING

from amcbench.api.arguments import PathArgument, validate_arguments
from amcbench.cli.options import command, device, drop_none, out, text_or_json, trained
from amcbench.runs.config import DEFAULT_DEVICE as DEVICE
from amcbench.runs.config import DEFAULT_OUT as OUT

if TYPE_CHECKING:
    from amcbench.inference.trained_model import TrainedModel
    from amcbench.leaderboard.query import Selectors

__all__ = [
    "DEVICE",
    "OUT",
    "PathArgument",
    "Selectors",
    "TrainedModel",
    "command",
    "device",
    "drop_none",
    "out",
    "text_or_json",
    "trained",
    "validate_arguments",
]
