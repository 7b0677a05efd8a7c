"""Resolve `--scenario` and `--impair` to configured scenarios, and validate their scores."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor

from amcbench.data.loader import split_into_batches
from amcbench.inference.scenario_inputs import ScenarioModel
from amcbench.models.resolve import resolve_preprocessor
from amcbench.models.user.arguments import split_partial
from amcbench.models.user.errors import get_error_location, prefix_location
from amcbench.models.user.importing import UserFile, load_reference, use_fixed_seed
from amcbench.plugin.components import Impairment, Preprocessor
from amcbench.plugin.reference import ComponentReference
from amcbench.plugin.registry import get_registry
from amcbench.plugin.scenario import Scenario, ScenarioContext, Score
from amcbench.records.record import EvaluationSpec, ScoreSeries
from amcbench.records.spec import ComponentSpec
from amcbench.report.scenarios import BY_SNR_SUFFIX, RESERVED_FIELDS
from amcbench.training.objective import EVALUATION_BATCH_SIZE
from amcbench.utils.code_hash import CodeHasher
from amcbench.utils.errors import ContractError, InputError, format_error, suggest_name
from amcbench.utils.files import hash_json
from amcbench.utils.options import (
    Option,
    get_changed_options,
    join_options,
    parse_list,
    parse_literal,
    resolve_options,
    split_comma_list,
    to_keyword_arguments,
    unwrap_numpy_scalar,
)
from amcbench.utils.signatures import get_named_parameters
from amcbench.utils.user_files import hash_files

ScenarioLike = str | Scenario | Callable[..., Any]
Scenarios = ScenarioLike | Sequence[ScenarioLike]
_MAX_IMPAIRMENT_FRAMES = 4400
"""The default of `--frames`, since a sweep of all impairments makes about 30 passes."""
_MAX_ACCURACY = 1.001
"""Slightly above 1, as a tolerance for floating-point rounding."""


@dataclass(frozen=True)
class ConfiguredScenario:
    scenario: Scenario
    spec: ComponentSpec
    """Its name includes the overridden options. Its options exclude the swept one."""
    levels: tuple[float, ...]
    level_arguments: tuple[dict[str, Any], ...]
    """The function's options at each level, or once if there are no levels."""
    impairment: Impairment | None = None
    user_file: UserFile | None = field(default=None, repr=False)

    def add_to_spec(self, spec: EvaluationSpec) -> EvaluationSpec:
        return replace(
            spec,
            most_frames=spec.most_frames or self.scenario.max_frames,
            scenario=self.spec,
            levels=self.levels,
            unit=self.scenario.unit,
        )

    def call_function(
        self,
        model: ScenarioModel,
        frames: Tensor,
        labels: Tensor,
        context: ScenarioContext,
        arguments: dict[str, Any],
    ) -> Any:
        """Call the function with fixed seeds, so that every model gets the same random values."""
        function = self.scenario.function
        if any(parameter.name == "context" for parameter in get_named_parameters(function)):
            arguments = arguments | {"context": context}
        imports = self.user_file.activate_imports() if self.user_file else nullcontext()
        try:
            with imports, use_fixed_seed(), torch.enable_grad():
                return function(model, frames, labels, **arguments)
        except (InputError, ContractError):
            raise
        except (Exception, SystemExit) as error:
            raise ContractError(
                prefix_location(get_error_location(error), format_error(error))
            ) from error

    def collect_series(self, results: Sequence[Any]) -> tuple[ScoreSeries, ...]:
        """Convert the function's result at each level to one series per score."""
        declared = {score.name: score for score in (Score("accuracy"), *self.scenario.scores)}
        for result in results:
            _validate_result(result, results[0])
        series = []
        for name in (name for name in results[0] if not name.endswith(BY_SNR_SUFFIX)):
            score = declared.get(name, Score(name, unit="", higher_is_better=None))
            values = tuple(_to_finite_float(name, result[name]) for result in results)
            if score == Score("accuracy") and max(values) > _MAX_ACCURACY:
                raise ContractError(
                    f"The score 'accuracy' must be a fraction of at most 1, not {max(values):g}."
                )
            by_snr = tuple(
                {
                    f"{float(snr):g}": _to_finite_float(key, value)
                    for snr, value in result[key].items()
                }
                for result in results
                if (key := name + BY_SNR_SUFFIX) in result
            )
            series.append(ScoreSeries(name, values, score.unit, score.higher_is_better, by_snr))
        return tuple(series)


