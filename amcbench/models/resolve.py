"""Resolve `--models` and `--preprocess` to configured models."""

import dataclasses
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext, suppress
from itertools import product
from pathlib import Path
from typing import Any

from msgspec.structs import replace
from torch import nn

from amcbench.models.configured import ConfiguredModel, ConfiguredPreprocessor
from amcbench.models.user.adapter import forward_with_extra_loss
from amcbench.models.user.arguments import (
    ModelLike,
    ModuleFactory,
    PreprocessorFactory,
    split_partial,
)
from amcbench.models.user.importing import load_reference
from amcbench.models.user.source import find_object_source
from amcbench.plugin.components import Model, Preprocessor, Sweep
from amcbench.plugin.reference import ComponentReference
from amcbench.plugin.registry import get_registry
from amcbench.records import legacy_hashes
from amcbench.records.origin import ComponentSource
from amcbench.records.spec import ComponentSpec
from amcbench.utils.code_hash import CodeHasher
from amcbench.utils.errors import InputError
from amcbench.utils.files import hash_json
from amcbench.utils.options import (
    Option,
    get_changed_options,
    join_options,
    parse_literal,
    resolve_options,
    split_comma_list,
)

Models = ModelLike | Sequence[ModelLike]
PreprocessorLike = str | Preprocessor | Callable[..., Any]
Preprocessors = PreprocessorLike | Sequence[PreprocessorLike]


class _CallablePreprocessor(Preprocessor):
    """A class or function passed from Python, whose arguments are inferred from their names."""


def list_model_groups() -> dict[str, list[str]]:
    """Return each group's members. A model's name takes precedence over a group's."""
    names = get_registry().models.list_names()
    members_by_group = {"all": names}
    for model in get_registry().models.list_components():
        for group in model.groups:
            members_by_group.setdefault(group, []).append(model.name)
    for paper in get_registry().papers.list_components():
        members_by_group[f"{paper.name}_paper"] = list(paper.models)
        for sweep in paper.sweeps:
            if sweep.group:
                members_by_group.setdefault(sweep.group, []).extend(expand_sweep(sweep))
    return {name: members for name, members in members_by_group.items() if name not in names}


def expand_sweep(sweep: Sweep) -> list[str]:
    return [
        join_options(sweep.model, dict(zip(sweep.options, values, strict=True)))
        for values in product(*sweep.options.values())
    ]


def to_model_list(models: Models) -> Sequence[ModelLike]:
    requests = split_comma_list(models) if isinstance(models, str) else _to_list(models)
    for request in requests:
        if not isinstance(request, str | Model) and not callable(request):
            raise InputError(
                f"A {type(request).__name__} names no model. Give names, classes, build functions "
                "or `Model`s, alone or in a list."
            )
    return requests


def to_preprocessor_list(preprocessors: Preprocessors) -> Sequence[str | Preprocessor]:
    def to_request(request: object) -> str | Preprocessor:
        if isinstance(request, str | Preprocessor):
            return request
        if not callable(request):
            raise InputError(
                f"A {type(request).__name__} names no preprocessor. Give names, classes, functions "
                "or `Preprocessor`s."
            )
        return _CallablePreprocessor(split_partial(request)[1], request)

    return list(
        map(
            to_request,
            split_comma_list(preprocessors)
            if isinstance(preprocessors, str)
            else _to_list(preprocessors),
        )
    )


def _to_list(value: Any) -> list[Any]:
    is_sequence = isinstance(value, Iterable) and not isinstance(value, Mapping | nn.Module)
    return [
        os.fspath(element) if isinstance(element, Path) else element
        for element in (value if is_sequence else [value])
    ]


def resolve_models(models: Models, preprocess: Preprocessors = ()) -> list[ConfiguredModel]:
    """Resolve each distinct model in `models`, in order, expanding groups."""
    added, model_groups = to_preprocessor_list(preprocess), list_model_groups()
    selected: dict[tuple[str, ComponentSource | None], ConfiguredModel] = {}
    for argument in to_model_list(models):
        for request in (
            model_groups.get(argument, [argument]) if isinstance(argument, str) else [argument]
        ):
            model = resolve_model(request, added)
            if selected.setdefault((model.label, model.source), model).spec != model.spec:
                raise InputError(f"Two different models are both called {model.label}. Rename one.")
    if not selected:
        raise InputError("No model is named. `amcbench list` shows the models and their groups.")
    labels = [label for label, _ in selected]
    return [
        dataclasses.replace(model, label_prefix=f"{os.path.relpath(source.file.parent)}/")
        if source and source.file and labels.count(label) > 1
        else model
        for (label, source), model in selected.items()
    ]


