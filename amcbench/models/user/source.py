"""Finds the definition of a class or function that was passed as a Python object."""

import inspect
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from amcbench.records.origin import ComponentSource
from amcbench.utils.code_hash import CodeHasher


def find_object_source(builder: Any, is_named: bool = False) -> ComponentSource:
    """Return the file of `builder`, qualified by whatever its name does not identify.

    `is_named` means that the user gave it a name, as `Model(name, builder)` does.
    """
    bound_values: list[object] = []
    if isinstance(builder, partial):
        builder, bound_values = builder.func, [*builder.args, *sorted(builder.keywords.items())]
    target = inspect.unwrap(builder)
    members = vars(target).values() if inspect.isclass(target) else [target]
    functions = [inspect.unwrap(member) for member in members if inspect.isfunction(member)]
    module_name = getattr(target, "__module__", None) or ""
    # Prefer a function's globals, because another file may since have taken the module's name.
    namespaces = [function.__globals__ for function in functions]
    namespaces.append(getattr(sys.modules.get(module_name), "__dict__", {}))
    files = (space.get("__file__") for space in namespaces if space.get("__name__") == module_name)
    file = next(files, None)

    qualified_name = getattr(target, "__qualname__", "")
    if qualified_name != getattr(target, "__name__", ""):
        bound_values.append(qualified_name)
        for cell in (cell for function in functions for cell in function.__closure__ or ()):
            with suppress(ValueError):  # an empty cell
                bound_values += [cell.cell_contents] * (cell.cell_contents is not target)
    if qualified_name.endswith("<lambda>"):
        bound_values.append(target)  # a lambda has no name, so only its code identifies it
    qualifier = CodeHasher(tuple(bound_values)).digest if bound_values and not is_named else ""
    return ComponentSource(Path(file).resolve() if file else None, qualifier)
