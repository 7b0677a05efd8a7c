"""Argument types, argument validation and return values common to the API's functions."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import wraps
from os import PathLike
from pathlib import Path
from types import UnionType
from typing import TYPE_CHECKING, Any, Union, get_args, get_origin

from amcbench.plugin.components import Frames
from amcbench.utils.errors import InputError
from amcbench.utils.logging import configure_logging
from amcbench.utils.options import unwrap_numpy_scalar

if TYPE_CHECKING:
    from pandas import DataFrame

    from amcbench.data.dataset import LoadedDataset

DEFAULT_NUM_CLASSES, DEFAULT_FRAME_LENGTH = 11, 128
PathArgument = str | PathLike[str]
DatasetArgument = PathArgument | Frames | tuple[Any, ...]
"""A name, a file, `Frames`, or the arrays `(iq, labels)` or `(iq, labels, snr)`."""
_ACCEPTED_TYPES: dict[Any, Any] = {bool: int, float: int | float, Any: object}


class RunError(Exception):
    """Raised when some runs failed. The others are saved, and `table` holds their rows."""

    def __init__(self, message: str, table: DataFrame) -> None:
        super().__init__(message)
        self.table = table


def validate_arguments[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Make `function` raise `InputError` for an argument that does not match its annotation.

    NumPy scalars are converted to Python's. An `int` must be positive, except `seed` and `epochs`.
    """
    signature = inspect.signature(function)

    @wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
        configure_logging()
        bound = signature.bind(
            *map(unwrap_numpy_scalar, args),
            **{name: unwrap_numpy_scalar(value) for name, value in kwargs.items()},
        )
        for name, value in bound.arguments.items():
            types = _resolve_types(signature.parameters[name], function.__globals__)
            if not any(isinstance(value, _ACCEPTED_TYPES.get(cls, cls)) for cls in types):
                expected = " or ".join(cls.__name__.removesuffix("Type") for cls in types)
                raise InputError(f"{name} must be {expected}, not {type(value).__name__}.")
            minimum = int(name not in ("seed", "epochs"))
            if int in types and isinstance(value, int) and value < minimum:
                raise InputError(f"{name} must be {minimum} or more, not {value}.")
        return function(*bound.args, **bound.kwargs)

    return wrapper


def _resolve_types(parameter: inspect.Parameter, namespace: dict[str, Any]) -> list[type]:
    """Return the classes that `parameter` is annotated with, or `object` if it has none."""
    hint = parameter.annotation
    if hint is not parameter.empty and parameter.kind not in (
        parameter.VAR_POSITIONAL,
        parameter.VAR_KEYWORD,
    ):
        # Names that are imported only under TYPE_CHECKING cannot be resolved.
        with suppress(NameError, AttributeError):
            hint = eval(hint, namespace) if isinstance(hint, str) else hint
            members = get_args(hint) if get_origin(hint) in (Union, UnionType) else [hint]
            origins = [get_origin(member) or member for member in members]
            return [origin if isinstance(origin, type) else object for origin in origins]
    return [object]


def create_dataframe(rows: Any, errors: Iterable[str] = ()) -> DataFrame:
    """Return `rows` as a DataFrame, or raise `RunError` with it if there are `errors`."""
    from pandas import DataFrame

    if message := "\n".join(errors):
        raise RunError(message, DataFrame(rows))
    return DataFrame(rows)


def open_dataset(dataset: DatasetArgument, data: PathArgument | None) -> LoadedDataset:
    from amcbench.data.sources import DataSource

    return DataSource.from_argument(dataset, data).open()


def to_dataset_name(dataset: DatasetArgument | None) -> str | None:
    from amcbench.data.sources import DataSource

    return None if dataset is None else DataSource.from_argument(dataset).dataset


def to_optional_path(path: PathArgument | None) -> Path | None:
    return None if path is None else Path(path)