def resolve_model(
    request: ModelLike, preprocess: Sequence[str | Preprocessor] = ()
) -> ConfiguredModel:
    configured, overrides = _find_model(request)
    model, preprocessor_names = configured.model, list(configured.model.preprocessors)
    view = None if "view" in model.options else overrides.pop("view", None)
    options = resolve_options(configured.name, model.options, overrides)
    changed_options = get_changed_options(model.options, options)
    if factory := configured.factory:
        # Omit inferred arguments at their defaults, so that passing the default keeps the key.
        options = {
            name: value
            for name, value in options.items()
            if name in changed_options or f":{name}=" in model.name or not factory.is_inferred(name)
        }
    if view is not None and [view] != (preprocessor_names[-1:] or ["iq"]):
        preprocessor_names[-1:] = [view]
        changed_options["view"] = view
    return dataclasses.replace(
        configured,
        model=dataclasses.replace(model, extra_loss=model.extra_loss or forward_with_extra_loss),
        spec=replace(configured.spec, options=options),
        changed_options=changed_options,
        added_preprocessors=tuple(map(resolve_preprocessor, preprocess)),
        builtin_preprocessors=tuple(map(resolve_preprocessor, preprocessor_names)),
    )


def resolve_preprocessor(
    request: str | Preprocessor, recorded_options: Mapping[str, Option] | None = None
) -> ConfiguredPreprocessor:
    """Resolve a preprocessor. A finished run's `recorded_options` supply required arguments."""
    reference = (
        ComponentReference.parse(request)
        if isinstance(request, str)
        else ComponentReference("", request.name, {})
    )
    name, overrides = reference.qualified_name, reference.options
    target: Any = request
    user_file = factory = source = None
    if isinstance(request, _CallablePreprocessor):
        target, name, overrides = split_partial(request.build)
        source = find_object_source(target)
    elif reference.file:
        target, user_file = load_reference(reference, "--preprocess", Preprocessor)
        name, source = f"{user_file.path.name}:{reference.name}", ComponentSource(user_file.path)
    elif isinstance(request, str):
        target = get_registry().preprocessors.get(name)
    elif request not in get_registry().preprocessors.list_components():
        source = find_object_source(request.build, is_named=True)
    with user_file.activate_imports() if user_file else nullcontext():
        if isinstance(target, Preprocessor):
            preprocessor, required = target, dict[str, Option]()
            code = None if target.version else CodeHasher(target.build)
        else:
            factory = PreprocessorFactory(target, ComponentReference.parse(name).name)
            recorded_values = {key: str(value) for key, value in (recorded_options or {}).items()}
            defaults, required = factory.collect_options(recorded_values | overrides, name)
            preprocessor = Preprocessor(name, target, options=defaults | required)
            code = factory.hash_code(defaults)
    options = resolve_options(name, preprocessor.options, overrides)
    changed_options = get_changed_options(preprocessor.options, options) | required
    if factory:
        options = {
            key: value
            for key, value in options.items()
            if key in changed_options or not factory.is_inferred(key)
        }
    is_installed = isinstance(request, str) and not user_file
    code_hash = code.digest if code else _hash_version(preprocessor, is_installed)
    return ConfiguredPreprocessor(
        request=request,
        preprocessor=preprocessor,
        spec=ComponentSpec(name, options, code_hash),
        code=code,
        factory=factory,
        user_file=user_file,
        source=source,
        changed_options=changed_options,
    )


