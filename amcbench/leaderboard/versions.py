"""Selects the runs of each component's most recently requested version, and labels them."""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from amcbench.leaderboard.components import (
    ComponentId,
    RecordedComponent,
    get_row_id,
    list_components,
)
from amcbench.leaderboard.labels import format_labels, group_by, make_unique_titles
from amcbench.records.origin import OBJECT_ORIGIN
from amcbench.records.record import ModelInfo, Record
from amcbench.records.spec import ComponentSpec
from amcbench.records.store import StoredResults
from amcbench.utils.options import Option


class RunEvent(NamedTuple):
    """A run's completion, or a request for it."""

    run: Record
    model: ModelInfo
    components: list[RecordedComponent]
    key: str
    """If the run is unfinished, `run` is another of its table, with this one's spec."""


def label_current_runs(
    contents: StoredResults, get_table_key: Callable[[Record], Hashable]
) -> list[RunEvent]:
    """Label the runs of the most recently requested code, for each table and component."""
    events = _infer_missing_origins(_list_events(contents, get_table_key))
    current_by_table = []
    for table_events in group_by(events, lambda event: get_table_key(event.run)).values():
        events_by_code = group_by(table_events, lambda event: event.components[0].code_id)
        events_by_model = group_by(reversed(table_events), lambda event: event.components[0].id)
        current_events = (
            event
            for newest_first in events_by_model.values()
            for event in _select_current_runs(
                newest_first[::-1], events_by_code[newest_first[0].components[0].code_id]
            )
        )
        by_key = group_by(current_events, lambda event: event.run.key)
        current_by_table.append({key: _filter_closest_events(by_key[key]) for key in by_key})
    latest_models = {event.components[0].id: event.components[0] for event in events}
    model_titles = make_unique_titles(
        latest_models[event.components[0].id]
        for current in current_by_table
        for event, *_ in current.values()
    )
    labeled_runs: list[RunEvent] = []
    for current in current_by_table:
        labels = format_labels([event.components for event, *_ in current.values()], model_titles)
        labeled_runs += map(_create_labeled_run, current.values(), labels)
    return labeled_runs


def _filter_closest_events(events: Sequence[RunEvent]) -> list[RunEvent]:
    """Of the models with a run's code, keep those whose defaults are closest to its options."""
    fewest_changes = min((event.components[0].changed_options for event in events), key=len)
    return [event for event in events if event.components[0].changed_options == fewest_changes]


def _create_labeled_run(events: Sequence[RunEvent], labels: list[str]) -> RunEvent:
    """Merge the `events` of one run, of which there is one for each model with its code.

    The result's `model` has its current label and changed options.
    """
    run, model, (component, *additions), _ = events[0]
    changed_options = dict(component.changed_options)
    if model.origin and "view" not in run.spec.model.options:
        # A user's model declares no input representation, so choosing one makes no variant.
        changed_options.pop("view", None)
    model = replace(
        model,
        label="+".join(labels),
        changed_options=changed_options,
        added_preprocessors=tuple(labels[1:]),
    )
    aliases = tuple(event.components[0] for event in events)
    return RunEvent(
        run, model, [dataclasses.replace(component, aliases=aliases), *additions], run.key
    )


def _list_events(
    contents: StoredResults, get_table_key: Callable[[Record], Hashable]
) -> list[RunEvent]:
    """Return all completions and requests, oldest first."""
    runs = {run.key: run for run in contents.records}
    history = [(run.finished, run.key, run, run.model) for run in contents.records]
    run_by_table = {get_table_key(run): run for run in contents.records}
    for request in contents.requests:
        if request.key in runs:
            history.append((request.asked, request.key, runs[request.key], request.model))
        elif request.spec:
            for table_key, run in run_by_table.items():
                unfinished_run = replace(run, spec=request.spec)
                if get_table_key(unfinished_run) == table_key:
                    history.append((request.asked, request.key, unfinished_run, request.model))
    return [
        RunEvent(run, model, list_components(run.spec, model), key)
        for _, key, run, model in sorted(history, key=lambda event: event[:2])
    ]


def _infer_missing_origins(events: Sequence[RunEvent]) -> list[RunEvent]:
    """Give each component that an earlier release stored no origin for that of its namesake."""
    candidates = defaultdict[Hashable, dict[Hashable, tuple[RecordedComponent, bool]]](dict)
    for event in events:
        is_recent = event.model.added_origins is not None
        for component in filter(lambda component: component.origin, event.components):
            namesakes = candidates[component.kind, str(component.reference)]
            namesakes[component.id, component.spec.code, is_recent] = component, is_recent

    def infer_origin(component: RecordedComponent) -> RecordedComponent:
        # Earlier releases stored OBJECT_ORIGIN for a script's classes too.
        if component.origin and component.origin.digest != OBJECT_ORIGIN:
            return component
        namesakes = (
            other
            for other, is_recent in candidates[component.kind, str(component.reference)].values()
            if component.workspace in ("", other.workspace)
            and (not component.origin or (is_recent and other.id.origin))
        )
        match = min(
            namesakes,
            key=lambda other: (other.spec.code != component.spec.code, bool(other.id.origin)),
            default=component,
        )
        return dataclasses.replace(component, origin=match.origin, workspace=match.workspace)

    return [
        event._replace(components=list(map(infer_origin, event.components)))
        if event.model.added_origins is None
        else event
        for event in events
    ]


