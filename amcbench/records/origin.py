"""Where a user's component came from, in a form that a record can store without a full path."""

import os
import platform
from dataclasses import dataclass
from pathlib import Path

from msgspec import Struct

from amcbench.utils.files import hash_json, write_atomically

OBJECT_ORIGIN = "python"
"""The origin digest of an object that has no file, such as a notebook's class."""


class Origin(Struct, frozen=True, omit_defaults=True):
    """A stored `ComponentSource`. A plugin's component has the default values."""

    digest: str = ""
    path_suffix: tuple[str, ...] = ()


@dataclass(frozen=True)
class ComponentSource:
    """The definition of a user's component."""

    file: Path | None
    """An absolute path, or None for an object that has no file."""
    qualifier: str = ""
    """Distinguishes objects with the same file and name, such as two lambdas."""

    def to_origin(self, output_directory: Path) -> Origin:
        """Hash the path from `output_directory`, which is stable if both move together."""
        directory, digest, path_suffix = output_directory.resolve(), OBJECT_ORIGIN, list[str]()
        if file := self.file:
            path = os.path.relpath(file, directory) if file.drive == directory.drive else file
            digest = hash_json(Path(path).as_posix())[:8]
            # The names of these directories may identify the user.
            excluded = {*directory.parents, Path.home(), *Path.home().parents}
            names = [parent.name for parent in file.parents[:2] if parent not in excluded]
            path_suffix = [*reversed(names), file.name]
        digest = hash_json([digest, self.qualifier])[:8] if self.qualifier else digest
        return Origin(digest, tuple(path_suffix))


def get_workspace_id(output_directory: Path) -> str:
    """Return the ID that distinguishes this directory's origins from another author's.

    It is empty if an earlier release trained here, because that release's records have none.
    """
    path = get_workspace_path(output_directory)
    if path.is_file():
        return path.read_text(encoding="utf-8").strip()
    if any(path.parent.glob("*.safetensors")):
        return ""
    # Sibling directories give a file the same origin, so they share an ID.
    return hash_json([platform.node(), str(output_directory.resolve().parent)])[:8]


def save_workspace_id(output_directory: Path) -> None:
    """Store the ID where git ignores it, so that a move keeps it and a clone gets another."""
    if not (path := get_workspace_path(output_directory)).exists():
        write_atomically(path, get_workspace_id(output_directory).encode())


def get_workspace_path(output_directory: Path) -> Path:
    return output_directory / "checkpoints" / "workspace"
