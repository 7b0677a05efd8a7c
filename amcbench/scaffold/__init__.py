"""Generates a new plugin project from the templates in this package."""

import re
from importlib.resources import files
from pathlib import Path
from string import Template

from amcbench.models.resolve import list_model_groups
from amcbench.plugin.registry import get_registry
from amcbench.utils.errors import InputError

_TEMPLATE_PATHS = {
    "pyproject": "pyproject.toml",
    "readme": "README.md",
    "plugin": "amcbench_plugin_$model/__init__.py",
    "model": "amcbench_plugin_$model/model.py",
    "test": "tests/test_$model.py",
}


def write_plugin(name: str, parent_directory: Path) -> tuple[Path, str]:
    """Write the project under `parent_directory`. Return its directory and its model's name."""
    model_name = name.lower().removeprefix("amcbench-plugin-").replace("-", "_")
    if not re.fullmatch(r"[a-z][a-z0-9]*(_[a-z0-9]+)*", model_name) or len(model_name) > 60:
        raise InputError(
            f"{name!r} is not a valid package name. Start with a letter, and use up to 60 "
            "letters and digits with single - or _ between them."
        )
    if model_name in get_registry().models.list_names() or model_name in list_model_groups():
        raise InputError(f"A model or group is already named '{model_name}'. Choose another name.")
    variables = {"model": model_name, "project": f"amcbench-plugin-{model_name.replace('_', '-')}"}
    project_directory = parent_directory / variables["project"]
    if project_directory.exists():
        raise InputError(f"{project_directory} already exists. Move it, or choose another name.")
    for template, relative_path in _TEMPLATE_PATHS.items():
        text = (files(__name__) / f"{template}.template").read_text(encoding="utf-8")
        path = project_directory / Template(relative_path).substitute(variables)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(Template(text).substitute(variables), encoding="utf-8")
    return project_directory, model_name
