"""Derives the options of `amcbench run` that repeat a row's runs."""

import shlex
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import zip_longest

from amcbench.leaderboard.components import RecordedComponent
from amcbench.leaderboard.labels import get_typed_path
from amcbench.leaderboard.row import Row
from amcbench.leaderboard.tables import Table
from amcbench.plugin.recipe import abbreviate_recipe_field
from amcbench.plugin.reference import ComponentReference
from amcbench.records.spec import ComponentSpec
from amcbench.utils.options import join_options


def get_run_options(
    table: Table, row: Row, tables: Sequence[Table], typed: Sequence[ComponentReference] = ()
) -> dict[str, str]:
    """Return the options by their names in `RunConfig`. `tables` may hold the row of `--init`.

    A file has no directory, unless its component is among those that the user `typed`.
    """
    spec, arguments = row.runs[0].spec, defaultdict[str, list[str]](list)
    for component, typed_reference in zip_longest(row.components, typed):
        arguments[component.kind].append(_format_argument(component, typed_reference, tables))
    seeds = [str(run.spec.seed) for run in row.runs]
    options = {
        "models": arguments["model"][0],
        "preprocess": ",".join(arguments["preprocessor"]),
        "method": "+".join(arguments["method"]),
        "init": "".join(arguments["init"]),
        "freeze": "true" * spec.is_frozen,
        "dataset": table.data.name,
        "recipe": table.recipe_label,
        "epochs": str(spec.recipe.epochs),
        "tune": ":".join(
            f"{abbreviate_recipe_field(field)}={','.join(values)}"
            for field, values in table.search.items()
            if field in spec.trial_values
        ),
        "split": spec.split,
        "per_cell": str(spec.per_cell or ""),
        **table.setting.option_values,
        "precision": row.precisions[0] if len(row.precisions) == 1 else spec.recipe.precision,
        # A single number is a count, so a single seed needs a trailing comma.
        "seeds": str(len(seeds))
        if seeds[-1] == str(len(seeds) - 1)
        else ",".join(seeds) + "," * (len(seeds) == 1),
    }
    return {name: value for name, value in options.items() if value}


def _format_argument(
    component: RecordedComponent, typed: ComponentReference | None, tables: Sequence[Table]
) -> str:
    reference, path = component.reference, typed and get_typed_path(typed)
    if component.kind == "init":
        is_file = path and path.is_file()
        return str(path) if is_file else _find_init_source(component.spec, tables)
    file = str(path or reference.file)
    name = ComponentReference(file, reference.name, {}).qualified_name
    return join_options(name, {**reference.options, **component.changed_options})


def _find_init_source(init: ComponentSpec, tables: Sequence[Table]) -> str:
    """Return `ROW@TABLE` for the weights of a run in `tables`, and otherwise the stored name."""
    source = str(init.options["from"])
    matches = (
        f"{row.label}@{table.name}"
        for table in tables
        for row in table.rows + table.variants
        if any(source == f"{run.data.name}#{run.key[:6]}" for run in row.runs)
    )
    return next(matches, source)


def format_run_command(options: Mapping[str, str]) -> str:
    words = ["amcbench", "run"]
    for name, value in options.items():
        words += ["--freeze"] if name == "freeze" else [f"--{name.replace('_', '-')}", value]
    return shlex.join(words)