class _Version(NamedTuple):
    code_id: tuple[str, str]
    inputs: dict[str, str]
    built: str | None


class _CurrentVersions:
    """The latest code, input files and defaults of the components used with one model."""

    def __init__(self, events: Sequence[RunEvent]) -> None:
        self._model = events[-1].components[0]
        self._latest: dict[ComponentId, tuple[RecordedComponent, _Version]] = {}
        self._is_default: dict[tuple[ComponentId, str], dict[Option, bool]] = {}
        self._defaults = defaultdict[ComponentId, dict[str, Option]](dict)
        self._builtin_preprocessors = {
            spec.name: spec for event in events for spec in self._list_builtin(event)
        }
        for event in events:
            for component in event.components:
                self._add_component(component)

    def _get_id(self, component: RecordedComponent) -> ComponentId:
        return (self._model if component.kind == "model" else component).id

    @staticmethod
    def _list_builtin(event: RunEvent) -> Sequence[ComponentSpec]:
        num_added = sum(component.kind == "preprocessor" for component in event.components)
        return event.run.spec.preprocessors[num_added:]

    def _add_component(self, component: RecordedComponent) -> None:
        component_id, inputs = self._get_id(component), component.spec.inputs or {}
        if previous := self._latest.pop(component_id, None):  # keeps the dict in request order
            inputs = previous[1].inputs | inputs
        version = _Version(component.code_id, inputs, component.spec.built)
        self._latest[component_id] = component, version
        for name, value in component.options.items():
            is_changed = name in component.changed_options
            known = self._is_default.get((component_id, name), {}) if is_changed else {}
            self._is_default[component_id, name] = known | {value: not is_changed}
            if not is_changed:
                self._defaults[component_id][name] = value

    def _have_compatible_defaults(self, first: ComponentId, second: ComponentId) -> bool:
        """Compare the latest defaults of two components, which their code hashes do not cover."""
        defaults = self._defaults[first]
        return all(
            defaults.get(name, value) == value for name, value in self._defaults[second].items()
        )

    def resolve_components(self, event: RunEvent) -> list[RecordedComponent] | None:
        """Return the components as they are named now, or None if one is superseded."""
        for spec in self._list_builtin(event):
            latest = self._builtin_preprocessors[spec.name]
            if (spec.code, spec.inputs) != (latest.code, latest.inputs):
                return None
        components = list(filter(None, map(self._resolve_component, event.components)))
        return components if len(components) == len(event.components) else None

    def _resolve_component(self, component: RecordedComponent) -> RecordedComponent | None:
        _, version = self._latest[self._get_id(component)]
        inputs = component.spec.inputs or {}
        if version.code_id != component.code_id or not inputs.items() <= version.inputs.items():
            version = _Version(component.code_id, inputs, component.spec.built)
        # Components with equal code have equal keys, so they share the most recent one's row.
        aliases = tuple(
            other
            for other, other_version in reversed(self._latest.values())
            if other_version == version
            and other.kind == component.kind
            and self._have_compatible_defaults(self._get_id(other), self._get_id(component))
        )
        if not aliases:
            return None
        changed_options = {
            name: value
            for name, value in component.options.items()
            if not self._is_default.get((aliases[0].id, name), {}).get(value)
        }
        return dataclasses.replace(
            aliases[0],
            spec=component.spec,
            options=component.options,
            changed_options=changed_options,
            aliases=aliases,
        )


def _select_current_runs(
    model_events: Sequence[RunEvent], same_code_events: Sequence[RunEvent]
) -> Iterator[RunEvent]:
    """Yield one model's current runs in one table. `same_code_events` have its latest code."""
    latest = model_events[-1]
    events = [
        event
        for event in (*same_code_events, *model_events)
        if event.components[0].code_id == latest.components[0].code_id
    ]
    versions, specs = _CurrentVersions(events), dict[Hashable, object]()
    parameter_counts: dict[Hashable, int] = {}
    # Iterate newest first, so that the newest configuration wins a label collision.
    for event, *_ in group_by(reversed(events), lambda event: event.key).values():
        if not (components := versions.resolve_components(event)):
            continue
        row_id, spec = get_row_id(components), event.run.spec
        configuration = spec.model, spec.preprocessors, spec.untuned_methods
        if specs.setdefault(row_id, configuration) == configuration and event.key == event.run.key:
            num_parameters = event.run.cost.num_trainable  # as records before 0.3.0 count them
            if parameter_counts.setdefault(row_id, num_parameters) == num_parameters:
                model = replace(latest.model, name=str(components[0].reference))
                yield event._replace(model=model, components=components)
