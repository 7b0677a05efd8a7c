"""Call a user's class or function, inferring its arguments from the parameter names."""

import inspect
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import fields
from functools import partial
from itertools import combinations
from typing import Any

import numpy as np
from torch import Tensor, nn

from amcbench.models.user.adapter import AdapterOptions
from amcbench.models.user.errors import get_source_location, prefix_location
from amcbench.plugin.components import Model
from amcbench.utils.code_hash import CodeHasher
from amcbench.utils.errors import InputError, suggest_name
from amcbench.utils.options import (
    Option,
    format_list,
    parse_list,
    parse_literal,
    to_keyword_arguments,
)
from amcbench.utils.signatures import get_all_parameters, get_named_parameters

ModelLike = str | Model | Callable[..., nn.Module]
ConstructorCall = tuple[Callable[[], Any], str]
"""A function that constructs a module, and the call's text for messages."""

_COUNT_PREFIX = r"(n|nb|no|num|number_of|out|output)_?"
_FRAME_PREFIX = r"(seq|sequence|frame|sig|signal|input|sample|data|iq)"
_ROLE_PATTERNS = {
    "classes": rf"({_COUNT_PREFIX})?(class(es)?|cls|labels|mods|modulations)(_?(num|count))?",
    "outputs": r"nc|n_out|(n|num)_outputs|(out|output)_(dim|size|features)",
    "shape": r"((in|input|frame)_)?shape",
    "length": r"((seq|sequence|frame|sig|signal|input|sample)_)?len(gth)?",
    "channels": r"(in|input)_(channels?|ch|chans)",
    # Ambiguous names. A parameter with a scalar default remains an ordinary option.
    "samples": (
        rf"(max_?)?({_FRAME_PREFIX}_?)?len(gth)?|(seq|sequence|frame|sig|signal|sample)_?size|(?-i:L)"
        rf"|(({_FRAME_PREFIX}|n|nb|num)_?)?(samples|points|time_?steps|times)(_per_frame)?"
    ),
    "size": r"(in|input)_(size|dim)",
    "settings": r"cfg|conf|configs?|args|opts?|options|settings|h?params",
}
_AMBIGUOUS_ROLES = ("samples", "size", "settings")
_ADAPTER_OPTION_NAMES = [field.name for field in fields(AdapterOptions)]
_FRAMES_PARAMETER_PATTERN = re.compile(r"x|iq|(frame|signal|sig|input|sample)s?|batch|data", re.I)
_EMPTY = inspect.Parameter.empty


def _infer_role(name: str, default: object = _EMPTY) -> str | None:
    role = next(
        (role for role in _ROLE_PATTERNS if re.fullmatch(_ROLE_PATTERNS[role], name, re.I)), None
    )
    if role == "size":  # a small input_size is a recurrent layer's channel count, not a length
        return role if isinstance(default, int) and default > 4 else None
    if role == "settings" and default is not _EMPTY and default is not None:
        return None
    return None if isinstance(default, bool | str) else role


class SettingsProxy:
    """Substitutes for the config namespace or dictionary that a training script passes."""

    def __init__(
        self, overrides: dict[str, Any], values_by_role: dict[Any, Any], accessed_names: set[str]
    ) -> None:
        self._overrides, self._values_by_role, self._accessed_names = (
            overrides,
            values_by_role,
            accessed_names,
        )

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or (
            name not in self._overrides and _infer_role(name) not in self._values_by_role
        ):
            raise AttributeError(f"no setting '{name}'. Add :{name}=VALUE to the model's name")
        self._accessed_names.add(name)
        return (
            self._overrides[name]
            if name in self._overrides
            else self._values_by_role[_infer_role(name)]
        )

    def __deepcopy__(self, memo: object) -> "SettingsProxy":
        return SettingsProxy(self._overrides, self._values_by_role, self._accessed_names)

    def __getitem__(self, name: str) -> Any:
        return getattr(self, name)

    def __contains__(self, name: str) -> bool:
        return hasattr(self, name)

    def get(self, name: str, default: Any = None) -> Any:
        return getattr(self, name, default)

    def __repr__(self) -> str:
        values = {
            role: self._values_by_role[role] for role in ("classes", "length")
        } | self._overrides
        return f"Settings({', '.join(f'{name}={value!r}' for name, value in values.items())})"


