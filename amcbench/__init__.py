"""The public plugin interface. The commands' Python functions are in `amcbench.api`."""

from amcbench.plugin.components import (
    Command,
    Dataset,
    FrameArray,
    Frames,
    Impairment,
    Method,
    Metric,
    Model,
    Paper,
    PaperTable,
    Preprocessor,
    Reader,
    Standing,
    Sweep,
)
from amcbench.plugin.hooks import hookimpl
from amcbench.plugin.recipe import Recipe
from amcbench.plugin.scenario import Scenario, ScenarioContext, Score
from amcbench.utils.errors import InputError, NoResultsError, format_error, suggest_name
from amcbench.utils.files import atomic_create_path, cache_dir, locked
from amcbench.utils.logging import log, sanitize_text

__all__ = [
    "Command",
    "Dataset",
    "FrameArray",
    "Frames",
    "Impairment",
    "InputError",
    "Method",
    "Metric",
    "Model",
    "NoResultsError",
    "Paper",
    "PaperTable",
    "Preprocessor",
    "Reader",
    "Recipe",
    "Scenario",
    "ScenarioContext",
    "Score",
    "Standing",
    "Sweep",
    "atomic_create_path",
    "cache_dir",
    "format_error",
    "hookimpl",
    "locked",
    "log",
    "sanitize_text",
    "suggest_name",
]
