"""Loads plugins from their entry points, and looks up their components by name."""

from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from importlib.metadata import EntryPoint, PackageNotFoundError, entry_points, version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import pluggy

from amcbench.plugin import hooks
from amcbench.plugin.components import Command, Dataset, Method, Model, Paper, Preprocessor, Reader
from amcbench.plugin.recipe import Recipe
from amcbench.plugin.scenario import Scenario
from amcbench.utils.errors import InputError, format_error, suggest_name


@dataclass
class ComponentRegistry[
    Component: (Dataset, Reader, Preprocessor, Model, Paper, Recipe, Method, Scenario, Command)
]:
    """All components of one type, each with the name of the plugin that provides it."""

    component_type: type[Component]
    load_errors: dict[str, str]
    entries: list[tuple[Component, str]] = field(default_factory=list)

    @property
    def type_name(self) -> str:
        return self.component_type.__name__.lower()

    def list_components(self) -> list[Component]:
        return [component for component, _ in self.entries]

    def list_names(self) -> list[str]:
        return list(dict.fromkeys(component.name for component in self.list_components()))

    def get_distributions(self, names: Collection[str]) -> dict[str, str]:
        """Return the version of each distribution that provides a component in `names`."""
        plugin_names = (plugin for component, plugin in self.entries if component.name in names)
        distributions = sorted({plugin.partition(":")[0] for plugin in plugin_names})
        with suppress(PackageNotFoundError):  # a plugin that was registered without an entry point
            return {distribution: version(distribution) for distribution in distributions}
        return {}

    def get(self, name: str, extra_suggestions: tuple[str, ...] = ()) -> Component:
        """Return the component `name`. If there is none, an error suggests a similar name."""
        matches = [entry for entry in self.entries if entry[0].name == name]
        if len(matches) > 1:
            plugin_names = " and ".join(plugin_name for _, plugin_name in matches)
            raise InputError(
                f"The {self.type_name} '{name}' is claimed by {plugin_names}. "
                "Uninstall or rename one."
            )
        if not matches:
            hint = suggest_name(name, [*self.list_names(), *extra_suggestions])
            if self.load_errors:
                hint += (
                    " Plugins that failed to load (see `amcbench list`): "
                    f"{', '.join(self.load_errors)}."
                )
            raise InputError(f"No {self.type_name} is named '{name}'. {hint}")
        return matches[0][0]


class Registry:
    def __init__(self) -> None:
        self.load_errors: dict[str, str] = {}
        """The error message of each plugin that failed to load."""
        self.datasets = ComponentRegistry(Dataset, self.load_errors)
        self.readers = ComponentRegistry(Reader, self.load_errors)
        self.preprocessors = ComponentRegistry(Preprocessor, self.load_errors)
        self.models = ComponentRegistry(Model, self.load_errors)
        self.recipes = ComponentRegistry(Recipe, self.load_errors)
        self.methods = ComponentRegistry(Method, self.load_errors)
        self.scenarios = ComponentRegistry(Scenario, self.load_errors)
        self.papers = ComponentRegistry(Paper, self.load_errors)
        self.commands = ComponentRegistry(Command, self.load_errors)

    @property
    def component_registries(self) -> list[ComponentRegistry[Any]]:
        return [value for value in vars(self).values() if isinstance(value, ComponentRegistry)]

    def register_plugin(self, plugin: object, plugin_name: str) -> None:
        """Register all components of `plugin`, or none if any of its hooks fails."""
        # A separate manager attributes each result and each exception to this plugin.
        manager = pluggy.PluginManager("amcbench")
        manager.add_hookspecs(hooks)
        manager.register(plugin)
        manager.check_pending()
        hook_results = []
        for component_registry in self.component_registries:
            hook = f"amcbench_{component_registry.type_name}s"
            expected_type = component_registry.component_type
            for components in getattr(manager.hook, hook)():
                if not isinstance(components, list | tuple) or not all(
                    isinstance(component, expected_type) for component in components
                ):
                    raise TypeError(f"{hook}() must return a list of {expected_type.__name__}")
                hook_results.append((component_registry, components))
        for component_registry, components in hook_results:
            component_registry.entries.extend((component, plugin_name) for component in components)


@cache
def get_registry() -> Registry:
    return _load_plugins(entry_points(group="amcbench"))


@cache
def get_command_registry() -> ComponentRegistry[Command]:
    """Load only the plugins that mention `amcbench_commands`, since the others import torch."""
    return _load_plugins(filter(_mentions_commands_hook, entry_points(group="amcbench"))).commands


def _mentions_commands_hook(entry_point: EntryPoint) -> bool:
    with suppress(Exception):
        spec = find_spec(entry_point.module)
        return bool(spec and b"amcbench_commands" in Path(str(spec.origin)).read_bytes())
    return False


def _load_plugins(plugin_entry_points: Iterable[EntryPoint]) -> Registry:
    plugin_registry = Registry()
    for entry_point in sorted(plugin_entry_points, key=lambda entry_point: entry_point.value):
        plugin_name = (
            f"{entry_point.dist.name}:{entry_point.name}" if entry_point.dist else entry_point.name
        )
        try:
            plugin_registry.register_plugin(entry_point.load(), plugin_name)
        except (Exception, SystemExit) as error:
            plugin_registry.load_errors[plugin_name] = format_error(error)
    return plugin_registry
