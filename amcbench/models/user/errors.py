"""Format errors in users' code with their source location and a hint."""

import inspect
import os
import re
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType
from typing import Any

from amcbench.utils.errors import ContractError, InputError, format_error
from amcbench.utils.user_files import is_library_file

DEVICE_HINT = (
    "amcbench chooses the device, so name none: make tensors with device=x.device, keep constants "
    "with register_buffer(), and remove .cuda(), .to(device) and DataParallel."
)
_DEVICE_ERROR_PATTERN = re.compile(
    r"same device|different devices?|expected device|compiled with CUDA|NVIDIA driver|No CUDA GPUs"
    r"|torch\.cuda\.\w+Tensor|to be on \w+ device|libtorch_cuda|convert \S+ device type tensor"
    r"|parameters and buffers on device"
)
_PACKAGE_PREFIX = f"{Path(__file__).parents[2]}{os.sep}"


def find_user_location(stack_frames: Iterable[tuple[FrameType, int]]) -> str:
    """Return `net.py, line 12` for the first stack frame in user code, or an empty string."""
    for frame, line in stack_frames:
        file = frame.f_code.co_filename
        if not is_library_file(file) and not file.startswith(_PACKAGE_PREFIX):
            return f"{Path(file).name}, line {line}"
    return ""


def get_error_location(error: BaseException) -> str:
    return find_user_location(reversed(list(traceback.walk_tb(error.__traceback__))))


def get_source_location(function: Any) -> str:
    """Return the location of a function or a class's constructor, if it is user code."""
    function = getattr(function, "func", function)
    function = inspect.unwrap(function.__init__ if inspect.isclass(function) else function)
    code = getattr(function, "__code__", None)
    if (
        not code
        or is_library_file(code.co_filename)
        or code.co_filename.startswith(_PACKAGE_PREFIX)
    ):
        return ""
    return f"{Path(code.co_filename).name}, line {code.co_firstlineno}"


def prefix_location(location: str, message: str) -> str:
    """Prefix `message` with `location`, unless it already starts with a source location."""
    return (
        f"{location}: {message}"
        if location and not re.match(r"[^:]+, line \d+: ", message)
        else message
    )


def is_device_error(error: BaseException) -> bool:
    return bool(_DEVICE_ERROR_PATTERN.search(str(error)))


def format_user_error(error: BaseException, context: str, hint: str = "") -> str:
    """Return `error` as one line. `context` completes "The model fails ...".

    For a device mismatch, `DEVICE_HINT` replaces `hint`.
    """
    if isinstance(error, InputError | ContractError):
        return str(error)
    if isinstance(error, SystemExit):
        return prefix_location(
            get_error_location(error), f"The model calls exit() {context}. Remove that call."
        )
    if is_device_error(error):
        hint = DEVICE_HINT
    # Keras adds terminal colours and a list of the call's arguments.
    text = re.sub(r"\x1b\[\d+m| Arguments received by .*", "", format_error(error)).rstrip(".")
    return prefix_location(
        get_error_location(error), f"The model fails {context}, with {text}. {hint}".rstrip()
    )


@contextmanager
def wrap_user_errors(context: str, hint: str = "") -> Iterator[None]:
    """Convert any exception from user code into a one-line `ContractError`."""
    try:
        yield
    except (InputError, ContractError):
        raise
    except (Exception, SystemExit) as error:
        raise ContractError(format_user_error(error, context, hint)) from error
