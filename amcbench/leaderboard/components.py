"""The components of a recorded run, and the identity that each keeps when its code is edited."""

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

from amcbench.plugin.reference import TAG_LENGTH, ComponentReference
from amcbench.records.origin import Origin
from amcbench.records.record import ModelInfo
from amcbench.records.spec import ComponentSpec, Spec
from amcbench.utils.files import hash_json
from amcbench.utils.options import Option

Kind = Literal["model", "preprocessor", "method", "init"]


class ComponentId(NamedTuple):
    """Equal for all versions of one component, and different for any two components."""

    kind: Kind
    workspace: str
    origin: str
    name: str

    @property
    def tag(self) -> str:
        return hash_json(self)[:TAG_LENGTH]


@dataclass(frozen=True)
class RecordedComponent:
    """One part of a row's label."""

    kind: Kind
    reference: ComponentReference
    """Its file's name if it was requested by file, its name, and the options that it requires."""
    origin: Origin | None
    """None if the release that wrote the record did not store it."""
    workspace: str
    spec: ComponentSpec
    options: Mapping[str, Option]
    changed_options: Mapping[str, Option]
    aliases: tuple["RecordedComponent", ...] = ()
    """In a row: every component that requested this code, such as a file's and an object."""

    @cached_property
    def id(self) -> ComponentId:
        if self.origin and self.origin.digest:
            return ComponentId(self.kind, self.workspace, self.origin.digest, self.reference.label)
        is_user_file = self.reference.file or self.kind == "init"
        workspace = self.workspace if is_user_file and not self.origin else ""
        return ComponentId(self.kind, workspace, "", str(self.reference))

    @property
    def code_id(self) -> tuple[str, str]:
        return self.spec.name, self.spec.code


def list_components(spec: Spec, model: ModelInfo) -> list[RecordedComponent]:
    """Return the model of a run, then each component that follows a plus sign in its label."""
    num_added = len(model.added_preprocessors) - len(spec.methods_and_init)
    builtin_preprocessors = spec.preprocessors[num_added:]
    view = {"view": builtin_preprocessors[-1].name if builtin_preprocessors else "iq"}
    components = [
        RecordedComponent(
            "model",
            ComponentReference.parse(model.name or spec.model.name),
            Origin(model.origin, model.place) if model.name else None,
            model.workspace,
            spec.model,
            view | spec.model.options | model.changed_options,
            model.changed_options,
        )
    ]
    additions = list[tuple[Kind, ComponentSpec]]()
    additions += (("preprocessor", added) for added in spec.preprocessors[:num_added])
    additions += (("method", added) for added in spec.methods or ())
    additions += [("init", spec.init)] if spec.init else []
    origins = model.added_origins or [None] * len(additions)
    for (kind, added), label, origin in zip(
        additions, model.added_preprocessors, origins, strict=False
    ):
        labeled = ComponentReference.parse(label)
        # A preprocessor's file is in its spec, and a method's is in its label.
        file = labeled.file or ComponentReference.parse(added.name).file
        required: dict[str, str] = {}
        changed: Mapping[str, Option] = labeled.options
        if kind == "init":
            required = {name: value for name, value in labeled.options.items() if name == "from"}
            changed = {name: value for name, value in added.options.items() if name != "from"}
        # All trials of a search belong to one row.
        tuned = spec.get_tuned_options(added) if kind == "method" else {}
        options = {name: value for name, value in added.options.items() if name not in tuned}
        reference = ComponentReference(file, labeled.name, required)
        components.append(
            RecordedComponent(kind, reference, origin, model.workspace, added, options, changed)
        )
    return components


def get_row_id(components: Iterable[RecordedComponent]) -> Hashable:
    """Return what identifies a row, whichever other rows its label must differ from."""
    return tuple(
        (component.id, frozenset(component.changed_options.items())) for component in components
    )
