"""Keeps the rows of merged directories apart, so that none supersedes another's."""

import dataclasses
from collections.abc import Callable

from msgspec.structs import replace

from amcbench.leaderboard.components import list_components
from amcbench.leaderboard.tables import build_tables
from amcbench.plugin.reference import TAG_LENGTH, ComponentReference
from amcbench.records.record import ModelInfo, Record
from amcbench.records.spec import Spec
from amcbench.records.store import StoredResults
from amcbench.utils.files import hash_json

_RunState = tuple[str, str]
"""A run's key, and `shown` or `ranked`."""


class RowPreserver:
    """Tracks the records and requests of a merge's destination, and which runs its tables show."""

    def __init__(self, stored: StoredResults, workspace: str) -> None:
        """`workspace` is the ID of the destination."""
        self._stored = StoredResults(stored.records, requests=stored.requests)
        self._states = _list_states(self._stored)
        self._superseded_states = _list_possible_states(self._stored) - self._states
        self._imported_keys = {
            run.key for run in stored.records if run.model.workspace not in ("", workspace)
        }

    def add_results(self, incoming: StoredResults) -> tuple[StoredResults, list[Record]]:
        """Return `incoming` as the destination must store it, and the runs that become hidden."""
        if not incoming.records:
            return incoming, []
        history = sorted((run.finished, run.key) for run in incoming.records)
        legacy_id, unique_id = hash_json(history[0])[:8], hash_json(history)[:8]
        states = _list_states(incoming)
        # A source may supersede the runs of an earlier merge. It may also be an edited copy of
        # the destination or of another source, whose runs must stay shown.
        updated_states = {
            (key, state)
            for key, state in _list_possible_states(incoming) - states
            if key in self._imported_keys
        }
        expected_states = (self._states | states) - self._superseded_states - updated_states
        separated_names = {
            run.spec.model.name for run in self._stored.records if run.model.workspace == unique_id
        }

        def assign_workspace(spec: Spec, model: ModelInfo) -> ModelInfo:
            if spec.model.name in separated_names:
                # A plugin's ID has no workspace, so its name needs a tag.
                reference = ComponentReference.parse(model.name or spec.model.name)
                tagged = dataclasses.replace(reference, tag=unique_id[:TAG_LENGTH])
                name = model.name if model.origin else str(tagged)
                return replace(model, name=name, workspace=unique_id)
            # Earlier releases stored no workspace, so every author's `model.py:Net` had one ID.
            assigned = replace(model, workspace=model.workspace or legacy_id)
            has_user_code = any(part.id.workspace for part in list_components(spec, assigned))
            return assigned if has_user_code else model

        while True:
            assigned = _map_models(incoming, assign_workspace)
            records = {run.key: run for run in (*assigned.records, *self._stored.records)}
            requests = [*self._stored.requests, *assigned.requests]
            merged = StoredResults(list(records.values()), requests=requests)
            states = _list_states(merged)
            hidden_keys = {key for key, _ in expected_states - states}
            hidden_runs = [records[key] for key in sorted(hidden_keys)]
            # These are two versions of one plugin, or come from two copies of one directory.
            if not (names := {run.spec.model.name for run in hidden_runs} - separated_names):
                self._stored, self._states = merged, states
                return assigned, hidden_runs
            separated_names |= names


def _map_models(
    stored: StoredResults, convert: Callable[[Spec, ModelInfo], ModelInfo]
) -> StoredResults:
    specs = {run.key: run.spec for run in stored.records}
    records = [replace(run, model=convert(run.spec, run.model)) for run in stored.records]
    requests = [
        replace(request, model=convert(spec, request.model))
        for request in stored.requests
        if (spec := specs.get(request.key, request.spec))
    ]
    return StoredResults(records, requests=requests)


def _list_possible_states(stored: StoredResults) -> set[_RunState]:
    return {(run.key, state) for run in stored.records for state in ("shown", "ranked")}


def _list_states(stored: StoredResults) -> set[_RunState]:
    states = set[_RunState]()
    for table in build_tables(stored):
        for state, rows in ("shown", table.rows + table.variants), ("ranked", table.rows):
            states |= {(run.key, state) for row in rows for run in (*row.runs, *row.trials)}
    return states