def resolve_recorded_preprocessor(
    spec: ComponentSpec, requests: Iterable[str | Preprocessor] = ()
) -> ConfiguredPreprocessor:
    """Resolve a finished run's preprocessor. `requests` supply the paths that records omit."""

    def matches_spec(request: str | Preprocessor) -> bool:
        if isinstance(request, str):
            return Path(ComponentReference.parse(request).qualified_name).name == spec.name
        return request.name in (spec.name, ComponentReference.parse(spec.name).name)

    first_request, *other_requests = list(filter(matches_spec, requests)) or [spec.name]
    configured = resolve_preprocessor(first_request, spec.options)
    for request in other_requests:  # another row's preprocessor may have the same name
        if configured.spec.code != spec.code:
            with suppress(InputError):
                candidate = resolve_preprocessor(request, spec.options)
                configured = candidate if candidate.spec.code == spec.code else configured
    return dataclasses.replace(
        configured, spec=ComponentSpec(spec.name, spec.options, configured.spec.code)
    )


def _hash_version(component: Model | Preprocessor, is_installed: bool) -> str:
    if (
        is_installed
        and component.version == "1"
        and component.name in legacy_hashes.VERSION_1_HASHES
    ):
        return legacy_hashes.VERSION_1_HASHES[component.name]
    return hash_json(str(component.version))[:16]


def _find_model(request: ModelLike) -> tuple[ConfiguredModel, dict[str, str]]:
    """Return the model with its default options, and the overrides in `request`."""
    if isinstance(request, Model):
        if request in get_registry().models.list_components():
            return _find_model(request.name)
        source = find_object_source(request.build, is_named=True)
        return dataclasses.replace(_configure_declared(request, request), source=source), {}
    if not isinstance(request, str):
        return _configure_from_callable(request)
    reference = ComponentReference.parse(request)
    name, overrides = reference.qualified_name, reference.options
    if reference.file:
        return _configure_from_file(request, reference), overrides
    if overrides and name in list_model_groups():
        raise InputError(f"{name} is a group, and only a single model takes options.")
    if not isinstance(parse_literal(name), str):
        raise InputError(f"'{name}' names no model. Put a list in brackets: NAME:dims=[2,3,2].")
    if "=" in name:
        raise InputError(f"'{name}' names no model. Join options with colons: NAME:a=1:b=2.")
    if (file := Path(f"{name.rpartition(':')[0]}.py")).is_file():
        raise InputError(f"Name the file with its suffix: {file}:{name.rpartition(':')[2]}.")
    model = get_registry().models.get(name, extra_suggestions=tuple(list_model_groups()))
    return _configure_declared(request, model, is_installed=True), overrides


def _configure_declared(
    request: ModelLike, model: Model, is_installed: bool = False
) -> ConfiguredModel:
    code = None
    if not model.version:
        code = CodeHasher(
            model.build, model.extra_loss, model.cross_entropy_weight, options=model.options
        )
    spec = ComponentSpec(
        model.name, {}, code.digest if code else _hash_version(model, is_installed)
    )
    return ConfiguredModel(request=request, model=model, name=model.name, spec=spec, code=code)


def _configure_factory(
    request: ModelLike, factory: ModuleFactory, overrides: dict[str, str], prefix: str = ""
) -> ConfiguredModel:
    defaults, required = factory.collect_options(overrides, prefix + factory.name)
    # Required arguments become part of the name, so that the row is ranked, not a variant.
    name = join_options(factory.name, required)
    model = Model(name, factory.function, options=defaults | required)
    code = factory.hash_code(model.options)
    return ConfiguredModel(
        request=request,
        model=model,
        name=prefix + model.name,
        spec=ComponentSpec(model.name, {}, code.digest),
        code=code,
        factory=factory,
    )


def _configure_from_file(request: str, reference: ComponentReference) -> ConfiguredModel:
    target, user_file = load_reference(reference, "--models", Model)
    prefix, name = f"{user_file.path.name}:", reference.name
    with user_file.activate_imports():
        if isinstance(target, Model):
            configured = dataclasses.replace(
                _configure_declared(request, target), name=prefix + name
            )
        else:
            configured = _configure_factory(
                request, ModuleFactory(target, name), reference.options, prefix
            )
    return dataclasses.replace(
        configured, user_file=user_file, source=ComponentSource(user_file.path)
    )


def _configure_from_callable(
    request: Callable[..., nn.Module],
) -> tuple[ConfiguredModel, dict[str, str]]:
    function, name, overrides = split_partial(request)
    factory = ModuleFactory(function, name)
    overrides.pop(factory.get_num_classes_parameter({}) or "", None)  # the dataset determines it
    configured = _configure_factory(request, factory, overrides)
    return dataclasses.replace(configured, source=find_object_source(function)), overrides