class ModuleFactory:
    """A class or function that builds a network, and its candidate constructor calls."""

    def __init__(self, function: Callable[..., nn.Module], name: str) -> None:
        if isinstance(function, nn.Module):
            raise InputError(
                f"{name} is a module that is already built. Give its class or a function that "
                "builds it, so that each seed builds a new one."
            )
        self.function, self.name = function, name
        self._accepts_kwargs = any(
            parameter.kind is parameter.VAR_KEYWORD for parameter in get_all_parameters(function)
        )
        self._defaults = {
            parameter.name: parameter.default for parameter in get_named_parameters(function)
        }
        self._roles = {
            parameter_name: role
            for parameter_name, default in self._defaults.items()
            if (role := _infer_role(parameter_name, default))
        }
        self._adapter_option_names = [
            name for name in _ADAPTER_OPTION_NAMES if name not in self._defaults
        ]
        self._accessed_settings: set[str] = set()

    def get_num_classes_parameter(self, overrides: Mapping[str, object]) -> str | None:
        """Return the parameter for the class count: `num_classes`, or a required `output_dim`."""

        def get_priority(name: str) -> tuple[bool, bool, bool]:
            is_unusual = not re.search("class", name, re.I)
            return self._roles[name] == "outputs", is_unusual, self._defaults[name] is not _EMPTY

        names = [
            name
            for name, role in self._roles.items()
            if role == "classes"
            or (role == "outputs" and self._needs_value(name) and name not in overrides)
        ]
        return min(names, key=get_priority, default=None)

    def collect_options(
        self, overrides: Mapping[str, str], display_name: str
    ) -> tuple[dict[str, Any], dict[str, Option]]:
        """Return the option defaults, and the overrides of parameters without such a default."""
        options: dict[str, Any] = {}
        accepts_any_option = self._accepts_kwargs or "settings" in self._roles.values()
        required = {
            name: parse_literal(text)
            for name, text in overrides.items()
            if name in self._adapter_option_names
            or (accepts_any_option and name not in (*self._defaults, "view"))
        }
        for name, default in self._defaults.items():
            value = parse_literal(overrides[name]) if name in overrides else None
            if isinstance(default, Option) and (not self.is_inferred(name) or name in overrides):
                # An int default, as in `dropout=0`, accepts a float.
                options[name] = (
                    float(default) if (type(default), type(value)) == (int, float) else default
                )
            elif format_list(default) and parse_list(value) is not None:
                options[name] = default
            elif value is not None:
                required[name] = value
            elif default is _EMPTY and name not in self._get_always_inferred(overrides):
                message = (
                    f"{display_name} needs the argument '{name}'. Give it a default or a plain "
                    f"value ({display_name}:{name}=VALUE), or name a function of num_classes that "
                    "builds it."
                )
                raise InputError(prefix_location(get_source_location(self.function), message))
        for name, value in (
            required | {key: overrides[key] for key in options if key in overrides}
        ).items():
            is_text = isinstance(self._defaults.get(name), str)
            if str(value).startswith("[") and parse_list(value) is None and not is_text:
                raise InputError(f"{name}={value} is no list of plain values, such as [2,3,2].")
        self.get_adapter_options(required)
        return options, required

    def get_adapter_options(self, options: Mapping[str, Any]) -> AdapterOptions:
        return AdapterOptions(
            **{name: options[name] for name in self._adapter_option_names if name in options}
        )

    def require_options_used(self, options: Iterable[str]) -> None:
        """Raise `InputError` for an option that the model did not read while it was run."""
        known_names = {*self._defaults, *self._adapter_option_names, *self._accessed_settings}
        if "settings" in self._roles.values() and not self._accepts_kwargs:
            for name in sorted(set(options) - known_names):
                raise InputError(
                    f"{self.name} has no option '{name}'. {suggest_name(name, known_names)}"
                )

    def hash_code(self, options: Mapping[str, Any]) -> CodeHasher:
        scalar_names = (name for name, value in options.items() if isinstance(value, Option))
        keyed_options = [
            name for name in scalar_names if self._roles.get(name) in (None, *_AMBIGUOUS_ROLES)
        ]
        return CodeHasher(self.function, options=keyed_options)

    def is_inferred(self, name: str) -> bool:
        """Return whether the default of `name` is hashed as code, so specs list only changes."""
        is_list = isinstance(self._defaults.get(name), list | tuple)
        return is_list or self._roles.get(name) not in (None, *_AMBIGUOUS_ROLES)

    def generate_calls(
        self,
        shape: tuple[int, ...],
        num_classes: int,
        options: Mapping[str, Option],
        layout_shape: tuple[int, ...] | None = None,
    ) -> Iterator[ConstructorCall]:
        """Return candidate calls for inputs of `shape`, which is `layout_shape` after layout."""
        overrides = to_keyword_arguments(options, self._defaults)
        overrides = {
            name: value
            for name, value in overrides.items()
            if name not in self._adapter_option_names
        }
        # An image layout has one channel. A shape parameter may expect either shape.
        variants = [(layout_shape, 1 if layout_shape[0] == 1 else shape[0])] if layout_shape else []
        calls = {}
        for input_shape, num_channels in [*variants, (shape, shape[0])]:
            lengths = dict.fromkeys(("length", "samples", "size"), shape[-1])
            values = {
                "classes": num_classes,
                "outputs": num_classes,
                "shape": input_shape,
                "channels": num_channels,
            }
            for class_keywords in self._get_class_count_keywords(num_classes, overrides):
                for arguments in self._generate_arguments(
                    values | lengths, overrides | class_keywords
                ):
                    calls[self._format_call(arguments)] = partial(self._construct_module, arguments)
        return ((construct, text) for text, construct in calls.items())

    def _get_class_count_keywords(
        self, num_classes: int, overrides: Mapping[str, object]
    ) -> list[dict[str, int]]:
        """Return class count keywords to try on a builder such as `resnet18(**kwargs)`."""
        is_named = self.get_num_classes_parameter(overrides) or any(
            _infer_role(name) == "classes" for name in overrides
        )
        names = ("num_classes", "n_classes", "classes") * (self._accepts_kwargs and not is_named)
        return [{}, *({name: num_classes} for name in names if num_classes)]

    def _generate_arguments(
        self, values: dict[Any, Any], overrides: dict[str, Any]
    ) -> Iterator[dict[str, Any]]:
        """Yield candidate keyword arguments, in order of the number of defaults replaced."""
        required_names, num_classes_parameter = (
            self._get_always_inferred(overrides),
            self.get_num_classes_parameter(overrides),
        )
        if "settings" in self._roles.values():
            extra_settings = {
                name: value for name, value in overrides.items() if name not in self._defaults
            }
            settings_by_role = {
                role: values[role] for role in ("classes", "shape", "length", "samples")
            }
            values = values | {
                "settings": SettingsProxy(extra_settings, settings_by_role, self._accessed_settings)
            }
            if extra_settings and not self._accepts_kwargs:
                overrides = {
                    name: value for name, value in overrides.items() if name not in extra_settings
                }
                required_names += [name for name, role in self._roles.items() if role == "settings"]
        inferred = {name: values[role] for name, role in self._roles.items()}
        # Pass a list where the default is one, for code such as `input_shape + [1]`.
        inferred |= {
            name: list(value)
            for name, value in inferred.items()
            if type(value) is tuple and type(self._defaults[name]) is list
        }
        class_count_names = [
            name for name, role in self._roles.items() if role in ("classes", "outputs")
        ]
        optional_names = [
            name
            for name in self._roles
            if name not in required_names
            and (
                name not in overrides
                or (not self.is_inferred(name) and overrides[name] == self._defaults[name])
            )
            and (name not in class_count_names or not num_classes_parameter)
            and inferred[name] != self._defaults[name]
        ]
        required_arguments = {name: inferred[name] for name in required_names}
        for num_replaced in range(len(optional_names) + 1):
            for names in combinations(optional_names, num_replaced):
                if sum(name in class_count_names for name in names) <= 1:
                    replaced = {name: inferred[name] for name in names}
                    yield required_arguments | replaced | overrides | replaced

    def _construct_module(self, arguments: Mapping[str, Any]) -> Any:
        return self.function(**arguments)

    def _format_call(self, arguments: Mapping[str, Any]) -> str:
        changed_names = (
            name for name in arguments if arguments[name] != self._defaults.get(name, _EMPTY)
        )
        shown_names = {*changed_names, self.get_num_classes_parameter({})}
        assignments = (
            f"{name}={value!r}" for name, value in arguments.items() if name in shown_names
        )
        return f"{self.name}({', '.join(assignments)})"

    def _needs_value(self, name: str) -> bool:
        default = self._defaults[name]
        return default is _EMPTY or (default is None and self._roles[name] not in _AMBIGUOUS_ROLES)

    def _get_always_inferred(self, overrides: Mapping[str, object]) -> list[str]:
        return [
            name
            for name, role in self._roles.items()
            if name == self.get_num_classes_parameter(overrides)
            or (role not in ("classes", "outputs") and self._needs_value(name))
        ]


