"""The `name:a=1:b=2` notation shared by models, preprocessors and data files."""

import ast
import math
import re
from collections.abc import Mapping, Sequence
from keyword import iskeyword
from typing import Any

from amcbench.utils.errors import InputError, suggest_name

Option = bool | int | float | str
_LAST_OPTION_PATTERN = re.compile(r"(.+):([A-Za-z_]\w*)=([^:]*)", re.DOTALL)
_BOOLEANS = {"true": True, "false": False}
_TYPE_DESCRIPTIONS = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    list: "a list, as [2,3]",
}


def split_options(text: str) -> tuple[str, dict[str, str]]:
    """Split `name:a=1:b=2` into the name and its unparsed option values."""
    options: dict[str, str] = {}
    while match := _LAST_OPTION_PATTERN.fullmatch(text):
        text, name, value = match.groups()
        if name in options:
            raise InputError(f"The option '{name}' is given twice. Give it once.")
        options[name] = value
    return text, options


def join_options(name: str, options: Mapping[str, Option]) -> str:
    return ":".join([name, *(f"{key}={value}" for key, value in sorted(options.items()))])


def resolve_options(
    component_name: str, defaults: Mapping[str, Option], overrides: Mapping[str, str]
) -> dict[str, Option]:
    """Apply `overrides` to `defaults`, parsing each as the type of its default.

    `component_name` is the subject of error messages.
    """
    resolved = {
        name: _normalize_default(component_name, name, value) for name, value in defaults.items()
    }
    for name, text in overrides.items():
        if name not in defaults:
            raise InputError(
                f"{component_name} has no option '{name}'. {suggest_name(name, defaults)}"
            )
        expected_type = list if isinstance(defaults[name], list | tuple) else type(resolved[name])
        value = (
            text
            if expected_type is str and parse_literal(text) != resolved[name]
            else parse_literal(text)
        )
        if expected_type is float and type(value) is int:
            value = float(value)
        if parse_list(value) is None if expected_type is list else type(value) is not expected_type:
            raise InputError(
                f"The option {name} of {component_name} must be "
                f"{_TYPE_DESCRIPTIONS[expected_type]}, not '{text}'."
            )
        resolved[name] = value
    return resolved


def get_changed_options(
    defaults: Mapping[str, Option], resolved: Mapping[str, Option]
) -> dict[str, Option]:
    """Return the options in `resolved` that differ from `defaults`."""
    formatted_defaults = {name: format_list(value) or value for name, value in defaults.items()}
    return {
        name: value for name, value in resolved.items() if value != formatted_defaults.get(name)
    }


def parse_literal(text: str) -> Option:
    """Parse a number or a bool. Other text stays a string, in canonical form if it is a list."""
    if re.fullmatch(r"[+-]?\d+", text):
        return int(text)
    try:
        return number if math.isfinite(number := float(text)) else text
    except ValueError:
        return format_list(parse_list(text)) or _BOOLEANS.get(text.lower(), text)


def format_option(value: Option) -> str:
    """Format `value` as on the command line. An int and the equal float give the same text."""
    if isinstance(value, str):
        return value
    return str(value).lower().removesuffix(".0")


def parse_list(text: object) -> list[Any] | None:
    """Parse `[2, 3]`, `(2, 3)` or `[[1,3],relu]`. Return None for any other value."""

    def parse_node(node: ast.expr) -> Any:
        if isinstance(node, ast.List | ast.Tuple):
            return list(map(parse_node, node.elts))
        if isinstance(node, ast.Name):
            return _BOOLEANS.get(node.id.lower(), node.id)
        return ast.literal_eval(node)

    if not isinstance(text, str) or not text.startswith(("[", "(")):
        return None
    try:
        elements = parse_node(ast.parse(text, mode="eval").body)
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        return None
    return elements if format_list(elements) else None


def format_list(values: object) -> str | None:
    """Format a nested list or tuple of scalars canonically. Return None for any other value."""

    def format_element(value: object) -> str | None:
        if isinstance(value, str):
            is_name = value.isidentifier() and not iskeyword(value)
            return value if is_name and value.lower() not in _BOOLEANS else repr(value)
        return str(value) if isinstance(value, Option | None) else format_list(value)

    if not isinstance(values, list | tuple):
        return None
    items = [format_element(value) for value in values]
    return None if None in items else f"[{','.join(map(str, items))}]"


def to_keyword_arguments(
    options: Mapping[str, Option], defaults: Mapping[str, Any]
) -> dict[str, Any]:
    """Convert `options` to keyword arguments. A list becomes a tuple if its default is a tuple."""

    def match_sequence_type(default: object, value: Any) -> Any:
        if not isinstance(value, list):
            return value
        element_default = default[0] if isinstance(default, list | tuple) and default else None
        elements = (match_sequence_type(element_default, element) for element in value)
        return tuple(elements) if isinstance(default, tuple) else list(elements)

    return dict(options) | {
        name: match_sequence_type(defaults.get(name), elements)
        for name, value in options.items()
        if not isinstance(defaults.get(name), str) and (elements := parse_list(value)) is not None
    }


def split_comma_list(value: str | Sequence[str]) -> list[str]:
    """Split a string at the commas outside list-valued options. Copy any other sequence."""
    if not isinstance(value, str):
        return list(value)
    items: list[str] = []
    for segment in value.split(","):
        if items and _has_unclosed_list(items[-1]):
            items[-1] += f",{segment}"
        else:
            items.append(segment)
    if _has_unclosed_list(items[-1]):
        raise InputError(f"A list in '{items[-1].strip()}' is not closed. Write it as [2,3,2].")
    return [item.strip() for item in items if item.strip()]


def _has_unclosed_list(text: str) -> bool:
    value = text.rpartition("=")[2] if "=" in text else ""
    depth = sum(map(value.count, "[(")) - sum(map(value.count, "])"))
    return value.startswith(("[", "(")) and depth > 0


def _normalize_default(component_name: str, name: str, value: Any) -> Option:
    value = format_list(value) or unwrap_numpy_scalar(value)
    if not isinstance(value, Option):
        raise InputError(
            f"The option {name} of {component_name} is a {type(value).__name__}. Make it a bool, "
            "int, float or str, or a list of those."
        )
    return value


def unwrap_numpy_scalar(value: Any) -> Any:
    """Convert a NumPy scalar to its Python type, and return any other value unchanged."""
    is_scalar = type(value).__module__ == "numpy" and getattr(value, "shape", None) == ()
    return value.item() if is_scalar else value


def parse_range(text: str) -> tuple[float, float]:
    """Parse one number, or an inclusive range `LOW:HIGH`."""
    try:
        low, high = map(float, text.split(":") if ":" in text else [text, text])
    except ValueError:
        raise InputError(f"Give one number or a range such as 0:18, not {text!r}.") from None
    return low, high


def format_range(low: float, high: float, unit: str = "") -> str:
    return (f"{low:g} {unit}" if low == high else f"{low:g} to {high:g} {unit}").rstrip()
