"""Map unversioned code to the identity under which release 0.1.0 keyed its runs."""

import dataclasses
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from amcbench.inference.rebuild import rebuild_model
from amcbench.models.resolve import ConfiguredModel, ConfiguredPreprocessor
from amcbench.models.user.adapter import forward_with_extra_loss
from amcbench.models.weights import load_weights
from amcbench.records import legacy_hashes
from amcbench.records.record import CodeAlias, Record
from amcbench.records.spec import ComponentSpec
from amcbench.records.store import CorruptFileError, Store, read_file
from amcbench.utils.files import hash_json


def apply_legacy_keys(
    model: ConfiguredModel, store: Store, can_resume: Callable[[ConfiguredModel], bool]
) -> ConfiguredModel:
    """Return `model` with the specs that key its runs. Save each new match as an `CodeAlias`."""
    if not store.root.is_dir() or not (
        model.code or any(stage.code for stage in model.preprocessors)
    ):
        return model
    try:
        legacy_model = _replace_specs(
            model, _get_legacy_model_spec(model), _get_legacy_preprocessor_spec
        )
    except Exception:  # release 0.1.0 could not have run this model either
        return model
    is_resumable = can_resume(legacy_model)

    def resolve_alias(
        spec: ComponentSpec, legacy_spec: ComponentSpec, verify: bool
    ) -> ComponentSpec:
        identity, aliases = (
            hash_json([spec.name, spec.code, spec.inputs])[:16],
            store.read_aliases(),
        )
        # Alias a legacy hash only once: a second identity is an edit that 0.1.0's hash missed.
        if not any(
            (alias.name, alias.code) == (legacy_spec.name, legacy_spec.code) for alias in aliases
        ):
            runs = _find_legacy_runs(legacy_spec, store)
            if _can_rebuild(model, runs[0], store) if runs and verify else runs or is_resumable:
                aliases.append(
                    CodeAlias(identity=identity, name=legacy_spec.name, code=legacy_spec.code)
                )
                store.save_alias(aliases[-1])
        matches = [alias for alias in aliases if alias.identity == identity]
        match = min(matches, key=lambda alias: alias.name != legacy_spec.name, default=None)
        return ComponentSpec(match.name, spec.options, match.code) if match else spec

    return _replace_specs(
        model,
        resolve_alias(model.spec, legacy_model.spec, True) if model.code else model.spec,
        lambda stage: resolve_alias(stage.spec, _get_legacy_preprocessor_spec(stage), False),
    )


def _replace_specs(
    model: ConfiguredModel,
    spec: ComponentSpec,
    get_stage_spec: Callable[[ConfiguredPreprocessor], ComponentSpec],
) -> ConfiguredModel:
    added, builtin = (
        tuple(
            dataclasses.replace(stage, spec=get_stage_spec(stage)) if stage.code else stage
            for stage in stages
        )
        for stages in (model.added_preprocessors, model.builtin_preprocessors)
    )
    return dataclasses.replace(
        model, spec=spec, added_preprocessors=added, builtin_preprocessors=builtin
    )


def _get_legacy_model_spec(configured: ConfiguredModel) -> ComponentSpec:
    model, user_file = configured.model, configured.user_file
    if not configured.code:
        return configured.spec
    extra_loss = None if model.extra_loss is forward_with_extra_loss else model.extra_loss
    if user_file:
        source_hash = legacy_hashes.hash_user_file(
            user_file.path, list(dict.fromkeys([*user_file.source_directories, Path.cwd()]))
        )
    elif configured.factory:
        source_hash = legacy_hashes.hash_live_objects(model.build)
    elif isinstance(configured.request, str):
        source_hash = legacy_hashes.hash_plugin_objects(model.build, extra_loss)
    else:
        source_hash = legacy_hashes.hash_live_objects(model.build, extra_loss)
    code_hash = hash_json([source_hash, model.cross_entropy_weight])[:16]
    return ComponentSpec(configured.name, configured.spec.options, code_hash)


def _get_legacy_preprocessor_spec(stage: ConfiguredPreprocessor) -> ComponentSpec:
    return ComponentSpec(
        stage.spec.name,
        stage.spec.options,
        legacy_hashes.hash_plugin_objects(stage.preprocessor.build)[:16],
    )


def _find_legacy_runs(legacy_spec: ComponentSpec, store: Store) -> list[Record]:
    """Return the runs of `legacy_spec`, sorted by matching options, then by having weights."""
    runs = []
    for path in store.results_directory.glob("[!.]*.json"):
        with suppress(CorruptFileError, OSError):
            if legacy_spec.code.encode() in path.read_bytes():
                runs.append(read_file(path, Record))
    matches = [
        run
        for run in runs
        if legacy_spec.name
        in (component.name for component in (run.spec.model, *run.spec.preprocessors))
    ]
    return sorted(
        matches,
        key=lambda run: (
            run.spec.model != legacy_spec,
            not store.get_weights_path(run.spec).exists(),
        ),
    )


def _can_rebuild(model: ConfiguredModel, run: Record, store: Store) -> bool:
    """Return whether `model` rebuilds `run` and loads its weights.

    Release 0.1.0's hash missed some edits, and it inferred some arguments wrongly.
    """
    try:
        pipeline, weights = rebuild_model(run, model), store.get_weights_path(run.spec)
        if weights.exists():
            load_weights(weights, pipeline, run)
    except Exception:
        return False
    return True
