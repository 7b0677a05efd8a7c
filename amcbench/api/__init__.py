"""The commands as Python functions.

Each imports its implementation when it is called, so that `amcbench --help` does not load torch.
"""

from typing import Any

from amcbench.api.arguments import RunError
from amcbench.api.research import build, configure_device, frames, load, outputs, split
from amcbench.api.results import compare, leaderboard, plot
from amcbench.api.review import merge, verify
from amcbench.api.trained import evaluate, export, retime
from amcbench.api.training import check, data, profile, remove, run
from amcbench.plugin.registry import get_command_registry
from amcbench.runs.config import Cluster

__all__ = [
    "Cluster",
    "RunError",
    "build",
    "check",
    "compare",
    "configure_device",
    "data",
    "evaluate",
    "export",
    "frames",
    "leaderboard",
    "load",
    "merge",
    "outputs",
    "plot",
    "profile",
    "remove",
    "retime",
    "run",
    "split",
    "verify",
]


def __getattr__(name: str) -> Any:
    """Return the function of the plugin command `name`."""
    if not name.startswith("_") and name in get_command_registry().list_names():
        return get_command_registry().get(name).function
    raise AttributeError(f"module '{__name__}' has no attribute '{name}'")
