"""`list` and `new-plugin`."""

import shlex
from pathlib import Path

import click


@click.command("list")
def list_plugins() -> None:
    """Show what the installed plugins offer, and any that are broken."""
    from rich.console import Console
    from rich.table import Column, Table

    from amcbench.inference.scenarios import get_scenario_defaults
    from amcbench.models.resolve import list_model_groups
    from amcbench.plugin.components import Method, Paper
    from amcbench.plugin.registry import get_registry
    from amcbench.plugin.scenario import Scenario
    from amcbench.training.methods import get_method_defaults
    from amcbench.utils.options import join_options

    plugins, console = get_registry(), Console(markup=False, highlight=False, emoji=False)

    def print_table(title: str, rows: list[tuple[str, ...]]) -> None:
        if rows:
            columns = (Column(no_wrap=True, overflow="fold") for _ in rows[0][1:])
            table = Table(*columns, Column(overflow="fold"), box=None, show_header=False)
            for row in rows:
                table.add_row(*row)
            console.print(title, style="bold")
            console.print(table, "")

    for component_registry in plugins.component_registries:
        rows = []
        for component, owner in component_registry.entries:
            defaults = getattr(component, "options", {})
            if isinstance(component, Method):
                defaults = get_method_defaults(component)
            elif isinstance(component, Scenario):
                defaults = get_scenario_defaults(component)
            options = join_options("", defaults).replace(":", " ")
            description = (
                component.title if isinstance(component, Paper) else component.description or ""
            )
            rows.append(
                (component.name, owner, description + (f"\nOptions:{options}" if options else ""))
            )
        print_table(f"{component_registry.type_name.capitalize()}s", list(rows))
    print_table(
        "Groups of models",
        [(name, _format_group_members(names)) for name, names in list_model_groups().items()],
    )
    for owner, error in plugins.load_errors.items():
        click.echo(f"Broken plugin {owner}: {error}")


def _format_group_members(names: list[str]) -> str:
    models = dict.fromkeys(name.partition(":")[0] for name in names)
    return ("variants of " if len(models) < len(names) else "") + ", ".join(models)


@click.command("new-plugin")
@click.argument("name")
def new_plugin(name: str) -> None:
    """Write an installable amcbench-plugin-NAME with a model, a test and a README."""
    from amcbench.scaffold import write_plugin

    directory, model = write_plugin(name, Path())
    click.echo(f"Wrote {directory}. Next:")
    click.echo(f"  pip install -e {shlex.quote(f'./{directory}')}")
    click.echo(f"  amcbench check {model}")