class PreprocessorFactory(ModuleFactory):
    """A preprocessor's factory. It gets no class count, and may be a function of the frames."""

    def __init__(self, function: Callable[..., Any], name: str) -> None:
        super().__init__(function, name)
        self._roles = {
            parameter_name: role
            for parameter_name, role in self._roles.items()
            if role not in ("classes", "outputs")
        }
        self._adapter_option_names = []
        first_parameter, default = next(iter(self._defaults.items()), ("", None))
        is_class = inspect.isclass(getattr(function, "func", function))
        self._is_frame_function = (
            not is_class
            and default is _EMPTY
            and bool(_FRAMES_PARAMETER_PATTERN.fullmatch(first_parameter))
        )
        if self._is_frame_function:
            del self._defaults[first_parameter]
            self._roles.pop(first_parameter, None)

    def _construct_module(self, arguments: Mapping[str, Any]) -> Any:
        if self._is_frame_function:
            return _FrameFunctionModule(partial(self.function, **arguments))
        return super()._construct_module(arguments)


class _FrameFunctionModule(nn.Module):
    def __init__(self, function: Callable[[Tensor], Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, frames: Tensor) -> Any:
        return self.function(frames)


def split_partial(builder: Callable[..., Any]) -> tuple[Callable[..., Any], str, dict[str, str]]:
    """Return the function, its name, and a partial's scalar keywords as option strings."""
    function, options = builder, {}
    if isinstance(builder, partial):
        function, scalar_types = builder.func, (Option, np.integer, np.floating, np.bool_)
        options = {
            key: str(value)
            for key, value in builder.keywords.items()
            if isinstance(value, scalar_types)
        }
        bound_keywords = {
            key: value for key, value in builder.keywords.items() if key not in options
        }
        builder = (
            partial(function, *builder.args, **bound_keywords)
            if builder.args or bound_keywords
            else function
        )
    return builder, getattr(function, "__name__", type(function).__name__), options
