"""Formats the labels of rows, and parses the references that users type for them."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from amcbench.leaderboard.components import ComponentId, RecordedComponent
from amcbench.plugin.reference import ComponentReference, split_label
from amcbench.records.origin import ComponentSource
from amcbench.records.spec import INIT_NAME
from amcbench.utils.options import join_options

_PRECISION_SUFFIX = re.compile(r"@(float32|tf32|bfloat16)$")
_MAX_PATH_DEPTH = 3


def group_by[Item, Key: Hashable](
    items: Iterable[Item], key: Callable[[Item], Key]
) -> dict[Key, list[Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups


def make_unique_titles(components: Iterable[RecordedComponent]) -> dict[ComponentId, str]:
    """Return each component's shortest title that no other component has."""
    candidates = {component.id: _list_titles(component) for component in components}
    while True:
        counts = Counter(titles[0] for titles in candidates.values())
        ambiguous = [
            titles for titles in candidates.values() if counts[titles[0]] > 1 < len(titles)
        ]
        if not ambiguous:
            return {component_id: titles[0] for component_id, titles in candidates.items()}
        for titles in ambiguous:
            del titles[0]


def _list_titles(component: RecordedComponent) -> list[str]:
    """List the titles of `component`, from the shortest to one that is always unique."""
    reference = component.reference
    path_suffix = component.origin.path_suffix if component.origin else ()
    references = [
        replace(reference, file="") if component.kind != "model" else reference,
        reference,
    ]
    for depth in range(1, _MAX_PATH_DEPTH + 1):
        if not (path := "/".join(path_suffix[-depth:])):
            references.append(reference)
        elif component.kind == "init":
            references.append(replace(reference, options={"from": re.sub("[:+,]", "-", path)}))
        else:
            references.append(replace(reference, file=path))
    tagged = replace(reference, tag=component.id.tag)
    return list(map(str, [*references, tagged if component.id.origin else reference, tagged]))


def format_labels(
    rows: Sequence[Sequence[RecordedComponent]], model_titles: Mapping[ComponentId, str]
) -> list[list[str]]:
    """Return the label of each component, for each of one table's `rows`."""
    titles = {**model_titles, **make_unique_titles(added for row in rows for added in row[1:])}
    labels = [
        tuple(join_options(titles[component.id], component.changed_options) for component in row)
        for row in rows
    ]
    # Omit the source of initial weights, unless two rows would then have the same label.
    short_labels = {
        label: (*label[:-1], join_options(INIT_NAME, row[-1].changed_options))
        for label, row in zip(labels, rows, strict=True)
        if row[-1].kind == "init"
    }
    counts = Counter(short_labels.values())
    unique_labels = {label: short for label, short in short_labels.items() if counts[short] == 1}
    return [list(unique_labels.get(label, label)) for label in labels]


@dataclass(frozen=True)
class RowReference:
    """A user's reference to a row, in any syntax that `run` accepts."""

    text: str
    components: tuple[ComponentReference, ...]
    """The model, then its preprocessors, methods and initial weights."""
    precision: str | None
    object_source: ComponentSource | None = None
    """Set if the model was given as a Python object."""

    @classmethod
    def parse(cls, text: str, preprocessors: Sequence[str] = ()) -> "RowReference":
        precision = _PRECISION_SUFFIX.search(text)
        head, *added = split_label(_PRECISION_SUFFIX.sub("", text))
        segments = [head, *preprocessors, *added]
        return cls(
            "+".join(segments) + (precision[0] if precision else ""),
            tuple(map(ComponentReference.parse, segments)),
            precision[1] if precision else None,
        )

    @property
    def model(self) -> str:
        return self.components[0].qualified_name

    @property
    def request(self) -> str:
        """The model and its options without additions, as `run` accepts them."""
        return join_options(self.model, self.components[0].options)

    @property
    def preprocessors(self) -> list[str]:
        """The components after a plus: preprocessors, methods and initial weights."""
        return list(map(str, self.components[1:]))


def get_typed_path(reference: ComponentReference) -> Path | None:
    """Return the file that `reference` names: its Python file, or the source of initial weights."""
    is_init = reference.qualified_name == INIT_NAME
    path = reference.options.get("from") if is_init else reference.file
    return Path(os.path.expanduser(path)) if path else None  # noqa: PTH111
