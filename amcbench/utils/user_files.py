"""Tracks and hashes the files that user code reads, excluding library and system files."""

import hashlib
import os
import re
import sys
import sysconfig
import traceback
from collections.abc import Container, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from itertools import takewhile
from pathlib import Path
from types import FrameType
from typing import Any

_SYSTEM_PREFIXES = (sysconfig.get_path("stdlib"), "<frozen", "/proc/", "/sys/", "/dev/", "/etc/")
_tracker_stack: list[set[Path]] = []
_module_trackers: dict[object, tuple[Container[str], dict[Path, str]]] = {}


def is_library_file(file: str) -> bool:
    if file.startswith(_SYSTEM_PREFIXES) or re.search(r"(site|dist)-packages|\.dist-info", file):
        return True
    path = Path(file).absolute()
    return any(child.name in _list_installed_names(child.parent) for child in (path, *path.parents))


@cache
def _list_installed_names(directory: Path) -> set[str]:
    """Return the top-level files and packages that an installer, such as pip, put there."""
    names = set[str]()
    for record in directory.glob("*.dist-info/RECORD"):
        lines = record.read_text(encoding="utf-8", errors="replace").splitlines()
        names.update(re.split("[/,]", line, maxsplit=1)[0] for line in lines)
    return names - {"", ".."}


@contextmanager
def track_file_reads() -> Iterator[set[Path]]:
    """Yield a set that collects the user files which the block reads, excluding imports."""
    _install_audit_hook()
    _tracker_stack.append(set())
    try:
        yield _tracker_stack[-1]
    finally:
        _tracker_stack.pop()


@contextmanager
def track_module_files(module_names: Container[str]) -> Iterator[dict[Path, str]]:
    """Yield a dict that collects the user files which code in `module_names` opens in the block.

    A value is the file's hash when it was first read, or empty if the code also writes the file.
    """
    _install_audit_hook()
    _module_trackers[token := object()] = module_names, {}
    try:
        yield _module_trackers[token][1]
    finally:
        del _module_trackers[token]


@cache
def _install_audit_hook() -> None:
    def record_open_event(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and (_tracker_stack or _module_trackers):
            is_read_only = not arguments[2] & (os.O_WRONLY | os.O_RDWR)
            with suppress(ValueError):  # a call from C has no calling frame
                _record_open(arguments[0], is_read_only, sys._getframe(1))

    sys.addaudithook(record_open_event)


def _record_open(file: Any, is_read_only: bool, caller: FrameType) -> None:
    if isinstance(file, int):
        return
    path = Path(os.fsdecode(file)).resolve()
    frames = [frame for frame, _ in traceback.walk_stack(caller)]
    is_import = any(frame.f_code.co_filename.startswith("<frozen importlib") for frame in frames)
    if is_import or path.suffix == ".py" or is_library_file(str(path)):
        return
    if _tracker_stack and is_read_only:
        _tracker_stack[-1].add(path)
    # Files that amcbench opens on behalf of user code, as in `api.load`, are not its inputs.
    names = (str(frame.f_globals.get("__name__")) for frame in frames)
    callers = list(takewhile(lambda name: not name.startswith("amcbench."), names))
    for module_names, hashes in list(_module_trackers.values()):
        if any(name in module_names for name in callers):
            if not is_read_only:
                hashes[path] = ""
            elif path not in hashes:
                with suppress(OSError):  # the user's own call reports it
                    hashes |= hash_files([path])


def hash_files(paths: Iterable[Path]) -> dict[Path, str]:
    digests = {}
    for path in filter(Path.is_file, paths):
        with path.open("rb") as file:
            digests[path] = hashlib.file_digest(file, "sha256").hexdigest()[:16]
    return digests
