"""Resolve `--method` to configured augmentations and losses."""

import dataclasses
import inspect
import re
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext, redirect_stdout
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from msgspec.structs import replace
from torch import Tensor, nn

from amcbench.models.configured import ConfiguredComponent
from amcbench.models.user.arguments import ModuleFactory, split_partial
from amcbench.models.user.importing import load_reference, use_fixed_seed
from amcbench.models.user.source import find_object_source
from amcbench.plugin.components import Method
from amcbench.plugin.recipe import Recipe, suggest_recipe_field
from amcbench.plugin.reference import ComponentReference, split_label
from amcbench.plugin.registry import get_registry
from amcbench.records.origin import ComponentSource
from amcbench.records.spec import ComponentSpec, get_tuned_option
from amcbench.training.optimizers import get_optimizer_class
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
from amcbench.utils.signatures import get_named_parameters

MethodLike = str | Method | Callable[..., Any]
Methods = MethodLike | Sequence[MethodLike | Sequence[MethodLike]]
"""One leaderboard row per item. An inner list, or `a+b`, combines methods in one row."""
_EMBEDDING_PATTERN = re.compile(r"(emb(ed(ding)?)?|feat(ure)?)_?(dim|size)|in_features", re.I)
_LOGITS_PATTERN = re.compile(r"logits?|outputs?|(y_)?pred(iction)?s?")
_EMPTY = inspect.Parameter.empty


@dataclass(frozen=True, kw_only=True)
class ConfiguredMethod(ConfiguredComponent):
    request: MethodLike
    method: Method
    name: str
    """The display name, prefixed with the file name. `spec.name` has no prefix, as for a model."""
    tuned_values: dict[str, str]
    """The values from `--tune` that apply to it. `changed_options` omits their options."""

    @property
    def label(self) -> str:
        return join_options(self.name, self.changed_options)

    @property
    def is_augmentation(self) -> bool:
        """Whether the method returns frames rather than the loss."""
        return len(_get_batch_parameters(self.method.function)) == 1

    def build(self, num_classes: int, get_embedding_size: Callable[[], int]) -> nn.Module:
        module = self._build_module(num_classes, get_embedding_size)
        if self.method.labels:
            return module
        return _LabelFreeMethod(module, len(_get_batch_parameters(self.method.function)) == 3)

    def _build_module(self, num_classes: int, get_embedding_size: Callable[[], int]) -> nn.Module:
        function = self.method.function
        if not _is_module_class(function):
            return _FunctionModule(partial(function, **self.spec.options))
        sizes = {
            name: get_embedding_size() if _EMBEDDING_PATTERN.fullmatch(name) else num_classes
            for name in _get_inferred_parameters(function)
            if name not in self.spec.options
        }
        with self.activate_imports():
            return function(**sizes, **self.spec.options)

    def resolve_identity(self, num_classes: int) -> tuple["ConfiguredMethod", dict[Path, str]]:
        """Return a copy with a complete spec, and the hashes of the files that it reads."""
        with use_fixed_seed(), redirect_stdout(sys.stderr):
            spec, file_hashes = self.compute_identity(
                iter([(partial(self.build, num_classes, lambda: 8), "")])
            )
        return dataclasses.replace(self, spec=spec), file_hashes


class _FunctionModule(nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *arguments: Any) -> Any:
        return self.function(*arguments)


class _LabelFreeMethod(nn.Module):
    """Calls a method that declares `labels=False`. If it has a third parameter, that is None."""

    def __init__(self, method: nn.Module, has_labels_parameter: bool) -> None:
        super().__init__()
        self.method, self.extra_arguments = method, (None,) * has_labels_parameter

    def forward(self, model: nn.Module, frames: Tensor, _labels: Tensor) -> Tensor:
        return self.method(model, frames, *self.extra_arguments)


