"""The hook specifications. A plugin module registers in the `amcbench` entry point group."""

import pluggy

from amcbench.plugin.components import Command, Dataset, Method, Model, Paper, Preprocessor, Reader
from amcbench.plugin.recipe import Recipe
from amcbench.plugin.scenario import Scenario

hookspec = pluggy.HookspecMarker("amcbench")
hookimpl = pluggy.HookimplMarker("amcbench")


@hookspec
def amcbench_datasets() -> list[Dataset]:
    """Return datasets for `--dataset NAME`."""


@hookspec
def amcbench_readers() -> list[Reader]:
    """Return file format readers for `--dataset PATH`."""


@hookspec
def amcbench_preprocessors() -> list[Preprocessor]:
    """Return preprocessors for `--preprocess` and for models to declare."""


@hookspec
def amcbench_models() -> list[Model]:
    """Return models for `--models`."""


@hookspec
def amcbench_papers() -> list[Paper]:
    """Return papers, with their models, experiments and published results."""


@hookspec
def amcbench_recipes() -> list[Recipe]:
    """Return recipes for `--recipe`."""


@hookspec
def amcbench_methods() -> list[Method]:
    """Return augmentations and losses for `--method`."""


@hookspec
def amcbench_scenarios() -> list[Scenario]:
    """Return tests of trained models for `evaluate --scenario`."""


@hookspec
def amcbench_commands() -> list[Command]:
    """Return additional commands, and their functions in `amcbench.api`."""