def _validate_result(result: Any, first_result: Any) -> None:
    if not isinstance(result, Mapping) or not result or {*map(type, result)} != {str}:
        raise ContractError(
            "The function must return a dict of scores by name, such as {'accuracy': 0.5}."
        )
    if result.keys() != first_result.keys():
        raise ContractError("The function must return the same scores at every level.")
    for name, value in result.items():
        if name in RESERVED_FIELDS:
            raise ContractError(f"The name '{name}' is a field of the results. Rename that score.")
        score_name = name.removesuffix(BY_SNR_SUFFIX)
        if name != score_name and not (score_name in result and _is_keyed_by_snr(value)):
            raise ContractError(f"'{name}' must be a dict by SNR, beside the score '{score_name}'.")


def _is_keyed_by_snr(value: Any) -> bool:
    return isinstance(value, Mapping) and all(hasattr(snr, "__float__") for snr in value)


def _to_finite_float(name: str, value: Any) -> float:
    try:
        number = float(value)
    except (TypeError, ValueError, RuntimeError):
        number = math.nan
    if not math.isfinite(number):
        text = " ".join(str(value).split())[:40]
        raise ContractError(f"The score '{name}' must be one finite number, not {text}.")
    return number


def resolve_scenarios(
    scenarios: Scenarios, impair: str | Sequence[str]
) -> list[ConfiguredScenario]:
    """Resolve each distinct impairment and scenario. `impair` may contain `all`."""
    impairments = _list_impairments()
    requests: list[ScenarioLike] = []
    for text in split_comma_list(impair):
        name = ComponentReference.parse(text).qualified_name
        if text != "all" and name not in impairments:
            raise InputError(f"No impairment is named '{name}'. {suggest_name(name, impairments)}")
        requests += impairments if text == "all" else [text]
    if isinstance(scenarios, str):
        scenarios = split_comma_list(scenarios)
    requests += scenarios if isinstance(scenarios, Sequence) else [scenarios]
    by_name: dict[str, ConfiguredScenario] = {}
    for configured in map(_resolve_scenario, requests):
        if by_name.setdefault(configured.spec.name, configured).spec != configured.spec:
            raise InputError(
                f"Two different scenarios are named {configured.spec.name}. Rename one."
            )
    return list(by_name.values())


def _list_impairments() -> dict[str, Impairment]:
    preprocessors = get_registry().preprocessors.list_components()
    return {stage.name: stage.impairment for stage in preprocessors if stage.impairment}


def _resolve_scenario(request: ScenarioLike) -> ConfiguredScenario:
    target: Any = request
    user_file, overrides = None, dict[str, str]()
    if isinstance(request, str):
        reference, impairments = ComponentReference.parse(request), _list_impairments()
        name, overrides = reference.qualified_name, reference.options
        if reference.file:
            target, user_file = load_reference(reference, "--scenario", Scenario)
            name = f"{user_file.path.name}:{reference.name}"
        elif name in impairments and name not in get_registry().scenarios.list_names():
            return _configure_impairment(name, impairments[name], overrides)
        else:
            target = get_registry().scenarios.get(name, tuple(impairments))
    elif isinstance(request, Scenario):
        name = request.name
    elif callable(request):
        target, name, overrides = split_partial(request)
    else:
        raise InputError(f"A {type(request).__name__} names no scenario. Give a name or function.")
    scenario = target if isinstance(target, Scenario) else Scenario(name, target)
    defaults = get_scenario_defaults(scenario)
    label, options, levels, level_arguments = _resolve_levels(name, defaults, overrides)
    if scenario.version:
        spec = ComponentSpec(label, options, hash_json(str(scenario.version))[:16])
    else:
        with user_file.activate_imports() if user_file else nullcontext():
            code = CodeHasher(scenario.function, options=defaults)
        file_hashes = sorted(hash_files(code.find_referenced_files(options.values())).values())
        declarations = [vars(score) for score in scenario.scores]
        spec = ComponentSpec(
            label, options, hash_json([code.digest, file_hashes, declarations])[:16]
        )
    return ConfiguredScenario(scenario, spec, levels, level_arguments, user_file=user_file)


