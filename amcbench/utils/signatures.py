"""Inspects the parameters of a user's class or function."""

import inspect
import sys
from collections.abc import Callable, Iterable
from typing import Any


def get_all_parameters(function: Callable[..., Any]) -> Iterable[inspect.Parameter]:
    if sys.version_info < (3, 14):
        return inspect.signature(function).parameters.values()
    from annotationlib import Format

    # An annotation may name a type that is imported only under TYPE_CHECKING.
    return inspect.signature(function, annotation_format=Format.FORWARDREF).parameters.values()


def get_named_parameters(function: Callable[..., Any]) -> list[inspect.Parameter]:
    """Return the parameters of `function`, except `*args` and `**kwargs`."""
    variadic = inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD
    return [
        parameter for parameter in get_all_parameters(function) if parameter.kind not in variadic
    ]
