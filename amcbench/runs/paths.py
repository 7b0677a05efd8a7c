"""Keeps the meaning of the paths in `run`'s options when `--config` changes the directory."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from amcbench.plugin.reference import ComponentReference, split_label
from amcbench.plugin.registry import get_registry
from amcbench.utils.options import split_comma_list, split_options


def rebase_paths(options: Mapping[str, Any], directory: Path) -> dict[str, Any]:
    """Rewrite the paths in `options`, which are relative to the cwd, for use in `directory`."""

    def rebase_path(path: Any) -> str:
        path = os.path.expanduser(path)  # noqa: PTH111
        if os.path.isabs(path):  # noqa: PTH117
            return str(path)
        return os.path.relpath(path, directory.resolve())

    def rebase_options(name: str, values: Mapping[str, str]) -> str:
        files = {key: rebase_path(value) for key, value in values.items() if _names_file(value)}
        # Keep the order, because the last option of `init` may end in `@TABLE`.
        pairs = (f"{key}={files.get(key, value)}" for key, value in reversed([*values.items()]))
        return ":".join([name, *pairs])

    def rebase_component(text: str) -> str:
        reference = ComponentReference.parse(text)
        prefix = rebase_path(reference.file) if reference.file else ""
        name = prefix + split_options(text)[0].removeprefix(reference.file)
        return rebase_options(name, reference.options)

    def rebase_components(value: Any) -> Any:
        if isinstance(value, str | os.PathLike):
            value = split_comma_list(os.fspath(value))
        return list(map(rebase_item, value)) if isinstance(value, list | tuple) else value

    def rebase_item(item: Any) -> Any:
        is_text = isinstance(item, str | os.PathLike)
        return rebase_label(os.fspath(item)) if is_text else rebase_components(item)

    def rebase_label(text: str) -> str:
        return "+".join(map(rebase_component, split_label(text)))

    def rebase_dataset(text: str) -> str:
        path, values = split_options(text)
        is_name = text in get_registry().datasets.list_names()
        return text if is_name else rebase_options(str(Path(path).expanduser().absolute()), values)

    def rebase_init(text: str) -> str:
        file, _ = split_options(text)
        is_file = _names_file(file) or _names_file(directory / file)
        return rebase_path(file) + text.removeprefix(file) if is_file else rebase_label(text)

    rebased = dict(options)
    for name, value in options.items():
        if name in ("models", "preprocess", "method"):
            rebased[name] = rebase_components(value)
        elif isinstance(value, str | os.PathLike):
            if name in ("out", "data"):
                rebased[name] = Path(value).expanduser().absolute()
            elif name == "dataset":
                rebased[name] = rebase_dataset(os.fspath(value))
            elif name == "init":
                rebased[name] = rebase_init(os.fspath(value))
    return rebased


def _names_file(path: str | Path) -> bool:
    """Return whether `path` is a file, or an array within one, as in `labels.h5/y`."""
    return any(map(os.path.isfile, (path, *Path(path).parents)))