def get_scenario_defaults(scenario: Scenario) -> dict[str, Any]:
    """Return the options' defaults, after validating the function's signature."""
    parameters = [
        parameter
        for parameter in get_named_parameters(scenario.function)
        if parameter.name != "context"
    ]
    defaults = {parameter.name: parameter.default for parameter in parameters[3:]}
    defaults |= scenario.options
    if len(parameters) < 3 or any(value is parameters[0].empty for value in defaults.values()):
        raise InputError(
            f"The scenario {scenario.name} must take (model, frames, labels). "
            "Give its other arguments defaults."
        )
    return {name: value for name, value in defaults.items() if value is not None}


def _is_number_sequence(value: object) -> bool:
    return (
        isinstance(value, list | tuple)
        and bool(value)
        and all(type(element) in (int, float) and math.isfinite(element) for element in value)
    )


def _resolve_levels(
    name: str, defaults: Mapping[str, Any], overrides: Mapping[str, str]
) -> tuple[str, dict[str, Option], tuple[float, ...], tuple[dict[str, Any], ...]]:
    """Return the label, the fixed options, the levels and the arguments at each level.

    The swept option is the first whose default is a sequence of numbers.
    """
    swept_option = next((key for key in defaults if _is_number_sequence(defaults[key])), "")
    options = resolve_options(
        name, defaults, {key: text for key, text in overrides.items() if key != swept_option}
    )
    changed_options = get_changed_options(defaults, options)
    options.pop(swept_option, None)
    arguments = to_keyword_arguments(options, defaults)
    if not swept_option:
        return join_options(name, changed_options), options, (), (arguments,)
    levels = defaults[swept_option]
    if (text := overrides.get(swept_option)) is not None:
        is_float = any(type(level) is float for level in levels)
        levels = parse_list(text) or [parse_literal(text)]
        if not _is_number_sequence(levels):
            raise InputError(
                f"The option {swept_option} of {name} must be a number or a list such as [1,2], "
                f"not '{text}'."
            )
        levels = sorted({float(level) if is_float else level for level in levels})
        changed_options[swept_option] = (
            levels[0] if len(levels) == 1 else parse_literal(str(levels))
        )
    level_arguments = tuple(arguments | {swept_option: level} for level in levels)
    return join_options(name, changed_options), options, tuple(map(float, levels)), level_arguments


def _configure_impairment(
    name: str, impairment: Impairment, overrides: Mapping[str, str]
) -> ConfiguredScenario:
    preprocessor = get_registry().preprocessors.get(name)
    if impairment.option not in preprocessor.options or not impairment.levels:
        raise ContractError(
            f"The impairment {name} must sweep one of its options over some levels."
        )
    level_type = float if type(preprocessor.options[impairment.option]) is float else None
    default_levels = tuple(
        (level_type or unwrap_numpy_scalar)(level) for level in impairment.levels
    )
    # The swept option comes first, in case another option's default is also a sequence.
    defaults = {impairment.option: (), **preprocessor.options, impairment.option: default_levels}
    label, options, levels, level_arguments = _resolve_levels(name, defaults, overrides)
    for arguments in level_arguments:
        preprocessor.build(**arguments)  # rejects an invalid level before any evaluation starts
    scenario = Scenario(
        name,
        partial(_score_impairment, preprocessor, impairment.rescale),
        unit=impairment.unit,
        max_frames=_MAX_IMPAIRMENT_FRAMES,
    )
    spec = ComponentSpec(label, options, resolve_preprocessor(name).spec.code)
    return ConfiguredScenario(scenario, spec, levels, level_arguments, impairment)


@torch.no_grad()
def _score_impairment(
    preprocessor: Preprocessor,
    rescale: bool,
    model: ScenarioModel,
    frames: Tensor,
    labels: Tensor,
    /,
    **options: Any,
) -> dict[str, float]:
    module = preprocessor.build(**options).eval().to(frames.device)
    for batch in split_into_batches(frames, EVALUATION_BATCH_SIZE):
        impaired = module(batch)
        if impaired.shape != batch.shape or not impaired.isfinite().all():
            raise ContractError(
                f"The impairment must return finite frames of the shape {list(batch.shape)}."
            )
        batch.copy_(impaired.clone())
    return {"accuracy": int((model.predict_classes(frames, rescale) == labels).sum()) / len(labels)}