def resolve_methods(
    methods: Methods, tuned_values: Mapping[str, str]
) -> list[tuple[ConfiguredMethod, ...]]:
    """Return each row's methods, in order of application. `none` is a row without methods.

    `tuned_values` holds one trial's values, each of which some method must have an option for.
    """
    rows = []
    for item in split_comma_list(methods) if isinstance(methods, str) else _to_list(methods):
        requests = split_label(item) if isinstance(item, str) else _to_list(item)
        row = tuple(
            resolve_method(request, tuned_values) for request in requests if request != "none"
        )
        for method in row[:-1]:
            if not method.is_augmentation:
                raise InputError(
                    f"{method.label} returns the loss, so it must come last, and a row has only "
                    "one such method. Separate methods by commas for a row each."
                )
        rows.append(row)
    code_hashes: dict[object, str] = {}
    all_methods = [method for row in rows for method in row]
    for name in tuned_values:
        if not any(name in method.tuned_values for method in all_methods):
            options = (option for method in all_methods for option in method.spec.options)
            raise InputError(
                f"A recipe has no value '{name}', and no method in --method has that option. "
                + suggest_recipe_field(name, options)
            )
    for method in all_methods:
        code_hash = method.spec.code
        if code_hashes.setdefault((method.label, method.source), code_hash) != code_hash:
            raise InputError(f"Two different methods are both called {method.label}. Rename one.")
    return rows or [()]


def _to_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def resolve_method(
    request: MethodLike, tuned_values: Mapping[str, str] | None = None
) -> ConfiguredMethod:
    target: Any = request
    user_file, source, overrides = None, None, dict[str, str]()
    if isinstance(request, str):
        reference = ComponentReference.parse(request)
        name, overrides = reference.qualified_name, reference.options
        if reference.file:
            target, user_file = load_reference(reference, "--method", Method)
            name = f"{user_file.path.name}:{reference.name}"
            source = ComponentSource(user_file.path)
        else:
            target = get_registry().methods.get(name)
    elif isinstance(request, Method):
        name = request.name
        if request not in get_registry().methods.list_components():
            source = find_object_source(request.function, is_named=True)
    elif callable(request):
        target, name, overrides = split_partial(request)
        source = find_object_source(target)
    else:
        raise InputError(f"A {type(request).__name__} names no method. Give a name or a function.")
    method = target if isinstance(target, Method) else Method(name, target)
    if isinstance(method.function, nn.Module):
        raise InputError(f"{name} is already built. Give its class, so each run builds a new one.")
    arguments, defaults = _get_option_parameters(method.function), get_method_defaults(method)
    _validate_signature(name, method)
    spec_name = ComponentReference.parse(name).label
    method_values, tuned_options = dict[str, str](), set[str]()
    for tuned_name, value in (tuned_values or {}).items():
        if (option := get_tuned_option(tuned_name, spec_name)) in arguments | defaults:
            if option in overrides:
                raise InputError(
                    f"{option} of {name} is both set and tuned, or tuned twice. Leave one out."
                )
            overrides[option] = method_values[tuned_name] = value
            tuned_options.add(option)
    required = {
        key: parse_literal(overrides[key])
        for key in (arguments.keys() - defaults) & overrides.keys()
    }
    for key, default in arguments.items():
        if default is _EMPTY and key not in (
            *defaults,
            *required,
            *_get_inferred_parameters(method.function),
        ):
            raise InputError(f"The method {name} needs an argument. Write {name}:{key}=VALUE.")
        if type(defaults.get(key)) is int and type(parse_literal(overrides.get(key, ""))) is float:
            defaults[key] = float(
                defaults[key]
            )  # an int default, as in `weight=1`, accepts a float
    options = resolve_options(name, defaults | required, overrides)
    with user_file.activate_imports() if user_file else nullcontext():
        code = None if method.version else CodeHasher(method.function, options=defaults)
    return ConfiguredMethod(
        request=request,
        method=method,
        name=name,
        spec=ComponentSpec(
            spec_name,
            options,
            code.digest if code else hash_json(method.version)[:16],
        ),
        code=code,
        user_file=user_file,
        source=source,
        changed_options=get_changed_options(
            defaults, {key: value for key, value in options.items() if key not in tuned_options}
        ),
        tuned_values=method_values,
    )


