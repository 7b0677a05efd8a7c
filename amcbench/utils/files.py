"""The cache directory, atomic writes, inter-process locks and file name helpers."""

import hashlib
import os
import platform
import re
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from amcbench.utils.errors import InputError
from amcbench.utils.logging import log, sanitize_text

_POLL_SECONDS = 0.05
_HEARTBEAT_SECONDS = 1.0
_stale_heartbeats: dict[Path, tuple[str, int]] = {}


class LockTimeoutError(InputError):
    """Raised when the lock holder's heartbeat is older than `timeout_seconds`."""

    holder = ""


def cache_dir() -> Path:
    """Return the directory for downloads and parsed data: `AMCBENCH_CACHE`, or the user cache."""
    from platformdirs import user_cache_path  # imported lazily, to keep start-up fast

    override = os.environ.get("AMCBENCH_CACHE")
    return Path(override).expanduser() if override else user_cache_path("amcbench")


@contextmanager
def atomic_write_path(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which atomically replaces `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{path.name}.{os.urandom(4).hex()}.part")
    try:
        yield temporary_path
        with temporary_path.open("rb+") as file:
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def remove_temporary_files(directory: Path, pattern: str) -> None:
    """Remove leftover temporary files whose targets match `pattern`. Hold their writers' lock."""
    parent_pattern, _, name = pattern.rpartition("/")
    for path in directory.glob(f"{parent_pattern or '.'}/.{name}.{'[0-9a-f]' * 8}.part"):
        path.unlink(missing_ok=True)


def write_atomically(path: Path, content: bytes) -> None:
    with atomic_write_path(path) as temporary_path:
        temporary_path.write_bytes(content)


@contextmanager
def atomic_create_path(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which atomically becomes `path`. Refuse a `path` that exists.

    Enter the block before computing the content, so that an invalid `path` fails early.
    """
    _raise_if_exists(path)
    with atomic_write_path(path) as temporary_path:
        temporary_path.touch()
        yield temporary_path
        _raise_if_exists(path)


def _raise_if_exists(path: Path) -> None:
    if os.path.lexists(path):
        raise InputError(f"{path} exists, and is never replaced. Remove it or give another name.")


@contextmanager
def locked(
    path: Path, notice: str = "", notice_delay_seconds: float = 0, timeout_seconds: float = 30
) -> Iterator[None]:
    """Hold an inter-process lock on `path`. Log `notice` after waiting `notice_delay_seconds`.

    Wait indefinitely while the holder's heartbeat advances, and `timeout_seconds` after it stops.
    """
    from filelock import FileLock, Timeout

    lock, holder_path = FileLock(path), path.with_name(f"{path.name}.holder")
    if not notice:
        notice, notice_delay_seconds = f"Waiting for the holder of {path}.", 5
    # Time is counted in polls: clocks differ between hosts, and advance while this process is
    # suspended.
    waited_seconds, stale_seconds, last_heartbeat = 0.0, 0.0, None
    while not lock.is_locked:
        try:
            lock.acquire(blocking=False)
        except Timeout:
            holder, mtime_ns = heartbeat = _read_heartbeat(holder_path)
            stale_seconds = stale_seconds + _POLL_SECONDS if heartbeat == last_heartbeat else 0
            last_heartbeat = heartbeat
            if stale_seconds > timeout_seconds or heartbeat == _stale_heartbeats.get(path):
                if mtime_ns:
                    _stale_heartbeats[path] = heartbeat
                error = LockTimeoutError(
                    f"{path} is held by {holder}, which seems to be suspended. Resume or end that "
                    "process, then repeat this command."
                )
                error.holder = holder
                raise error from None
            if notice and waited_seconds >= notice_delay_seconds:
                log.info("%s The lock is held by %s.", notice, holder)
                notice = ""
            time.sleep(_POLL_SECONDS)
            waited_seconds += _POLL_SECONDS
    try:
        with _send_heartbeats(holder_path):
            yield
    finally:
        lock.release()


@contextmanager
def lock_without_waiting(path: Path) -> Iterator[None]:
    """Hold the same lock as `locked`, but raise `filelock.Timeout` if it has a holder."""
    from filelock import FileLock

    with FileLock(path, blocking=False), _send_heartbeats(path.with_name(f"{path.name}.holder")):
        yield


@contextmanager
def _send_heartbeats(holder_path: Path) -> Iterator[None]:
    """Write this process's ID to `holder_path`, and update the file's mtime until exit."""
    stop_event = threading.Event()

    def update_mtime() -> None:
        while not stop_event.wait(_HEARTBEAT_SECONDS):
            with suppress(OSError):
                os.utime(holder_path)

    with suppress(OSError):  # a full disk must not stop a command that only reads
        holder_path.write_text(f"process {os.getpid()} on {platform.node()}", encoding="utf-8")
    threading.Thread(target=update_mtime, daemon=True).start()
    try:
        yield
    finally:
        stop_event.set()
        with suppress(OSError):
            holder_path.unlink()


def _read_heartbeat(holder_path: Path) -> tuple[str, int]:
    """Return the lock holder's description and the mtime of its heartbeat, or 0 if unknown."""
    # open(), unlike stat(), bypasses a network file system's attribute cache.
    with suppress(OSError), holder_path.open(encoding="utf-8") as file:
        return sanitize_text(file.read()) or "another process", os.fstat(file.fileno()).st_mtime_ns
    return "another process", 0


def hash_json(value: object) -> str:
    import msgspec  # imported lazily, to keep `--help` fast

    return hashlib.sha256(msgspec.json.encode(value, order="sorted")).hexdigest()


def slugify(text: str) -> str:
    """Convert `text` to at most 60 characters that are safe in a file name."""
    return re.sub(r"[^A-Za-z0-9_]+", "-", text).strip("-")[:60] or "x"
