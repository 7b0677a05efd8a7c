"""Matches the components that a user names against those of recorded rows."""

import os
from collections.abc import Iterable
from pathlib import Path

from amcbench.leaderboard.components import RecordedComponent
from amcbench.leaderboard.labels import get_typed_path
from amcbench.plugin.reference import ComponentReference
from amcbench.records.origin import ComponentSource, get_workspace_id
from amcbench.utils.options import parse_literal


class ComponentMatcher:
    """Tests recorded components against one reference."""

    def __init__(
        self,
        reference: ComponentReference,
        recorded: Iterable[RecordedComponent],
        output_directory: Path,
        allow_moved_files: bool,
        source: ComponentSource | None = None,
    ) -> None:
        """`recorded` holds the components of all rows. `source` is that of a Python object."""
        self._reference, self._allow_moved_files = reference, allow_moved_files
        self._path = get_typed_path(reference)
        if self._path and not source:
            # A link such as best.pt keeps its identity when it is pointed at newer weights.
            link = Path(os.path.realpath(self._path.parent), self._path.name)
            source = ComponentSource(Path(os.path.realpath(link)) if reference.file else link)
        self._origin = source and source.to_origin(output_directory)
        self.file_exists = bool(source and source.file and os.path.isfile(source.file))  # noqa: PTH113
        same_origin = {
            component.id
            for component in recorded
            if self._origin
            and (component.id.origin, component.reference.name)
            == (self._origin.digest, reference.name)
        }
        # Another author's file can have the same path relative to their own --out.
        workspace = get_workspace_id(output_directory) if same_origin else ""
        self._exact_ids = {id_ for id_ in same_origin if id_.workspace == workspace} or same_origin

    def matches_component(self, component: RecordedComponent) -> bool:
        options = dict(self._reference.options)
        required = {*component.changed_options, *component.reference.options}
        if component.kind == "init":  # `_matches_source` compares the option `from`
            options.pop("from", None)
            required.discard("from")
        return (
            any(map(self._matches_source, component.aliases))
            and options.keys() >= required
            and all(
                component.options.get(name) in (text, parse_literal(text))
                for name, text in options.items()
            )
        )

    def _matches_source(self, component: RecordedComponent) -> bool:
        reference, recorded = self._reference, component.reference
        if reference.name != recorded.name:
            return False
        if reference.tag:
            return reference.tag == component.id.tag
        if component.id in self._exact_ids:
            return True
        if self._exact_ids and component.id.origin:
            return False
        path_suffix = component.origin.path_suffix if component.origin else ()
        if not self._path:
            is_named = component.kind != "model" or not recorded.file
            return is_named and (not self.file_exists or self._may_be_moved(component))
        if recorded_path := get_typed_path(recorded):
            if self._path.name != recorded_path.name:
                return False
        elif self.file_exists or self._path.name not in path_suffix[-1:]:
            return False
        is_suffix = path_suffix[-len(self._path.parts) :] == self._path.parts
        return (is_suffix and not self.file_exists) or self._may_be_moved(component)

    def _may_be_moved(self, component: RecordedComponent) -> bool:
        """Return whether a file with the same name and another origin may be the named file."""
        if not (component.origin and component.origin.digest and self._origin):
            return True
        # Loading verifies the code of a model or preprocessor against its weights.
        is_verified = self._allow_moved_files and component.kind in ("model", "preprocessor")
        return is_verified or self._origin.path_suffix == component.origin.path_suffix