def _validate_signature(name: str, method: Method) -> None:
    parameters = _get_batch_parameters(method.function)
    valid_counts = (1, 3) if method.labels else (2, 3)
    if len(parameters) in valid_counts and not _LOGITS_PATTERN.fullmatch(parameters[0]):
        return
    if not method.labels:
        raise InputError(
            f"The method {name} has labels=False, so it must take (model, frames) and return "
            "the loss."
        )
    raise InputError(
        f"The method {name} must take (model, frames, labels) and return the loss, or take "
        "(frames) and return changed frames. Give its other arguments defaults. "
        "The logits are model(frames). A loss of (model, frames) needs Method(..., labels=False)."
    )


def get_method_defaults(method: Method) -> dict[str, Option]:
    inferred, arguments = (
        _get_inferred_parameters(method.function),
        _get_option_parameters(method.function).items(),
    )
    defaults = {
        name: default
        for name, default in arguments
        if isinstance(default, Option) and name not in inferred
    }
    return defaults | dict(method.options)


def _is_module_class(function: object) -> bool:
    return isinstance(function, type) and issubclass(function, nn.Module)


def _get_batch_parameters(function: Callable[..., Any]) -> list[str]:
    """Return the names of the parameters that receive the model, frames and labels."""
    parameters = get_named_parameters(getattr(function, "forward", function))[
        _is_module_class(function) :
    ]
    required = [
        parameter.name
        for parameter in parameters
        if parameter.default is _EMPTY and parameter.kind is not parameter.KEYWORD_ONLY
    ]
    return required[:3]


def _get_option_parameters(function: Callable[..., Any]) -> dict[str, Any]:
    """Return the default of each parameter that is set once rather than per batch."""
    inputs = () if _is_module_class(function) else _get_batch_parameters(function)
    return {
        parameter.name: parameter.default
        for parameter in get_named_parameters(function)
        if parameter.name not in inputs
    }


def _get_inferred_parameters(function: Callable[..., Any]) -> list[str]:
    """Return a class's parameters for the number of classes and the embedding size."""
    if not _is_module_class(function):
        return []
    unset_names = (
        name for name, value in _get_option_parameters(function).items() if value in (_EMPTY, None)
    )
    num_classes_parameter = ModuleFactory(function, function.__name__).get_num_classes_parameter({})
    return [
        *filter(_EMBEDDING_PATTERN.fullmatch, unset_names),
        *filter(None, [num_classes_parameter]),
    ]


def resolve_augmentations(names: Iterable[str]) -> list[ConfiguredMethod]:
    methods = [resolve_method(get_registry().methods.get(name)) for name in names]
    for method in methods:
        if not method.is_augmentation:
            raise InputError(f"{method.label} is not an augmentation. Give it with --method.")
    return methods


def filter_augmentations(recipe: Recipe, classes: Sequence[str]) -> Recipe:
    """Keep the augmentations that are valid for `classes`, and hash their code into the version."""
    augmentations = resolve_augmentations(recipe.augmentations)
    kept = [
        augmentation
        for augmentation in augmentations
        if not augmentation.method.suits or augmentation.method.suits(classes)
    ]
    code_specs = [augmentation.spec for augmentation in kept if augmentation.method.version != "1"]
    if "." in (recipe.optimiser or ""):
        code_specs.append(
            ComponentSpec("optimiser", {}, CodeHasher(get_optimizer_class(recipe)).digest)
        )
    return replace(
        recipe,
        augmentations=tuple(augmentation.spec.name for augmentation in kept),
        version=hash_json([recipe.version, code_specs])[:8] if code_specs else recipe.version,
    )
