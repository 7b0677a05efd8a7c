"""A restricted unpickler for NumPy arrays, which cannot execute code.

NumPy's own constructors are not safe to expose: `ndarray`, `scalar` and a dtype's state can each
turn bytes into object pointers. A pickle can therefore call only the proxies below.
"""

import pickle
import re
from collections.abc import Callable
from typing import IO, Any, Literal

import numpy as np
from numpy.typing import NDArray

from amcbench import InputError


def _to_str(value: str | bytes) -> str:
    return value.decode("ascii") if isinstance(value, bytes) else value


class _DtypeProxy:
    def __init__(self, code: str | bytes, *_: object) -> None:
        if not re.fullmatch(r"[biufcSUO]\d+", _to_str(code)):
            raise InputError(
                f"the pickle holds an array of type {code!r}, which is not numbers or text"
            )
        self.dtype = np.dtype(_to_str(code))

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        if _to_str(state[1]) in ("<", ">"):
            self.dtype = self.dtype.newbyteorder(_to_str(state[1]))  # type: ignore[arg-type]


class _ArrayProxy:
    """A proxy for an unpickled array, which `np.asarray` converts."""

    def __init__(self, values: NDArray[Any] | None = None) -> None:
        self.values = np.empty(0) if values is None else values

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        shape, dtype_proxy, fortran_order, content = state[-4:]
        if dtype_proxy.dtype.hasobject and isinstance(content, list):
            self.values = np.fromiter(content, object).reshape(shape)
        else:
            self.values = _from_buffer(
                content, dtype_proxy, shape, "F" if fortran_order else "C"
            ).values

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.array(self.values, dtype, copy=copy)


def _from_buffer(
    content: bytes,
    dtype_proxy: _DtypeProxy,
    shape: tuple[int, ...],
    order: Literal["C", "F", "K"],
    axes: tuple[int, ...] | None = None,
) -> _ArrayProxy:
    values = np.frombuffer(content, dtype_proxy.dtype)  # raises for object dtypes
    if order == "K":
        return _ArrayProxy(values.reshape(shape).transpose(axes))
    return _ArrayProxy(values.reshape(shape, order=order))


_SAFE_CONSTRUCTORS: dict[str, Callable[..., object]] = {
    "numpy.dtype": _DtypeProxy,
    "numpy.core.multiarray._reconstruct": lambda *_: _ArrayProxy(),
    "numpy.core.multiarray.scalar": lambda dtype_proxy, content: np.frombuffer(
        content, dtype_proxy.dtype
    ).item(),
    "numpy.core.numeric._frombuffer": _from_buffer,
    "_codecs.encode": lambda text, _: text.encode("latin1"),
    "builtins.bytes": lambda: b"",
    "collections.OrderedDict": lambda pairs=(): dict(pairs),
    "collections.defaultdict": lambda *_: {},
}
_PLACEHOLDER_GLOBALS = {"numpy.ndarray", "builtins.list", "builtins.dict"}


class _RestrictedUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> object:
        qualified_name = f"{module}.{name}".replace("._core.", ".core.").replace(
            "__builtin__", "builtins"
        )
        if qualified_name in _PLACEHOLDER_GLOBALS:
            return object()
        if qualified_name not in _SAFE_CONSTRUCTORS:
            raise InputError(
                f"the pickle imports {f'{module}.{name}'!r}, but only NumPy arrays are allowed, "
                "since anything else could run code"
            )
        # Return a new function, since a pickle can set attributes on the returned object.
        return lambda *arguments: _SAFE_CONSTRUCTORS[qualified_name](*arguments)


def unpickle(stream: IO[bytes]) -> Any:
    """Load a pickle. Arrays are proxies for `np.asarray`, and Python 2 strings are bytes."""
    # With encoding="bytes", Python 2 arrays use their buffers without a copy.
    return _RestrictedUnpickler(stream, encoding="bytes").load()
